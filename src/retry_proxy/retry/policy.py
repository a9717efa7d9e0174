"""A route's policy and its rules, resolved: every value present, every unit seconds or bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from retry_proxy.http.content import Content, Reader, response_reader
from retry_proxy.http.identity import Identity
from retry_proxy.http.matching import ValueTests, all_hold
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import GRPC_FAILURES, Failure, Fault, GrpcStatus, Outcome
from retry_proxy.http.transport import Timeouts
from retry_proxy.protection.breaker import BreakerSettings
from retry_proxy.protection.budget import BudgetSettings
from retry_proxy.protection.pause import PauseSettings
from retry_proxy.retry.expression import Expression
from retry_proxy.retry.retry_after import WaitHeader, WaitJson


@dataclass(frozen=True, slots=True)
class Backoff:
    kind: Literal["constant", "linear", "exponential"]
    base: float
    factor: float
    max: float
    jitter: float
    delays: tuple[float, ...] = ()

    def longest(self, n: int) -> float:
        """The nth wait, counting from 1, before jitter shortens it."""
        if self.delays:
            return self.delays[min(n, len(self.delays)) - 1]
        if self.kind == "constant":
            return min(self.base, self.max)
        growth = n if self.kind == "linear" else self.factor ** (n - 1)
        return min(self.base * growth, self.max)

    def delay(self, n: int, draw: float) -> float:
        """The nth wait for a draw from [0, 1). Jitter follows the cap, so capped waits differ."""
        return self.longest(n) * (1 - self.jitter * draw)


@dataclass(frozen=True, slots=True)
class Rule:
    """One kind of fault and its treatment, with the policy's own values filled in."""

    statuses: frozenset[int]
    errors: frozenset[Fault]
    headers: ValueTests
    action: Literal["retry", "retry_now", "cancel"]
    backoff: Backoff
    max_attempts: int
    refusal: bool = False  # whether it takes only refusals
    safe_to_repeat: bool = False
    wait_header: WaitHeader | None = None
    body: tuple[bytes, ...] = ()  # it must contain one of these
    json: Expression | None = None
    wait_json: WaitJson | None = None
    grpc_statuses: frozenset[GrpcStatus] = frozenset()

    @property
    def tests_body(self) -> bool:
        return bool(self.body or self.json)

    @property
    def reads_body(self) -> bool:
        return bool(self.body or self.json or self.wait_json)

    def mismatch(self, outcome: Outcome, content: Content | None) -> str | None:
        """The first key of `when` that the outcome does not satisfy; None if it matches."""
        if outcome.fault is not None:
            return None if outcome.fault in self.errors else "errors"
        if outcome.grpc_status is not None:
            if outcome.grpc_status not in self.grpc_statuses:
                return "grpc_statuses"
        elif outcome.status not in self.statuses:
            return "statuses"
        if self.refusal and not outcome.is_refusal():
            return "refusal"
        if self.headers and not all_hold(self.headers, outcome.header):
            return "headers"
        if self.body and not (content and any(text in content.data for text in self.body)):
            return "body"
        if self.json and not (content and self.json.holds(content)):
            return "json"
        return None


class Rules:
    """The operator's rules, then `standard` for what the policy itself lists."""

    def __init__(self, listed: tuple[Rule, ...], standard: Rule) -> None:
        self.listed = listed
        self.standard = standard
        self._all = (*listed, standard)
        self._lasting = Rule(frozenset(), frozenset(), (), "cancel", standard.backoff, 1)
        self.statuses = frozenset().union(*(rule.statuses for rule in self._all))
        self.any_safe_to_repeat = any(rule.safe_to_repeat for rule in listed)
        self.on_reset = self.classify(Failure(Fault.RESET)) or self._lasting
        self.on_timeout = self.classify(Failure(Fault.TIMEOUT)) or self._lasting

    def need_body(self, outcome: Outcome) -> bool:
        """Whether the first rule that the head satisfies has anything to ask of the body."""
        for rule in self.listed:
            if rule.mismatch(outcome, None) in (None, "body", "json"):
                return rule.reads_body
        return False

    def classify(self, outcome: Outcome, content: Content | None = None) -> Rule | None:
        """The treatment for a fault; None for a success."""
        for rule in self._all:
            if rule.mismatch(outcome, content) is None:
                return rule
        is_answer = 0 < outcome.status < 500 and outcome.grpc_status not in GRPC_FAILURES
        return None if is_answer else self._lasting


@dataclass(frozen=True, slots=True)
class HedgeSettings:
    """A hedge goes after a fixed time, or after a percentile of recent latencies."""

    after: float | None
    percentile: float | None


@dataclass(frozen=True, slots=True)
class WireSettings:
    """How a route treats its clients' connections and the links in its responses."""

    forwards_expect: bool  # whether the upstream, and not the proxy, says 100 Continue
    half_close: Literal["auto", "leave", "wait"]
    rewrite_urls: bool
    rewrite_cookies: bool


@dataclass(frozen=True, slots=True)
class SafeWhen:
    """Requests that are repeatable for what their bodies say."""

    graphql: Callable[[Request, Content], str | None] | None  # as `mismatch`
    json: Expression | None

    def mismatch(self, request: Request, content: Content) -> str | None:
        """Why the request does not match, in words; None if it does."""
        if self.json is not None and not self.json.holds(content):
            return "json is not true of it"
        return None if self.graphql is None else self.graphql(request, content)


@dataclass(frozen=True, slots=True)
class Policy:
    rules: Rules
    max_attempts: int
    methods: frozenset[str]
    idempotency_key: Literal["off", "honor", "generate"]
    idempotency_header: str
    safe_when: tuple[SafeWhen, ...]
    preamble: Expression | None
    peek: int
    max_replay: int
    fail_fast_when_nested: bool
    veto_headers: tuple[str, ...]
    identity: Identity
    timeouts: Timeouts
    budget: BudgetSettings | None
    breaker: BreakerSettings | None
    pause: PauseSettings | None
    pause_json: Expression | None
    hedge: HedgeSettings | None

    def reader(self, response: Response) -> Reader:
        """In a stream it stops at the first event that is no preamble, or that a rule picks out."""
        reader, classify = response_reader(response, self.peek), self.rules.classify
        if reader.is_stream and (preamble := self.preamble):
            by_head = classify(response)
            reader.is_preamble = lambda it: preamble.holds(it) and classify(response, it) is by_head
        return reader
