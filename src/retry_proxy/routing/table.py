"""Compiles a checked configuration into the table that finds a request's route."""

import hashlib
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import unquote
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from retry_proxy.config.combine import Config, place
from retry_proxy.config.compiled import (
    Fallback,
    RouteConfig,
    Upstream,
    compile_policy,
    header_tests,
)
from retry_proxy.config.problems import ConfigError, KeyPath, Problem
from retry_proxy.config.schema import LimitsSection, MatchSection, RouteSection
from retry_proxy.config.upstream_schema import (
    EntrySection,
    RequestHeadersSection,
    TlsSection,
    UpstreamSection,
    plain_upstream,
)
from retry_proxy.http import paths
from retry_proxy.http.forwarding import Edits, Forwarding, Withheld
from retry_proxy.http.matching import Match
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.http.transport import PoolSettings
from retry_proxy.net.listener import Address
from retry_proxy.net.tls import Tls, make_context
from retry_proxy.net.url import Url, parse_proxy
from retry_proxy.protection.endpoint import Entry
from retry_proxy.protection.throttle import ThrottleSettings
from retry_proxy.retry.policy import Policy, WireSettings
from retry_proxy.routing.matcher import Matcher
from retry_proxy.store.client import StoreSettings

MOST_LISTENERS = 100

_HONORS_KEYS = (
    "dedupe is for an upstream that ignores keys, but retry.idempotency_key says "
    "that this one honors them, so a request could run twice; turn one of them off"
)
_NEEDS_PREFIX = (
    "with dedupe, two services on one store would answer each other's requests; add prefix, "
    "with a name that is this service's own (prefix: retry-proxy keeps existing records)"
)

# Given an upstream's URLs, the route's edits and its own: the edits in order, and what is withheld.
Arrange = Callable[[tuple[Url, ...], Edits, Edits], tuple[list[Edits], Withheld | None]]


@dataclass(frozen=True, slots=True)
class RouteTable:
    """One file, compiled. It holds no state, so `check` and `explain` use it too."""

    config: Config
    routes: tuple[RouteConfig, ...]
    matcher: Matcher
    guards_dots: bool  # whether `..` could lead a request out of what its route allows
    limits: LimitsSection
    store: StoreSettings | None
    listeners: dict[Address, str]  # those of routes, and where each is written

    def find(self, request: Request) -> int:
        """The position of the request's route. Raises Abort if it has none, or may have none."""
        if request.method == "CONNECT":
            raise Abort(Reason.BAD_REQUEST, "CONNECT is not supported", 405)
        if "#" in request.target:  # some servers end the path there and some do not; RFC 9112, 3.2
            raise Abort(Reason.BAD_REQUEST, "the target has a #, which must be written %23")
        if self.matcher.first_takes_all and not (
            self.guards_dots or request.absolute or request.listener
        ):
            return 0
        path = paths.decoded_path(request.target)
        if self.guards_dots and paths.has_dot_segment(path):
            raise Abort(Reason.BAD_REQUEST, "the path has a . or .. segment")
        index = self.matcher.find(request, path)
        if index is None:
            raise Abort(Reason.NO_ROUTE)
        return index


def compile_table(config: Config, *main: Address) -> RouteTable:
    """`main` is where the routes without a listener of their own are served, if that is known.

    Raises ConfigError. Touches no event loop, so a reload can run it in a thread.
    """
    compiler = _Compiler(config, main)
    routes = tuple(compiler.route(*each) for each in enumerate(config.file.routes))
    store = compiler.store(routes)
    if compiler.problems:
        raise ConfigError(compiler.problems)
    urls = (url for route in routes for upstream in route.upstreams() for url in upstream.urls)
    guards_dots = any(route.match.reads_path for route in routes) or any(url.base for url in urls)
    matcher = Matcher([route.match for route in routes])
    limits = config.file.limits
    return RouteTable(config, routes, matcher, guards_dots, limits, store, compiler.listeners)


