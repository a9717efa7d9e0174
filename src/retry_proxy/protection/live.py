"""The requests that wait, of each route and of the process, and what may end their waits."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from math import inf
from typing import Protocol
from weakref import WeakSet

from retry_proxy.http import heads
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Abort, BreakerOpen, Cause, Failure, Fault, Reason
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.protection.breaker import State
from retry_proxy.protection.context import RequestContext
from retry_proxy.protection.health import FORCED_OPEN, Health

Turn = asyncio.Future[Abort | None]  # None when it has come, or why it will not

_HUNG = Failure(Fault.TIMEOUT, "no response in time, and the proxy needed the room")


class Waiters:
    """All routes', by caller, so that none can fill the proxy. Operations take constant time."""

    def __init__(self, now: Callable[[], float]) -> None:
        # Attempts under way that no timeout of their own need end, and since when they are quiet.
        self.unanswered: dict[UpstreamRequest, float] = {}
        self._now = now
        self._of_caller: dict[int, dict[Turn, RequestContext]] = {}  # the newest last
        self._callers_with: dict[int, set[int]] = defaultdict(set)  # by their number of waiters
        self._most = 0

    def add(self, turn: Turn, state: RequestContext) -> None:
        waiters = self._of_caller.setdefault(caller := state.request_class.caller, {})
        waiters[turn] = state
        self._recount(caller, len(waiters) - 1, len(waiters))

    def discard(self, turn: Turn, state: RequestContext) -> None:
        waiters = self._of_caller.get(caller := state.request_class.caller, {})
        if waiters.pop(turn, None):
            self._recount(caller, len(waiters) + 1, len(waiters))

    def make_room_for(self, state: RequestContext) -> None:
        """End another request, on any route: one that hangs, or one of a greedier caller."""
        if not (self.time_out_oldest() or self._displace_for(state.request_class.caller)):
            raise Abort(Reason.OVERLOADED)

    def _displace_for(self, caller: int) -> bool:
        """Evict the newest waiter of the caller with most, if that has more than this one will."""
        if self._most <= len(self._of_caller.get(caller, ())) + 1:
            return False
        greediest = self._callers_with[self._most].pop()
        self._callers_with[self._most].add(greediest)
        turn, state = self._of_caller[greediest].popitem()
        self._recount(greediest, self._most, self._most - 1)
        if not turn.done():
            is_unsafe = state.must_not_be_repeated()
            turn.set_exception(Abort(Reason.NOT_IDEMPOTENT if is_unsafe else Reason.OVERLOADED))
        return True

    def time_out_oldest(self) -> bool:
        """Time out the oldest attempt that hangs, if there is one."""
        now = self._now()
        while self.unanswered:
            oldest, since = next(iter(self.unanswered.items()))
            if now < since + oldest.timeouts.total:
                break
            del self.unanswered[oldest]
            if oldest.body is not None and oldest.body.moved_at > since:
                self.unanswered[oldest] = oldest.body.moved_at
            elif oldest.carrier is not None:  # or it has had its head
                oldest.abandon(_HUNG)
                return True
        return False

    def _recount(self, caller: int, before: int, after: int) -> None:
        if before:
            self._callers_with[before].remove(caller)
            if not self._callers_with[before]:
                del self._callers_with[before]
        if after:
            self._callers_with[after].add(caller)
        else:
            del self._of_caller[caller]
        if after > self._most or self._most not in self._callers_with:
            self._most = after


class Liftable(Protocol):
    """A route's pauses."""

    def lift(self) -> None: ...


class Live:
    """One route's. It outlives reloads, so it reaches requests that began under an earlier file."""

    def __init__(self, waiters: Waiters) -> None:
        self.waiters = waiters
        self.waiting: dict[Turn, tuple[RequestContext, Cause]] = {}
        self.most_attempts = inf  # that the route's latest policy allows for any fault
        self.attempt_timeout = inf  # of that policy. Held requests probe, so they need it too.
        self.retries_off = False
        self.forced: State | None = None
        # Those of earlier files too, for as long as a request uses them.
        self.pauses: WeakSet[Liftable] = WeakSet()
        self._urls: WeakSet[Health] = WeakSet()

    async def wait(self, turn: Turn, state: RequestContext, cause: Cause) -> Abort | None:
        """Every wait goes through here. Raises Abort if the request is evicted for a newcomer."""
        if state.request.may_have_left:
            raise Abort(Reason.CLIENT_LEFT)
        began = state.clock.now()
        self.waiters.add(turn, state)
        self.waiting[turn] = state, cause
        state.events.wait_began(cause)
        state.request.is_waiting = True
        try:
            return await turn
        finally:
            state.request.is_waiting = False
            self.waiters.discard(turn, state)
            del self.waiting[turn]
            took = state.clock.now() - began
            state.events.wait_ended(cause, took)
            if cause is not Cause.BACKOFF:
                state.queued += took

    async def sleep(self, seconds: float, state: RequestContext, cause: Cause) -> Abort | None:
        """Returns why the request must stop, if an operator or a reload has ended its wait."""
        turn: Turn = state.clock.loop.create_future()
        timer = state.clock.loop.call_later(seconds, give, turn, None)
        try:
            return await self.wait(turn, state, cause)
        finally:
            timer.cancel()

    def forbids_retry(self, state: RequestContext) -> Reason | None:
        attempts = state.attempts_here
        if attempts >= min(self.most_attempts, attempts_wanted(state.request)):
            return Reason.ATTEMPTS_EXHAUSTED
        return Reason.DISABLED if attempts and self.retries_off else None

    def configure(
        self, most_attempts: int, attempt_timeout: float, retries_off: bool, forced: State | None
    ) -> None:
        self.most_attempts, self.attempt_timeout = most_attempts, attempt_timeout
        self.retries_off, self.forced = retries_off, forced
        for turn, (state, _) in self.waiting.items():
            if reason := self.forbids_retry(state):
                give(turn, Abort(reason))
            elif forced is State.OPEN and not state.has_moved:
                give(turn, BreakerOpen(0.0, False, FORCED_OPEN))
        self.add_urls(list(self._urls))

    def add_urls(self, urls: list[Health]) -> None:
        """Those of the route's own upstream. Only these are forced."""
        self._urls.update(urls)
        for health in urls:
            health.force(self.forced)

    def lift_pauses(self) -> None:
        """Also free the requests that caused them, which wait out a Retry-After of their own."""
        for pauses in self.pauses:
            pauses.lift()
        for turn, (state, cause) in self.waiting.items():
            if self.pauses and state.waits:
                state.waits = ()
                if cause in (Cause.BACKOFF, Cause.PAUSE):
                    give(turn, None)


def give(turn: Turn, refusal: Abort | None) -> None:
    if not turn.done():
        turn.set_result(refusal)


def attempts_wanted(request: Request) -> float:
    """A client can lower `max_attempts` for one request."""
    wanted = 1 if request.may_have_left else heads.number(request.header("x-retry-max-attempts"))
    return inf if wanted is None else max(1, int(wanted))
