"""Decides when an attempt may go to one upstream of one route, and to which URL.

An attempt passes pause, breaker and throttle, in that order. Each has a queue to wait in.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import inf

from retry_proxy.http.outcome import Abort, Cause, Reason
from retry_proxy.net.timer import CLOCK_SLACK, Clock
from retry_proxy.protection.balancer import LoadBalancer
from retry_proxy.protection.breaker import PROBE_INTERVAL, Breaker
from retry_proxy.protection.budget import Budget
from retry_proxy.protection.context import RequestContext
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.health import Replica
from retry_proxy.protection.live import Live
from retry_proxy.protection.pause import PauseQueue, Pauses
from retry_proxy.protection.permit import Permit
from retry_proxy.protection.request_class import RequestClass, target_of
from retry_proxy.protection.throttle import ThrottleQueue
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
        self._balancer, self._endpoints = balancer, balancer.endpoints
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


@dataclass(eq=False)
class Admission:
    """The gates before one upstream of one route."""

    clock: Clock
    balancer: LoadBalancer
    budget: Budget | None
    pauses: Pauses | None
    throttle: ThrottleQueue | None
    live: Live

    def __post_init__(self) -> None:
        if self.pauses is not None:
            self.live.pauses.add(self.pauses)
        self.endpoints = self.balancer.listed
        self._usable = self.balancer.endpoints
        self._hold = Hold(self.clock, self.balancer)
        self._has_begun = False  # names are not looked up before the first request
        self._only: Endpoint | None = None
        self._within: dict[Hashable, Admission] = {}

    def within(self, own_headers: Hashable) -> "Admission":
        """Admission to only those URLs that have the same headers of their own."""
        same = tuple(each for each in self.endpoints if each.own_headers == own_headers)
        if same == self.endpoints:
            return self
        if own_headers not in self._within:
            balancer = LoadBalancer(same, self.balancer.balance)
            self._within[own_headers] = replace(self, balancer=balancer)
        return self._within[own_headers]

    def admit_now(self, permit: Permit) -> bool:
        """Fill the permit, if that takes no waiting."""
        if (only := self._only) is not None and not (health := only.health).sick:
            replica = health.healthy[0] if health.is_alone else health.pick(permit.state.sent_to)
            if health.is_alone or self.clock.now() < replica.latency.hung_at:
                permit.grant(only, replica)
                return True
        now, throttle = self.clock.now(), self.throttle
        if not self._has_begun or (throttle and not throttle.is_free(now)):
            return False
        paused = self._pause_for(permit, now)
        if paused and (permit.preferred in permit.paused or not paused.is_free(now)):
            # Or a URL that has recovered would go unnoticed for as long as the healthy ones rest.
            if not (permit.preferred and self.balancer.grant_probe(permit, now)):
                return False
        elif not self.balancer.choose(permit, now):
            return False
        elif paused:
            paused.pause.enter(now, waited=False)
        if throttle:
            throttle.enter(permit, now)
        return True

    async def admit(self, permit: Permit) -> Abort | None:
        """Wait until the permit is filled, or return why it will not be."""
        state = permit.state
        if not self._has_begun:
            for name in filter(None, [each.health.follow_name() for each in self._usable]):
                await name.wait()
            self._has_begun = True
            # The usual case: nothing to choose, and nothing to wait for but the breaker.
            if not (self._usable[1:] or self.pauses or self.throttle):
                self._only = self._usable[0]
        while True:
            now = self.clock.now()
            paused = self._pause_for(permit, now)
            if permit.preferred and (wait := state.wait_for(permit.preferred, now)):
                if now + wait >= permit.state.effective_deadline():
                    return Abort(Reason.RETRY_AFTER, retry_after=wait)
                if refusal := await self.live.sleep(wait + CLOCK_SLACK, state, Cause.PAUSE):
                    return refusal
                continue
            if paused and (refusal := await paused.admit(permit)):
                return refusal
            if paused and paused.pause.until > self.clock.now():
                continue
            if not self.balancer.healthy_for(state):
                if state.vetoed_by:
                    return Abort(Reason.TOLD_NOT_TO)
                if refusal := await self._hold.admit(permit):
                    return refusal
                if not permit.is_granted:
                    continue
            if self.throttle and (refusal := await self.throttle.admit(permit)):
                return refusal
            # A later wait may have outlasted the permission of an earlier one.
            if permit.is_granted:
                has_url = permit.probe or permit.replica.healthy
            else:
                has_url = self.balancer.choose(permit, self.clock.now())
            if has_url and not self._is_paused(permit.endpoint, state):
                return None
            permit.release()

    def has_token(self, state: RequestContext, now: float) -> bool:
        return self.budget is None or self.budget.ledger_for(state.request_class, now) is not None

    def _pause_for(self, permit: Permit, now: float) -> PauseQueue | None:
        """Where each URL has its own pause, this chooses the URL whose turn comes first."""
        pauses, state = self.pauses, permit.state
        if pauses is None or not pauses.by_url:
            return pauses.find(state, self._usable[:1])[0] if pauses else None
        permit.preferred = None
        queues = dict(zip(self._usable, pauses.find(state, self._usable), strict=True))
        choices = self.balancer.healthy_for(state)
        if choices and not state.waits and all(each.is_free(now) for each in queues.values()):
            permit.paused, permit.preferred = [], self.balancer.pick(choices, state)
            return queues[permit.preferred]
        permit.paused = [
            each for each in queues if queues[each].pause.until > now or state.wait_for(each, now)
        ]
        if not choices and len(permit.paused) < len(self._usable):
            return None  # it is for the breakers to hold
        turns = {
            each: max(now + state.wait_for(each, now), queues[each].next_turn(now))
            for each in choices or self._usable
        }
        first = min(turns.values())
        permit.preferred = self.balancer.pick([e for e in turns if turns[e] == first], state)
        return queues[permit.preferred]

    def _is_paused(self, endpoint: Endpoint, state: RequestContext) -> bool:
        pauses, now = self.pauses, self.clock.now()
        if pauses is None:
            return False
        was_told = pauses.by_url and state.wait_for(endpoint, now) > 0
        return was_told or pauses.find(state, [endpoint])[0].pause.until > now
