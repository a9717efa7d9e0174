"""What `explain` tries: one request against each kind of fault, through the real engine."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import inf
from typing import NamedTuple

from retry_proxy.config.compiled import RouteConfig
from retry_proxy.config.units import spell_duration, spell_statuses
from retry_proxy.http import grpc
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Cause, Failure, Fault, GrpcStatus, Kind, Outcome, Reason
from retry_proxy.http.replay import Quota, Quotas
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.net.timer import Clock
from retry_proxy.protection.events import Events
from retry_proxy.retry.attempt import Attempt
from retry_proxy.retry.policy import Policy, Rule, Rules
from retry_proxy.retry.retry_after import WaitHeader
from retry_proxy.routing.router import RouteBuilder
from retry_proxy.simulator import virtual

ASKED_WAIT = 10  # seconds
_MARK, _WAIT = "x-explain-rule", "x-explain-wait"

Status = int | GrpcStatus

# A hold of days would be millions of probes. A request is followed for this many.
MOST_PROBES = 20_000
FOREVER = 1e11  # seconds; longer than all of a policy's attempts and waits can take

MakeRequest = Callable[[], Request]  # a new one each time, since a body is read once


class LastingFault(NamedTuple):
    """What an upstream does to every attempt."""

    name: str
    outcome: Outcome
    hangs: bool = False  # or else it fails at once


def with_stand_ins(route: RouteConfig) -> RouteConfig:
    """Rules get tests and waits in plain headers, which a made-up response can have."""

    def plain(index: int, rule: Rule) -> Rule:
        headers = tuple(test for test in rule.headers if isinstance(test[1], str))
        if rule.tests_body or headers != rule.headers:
            headers += ((_MARK, str(index)),)
        wait = WaitHeader(_WAIT, "seconds") if rule.wait_header or rule.wait_json else None
        return replace(rule, headers=headers, body=(), json=None, wait_header=wait, wait_json=None)

    rules = route.policy.rules
    listed = tuple(plain(*each) for each in enumerate(rules.listed))
    return replace(route, policy=replace(route.policy, rules=Rules(listed, rules.standard)))


def lasting_faults(policy: Policy, written: Rules, of_call: bool) -> Iterator[LastingFault]:
    """`policy` has the stand-ins for what is `written`."""

    def answer(statuses: list[Status], headers: dict[str, str], detail: str) -> LastingFault:
        return LastingFault(spell(statuses) + detail, _response(statuses[0], headers))

    yield LastingFault("connect (refused)", Failure(Fault.CONNECT))
    yield LastingFault("connect (timed out)", Failure(Fault.CONNECT), hangs=True)
    yield LastingFault("reset", Failure(Fault.RESET))
    yield LastingFault("timeout", Failure(Fault.TIMEOUT), hangs=True)
    yield LastingFault("invalid", Failure(Fault.INVALID))
    transient: list[Status] = []
    for rule, statuses in treatments(policy, {}, of_call):
        yield answer(statuses, {}, "")
        transient += statuses if rule.action != "cancel" else []
    if transient:
        name, wait = (grpc.PUSHBACK, ASKED_WAIT * 1000) if of_call else ("Retry-After", ASKED_WAIT)
        asking = 429 if 429 in transient else transient[-1 if of_call else 0]
        yield answer([asking], {name: str(wait)}, f" with {name}: {wait}")
    for index, listed in enumerate(policy.rules.listed):
        headers = {name: str(value) for name, value in listed.headers}
        if headers.get(grpc.PUSHBACK) == "*":
            headers[grpc.PUSHBACK] = "0"  # what is no number would forbid the retry
        part = "body" if written.listed[index].reads_body else "headers"
        detail = f" with the {part} of rules[{index}]"
        if listed.wait_header:
            headers[_WAIT], detail = str(ASKED_WAIT), f"{detail}, asking for {ASKED_WAIT}s"
        for rule, statuses in treatments(policy, headers, of_call) if headers else ():
            if rule is listed:
                yield answer(statuses, headers, detail)


def treatments(
    policy: Policy, headers: dict[str, str], of_call: bool
) -> Iterable[tuple[Rule, list[Status]]]:
    """Statuses that fare alike: they meet one rule, and the breaker counts all of them or none."""
    groups: dict[tuple[int, bool], tuple[Rule, list[Status]]] = {}
    counted = policy.breaker.statuses if policy.breaker else None
    for status in GrpcStatus if of_call else range(200, 600):
        if rule := policy.rules.classify(response := _response(status, headers)):
            meant = response.effective_status()
            counts = meant >= 500 if counted is None else meant in counted
            groups.setdefault((id(rule), counts), (rule, []))[1].append(status)
    return groups.values()


def _response(status: Status, headers: dict[str, str]) -> Response:
    if isinstance(status, int):
        return Response.of(status, headers)
    response = Response.of(200, headers | {"grpc-status": str(status.number)})
    response.grpc_status = status
    return response


def spell(statuses: Collection[Status]) -> str:
    """Those of gRPC by name, and then those of HTTP in ranges."""
    names = [each for each in statuses if isinstance(each, str)]
    numbers = sorted(each for each in statuses if isinstance(each, int))
    runs = groupby(enumerate(numbers), key=lambda each: each[1] - each[0])
    spans = ([status for _, status in run] for _, run in runs)
    return ", ".join([*names, *map(spell_statuses, spans)])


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
    slow, quick = follow(0, True) if route.fallback else shown, follow(1 - 1e-9, True)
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
