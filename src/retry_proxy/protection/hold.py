"""Holding requests while no URL is healthy: choosing probes among them, and releasing the rest."""

from collections import OrderedDict
from math import inf

from retry_proxy.http.outcome import Abort, Cause
from retry_proxy.net.timer import CLOCK_SLACK, Clock
from retry_proxy.protection.balancer import LoadBalancer
from retry_proxy.protection.breaker import PROBE_INTERVAL, Breaker
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.health import Replica
from retry_proxy.protection.permit import Permit
from retry_proxy.protection.request_class import RequestClass, target_of
from retry_proxy.protection.wait_queue import WaitQueue


class RoundRobin:
    """A fair queue: callers take turns, as do each caller's classes. A class goes oldest first."""

    def __init__(self) -> None:
        self._callers: OrderedDict[int, OrderedDict[int, OrderedDict[Permit, None]]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._callers)

    def add(self, which: RequestClass, item: Permit) -> None:
        operations = self._callers.setdefault(which.caller, OrderedDict())
        operations.setdefault(which.operation, OrderedDict())[item] = None

    def remove(self, which: RequestClass, item: Permit) -> None:
        operations = self._callers[which.caller]
        del operations[which.operation][item]
        if not operations[which.operation]:
            del operations[which.operation]
        if not operations:
            del self._callers[which.caller]

    def next(self) -> Permit:
        """Whose turn it is. The item stays, and its caller and class go to the back."""
        caller, operations = next(iter(self._callers.items()))
        operation, items = next(iter(operations.items()))
        self._callers.move_to_end(caller)
        operations.move_to_end(operation)
        return next(iter(items))


class Hold(WaitQueue):
    """The queue in front of an upstream's breakers."""

    def __init__(self, clock: Clock, balancer: LoadBalancer) -> None:
        super().__init__(clock, Cause.HOLD)
        self._balancer = balancer
        self._endpoints = balancer.endpoints
        self._everyone = RoundRobin()
        self._repeatable = RoundRobin()  # a failed probe costs these least

    async def admit(self, permit: Permit) -> Abort | None:
        """May return without granting a URL; the request must then be admitted again."""
        now, state = self._clock.now(), permit.state
        permit.held = True
        for endpoint, replica, breaker in self._wanting_probes():
            if endpoint not in permit.paused:
                breaker.review(now)
                replica.note_state()
                if not breaker.failing.is_suspect(state.request_class):
                    return await self._try_class(permit, endpoint, replica, now)
                target = target_of(state.request, state.request_class)
                if breaker.failing.makes_exception(target, now, breaker.settings.open_for):
                    permit.grant(endpoint, replica, probe=True)
                    return None
        for endpoint in self._endpoints:
            endpoint.health.watch(self._serve)
        self._everyone.add(state.request_class, permit)
        if state.repeatable:
            self._repeatable.add(state.request_class, permit)
        return await self.wait(permit)

    async def _try_class(
        self, permit: Permit, endpoint: Endpoint, replica: Replica, now: float
    ) -> Abort | None:
        """This class has not failed, so its first request goes at once, as a probe.

        The others wait a moment to see whether that fails. If it has not by then, they go too:
        it may be slow by nature.
        """
        state, breaker = permit.state, replica.breaker
        assert breaker is not None
        began = breaker.failing.begin_trial(state.request_class, now)
        left = 0.0 if began is None else began + PROBE_INTERVAL - now
        if CLOCK_SLACK < left < (state.effective_deadline() - now) / 2:
            return await permit.live.sleep(left, state, Cause.HOLD)
        permit.grant(endpoint, replica, probe=True)
        return None

    def wake(self, permit: Permit, refusal: Abort | None = None) -> None:
        super().wake(permit, refusal)
        state = permit.state
        self._everyone.remove(state.request_class, permit)
        if state.repeatable:
            self._repeatable.remove(state.request_class, permit)
        if not self.waiting:
            for endpoint in self._endpoints:
                endpoint.health.watchers.pop(self._serve, None)

    def _serve(self) -> None:
        now = self._clock.now()
        healthy = [(url, each) for url in self._endpoints for each in url.health.healthy]
        next_turn = self._release(healthy, now) if healthy else self._send_probes(now)
        if self._balancer.all_open():
            while self.waiting:
                self.wake(self.oldest(), self._balancer.refusal(now))
        self._next_turn.set(next_turn if self.waiting else inf)

    def _release(self, healthy: list[tuple[Endpoint, Replica]], now: float) -> float:
        for endpoint, replica in healthy:
            while self._everyone and replica.slow_start.has_room(now):
                permit = self._everyone.next()
                permit.grant(endpoint, replica, in_slow_start=True)
                self.wake(permit)
        return min(replica.slow_start.doubles_at for _, replica in healthy)

    def _send_probes(self, now: float) -> float:
        next_due = inf
        for endpoint, replica, breaker in self._wanting_probes():
            if self._everyone and breaker.probe_due <= now:
                breaker.probing(now, len(endpoint.health.sick))
                permit = (self._repeatable or self._everyone).next()
                permit.grant(endpoint, replica, probe=True)
                self.wake(permit)
            next_due = min(next_due, breaker.probe_due)
        return next_due

    def _wanting_probes(self) -> list[tuple[Endpoint, Replica, Breaker]]:
        return [(url, *each) for url in self._endpoints for each in url.health.wanting_probes()]
