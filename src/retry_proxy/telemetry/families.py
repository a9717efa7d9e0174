"""The metrics of a route: each is a function of the same name that reads its series.

A feature adds its own with `family` or `layer_counter`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from retry_proxy.http.outcome import Cause, Fault, GrpcStatus, Kind, Reason
from retry_proxy.protection.breaker import State
from retry_proxy.protection.health import Health
from retry_proxy.retry.route import Route
from retry_proxy.telemetry.recorder import REASON, STATUS, VIA, Recorder
from retry_proxy.telemetry.timings import Histogram

Rows = Iterator[tuple[tuple[str, ...], float | Histogram]]
Type = Literal["counter", "gauge", "histogram"]

# increase() misses a counter's first burst unless the series already stood at zero.
_VIAS = ("first", "retry", "hedge", "resume", "hold")
_CAUSES = (Cause.BACKOFF, Cause.HOLD, Cause.PAUSE, Cause.THROTTLE)
_UNROUTED = (Reason.NO_ROUTE, Reason.BAD_REQUEST, Reason.CLIENT_TIMEOUT, Reason.OVERLOADED)
_ROUTED = tuple(reason for reason in Reason if reason is not Reason.NO_ROUTE)
_USUAL_CODES = (200, 499, 502, 503, 504)
_USUAL_RESULTS = (
    ("ok", 200),
    ("status", 503),
    *((fault, 0) for fault in (Fault.CONNECT, Fault.RESET, Fault.TIMEOUT)),
)


@dataclass(frozen=True, slots=True)
class Family:
    """A metric with a `route` label, and how to read one route's series of it."""

    name: str
    type: Type
    labels: tuple[str, ...]  # after `route`
    help: str
    rows: Callable[[Recorder, Any], Rows]
    counts_unmatched: bool  # if so, `rows` is also called with no route


FAMILIES: list[Family] = []


def family(type: Type, *labels: str, help: str, unmatched: bool = False) -> Callable[[Any], None]:
    return lambda rows: FAMILIES.append(Family(rows.__name__, type, labels, help, rows, unmatched))


def layer_counter(name: str, label: str, help: str) -> str:
    """Add a counter for `Events.count`. A route shows the series that its `Route.series` has."""

    def rows(counts: Recorder, route: Route) -> Rows:
        return (((each,), counts.counters[name, each]) for each in route.series.get(name, ()))

    FAMILIES.append(Family(name, "counter", (label,), help, rows, False))
    return name


@family("counter", "url", "kind", "result", "code", help="Attempts sent, counted when they end.")
def attempts_total(counts: Recorder, route: Route) -> Rows:
    urls = {each.health.label for each in route.endpoints}
    own = [each.health.label for each in route.admission.endpoints]
    usual = product(own, (Kind.FIRST, Kind.RETRY), _USUAL_RESULTS)
    zeros = {(url, kind, *result): 0 for url, kind, result in usual}
    for (url, kind, result, status), count in (
        zeros | counts.attempts.count_by(slice(None))
    ).items():
        if url in urls:
            yield (url, kind, result, str(status or "")), count


@family("counter", "via", help="Successful requests, by what they owe that to.", unmatched=True)
def successes_total(counts: Recorder, route: Route | None) -> Rows:
    vias = (*_VIAS, *route.series.get("successes_total", ())) if route else _VIAS[:1]
    successes = counts.requests.count_by(VIA)
    return (((via,), successes[via]) for via in vias)


@family("counter", "reason", help="All other requests, by why the proxy stopped.", unmatched=True)
def final_failures_total(counts: Recorder, route: Route | None) -> Rows:
    failures = dict.fromkeys(_ROUTED if route else _UNROUTED, 0) | counts.requests.count_by(REASON)
    return (((reason,), count) for reason, count in failures.items() if reason)


@family("counter", "code", help="Requests by status; 499 if the client left.", unmatched=True)
def requests_total(counts: Recorder, route: Route | None) -> Rows:
    codes = dict.fromkeys(_USUAL_CODES if route else (400, 404), 0) | counts.requests.count_by(
        STATUS
    )
    return (((str(code),), count) for code, count in codes.items())


@family("counter", "grpc_status", help="gRPC calls by the status that they got.", unmatched=True)
def grpc_requests_total(counts: Recorder, _: Route | None) -> Rows:
    if counts.grpc_requests:
        yield from (((status,), counts.grpc_requests.get(status, 0)) for status in GrpcStatus)


@family("histogram", help="From a request's head to its response's head.", unmatched=True)
def request_duration_seconds(counts: Recorder, _: Route | None) -> Rows:
    yield (), counts.requests.histogram()


@family("histogram", help="From the start of an attempt to its response's head or its failure.")
def attempt_duration_seconds(counts: Recorder, _: Route) -> Rows:
    yield (), counts.attempts.histogram()


@family("gauge", help="Requests begun and not finished.")
def requests_in_flight(counts: Recorder, _: Route) -> Rows:
    yield (), len(counts.in_flight)


@family("gauge", help="Retries that the budget would allow now.")
def budget_tokens(_: Recorder, route: Route) -> Rows:
    if route.admission.budget:
        yield (), route.admission.budget.tokens(route.clock.now())


@family("gauge", "cause", help="Requests waiting for an attempt.")
def requests_waiting(counts: Recorder, route: Route) -> Rows:
    causes = (*_CAUSES, *route.series.get("requests_waiting", ()))
    return (((cause,), counts.waiting[Cause(cause)]) for cause in causes)


@family("histogram", "cause", help="Finished waits.")
def wait_duration_seconds(counts: Recorder, _: Route) -> Rows:
    return (((cause,), histogram) for cause, histogram in counts.waits.totals().items())


@family("gauge", "url", "state", help="1 for the state that a URL's breaker is in, else 0.")
def breaker_state(_: Recorder, route: Route) -> Rows:
    return (((each.label, state), state is each.state) for each, state in _breakers(route))


@family("counter", "url", "state", help="Changes of a breaker, by the state entered.")
def breaker_transitions_total(counts: Recorder, route: Route) -> Rows:
    for health, state in _breakers(route):
        yield (health.label, state), counts.transitions.get((health.label, state), 0)


@family("gauge", "url", "state", help="A URL's addresses, by the state of their breakers.")
def endpoints(_: Recorder, route: Route) -> Rows:
    for health, state in product((each.health for each in route.endpoints), State):
        yield (health.label, state), health.states[state]


def _breakers(route: Route) -> Iterator[tuple[Health, State]]:
    return product((each.health for each in route.endpoints if each.health.breaker), State)
