"""One request against one lasting fault, through the real engine in virtual time."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from math import inf

from retry_proxy.advice.faults import LastingFault
from retry_proxy.config.compiled import RouteConfig
from retry_proxy.config.units import spell_duration
from retry_proxy.http import grpc
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Cause, Failure, Fault, GrpcStatus, Kind, Outcome, Reason
from retry_proxy.http.replay import Quota, Quotas
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.net.timer import Clock
from retry_proxy.protection.events import Events
from retry_proxy.retry.attempt import Attempt
from retry_proxy.routing.builder import RouteBuilder
from retry_proxy.simulator import virtual

# A hold of days would be millions of probes. A request is followed for this many.
MOST_PROBES = 20_000
FOREVER = 1e11  # seconds; longer than all of a policy's attempts and waits can take

MakeRequest = Callable[[], Request]  # a new one each time, since a body is read once


@dataclass(slots=True)
class Step:
    """An attempt or a wait."""

    at: float
    event: str  # `attempt` or `wait`
    kind: str  # of the attempt, or the cause of the wait
    seconds: float | None = 0.0


@dataclass(slots=True)
class Timeline:
    """What one fault does to the request. A length of None lasts as long as the client waits."""

    fault: str
    steps: list[Step] = field(default_factory=list)
    attempts: int = 0
    seconds: float | None = None
    worst_case_seconds: float | None = None
    reason: Reason | None = None  # None if it was not followed to its end
    answer: str = "error"  # upstream, error, fallback_upstream or fallback_static


def timeline(route: RouteConfig, make: MakeRequest, fault: LastingFault) -> Timeline:
    """With the longest waits. The worst case also tries the shortest, and a failing fallback."""
    route = replace(route, dedupe=None, inject=())  # neither is part of a timeline

    def follow(draw: float, fallback_fails: bool) -> _Run:
        run = _Run(route, fault, fallback_fails)
        virtual.run(run.serve(make(), draw))
        return run

    shown = follow(0, False)
    slow, quick = follow(0, True) if route.fallback else shown, follow(1, True)
    # Where shorter waits make room for more attempts, the last may end right at the deadline.
    is_bounded = slow.timeline.reason and quick.timeline.attempts == slow.timeline.attempts
    worst = max(slow.ended, quick.ended, *(() if is_bounded else (slow.deadline, quick.deadline)))
    return replace(shown.timeline, seconds=_length(shown.ended), worst_case_seconds=_length(worst))


def spell_wait(seconds: float | None) -> str:
    return "as long as the client waits" if seconds is None else spell_duration(seconds)


def _length(seconds: float) -> float | None:
    return round(seconds, 3) if seconds < FOREVER else None


class _Run(Events):
    """Plays the failing upstream, as its transport, and notes what the engine reports."""

    def __init__(self, config: RouteConfig, fault: LastingFault, fallback_fails: bool) -> None:
        self.timeline = Timeline(fault.name)
        self._config = config
        self._fault = fault
        self._fallback_fails = fallback_fails
        self._attempts: dict[Kind, Step] = {}  # those under way; only a hedge makes two
        self._probes = 0

    async def serve(self, request: Request, draw: float) -> None:
        """`draw` fixes the jitter: 0 gives the longest waits."""
        today = int(time.time())  # a sample response may name a moment
        self._clock: Clock = Clock(unix=lambda: today + self._clock.now(), draw=lambda: draw)
        task = asyncio.current_task()
        assert task is not None
        self._give_up = task.cancel
        self._clock.loop.call_at(2 * FOREVER, self._give_up)
        quotas = Quotas(Quota(request.length or 0), Quota(request.length or 0))
        route = RouteBuilder(self._clock, lambda *_: self, quotas).build(self._config, self)
        with closing(route.begin(request, self)) as state:
            with suppress(asyncio.CancelledError), closing(await route.result_for(state)) as result:
                self.timeline.reason = result.abort.reason if result.abort else None
                if result.response is not None:
                    by = result.served_by
                    self.timeline.answer = f"fallback_{by}" if by else "upstream"
            self.deadline, self.ended = state.deadline, self._clock.now()

    async def connect(self, deadline: float) -> Failure | None:
        self._count_probe()
        if self._fault.outcome.fault is not Fault.CONNECT:
            return None
        if self._fault.hangs:
            await asyncio.sleep(deadline - self._clock.now())
        return Failure(Fault.CONNECT)

    async def send(self, request: UpstreamRequest) -> Outcome:
        fault, now, is_healthy = self._fault, self._clock.now(), False
        if isinstance(request, Attempt):
            step = self._attempts[request.kind] = Step(round(now, 3), "attempt", request.kind)
            self.timeline.steps.append(step)
            self.timeline.attempts = request.number
            is_healthy = request.kind is Kind.FALLBACK and not self._fallback_fails
        else:
            self._count_probe()
        if request.body is not None and (is_healthy or fault.outcome.fault is not Fault.CONNECT):
            request.body.whole()
        if is_healthy:
            is_call = request.client is not None and request.client.is_grpc
            return grpc.trailers_only(GrpcStatus.OK) if is_call else Response.of(200, {})
        if fault.hangs:
            limit = request.timeouts.connect if fault.outcome.fault is Fault.CONNECT else inf
            await asyncio.sleep(min(limit, request.deadline - now))
        return copy(fault.outcome)

    def attempt_ended(
        self, url: str, kind: Kind, result: str, outcome: Outcome | None, took: float
    ) -> None:
        self._attempts.pop(kind).seconds = _length(took)

    def wait_ended(self, cause: Cause, took: float) -> None:
        if took:
            began = round(self._clock.now() - took, 3)
            self.timeline.steps.append(Step(began, "wait", cause, _length(took)))

    def _count_probe(self) -> None:
        self._probes += 1
        if self._probes == MOST_PROBES:
            self._give_up()
