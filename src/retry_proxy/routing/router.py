"""One configuration brought to life: its routes, joined to their pools and counters."""

import asyncio
from typing import TYPE_CHECKING

from retry_proxy.net.dialer import Dialer
from retry_proxy.net.timer import Clock
from retry_proxy.retry.route import Route
from retry_proxy.routing.builder import RouteBuilder, TransportLayer
from retry_proxy.routing.table import RouteTable
from retry_proxy.store.store import Store
from retry_proxy.telemetry.metrics import Metrics
from retry_proxy.telemetry.recorder import Recorder
from retry_proxy.upstream.pool import Pool

if TYPE_CHECKING:
    from retry_proxy.features.dedupe.sqlite_records import SqliteRecords
    from retry_proxy.features.fleet.fleet import Fleet


class Router:
    """The routes of one file. Making one changes nothing; it must `take_over` before it serves."""

    def __init__(
        self,
        table: RouteTable,
        clock: Clock,
        dialer: Dialer,
        metrics: Metrics,
        previous: "Router | None",
        layer: TransportLayer | None = None,
    ) -> None:
        self.table = table
        self.routes: list[tuple[Route, Recorder]] = []  # in the order of the table
        self._dialer = dialer
        self._metrics = metrics

        self._previous_store: Store | None = previous.store if previous else None
        self.store: Store | None = None
        self.fleet: Fleet | None = None
        if table.store is not None:
            from retry_proxy.features.fleet import fleet

            self.store = self._previous_store or Store(table.store)
            self.fleet = (previous and previous.fleet) or fleet.Fleet(self.store)
        builder = previous._builder if previous else None
        self._builder: RouteBuilder = RouteBuilder(
            clock,
            lambda to, url: Pool(url, to.pool, dialer),
            metrics.quotas,
            builder,
            self.fleet,
            layer,
            dialer.names,
        )
        self.background = self._builder.background
        for config in table.routes:
            recorder = metrics.recorder(config.name)
            self.routes.append((self._builder.build(config, recorder), recorder))

    def take_over(self, records: "SqliteRecords | None") -> None:
        """Keep whatever state of the previous router still applies, and close the rest."""
        metrics, limits = self._metrics, self.table.limits
        self._take_over_store()
        self._builder.finish()
        self._dialer.idle.last_resort = self.routes[0][0].admission.live.waiters.time_out_oldest
        metrics.store = self.store
        metrics.routes = {recorder.route: (recorder, route) for route, recorder in self.routes}
        metrics.quotas.memory.limit = limits.replay_memory
        metrics.quotas.disk.limit = limits.replay_disk
        metrics.quotas.last_good.limit = limits.last_good_memory
        if (claims := self._builder.claims) is not None:
            claims.configure(self.store, records, limits)

    async def close(self) -> None:
        """Start no more probes, and keep no connections. The loop can then be closed."""
        if (claims := self._builder.claims) is not None:
            await claims.close()
        self._builder.close()
        if self.store is not None:
            await self.store.close()

    def _take_over_store(self) -> None:
        previous, self._previous_store = self._previous_store, None
        if previous is not None and self.table.store is not None:
            previous.configure(self.table.store)
        elif previous is not None:
            self._leaving = asyncio.create_task(previous.close())
        elif self.store is not None:
            self.store.start()
