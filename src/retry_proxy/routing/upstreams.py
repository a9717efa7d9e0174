"""Compiles an upstream as one route sends to it: its URLs, their headers, its pool and TLS."""

import hashlib
import ssl
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from retry_proxy.config.combine import Config
from retry_proxy.config.compiled import Upstream
from retry_proxy.config.problems import KeyPath
from retry_proxy.config.schema import RouteSection
from retry_proxy.config.upstream_schema import (
    EntrySection,
    RequestHeadersSection,
    TlsSection,
    UpstreamSection,
    entries_at,
)
from retry_proxy.http.forwarding import Edits, Forwarding, Withheld
from retry_proxy.http.transport import PoolSettings
from retry_proxy.net.tls import Tls, make_context
from retry_proxy.net.url import Url, parse_proxy
from retry_proxy.protection.endpoint import Entry
from retry_proxy.protection.throttle import ThrottleSettings

# Given an upstream's URLs, the route's edits and its own: the edits in order, and what is withheld.
Arrange = Callable[[tuple[Url, ...], Edits, Edits], tuple[list[Edits], Withheld | None]]


class UpstreamCompiler:
    """Compiles the upstreams of one file, and tells `refuse` what is wrong with them."""

    def __init__(
        self,
        config: Config,
        is_this_proxy: Callable[[Url], bool],
        refuse: Callable[[KeyPath, str], None],
    ) -> None:
        self._config = config
        self._is_this_proxy = is_this_proxy
        self._refuse = refuse
        self._proxies = getproxies_environment()
        self._defaults = UpstreamSection.model_validate({"urls": "http://localhost"})

    def compile(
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
            name, section = "", self._defaults.model_copy(update={"urls": entries_at(choice)})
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
        balance = (
            "round_robin" if is_weighted and section.balance != "failover" else section.balance
        )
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
            tls = self.tls(section.tls, path)
        head_limit = self._config.file.limits.header_size
        return PoolSettings(
            pool.idle, pool.idle_unsafe, pool.max_age, head_limit, tls, section.protocol
        )

    def tls(self, section: TlsSection, owner: KeyPath) -> Tls | None:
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
