"""The metrics, and their page. A route's lines are written here: prometheus-client is slow at that.

Each metric of a route is a function of the same name, which reads its series. A feature adds its
own with `family` or `layer_counter`.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from functools import lru_cache
from itertools import accumulate, product
from typing import Any, Literal, NamedTuple

from prometheus_client import PLATFORM_COLLECTOR, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from retry_proxy import __version__
from retry_proxy.http.outcome import Cause, Fault, GrpcStatus, Kind, Reason
from retry_proxy.http.replay import Quotas
from retry_proxy.protection.breaker import State
from retry_proxy.protection.health import Health
from retry_proxy.retry.route import Route
from retry_proxy.store.store import Store
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.recorder import REASON, STATUS, VIA, Recorder
from retry_proxy.telemetry.timings import BUCKETS, Histogram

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

PREFIX = "retry_proxy_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
ROUTES_AT_ONCE = 25  # bounds both the time that a scrape holds the loop, and its memory

_BOUNDS = (*map(str, BUCKETS), "+Inf")


class Family(NamedTuple):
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
    attempts = zeros | counts.attempts.count_by(slice(None))
    for (url, kind, result, status), count in attempts.items():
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
    codes = dict.fromkeys(_USUAL_CODES if route else (400, 404), 0)
    codes |= counts.requests.count_by(STATUS)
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
    return product((each.health for each in route.endpoints if each.health.settings.breaker), State)


class Metrics:
    """The counts of the whole process, which outlive reloads, and the routes that are in force."""

    def __init__(self, log: Log, access_log: bool, unmatched: str) -> None:
        self.unmatched = Recorder(unmatched, log, access_log)
        self.routes: dict[str, tuple[Recorder, Route]] = {}
        self.quotas = Quotas(disk_failed=lambda why: log.event("error", "replay_failed", error=why))
        self.store: Store | None = None
        self.last_reload_successful = True
        self.config_hash = ""
        self._reloads = {"success": 0, "failure": 0}
        self._log = log
        self._access_log = access_log

    def recorder(self, route: str) -> Recorder:
        """The route's recorder so far, or a new one."""
        known = self.routes.get(route)
        return known[0] if known else Recorder(route, self._log, self._access_log)

    def reloaded(self, successful: bool) -> None:
        self.last_reload_successful = successful
        self._reloads["success" if successful else "failure"] += 1

    async def page(self) -> AsyncIterator[bytes]:
        routed = list(self.routes.values())
        for family in list(FAMILIES):
            routes = [*routed, (self.unmatched, None)] if family.counts_unmatched else routed
            name = PREFIX + family.name
            heading = f"# HELP {name} {family.help}\n# TYPE {name} {family.type}\n"
            for at in range(0, len(routes), ROUTES_AT_ONCE):
                some = routes[at : at + ROUTES_AT_ONCE]
                if text := "".join(line for each in some for line in _lines(name, family, *each)):
                    yield (heading + text).encode()
                    heading = ""
                await asyncio.sleep(0)
        yield b"".join(map(generate_latest, (self, PROCESS_COLLECTOR, PLATFORM_COLLECTOR)))

    def collect(self) -> Iterator[Metric]:
        """The metrics that belong to no route."""
        used = {"memory": self.quotas.memory.used, "disk": self.quotas.disk.used}
        yield _by("store", Gauge, "replay_bytes", "Copies of request bodies now kept.", used)
        yield _by("result", Counter, "config_reloads", "Reloads of the policy file.", self._reloads)
        yield _by("version", Gauge, "build_info", "Always 1.", {__version__: 1})
        help = "Always 1. The hash names the policy file in force."
        yield _by("hash", Gauge, "config_info", help, {self.config_hash: 1})
        help = "0 while the proxy serves an older file than the one on disk."
        yield Gauge(f"{PREFIX}config_last_reload_successful", help, self.last_reload_successful)
        if (store := self.store) is None:
            return
        yield Gauge(f"{PREFIX}store_up", "1 while the store replies.", store.up)
        help = "Proxies that use the store, as last known."
        yield Gauge(f"{PREFIX}fleet_members", help, store.members)
        help = "Keys that the store has evicted since this proxy started."
        yield Counter(f"{PREFIX}store_evictions", help, store.evictions)
        labels, names = ["operation", "result"], sorted({name for name, _ in store.operations})
        operations = Counter(f"{PREFIX}store_operations", "Calls to the store.", labels=labels)
        for values in product(names, ("ok", "error", "timeout")):
            operations.add_metric(values, store.operations[values])
        yield operations


def _lines(name: str, family: Family, recorder: Recorder, route: Route | None) -> Iterator[str]:
    for values, value in family.rows(recorder, route):
        labels = ",".join(map(_label, ("route", *family.labels), (recorder.route, *values)))
        if isinstance(value, list):
            for bound, count in zip(_BOUNDS, accumulate(value), strict=False):
                yield f'{name}_bucket{{{labels},le="{bound}"}} {count}\n'
            yield f"{name}_count{{{labels}}} {count}\n{name}_sum{{{labels}}} {value[-1]}\n"
        else:
            yield f"{name}{{{labels}}} {value + 0}\n"  # a bool becomes a number


@lru_cache(maxsize=1024)
def _label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'


def _by(
    label: str, kind: type[Counter | Gauge], name: str, help: str, numbers: dict[str, int]
) -> Metric:
    metric = kind(PREFIX + name, help, labels=[label])
    for value, number in numbers.items():
        metric.add_metric([value], number)
    return metric
