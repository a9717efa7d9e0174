"""The metrics page. Its numbers are copied on the loop, and written out in a thread."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import accumulate, product

from prometheus_client import PLATFORM_COLLECTOR, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from retry_proxy import __version__
from retry_proxy.http.replay import Quotas
from retry_proxy.retry.route import Route
from retry_proxy.store.store import Store
from retry_proxy.telemetry.families import FAMILIES, Family
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.recorder import BUCKETS, Histogram, Recorder

PREFIX = "retry_proxy_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
ROUTES_AT_ONCE = 100  # bounds both the time that a scrape holds the loop, and its memory

_BOUNDS = (*map(str, BUCKETS), "+Inf")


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
            heading = 0  # the lines to leave out: HELP and TYPE stand only once
            for at in range(0, len(routes), ROUTES_AT_ONCE):
                rows = [
                    ((recorder.route, *labels), _copy(value))
                    for recorder, route in routes[at : at + ROUTES_AT_ONCE]
                    for labels, value in family.rows(recorder, route)
                ]
                if rows:
                    text = await asyncio.to_thread(generate_latest, _Snapshot(family, rows))
                    yield text.split(b"\n", heading)[-1]
                    heading = 2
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


@dataclass(frozen=True, slots=True)
class _Snapshot:
    """A collector of series that no longer change, so that another thread can read them."""

    family: Family
    rows: list[tuple[tuple[str, ...], float | tuple[list[int], float]]]

    def collect(self) -> Iterator[Metric]:
        family = self.family
        kind = {"counter": Counter, "gauge": Gauge, "histogram": HistogramMetricFamily}[family.type]
        metric = kind(PREFIX + family.name, family.help, labels=("route", *family.labels))
        for labels, value in self.rows:
            if isinstance(value, tuple):
                buckets = list(zip(_BOUNDS, accumulate(value[0]), strict=True))
                metric.add_metric(labels, buckets, value[1])
            else:
                metric.add_metric(labels, value)
        yield metric


def _copy(value: float | Histogram) -> float | tuple[list[int], float]:
    return value.read() if isinstance(value, Histogram) else value


def _by(
    label: str, kind: type[Counter | Gauge], name: str, help: str, numbers: dict[str, int]
) -> Metric:
    metric = kind(PREFIX + name, help, labels=[label])
    for value, number in numbers.items():
        metric.add_metric([value], number)
    return metric
