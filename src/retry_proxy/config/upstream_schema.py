"""The keys of what the proxy connects to: an upstream, and the store that proxies share."""

import re
from functools import cache
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    BeforeValidator,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from retry_proxy.config import values as v
from retry_proxy.config.problems import require
from retry_proxy.config.references import EntryName, File, OneUrl, distinct_urls, split_urls
from retry_proxy.config.section import (
    Choice,
    Many,
    OffOr,
    Section,
    ValueType,
    Words,
    key,
    listed,
    only,
)
from retry_proxy.net.url import Url, parse_host, parse_proxy, parse_url
from retry_proxy.protection.balancer import Balance
from retry_proxy.store.client import StoreUrl

# Of the store.
DEFAULT_PORT = 6379
LONGEST_TIMEOUT = 60
_FORMS = "write redis://HOST:PORT/DATABASE, the same with rediss:// for TLS, or unix:///PATH"
_PREFIX = r"[A-Za-z0-9_.:/-]{1,100}"

_proxy = ValueType("URL", parse_proxy, lambda url: url.origin).or_word("auto").or_word("off")


class RequestHeadersSection(Section):
    """Changes to the headers that an upstream gets."""

    set: v.Headers = key({}, "Headers to send, in place of any of the same name.")
    remove: Words[v.EditableHeader] = key([], "Headers not to pass on.")

    @model_validator(mode="after")
    def _keeps_host(self) -> Self:
        if "host" in map(str.lower, self.remove):
            raise ValueError("a request needs a Host; to send the upstream's, use preserve_host")
        return self


class TlsSection(Section):
    """Whom to trust, and which certificate to show."""

    ca_file: File | None = key(None, "PEM authorities to trust instead of the system's.")
    cert_file: File | None = key(None, "A PEM client certificate, with its chain.")
    key_file: File | None = key(None, "Its unencrypted key, if that is not in `cert_file`.")
    server_name: v.ServerName | None = key(
        None, "The name to ask for and verify, if not the URL's."
    )
    verify: v.Flag = key("true", "Whether the server's certificate is checked.")
    require_close_notify: v.Flag = key(
        "true", "A response that ends with its connection is whole only after a `close_notify`."
    )

    @property
    def is_changed(self) -> bool:
        return bool(self.ca_file or self.cert_file or self.server_name or not self.verify)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("a key needs its certificate; add cert_file")
        if self.ca_file and not self.verify:
            raise ValueError("with verify off, ca_file is not consulted; remove one of them")
        return self


class PoolSection(Section):
    """How long connections are reused."""

    idle: v.Duration = key("30s", "How long an unused connection is kept.")
    idle_unsafe: v.Duration = key(
        "1s", "A request that could not be repeated takes no connection idle for longer."
    )
    max_age: v.Duration = key("60s", "A connection this old is not used again.")


class ThrottleSection(Section):
    """A fixed limit on what an upstream is sent."""

    rate: v.RateOrOff = key("off", "Attempts to start, such as `100/s` or `600/m`.")
    burst: v.Count | None = key(None, "Attempts that may start at once after a lull; if absent 1.")
    concurrency: v.CountOrOff = key("off", "Attempts under way at once, until their bodies end.")
    shared: v.Flag = key("false", "One limit for all proxies that use the `store`.")

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not self.model_fields_set - {"shared"}:
            raise ValueError("this sets no limit; add rate or concurrency, or write off")
        if self.burst and not self.rate:
            raise ValueError("a burst belongs to a rate; add rate, or use concurrency")
        return self


class EntrySection(Section):
    """One of an upstream's URLs."""

    url: OneUrl = key(..., "The URL.")
    name: EntryName | None = key(None, "Tells entries apart; it follows a `#` in the `url` label.")
    weight: v.Weight = key("1", "Its share of the attempts, relative to the others; 0 for none.")
    request_headers: RequestHeadersSection = key({}, "Changes to requests for this entry alone.")

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> object:
        given = {name: value for name, value in dump(self).items() if name in self.model_fields_set}
        return given if len(given) > 1 else given["url"]


