"""The keys of the file, and of a route. Upstreams and policies have their own files."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import Field, ValidationInfo, WrapValidator, field_validator, model_validator

from retry_proxy.config import values as v
from retry_proxy.config.policy_schema import PolicySection
from retry_proxy.config.references import Name, RouteName, UpstreamChoice, Used
from retry_proxy.config.section import (
    Choice,
    Many,
    OffOr,
    Section,
    Words,
    as_key,
    key,
    not_by_name,
    only,
)
from retry_proxy.config.settings import Listener
from retry_proxy.config.upstream_schema import RequestHeadersSection, StoreSection, UpstreamSection
from retry_proxy.config.values import JsonValue
from retry_proxy.net.url import Url

SMALLEST_HEAD = 1024
LARGEST_HEAD = 16 * 1024 * 1024


class MatchSection(Section):
    """Conditions on a request."""

    conditions = ("headers", "query")

    prefix: v.UrlPath | None = key(None, "Whole segments: `/api` matches `/api/x`, not `/apiary`.")
    path: v.UrlPath | None = key(None, "This path exactly.")
    regex: v.Regex | None = key(None, "Searched for in the path; anchor it with `^` and `$`.")
    hosts: v.Hosts = key([], "Names, or `*.example.com`; with a port only if that must match too.")
    methods: v.Methods = key([], "Any of these methods.")
    headers: v.HeaderTests = key(
        {}, 'All of these request headers: a value, `"*"` for any, or `{regex: ...}`.'
    )
    query: v.QueryTests = key({}, "All of these parameters in the query, tested as headers are.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.refuse_empty("hosts", "methods")
        if self.path and (others := self.given("prefix", "regex")):
            raise ValueError(f"path already names the whole path; remove it or {others[0]}")
        return self


class LastGoodSection(Section):
    """Serving a kept response when the upstream fails."""

    max_age: v.Timeout = key(..., "How old a kept response may be.")


class FallbackSection(Section):
    """What serves a request when its upstream cannot."""

    upstream: UpstreamChoice | None = key(None, "Another upstream to try: a name or URLs.")
    after: v.TimeoutOrOff = key("off", "Fall back when there is no response by this time.")
    keep_credentials: v.Flag = key(
        "false", "Send credentials and the route's `set` headers to another origin too."
    )
    withhold: Words[v.HeaderName] = key(
        [], "Further headers and query parameters that the other upstream must not get."
    )
    pass_: Words[v.HeaderName] = key(
        [], "Headers and query parameters that it gets, though they look like credentials."
    )
    request_json: dict[str, JsonValue] = key(
        {}, "Top-level fields to set in a JSON body that goes to the other upstream."
    )
    last_good: LastGoodSection | None = key(
        None, "Serve the latest 200 to the same GET with the same headers."
    )
    status: v.Status | None = key(None, "The status of a static response; if absent 200.")
    headers: v.Headers = key({}, "The headers of a static response.")
    body: v.Body | None = key(None, "The body of a static response.")

    @property
    def is_static(self) -> bool:
        return self.status is not None or self.body is not None or bool(self.headers)

    @model_validator(mode="after")
    def _serves_something(self) -> Self:
        if not (self.upstream or self.last_good or self.is_static):
            raise ValueError("there is nothing to fall back to; add upstream, or status and body")
        for name in ("keep_credentials", "withhold", "pass_", "request_json"):
            if self.upstream is None and getattr(self, name):
                raise ValueError(f"{as_key(name)} is for another upstream; add one, or remove it")
        if self.body and self.status in (204, 304):
            raise ValueError(f"a response with status {self.status} has no body; remove it")
        return self


class InjectSection(Section):
    """A fault to make up."""

    share: v.Share = key(..., "The share of attempts that meet this fault.")
    match: MatchSection | None = key(None, "Only for requests that match, as in a route.")
    delay: v.Timeout | None = key(None, "A wait before the attempt, or before the fault.")
    status: v.Status | None = key(None, "A response to make up.")
    headers: v.Headers = key({}, "Its headers.")
    error: Choice[Literal["connect", "reset", "timeout"]] | None = key(
        None, "An error to make up: `connect`, `reset` or `timeout`."
    )

    @model_validator(mode="after")
    def _is_one_fault(self) -> Self:
        if not (self.delay or self.status or self.error):
            raise ValueError("this injects nothing; add status, error or delay")
        if self.status and self.error:
            raise ValueError("an attempt ends in a status or in an error; remove one")
        if self.headers and not self.status:
            raise ValueError("headers belong to a response; add status")
        if self.delay and self.error == "timeout":
            raise ValueError("a timeout takes all of the attempt's time; remove delay")
        return self


class RouteSection(Section):
    """Which requests go to an upstream, and under which policy."""

    conditions = ("match",)
    _stripped_first: str = ""

    name: RouteName = key(..., "The route's label in metrics and logs.")
    match: MatchSection = key({}, "Conditions that must all hold; with none, any request.")
    upstream: UpstreamChoice = key(..., "A name under `upstreams`, a URL, or a list of URLs.")
    policy: Annotated[PolicySection, only("extends")] = key(
        "default", "A policy's name, or a policy written in place."
    )
    use: Used | None = key(
        None, "Stands for the routes of a [recipe or file](recipes.md); no other key is needed."
    )
    listen: Listener | None = key(None, "A listener that serves only the routes that name it.")
    strip_prefix: v.Flag = key("false", "Take `match.prefix` off the path.")
    preserve_host: v.FlagOrAuto = key(
        "auto", "Pass on the client's `Host`. `auto`: to loopback and unix upstreams only."
    )
    forwarded_headers: Choice[Literal["keep", "append", "replace"]] = key(
        "keep", "What is done to `X-Forwarded-For`, `-Proto` and `-Host`."
    )
    rewrite_urls: v.Flag = key(
        "true", "Make the upstream's URLs in `Location` and `Link` lead back through the proxy."
    )
    rewrite_cookies: v.FlagOrAuto = key(
        "auto",
        "Map the `Path` and `Domain` of the upstream's cookies to the proxy's. `auto`: if "
        "`rewrite_urls` restores a stripped prefix, and the file has other upstreams.",
    )
    expect: Choice[Literal["answer", "forward"]] = key(
        "answer",
        "Who replies to `Expect: 100-continue`: the proxy at once (`answer`), or the upstream.",
    )
    half_close: Choice[Literal["auto", "leave", "wait"]] = key(
        "auto",
        "A client that shuts its sending half has left (`leave`), or waits for its response "
        "(`wait`). `auto`: it gets one attempt if it does so right after its request.",
    )
    request_headers: RequestHeadersSection = key({}, "Changes to this route's requests.")
    fallback: OffOr[Annotated[FallbackSection, only("upstream")]] = key(
        "off", "What serves when a transient fault lasts."
    )
    inject: Annotated[Many[InjectSection], not_by_name("share", "status", "error", "delay")] = key(
        [], "Faults to make up, for rehearsing an outage."
    )

    @property
    def stripped(self) -> str:
        """The prefix that is taken off the path."""
        own = unquote(self.match.prefix or "").rstrip("/") if self.strip_prefix else ""
        return self._stripped_first + own

    @property
    def upstreams(self) -> list[str | tuple[Url, ...]]:
        """Its own, then its fallback's."""
        return [each for each in (self.upstream, self.fallback and self.fallback.upstream) if each]

    @property
    def named(self) -> list[str]:
        return [each for each in self.upstreams if isinstance(each, str)]

    def behind(self, entry: "RouteSection", changes: dict[str, Any]) -> Self:
        """A copy, for an entry with `use`, which strips its own prefix first."""
        route = self.model_copy(update=changes)
        route._stripped_first = entry.stripped
        return route

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.strip_prefix and self.match.prefix is None:
            raise ValueError("strip_prefix has no prefix to strip; add match.prefix")
        return self