class _Compiler:
    """Compiles the routes of one file, and gathers all that is wrong with them."""

    def __init__(self, config: Config, main: Sequence[Address]) -> None:
        self.problems: list[Problem] = []
        self._config = config
        self._main = main
        self.listeners: dict[Address, str] = {}
        for index, route in enumerate(config.file.routes):
            if route.listen is not None and route.listen not in self.listeners:
                self._add_listener(route.listen, ("routes", index, "listen"))
        self._proxies = getproxies_environment()
        self._has_many_upstreams = len({route.upstream for route in config.file.routes}) > 1
        self._policies: dict[int, Policy] = {}

    def route(self, index: int, section: RouteSection) -> RouteConfig:
        policy, path = self._policy(index), ("routes", index, "upstream")
        entry = self._config.entries.get(index)
        upstream = self._upstream(section, section.upstream, path)
        return RouteConfig(
            name=section.name,
            match=_match(section.match, entry, section.listen),
            policy=policy,
            dedupe=self._config.policies[index].dedupe,
            upstream=upstream,
            fallback=self._fallback(index, section, upstream, policy),
            stripped=section.stripped,
            wire=WireSettings(
                forwards_expect=section.expect == "forward",
                half_close=section.half_close,
                rewrite_urls=section.rewrite_urls,
                rewrite_cookies=self._rewrites_cookies(section),
            ),
            inject=tuple(
                (each, _match(each.match, entry, section.listen) if each.match else None)
                for each in section.inject
            ),
        )

    def store(self, routes: tuple[RouteConfig, ...]) -> StoreSettings | None:
        file = self._config.file
        if (store := file.store) is not None:
            if not store.given("prefix") and any(route.dedupe for route in routes):
                self._refuse(("store",), _NEEDS_PREFIX)
            url, password = store.url[0], store.password or None
            tls = self._tls(store.tls, ("store",)) if url.scheme == "rediss" else None
            return StoreSettings(
                url, password, store.prefix, store.timeout, store.cluster, tls, store.url[1:]
            )
        message = "there is no store to share this in; add store, or remove shared"
        for name, upstream in file.upstreams.items():
            if upstream.throttle and upstream.throttle.shared:
                self._refuse(("upstreams", name, "throttle", "shared"), message)
        for index, route in enumerate(routes):
            if route.policy.pause and route.policy.pause.shared:
                path = place(self._config.layers[index], ("pause", "shared"))
                self._refuse(path or (), message)
        return None

    def _add_listener(self, address: Address, path: KeyPath) -> None:
        if address.port == 0:
            self._refuse(path, "no client could know where this is; choose a port")
        elif any(map(address.overlaps, self._main)):
            self._refuse(path, "--listen has this port; choose another, or remove this")
        elif any(map(address.overlaps, self.listeners)):
            self._refuse(path, "an earlier route has this port on another host; write them alike")
        elif len(self.listeners) == MOST_LISTENERS:
            self._refuse(path, f"there are more than {MOST_LISTENERS} listeners; use fewer")
        else:
            self.listeners[address] = str(self._config.problem(path, ""))

    def _is_this_proxy(self, url: Url) -> bool:
        """What can be told without DNS. The dialer catches the rest."""
        own = (*self._main, *self.listeners)
        return url.scheme != "unix" and any(each.is_reached_at(url.host, url.port) for each in own)

    def _rewrites_cookies(self, route: RouteSection) -> bool:
        """A client has one cookie jar for all routes, so only a path keeps services apart."""
        if route.rewrite_cookies != "auto":
            return route.rewrite_cookies
        return route.rewrite_urls and bool(route.stripped) and self._has_many_upstreams

    def _fallback(
        self, index: int, route: RouteSection, primary: Upstream, policy: Policy
    ) -> Fallback | None:
        if (section := route.fallback) is None:
            return None
        from retry_proxy.features.fallback.settings import compile_fallback, edits_for

        other, path = None, ("routes", index, "fallback", "upstream")
        if section.upstream is not None:
            edits = partial(edits_for, section, primary, policy.identity)
            other = self._upstream(route, section.upstream, path, edits)
        return compile_fallback(section, primary, other, partial(self._refuse, path))

    def _policy(self, index: int) -> Policy:
        layers, merged = self._config.layers[index], self._config.policies[index]
        if (key := id(merged)) in self._policies:
            return self._policies[key]
        if merged.breaker and (unused := merged.breaker.unused()):
            self._refuse(("routes", index, "policy", "breaker"), unused)
        policy = self._policies[key] = compile_policy(merged)
        if merged.dedupe and policy.idempotency_key != "off":
            self._refuse(place(layers, ("dedupe",)) or (), _HONORS_KEYS)
        return policy

    def _upstream(
        self,
        route: RouteSection,
        choice: str | tuple[Url, ...],
        path: KeyPath,
        arrange: Arrange = lambda _, of_route, own: ([own, of_route], None),
    ) -> Upstream:
        """Unless they are arranged otherwise, the route's edits beat the upstream's."""
        if isinstance(choice, str):
            name, section, path = choice, self._config.file.upstreams[choice], ("upstreams", choice)
        else:
            name, section = "", plain_upstream().at(choice)
        urls = tuple(self._with_proxy(each.url, section, path) for each in section.urls)
        if any(self._is_this_proxy(url.proxy or url) for url in urls):
            message = "this is the proxy's own address; give the service's instead"
            self._refuse((*path, "urls") if name else path, message)
        of_route, of_upstream = _edits(route.request_headers), _edits(section.request_headers)
        edits, withheld = arrange(urls, of_route, of_upstream)
        pairs = zip(urls, section.urls, strict=True)
        entries = tuple(_entry(url, each, route, edits, withheld) for url, each in pairs)
        throttle, pool = _throttle(section), self._pool(section, path)
        # Weights that are written are followed, whatever the load.
        is_weighted = any(each.weight and each.given("weight") for each in section.urls)
        in_turn = is_weighted and section.balance != "failover"
        balance = "round_robin" if in_turn else section.balance
        path_probed, addresses, every = section.probe_path, section.addresses, section.probe_every
        return Upstream(name, entries, balance, path_probed, throttle, pool, addresses, every)

    def _with_proxy(self, url: Url, section: UpstreamSection, path: KeyPath) -> Url:
        """The URL, with the HTTP proxy that leads to it or a hint that one might."""
        proxy, variable = section.proxy, f"{url.scheme.upper()}_PROXY"
        if not isinstance(proxy, Url):
            text, address = self._proxies.get(url.scheme), f"{url.host}:{url.port}"
            if not text or url.is_local or proxy_bypass_environment(address, self._proxies):
                return url
            try:
                named = parse_proxy(text)
            except ValueError as error:
                if proxy:
                    self._refuse((*path, "proxy"), f"{variable} cannot be used; {error}")
                return url
            if self._is_this_proxy(named):  # the variable is meant for the application
                return url
            if proxy is None:
                hint = f" ({variable} is set; to use it, give the upstream proxy: auto)"
                return url if section.given("proxy") else replace(url, hint=hint)
            proxy = named
        hint = f" (through the HTTP proxy {proxy.address})"
        return url if url.scheme == "unix" else replace(url, proxy=proxy, hint=hint)

    def _pool(self, section: UpstreamSection, path: KeyPath) -> PoolSettings:
        tls, pool = None, section.pool
        if any(each.url.scheme == "https" for each in section.urls):
            tls = self._tls(section.tls, path)
        head_limit = self._config.file.limits.header_size
        return PoolSettings(
            pool.idle, pool.idle_unsafe, pool.max_age, head_limit, tls, section.protocol
        )

    def _tls(self, section: TlsSection, owner: KeyPath) -> Tls | None:
        """The store shares no context with an upstream, whose connections set their ALPN on it."""
        files = (section.ca_file, section.cert_file, section.key_file)
        try:
            contents = tuple(file and hashlib.sha256(file.read_bytes()).digest() for file in files)
            context = _context(*files, section.verify, (contents, owner == ("store",)))
            return Tls(context, section.server_name, section.require_close_notify)
        except OSError:
            self._refuse(
                (*owner, "tls"),
                "these files cannot be used; each must be PEM, and the key must be "
                "unencrypted and belong to the certificate",
            )
            return None

    def _refuse(self, path: KeyPath, message: str) -> None:
        self.problems.append(self._config.problem(path, message))


