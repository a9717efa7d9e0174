"""A route as compiled from the file: every value present, and nothing that changes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from retry_proxy.config.policy_schema import DedupeSection
from retry_proxy.config.schema import InjectSection
from retry_proxy.http.forwarding import Forwarding
from retry_proxy.http.matching import Match
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.transport import PoolSettings
from retry_proxy.net.url import Url
from retry_proxy.protection.balancer import Balance
from retry_proxy.protection.breaker import State
from retry_proxy.protection.endpoint import Entry
from retry_proxy.protection.throttle import ThrottleSettings
from retry_proxy.retry.classifier import CONDITIONS, Classifier, GrpcClassifier, RouteSettings


@dataclass(frozen=True, slots=True)
class Upstream:
    """A service, and how one route's requests are sent to it."""

    name: str  # empty if the route gives its URLs in place
    entries: tuple[Entry, ...]
    balance: Balance
    probe_path: str | None
    throttle: ThrottleSettings | None
    pool: PoolSettings
    addresses: str  # auto, each or first
    probe_every: float | None

    @property
    def urls(self) -> tuple[Url, ...]:
        return tuple(entry.url for entry in self.entries)

    @property
    def forwarding(self) -> Forwarding:
        """The first entry's. The others' differ at most in the entries' own headers."""
        return self.entries[0].forwarding

    def passes(self, name: bytes) -> bool:
        """Whether the client's header of this name reaches every URL."""
        return all(entry.forwarding.passes(name) for entry in self.entries)

    def objection_to(self, request: Request) -> str | None:
        """Why the request may not be sent here as a fallback, in words for the log."""
        return self.forwarding.objection_to(request)

    def at(self, urls: Iterable[Url]) -> "Upstream":
        """The same, at other URLs."""
        return replace(self, entries=tuple(Entry(url, self.forwarding) for url in urls))


@dataclass(frozen=True, slots=True)
class Fallback:
    """What serves a route's requests when its own upstream cannot."""

    upstream: Upstream | None
    response: Response | None  # the static one
    after: float  # infinite when off
    request_json: Mapping[str, object]
    max_age: float | None  # of a last good response; None if none are kept


@dataclass(slots=True)
class RouteConfig(RouteSettings):
    """A route's settings, with what the table and the features need beside the retry loop's."""

    match: Match
    upstream: Upstream
    stripped: str  # the prefix that is taken off the path
    fallback: Fallback | None
    dedupe: DedupeSection | None
    inject: tuple[tuple[InjectSection, Match | None], ...]  # each with its compiled `match`
    # The file has no keys for these. An operator's overrides set them.
    retries_off: bool = False
    forced: State | None = None  # the breakers of the route's own URLs
    overridden: tuple[str, ...] = ()  # the controls that have changed any setting

    def __post_init__(self) -> None:
        entries = (entry for upstream in self.upstreams() for entry in upstream.entries)
        added = (name for entry in entries for name, _ in entry.forwarding.added)
        adds_condition = any(name.decode().lower() in CONDITIONS for name in added)
        self.classifier = Classifier(self.policy, adds_condition, self.upstream.passes)
        self.grpc_classifier = GrpcClassifier(self.policy, adds_condition, self.upstream.passes)

    def upstreams(self) -> tuple[Upstream, ...]:
        """The route's own, then its fallback's."""
        other = self.fallback and self.fallback.upstream
        return (self.upstream, other) if other else (self.upstream,)
