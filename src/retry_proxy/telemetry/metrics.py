"""The metrics page. The routes' lines are written here, since prometheus-client is slow at that."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from functools import lru_cache
from itertools import accumulate, product

from prometheus_client import PLATFORM_COLLECTOR, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from retry_proxy import __version__
from retry_proxy.http.replay import Quotas
from retry_proxy.retry.route import Route
from retry_proxy.store.store import Store
from retry_proxy.telemetry.families import FAMILIES, Family
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.recorder import Recorder
from retry_proxy.telemetry.timings import BUCKETS

PREFIX = "retry_proxy_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
ROUTES_AT_ONCE = 25  # bounds both the time that a scrape holds the loop, and its memory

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