class UpstreamSection(Section):
    """A service, and how to reach it."""

    urls: Annotated[Many[Annotated[EntrySection, only("url")]], BeforeValidator(split_urls)] = key(
        ..., "`http://`, `https://` or `unix:PATH`; each may end in a base path."
    )
    addresses: Choice[Literal["auto", "each", "first"]] = key(
        "auto", "Whether each address of a name is an endpoint. `auto`: unless they are public."
    )
    balance: Choice[Balance] = key(
        "least_requests",
        "Which URL gets an attempt. `failover` takes the first healthy one in order.",
    )
    protocol: Choice[Literal["auto", "http1", "http2"]] = key(
        "auto", "`auto` uses HTTP/2 for gRPC calls, and HTTP/1.1 for all else."
    )
    probe_path: v.ProbePath | None = key(
        None, "The breaker's probes, in place of clients' requests: a GET, or gRPC's health check."
    )
    probe_every: v.TimeoutOrOff = key(
        "off", "Probe healthy endpoints too; two failures take one out."
    )
    request_headers: RequestHeadersSection = key({}, "Changes to requests for this upstream.")
    tls: TlsSection = key({}, "For `https` URLs. Paths are relative to this file.")
    proxy: Annotated[Url | Literal["auto"] | None, _proxy] = key(
        "off", "The HTTP proxy to go through. `auto` follows `HTTPS_PROXY` and its like."
    )
    pool: PoolSection = key({}, "Reuse of connections.")
    throttle: OffOr[ThrottleSection] = key("off", "A fixed limit; the excess waits its turn.")

    def at(self, urls: tuple[Url, ...]) -> Self:
        """The same, with the entries that these URLs alone stand for."""
        entries = tuple(plain_upstream().urls[0].model_copy(update={"url": url}) for url in urls)
        return self.model_copy(update={"urls": entries})

    @field_validator("urls")
    @classmethod
    def _distinct(cls, entries: tuple[EntrySection, ...]) -> tuple[EntrySection, ...]:
        names = [each.name for each in entries if each.name]
        if len(set(names)) < len(names):
            raise ValueError("a name is used twice; give each entry its own")
        distinct_urls(tuple((each.url, each.name) for each in entries))
        return entries

    @field_validator("protocol")
    @classmethod
    def _is_installed(cls, protocol: str) -> str:
        if protocol == "http2":
            require("http2")
        return protocol

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.balance == "failover" and any(each.weight > 1 for each in self.urls):
            raise ValueError("failover goes by order; remove the weights, or change balance")
        if not any(each.weight for each in self.urls):
            raise ValueError("with every weight 0, no URL takes requests; raise one")
        if self.tls.is_changed and all(each.url.scheme != "https" for each in self.urls):
            raise ValueError("tls is set, but no URL is https; change the URL, or remove tls")
        return self


@cache
def plain_upstream() -> UpstreamSection:
    return UpstreamSection.model_validate({"urls": "http://localhost"})


def _url(text: str) -> StoreUrl:
    """No message repeats the text: it may hold a password."""
    if "?" in text or "#" in text:
        raise ValueError(f"the URL takes no options, and a password goes in password; {_FORMS}")
    if text.lower().startswith("unix:") and "@" not in text:
        return StoreUrl("unix", parse_url(text).host)
    try:
        parts = urlsplit(text)
        host, port = parse_host(parts.hostname or ""), parts.port
    except ValueError:
        raise ValueError(f"the URL has no valid host and port; {_FORMS}") from None
    scheme = parts.scheme.replace("valkey", "redis")
    database = re.fullmatch(r"/?([0-9]{0,5})", parts.path)
    if scheme not in ("redis", "rediss") or not database or port == 0:
        raise ValueError(f"this is not the URL of a store; {_FORMS}")
    user = unquote(parts.username) if parts.username else None
    return StoreUrl(scheme, host, port or DEFAULT_PORT, int(database[1] or 0), user)


def _prefix(text: str) -> str:
    if not re.fullmatch(_PREFIX, text):
        raise ValueError("a prefix is 1 to 100 letters, digits or any of _ . : / -")
    return str(text)


_Url = Annotated[StoreUrl, ValueType("URL", _url)]
_Password = Annotated[str, ValueType("text", str.strip, show=lambda _: v.HIDDEN)]
_Prefix = Annotated[str, ValueType("name", _prefix)]


class StoreSection(Section):
    """The Redis or Valkey that a fleet shares."""

    url: Many[_Url] = key(
        ...,
        "`redis://[USER[:PASSWORD]@]HOST[:PORT][/DATABASE]`, `rediss://`, `valkey://` or `unix://PATH`.",
    )
    password: _Password | None = key(None, "Take it from a variable.")
    prefix: _Prefix = key(
        "retry-proxy",
        "Starts every key. Proxies with the same one are a fleet. Dedupe requires it.",
    )
    timeout: v.Timeout = key("100ms", "The longest that a request waits for a reply of the store.")
    cluster: v.Flag = key("false", "Whether `url` is a node of a cluster, or a list of them.")
    tls: TlsSection = key({}, "For a `rediss` URL.")

    @model_validator(mode="before")
    @classmethod
    def _password_in_url(cls, data: Any) -> Any:
        urls = listed(data.get("url")) if isinstance(data, dict) else ()
        matches = (re.search(r"//[^:/]*:([^/]+)@", url) for url in urls if isinstance(url, str))
        if not (found := {unquote(each[1]) for each in matches if each}):
            return data
        if data.get("password") or len(found) > 1:
            raise ValueError("the URL holds a password too; remove one of the two")
        return data | {"password": found.pop()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        kinds = {(each.scheme, each.user, each.database) for each in self.url}
        if len(kinds) != 1 or (len(self.url) > 1 and not self.cluster):
            raise ValueError("give one URL, or with cluster several that differ only in address")
        scheme, user, database = kinds.pop()
        if self.cluster and (scheme == "unix" or database):
            raise ValueError("a cluster has no socket files or databases; give a host and a port")
        if self.tls.is_changed and scheme != "rediss":
            raise ValueError("tls is set, but the URL is not rediss; change it, or remove tls")
        if user and not self.password:
            raise ValueError("the URL names a user, who needs a password; add password")
        if self.timeout > LONGEST_TIMEOUT:
            raise ValueError(f"requests wait for this timeout; keep it to {LONGEST_TIMEOUT}s")
        require("fleet")
        return self
