"""A route as compiled from the file: every value present, and nothing that changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, repeat
from math import inf

from retry_proxy.config import policy_schema as keys
from retry_proxy.config.policy_schema import DedupeSection
from retry_proxy.config.schema import InjectSection
from retry_proxy.http import heads
from retry_proxy.http.forwarding import Forwarding
from retry_proxy.http.identity import Identity
from retry_proxy.http.matching import Match, ValueTests, Wanted
from retry_proxy.http.messages import Response
from retry_proxy.http.transport import AUTO_IDLE, AUTO_TOTAL, PoolSettings, Timeouts
from retry_proxy.net.url import Url
from retry_proxy.protection.balancer import Balance
from retry_proxy.protection.breaker import BreakerSettings, RatioSettings, State
from retry_proxy.protection.budget import AUTO_RATIO, BudgetSettings
from retry_proxy.protection.endpoint import Entry
from retry_proxy.protection.pause import PauseSettings
from retry_proxy.protection.throttle import ThrottleSettings
from retry_proxy.retry.classifier import CONDITIONS, Classifier, GrpcClassifier, RouteSettings
from retry_proxy.retry.policy import Backoff, Policy, Rule, Rules, SafeWhen
from retry_proxy.retry.retry_after import WaitHeader, WaitJson

USUAL_MAX = 10.0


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

    def at(self, urls: Sequence[Url]) -> "Upstream":
        """The same, at other URLs. If they are as many, they keep the weights."""
        weights = [it.weight for it in self.entries] if len(urls) == len(self.urls) else repeat(1)
        pairs = zip(urls, weights, strict=False)
        return replace(self, entries=tuple(Entry(url, self.forwarding, "", w) for url, w in pairs))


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


def compile_policy(section: keys.PolicySection) -> Policy:
    retry = section.retry
    budget, breaker, pause = section.budget, section.breaker, section.pause
    *listed, standard = compile_rules(retry)
    return Policy(
        rules=Rules(tuple(listed), standard),
        max_attempts=retry.max_attempts,
        methods=frozenset(retry.methods),
        idempotency_key=retry.idempotency_key,
        idempotency_header=retry.idempotency_header,
        safe_when=tuple(map(_safe_when, retry.safe_when)),
        preamble=retry.preamble,
        peek=retry.peek,
        max_replay=retry.max_replay,
        fail_fast_when_nested=retry.nested == "fail_fast",
        veto_headers=retry.veto_headers,
        identity=Identity(
            section.caller_headers, section.identity_ignores, retry.idempotency_header
        ),
        timeouts=_timeouts(section.timeouts),
        budget=_budget(budget) if budget else None,
        breaker=_breaker(breaker) if breaker else None,
        pause=_pause(pause) if pause else None,
        pause_json=pause.json if pause else None,
        hedge=section.hedge.after if section.hedge else None,
    )


def compile_rules(retry: keys.RetrySection) -> list[Rule]:
    """The operator's rules, then one for what the policy itself lists."""
    standard = Rule(
        statuses=_statuses(retry.statuses),
        grpc_statuses=frozenset(retry.grpc_statuses),
        errors=frozenset(retry.errors),
        headers=(),
        action="retry",
        backoff=_backoff(retry.backoff),
        max_attempts=retry.max_attempts,
    )
    return [*(_rule(rule, retry) for rule in retry.rules), standard]


def header_tests(headers: dict[str, Wanted]) -> ValueTests:
    return tuple((name.lower(), value) for name, value in headers.items())


def _rule(rule: keys.RuleSection, retry: keys.RetrySection) -> Rule:
    wait, in_body = rule.wait_header, rule.wait_json
    return Rule(
        statuses=_statuses(rule.when.statuses),
        grpc_statuses=frozenset(rule.when.grpc_statuses),
        errors=frozenset(rule.when.errors),
        headers=header_tests(rule.when.headers),
        action=rule.action,
        backoff=_backoff(rule.backoff or retry.backoff),
        max_attempts=rule.max_attempts or retry.max_attempts,
        refusal=rule.when.refusal,
        safe_to_repeat=rule.safe_to_repeat,
        wait_header=WaitHeader(wait.name.lower(), wait.format) if wait else None,
        body=tuple(map(heads.encode, rule.when.body)),
        json=rule.when.json,
        wait_json=WaitJson(in_body.path, in_body.format) if in_body else None,
    )


@lru_cache(maxsize=1024)  # a set of a hundred takes 8 KiB, and many policies may inherit it
def _statuses(ranges: tuple[range, ...]) -> frozenset[int]:
    return frozenset(chain(*ranges))


def _timeouts(section: keys.TimeoutsSection) -> Timeouts:
    total, idle = section.total or inf, section.idle or inf
    return Timeouts(
        connect=section.connect,
        attempt=section.attempt or inf,
        total=AUTO_TOTAL if total == "auto" else total,
        idle=AUTO_IDLE if idle == "auto" else idle,
        stream_idle=inf if idle == "auto" else idle,
        is_total_soft=total == "auto",
    )


def _budget(section: keys.BudgetSection) -> BudgetSettings:
    if section.ratio == "auto":
        return BudgetSettings(AUTO_RATIO, section.floor, section.window, grows=True)
    return BudgetSettings(section.ratio, section.floor, section.window)


def _pause(section: keys.PauseSection) -> PauseSettings:
    key = None if section.key is None else tuple(map(str.lower, section.key))
    return PauseSettings(key, section.shared, by_url=section.scope == "url")


def _breaker(section: keys.BreakerSection) -> BreakerSettings:
    ratios = None
    if section.failure_ratio or section.slow:
        limits = section.failure_ratio or inf, section.slow or inf, section.slow_ratio
        ratios = RatioSettings(*limits, section.window, section.min_requests)
    statuses = None if section.statuses is None else _statuses(section.statuses)
    return BreakerSettings(section.failures, section.hold, section.open_for, ratios, statuses)


def _safe_when(section: keys.SafeWhenSection) -> SafeWhen:
    if section.graphql is None:
        return SafeWhen(None, section.json)
    from retry_proxy.retry.graphql import mismatch  # only for a file that needs it

    return SafeWhen(mismatch, section.json)


def _backoff(section: keys.BackoffSection) -> Backoff:
    cap = max(USUAL_MAX, section.base) if section.max is None else section.max
    return Backoff(section.kind, section.base, section.factor, cap, section.jitter, section.delays)