class UseSection(RouteSection):
    """An entry of `routes` that stands for the routes of a recipe or a file."""

    use: Used
    name: Name = Field("", validate_default=False)
    upstream: UpstreamChoice = Field((), validate_default=False)


def _route_or_use(value: Any, as_route: Callable[[Any], Any], info: ValidationInfo) -> Any:
    if isinstance(value, dict) and value.get("use") is not None:
        return UseSection.model_validate(value, context=info.context)
    return as_route(value)


class LimitsSection(Section):
    """Limits on the whole process."""

    in_flight: v.Count = key("10000", "Requests at once, waiting ones and tunnels included.")
    header_size: v.Size = key("64KiB", "For the head of a request or of a response.")
    client_idle: v.Timeout = key("75s", "For a connection to deliver the whole of its next head.")
    min_body_rate: v.ByteRateOrOff = key(
        "off", "The least speed of a request's body, such as `1KiB/s`, averaged over 10 s."
    )
    replay_memory: v.Size = key("64MiB", "For all copies of request bodies in memory.")
    replay_disk: v.Size = key("1GiB", "For all copies of request bodies in temporary files.")
    dedupe_memory: v.Size = key("32MiB", "For responses on their way into dedupe's records.")
    dedupe_disk: v.Size = key("1GiB", "For dedupe's records, if there is no store.")
    last_good_memory: v.Size = key("16MiB", "For all responses that `last_good` keeps.")

    @field_validator("header_size")
    @classmethod
    def _usable(cls, size: int) -> int:
        if not SMALLEST_HEAD <= size <= LARGEST_HEAD:
            raise ValueError("expected a size from 1KiB to 16MiB")
        return size


class FileSection(Section):
    """The whole file."""

    upstreams: dict[Name, UpstreamSection] = key({}, "Named upstreams, which routes may share.")
    policies: dict[Name, PolicySection] = key({}, "Named policies.")
    routes: Annotated[
        Many[Annotated[RouteSection, WrapValidator(_route_or_use)]],
        not_by_name("name", "upstream", "use"),
    ] = key(..., "The first that matches serves the request.")
    store: StoreSection | None = key(None, "Redis or Valkey, for what a [fleet](fleet.md) shares.")
    limits: LimitsSection = key({}, "Limits on the whole process.")

    @field_validator("routes")
    @classmethod
    def _some(cls, routes: tuple[RouteSection, ...]) -> tuple[RouteSection, ...]:
        if not routes:
            raise ValueError("there are no routes; add one with a name and an upstream")
        return routes