def _match(section: MatchSection, entry: RouteSection | None, listener: Address | None) -> Match:
    """The entry with `use` has the first say. What it strips is no part of the route's paths."""
    stripped = entry.stripped if entry else ""
    hosts = (entry and entry.match.hosts) or section.hosts
    within = None
    if entry and entry.given("match"):
        within = replace(_match(entry.match, None, listener), hosts=hosts)
    return Match(
        listener=listener,
        within=within,
        stripped=len(stripped),
        prefix=stripped + unquote(section.prefix or "").rstrip("/"),
        path=section.path and stripped + unquote(section.path),
        regex=section.regex,
        hosts=hosts,
        methods=frozenset(section.methods),
        headers=header_tests(section.headers),
        query=tuple(section.query.items()),
    )


def _entry(
    url: Url, entry: EntrySection, route: RouteSection, edits: list[Edits], hidden: Withheld | None
) -> Entry:
    own = _edits(entry.request_headers)
    forwarding = Forwarding(
        [*edits, own],
        None if route.preserve_host == "auto" else route.preserve_host,
        route.forwarded_headers,
        route.stripped,
        hidden,
        route.rewrite_urls,
        route.expect == "forward",
    )
    changes = dict.fromkeys(own.remove) | dict(own.set)
    own_headers = frozenset((name.lower(), value) for name, value in changes.items())
    return Entry(url, forwarding, entry.name or "", entry.weight, own_headers)


def _edits(section: RequestHeadersSection) -> Edits:
    return Edits(section.set, section.remove)


def _throttle(section: UpstreamSection) -> ThrottleSettings | None:
    limit = section.throttle
    if limit is None or not (limit.rate or limit.concurrency):
        return None
    return ThrottleSettings(limit.rate, limit.burst or 1, limit.concurrency, limit.shared)


@lru_cache(maxsize=64)
def _context(
    ca_file: Path | None, cert_file: Path | None, key_file: Path | None, verify: bool, _: object
) -> ssl.SSLContext:
    """The same context for the same contents, so that a reload keeps the pooled connections."""
    return make_context(ca_file, cert_file, key_file, verify)
