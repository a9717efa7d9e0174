"""One configuration brought to life: its routes, composed from their layers, with their state.

A feature is imported when a route first asks for it, so one that is off takes no memory.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, TypeVar

from retry_proxy.config.compiled import RouteConfig, Upstream
from retry_proxy.http.outcome import Kind
from retry_proxy.http.replay import Quotas
from retry_proxy.http.transport import Transport
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.names import Name
from retry_proxy.net.timer import Clock
from retry_proxy.net.url import Url, ip_address
from retry_proxy.protection.admission import Admission
from retry_proxy.protection.balancer import LoadBalancer
from retry_proxy.protection.budget import Budget
from retry_proxy.protection.endpoint import Endpoint, Entry
from retry_proxy.protection.events import Events
from retry_proxy.protection.health import BY_NAME, Health, HealthSettings
from retry_proxy.protection.live import Live, Waiters
from retry_proxy.protection.pause import Pauses
from retry_proxy.protection.throttle import ThrottleQueue
from retry_proxy.retry.hedge import Hedge
from retry_proxy.retry.loop import RetryLoop
from retry_proxy.retry.policy import Policy
from retry_proxy.retry.route import Route, Serve, reading_requests
from retry_proxy.routing.table import RouteTable
from retry_proxy.store.store import Store
from retry_proxy.telemetry.metrics import Metrics
from retry_proxy.telemetry.recorder import Recorder
from retry_proxy.upstream.pool import Pool

if TYPE_CHECKING:
    from retry_proxy.features.dedupe.claims import Claims
    from retry_proxy.features.dedupe.sqlite_records import SqliteRecords
    from retry_proxy.features.fleet.fleet import Fleet

T = TypeVar("T")
TransportLayer = Callable[[Transport, Entry], Transport]


class RouteBuilder:
    """Builds the routes of one configuration, with the state that the one before it left.

    That state is still serving, and is not changed until `finish`. So a builder that fails can
    simply be dropped.
    """

    def __init__(
        self,
        clock: Clock,
        transport_for: Callable[[Upstream, Url], Transport],
        quotas: Quotas | None = None,
        previous: "RouteBuilder | None" = None,
        fleet: "Fleet | None" = None,
        layer: TransportLayer | None = None,
        names: Callable[[str, int], Name] | None = None,
    ) -> None:
        self._clock = clock
        self._transport_for = transport_for
        self._quotas = quotas or Quotas()
        self._fleet = fleet  # without one, as in `simulate`, what is shared is this proxy's alone
        self._layer = layer
        self._names = names  # the resolver; without one, a URL is a single replica
        self._inherited = previous._state if previous else {}
        self._state: dict[Hashable, Any] = {}
        self._changes: list[Callable[[], None]] = []
        # Both last for as long as the process: the requests that go on without their clients, and
        # dedupe's records, which a later file may want again.
        self.background: set[asyncio.Task[None]] = previous.background if previous else set()
        self.claims: Claims | None = previous.claims if previous else None

    def build(self, config: RouteConfig, events: Events) -> Route:
        """Compose the layers that the file asks for. `events` hears of the route's breakers."""
        name, policy = config.name, config.policy
        labels: Counter[str] = Counter()
        live = self._keep((name, Live), Live, self._keep(Waiters, Waiters, self._clock.now))
        most = max([policy.max_attempts, *(rule.max_attempts for rule in policy.rules.listed)])
        limits = most, policy.timeouts.attempt, config.retries_off, config.forced
        self._adopt(partial(live.configure, *limits))
        own, *others = admissions = [
            self._admission((name, index), config, upstream, events, labels, live)
            for index, upstream in enumerate(config.upstreams())
        ]
        self._adopt(partial(live.add_urls, [each.health for each in own.endpoints]))
        endpoints = tuple(each for admission in admissions for each in admission.endpoints)
        hedge = self._keep((name, policy.hedge), Hedge, policy.hedge) if policy.hedge else None

        serve: Serve = RetryLoop(own, hedge).serve
        series: dict[str, Sequence[str]] = {}
        if config.inject:
            from retry_proxy.features.inject.transport import Injector

            series |= Injector.series
        if config.fallback is not None:
            from retry_proxy.features.fallback.last_good import LastGoodCache
            from retry_proxy.features.fallback.layer import Fallbacks

            other = RetryLoop(others[0], kind=Kind.FALLBACK).serve if others else None
            cache = partial(self._keep, LastGoodCache, LastGoodCache, self._quotas.responses)
            fallbacks = Fallbacks(serve, config, other, cache)
            serve, series = fallbacks.serve, series | fallbacks.series
        if config.dedupe is not None:
            from retry_proxy.features.dedupe.claims import Claims
            from retry_proxy.features.dedupe.layer import Dedupe

            self.claims = self.claims or Claims(self._clock, self.background)
            dedupe = Dedupe(serve, config, self.claims, own, endpoints)
            serve, series = dedupe.serve, series | dedupe.series
        if policy.safe_when or policy.pause_json:
            serve = reading_requests(serve)
        return Route(config, self._clock, self._quotas, serve, own, endpoints, series)

    def finish(self) -> None:
        """Give the inherited state its new settings, and close what was not taken over."""
        for change in self._changes:
            change()
        _close(state for key, state in self._inherited.items() if key not in self._state)
        self._inherited, self._changes = {}, []

    def close(self) -> None:
        _close(self._state.values())

    def _admission(
        self,
        owner: tuple[str, int],
        config: RouteConfig,
        upstream: Upstream,
        events: Events,
        labels: Counter[str],
        live: Live,
    ) -> Admission:
        clock, policy, endpoints = self._clock, config.policy, []
        layers = [self._layer] if self._layer else []
        if config.inject and upstream is config.upstream:
            from retry_proxy.features.inject.transport import Injector

            layers.insert(0, lambda real, _: Injector(real, config.inject, clock, events))
        for entry in upstream.entries:
            health = self._keep((owner, entry.url, entry.name), Health, clock, events)
            endpoints.append(Endpoint(entry, health, upstream.entries))
            key = upstream.name, entry.url, entry.url.proxy, upstream.pool, upstream.addresses
            pools = self._keep(key, Pools, partial(self._transport_for, upstream), entry.url)
            settings = HealthSettings(
                breaker=policy.breaker,
                probe=partial(endpoints[-1].probe, upstream.probe_path, clock, policy.timeouts),
                has_probe_path=upstream.probe_path is not None,
                probe_every=upstream.probe_every,
                has_siblings=len(upstream.entries) > 1,
                name=self._name(upstream, entry.url),
                even_if_public=upstream.addresses == "each",
                transport_to=partial(pools.transport_to, entry, layers),
                drain=pools.drain,
            )
            self._adopt(partial(health.configure, _label(entry, labels), settings))
        budget = None
        if policy.budget is not None:
            budget = self._keep((owner, policy.budget.window), Budget, policy.budget)
            self._adopt(partial(setattr, budget, "settings", policy.budget))
        pauses, throttle = self._pauses(owner, policy), self._throttle(owner, upstream)
        balancer = LoadBalancer(tuple(endpoints), upstream.balance)
        return Admission(clock, balancer, budget, pauses, throttle, live)

    def _name(self, upstream: Upstream, url: Url) -> Name | None:
        is_single = (
            upstream.addresses == "first" or url.is_local or url.proxy or ip_address(url.host)
        )
        return None if is_single or self._names is None else self._names(url.host, url.port)

    def _pauses(self, owner: tuple[str, int], policy: Policy) -> Pauses | None:
        if (settings := policy.pause) is None:
            return None
        if (fleet := self._fleet) is None or not settings.shared:
            return self._keep((owner, settings), Pauses, self._clock, settings)
        from retry_proxy.features.fleet.fleet import SharedPauses

        parts = settings, fleet, owner
        pauses = self._keep(parts, SharedPauses, self._clock, *parts)
        self._changes.append(partial(fleet.follow, owner, pauses))
        return pauses

    def _throttle(self, owner: tuple[str, int], upstream: Upstream) -> ThrottleQueue | None:
        if (settings := upstream.throttle) is None:
            return None
        if self._fleet is None or not settings.shared:
            key = upstream.name or owner, ThrottleQueue
            throttle = self._keep(key, ThrottleQueue, self._clock, settings)
        else:
            from retry_proxy.features.fleet.fleet import SharedThrottleQueue

            parts = self._fleet.store, upstream.name
            throttle = self._keep(parts, SharedThrottleQueue, self._clock, settings, *parts)
        self._adopt(partial(throttle.configure, settings))
        return throttle

    def _adopt(self, change: Callable[[], None]) -> None:
        """Change some kept state: at once, unless the previous configuration may be using it."""
        if self._inherited:
            self._changes.append(change)
        else:
            change()

    def _keep(self, key: Hashable, make: Callable[..., T], *arguments: object) -> T:
        """The state under this key: that of the previous configuration, or else a new one."""
        if key not in self._state:
            self._state[key] = self._inherited.get(key) or make(*arguments)
        state: T = self._state[key]
        return state


class Pools:
    """The transports to the addresses of one URL. All routes share them."""

    def __init__(self, make: Callable[[Url], Transport], url: Url) -> None:
        self._make, self._url = make, url
        self._pools = {BY_NAME: make(url)}

    def transport_to(self, entry: Entry, layers: list[TransportLayer], address: str) -> Transport:
        if address not in self._pools:
            self._pools[address] = self._make(replace(self._url, at=address))
        return reduce(lambda inner, layer: layer(inner, entry), layers, self._pools[address])

    def drain(self, address: str) -> None:
        _close([self._pools.pop(address, None)])

    def close(self) -> None:
        _close(self._pools.values())


def _close(states: Iterable[Any]) -> None:
    for state in states:
        if hasattr(state, "close"):
            state.close()


def _label(entry: Entry, used: Counter[str]) -> str:
    """It leaves out the base path, which may hold a token, and is numbered instead."""
    label = entry.url.origin + (f"#{entry.name}" if entry.name else "")
    used[label] += 1
    return label + (f"#{used[label]}" if used[label] > 1 else "")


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
        metrics.quotas.responses.limit = limits.last_good_memory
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
