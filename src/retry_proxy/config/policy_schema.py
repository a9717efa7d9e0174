"""The keys of a policy. Their defaults are the built-in policy `default`."""

import warnings
from typing import Annotated, Literal, Self

from pydantic import model_validator

from retry_proxy.config import values as v
from retry_proxy.config.references import PolicyName
from retry_proxy.config.section import Choice, Many, Section, Switch, Words, key, not_by_name, only

# Our key `json` hides a deprecated method of pydantic's models, which nothing here calls.
warnings.filterwarnings("ignore", 'Field name "json"', UserWarning)


class BackoffSection(Section):
    """The waits between attempts."""

    kind: Choice[Literal["constant", "linear", "exponential"]] = key(
        "exponential",
        "The nth wait is `base` (`constant`), `base` * n (`linear`) or `base` * `factor`^(n-1) "
        "(`exponential`).",
    )
    base: v.Duration = key("200ms", "The first wait.")
    factor: v.Factor = key("2", "How much each exponential wait grows.")
    max: v.Duration | None = key(None, "The longest wait. If absent 10s, or `base` if larger.")
    jitter: v.Jitter = key("50%", "Each wait is shortened at random by up to this share.")
    delays: Words[v.Duration] = key(
        [], "The waits spelt out, the last repeating. Stands alone, or with `jitter`."
    )

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.delays and (unused := self.given("kind", "base", "factor", "max")):
            raise ValueError(f"delays spells out every wait; remove {' and '.join(unused)}")
        if self.kind != "exponential" and self.given("factor"):
            raise ValueError(f"a {self.kind} backoff has no factor; remove it")
        if self.given("base") and self.max is not None and self.max < self.base:
            raise ValueError("max is below base, so base is never waited; raise max, or lower base")
        return self


Backoff = Annotated[BackoffSection, only("base")]


class WhenSection(Section):
    """The faults that a rule matches."""

    conditions = ("headers",)

    statuses: v.Statuses = key([], "Responses with one of these statuses.")
    grpc_statuses: v.GrpcStatuses = key([], "gRPC calls that end in one of these statuses.")
    errors: v.Errors = key([], "Attempts that end in one of these errors.")
    headers: v.HeaderTests = key(
        {}, 'Headers that the response must have too: a value, `"*"` for any, or `{regex: ...}`.'
    )
    refusal: v.Flag = key("false", "The response must be a [refusal](requests.md#refusals) too.")
    body: v.Texts = key([], "The body must contain one of these too.")
    json: v.JmesPath | None = key(None, "This must be true of the body too.")  # type: ignore[assignment]

    @property
    def takes_responses(self) -> bool:
        return bool(self.statuses or self.grpc_statuses)

    @model_validator(mode="after")
    def _matches_something(self) -> Self:
        self.refuse_empty("body")
        if self.errors and (self.body or self.json):
            raise ValueError("an error has no body to test; give errors a rule of their own")
        if self.grpc_statuses and (self.body or self.json):
            raise ValueError("a gRPC status has no body to test; give it a rule of its own")
        if self.refusal and (self.errors or self.grpc_statuses):
            raise ValueError("only an HTTP status can be a refusal; give it a rule of its own")
        if not self.takes_responses and (self.headers or not self.errors):
            needed = "statuses, since only responses have headers" if self.headers else None
            needed = "statuses, such as [200]" if self.body or self.json else needed
            raise ValueError(f"this matches no response; add {needed or 'statuses or errors'}")
        return self


class WaitHeaderSection(Section):
    """A header that says how long to wait."""

    name: v.HeaderName = key(..., "The response's header that says how long to wait.")
    format: Choice[Literal["unix", "seconds"]] = key(
        ..., "`unix` for a moment in seconds since 1970, `seconds` for a length of time."
    )


class WaitJsonSection(Section):
    """A value in the body that says how long to wait."""

    path: v.JmesPath = key(..., "Where the response's body says how long to wait.")
    format: Choice[Literal["unix", "seconds"]] = key(
        "seconds", "What a number there means, as for `wait_header`. Text like `30s` is read too."
    )


class RuleSection(Section):
    """How one kind of fault is treated."""

    when: WhenSection = key(..., "The faults that this rule is for.")
    action: Choice[Literal["retry", "retry_now", "cancel"]] = key(
        "retry",
        "`retry` after the backoff; `retry_now`, once at once and then with backoff; or `cancel`.",
    )
    backoff: Backoff | None = key(None, "Replaces the policy's backoff for this fault.")
    max_attempts: v.Attempts | None = key(None, "Replaces the policy's limit for this fault.")
    safe_to_repeat: v.Flag = key(
        "false", "Your word that this response means nothing was done, so even a POST may go again."
    )
    wait_header: WaitHeaderSection | None = key(None, "A further header that sets the least wait.")
    wait_json: WaitJsonSection | None = key(None, "A value in the body that sets the least wait.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.safe_to_repeat and (self.when.errors or not self.when.takes_responses):
            raise ValueError(
                "safe_to_repeat vouches for responses, so when needs statuses and no errors: "
                "after an error, nobody knows what was done"
            )
        if self.wait_header and not self.when.takes_responses:
            raise ValueError("wait_header reads a response; add statuses to when")
        if self.wait_json and not self.when.statuses:
            raise ValueError("wait_json reads a response; add statuses to when")
        for_retries = ("backoff", "max_attempts", "safe_to_repeat", "wait_header", "wait_json")
        unused = [name for name in for_retries if getattr(self, name)]
        if self.action == "cancel" and unused:
            raise ValueError(f"cancel makes no retry; remove {' and '.join(unused)}")
        return self


class SafeWhenSection(Section):
    """A test of the body that makes a request repeatable."""

    graphql: Choice[Literal["query"]] | None = key(
        None, "The selected GraphQL operation is a query, in every item of a batch."
    )
    json: v.JmesPath | None = key(None, "This is true of the request's body.")  # type: ignore[assignment]

    @model_validator(mode="after")
    def _tests_something(self) -> Self:
        if not (self.graphql or self.json):
            raise ValueError("this tests nothing; add graphql: query, or json")
        return self


class RetrySection(Section):
    """What is retried, and how often."""

    max_attempts: v.Attempts = key("4", "Attempts in all, the first included.")
    methods: v.Methods = key(
        ["GET", "HEAD", "OPTIONS", "PUT", "DELETE"], "Methods that are repeatable."
    )
    idempotency_key: Choice[Literal["off", "honor", "generate"]] = key(
        "off",
        "`honor`: a request with an idempotency key is repeatable. `generate`: also add a "
        "key to every request that is not repeatable without one.",
    )
    idempotency_header: v.EditableHeader = key("Idempotency-Key", "The header that holds the key.")
    safe_when: Many[SafeWhenSection] = key(
        [], "A request whose body matches any of these is repeatable."
    )
    statuses: v.Statuses = key(
        ["408", "429", "502", "503", "504"], "Transient statuses; also `5xx` or `500-504`."
    )
    grpc_statuses: v.GrpcStatuses = key(
        ["unavailable"], "Transient statuses of gRPC calls, by name or number."
    )
    errors: v.Errors = key(
        ["connect", "reset", "timeout"], "Transient errors; the fourth kind is `invalid`."
    )
    backoff: Backoff = key({"base": "200ms", "factor": "4"}, "The waits between attempts.")
    rules: Annotated[Many[RuleSection], not_by_name("when", "action")] = key(
        [], "Own treatment for kinds of fault; the first match wins."
    )
    preamble: v.JmesPath | None = key(
        None, "True of the events that come before a stream's output. Rules read on past them."
    )
    peek: v.Peek = key("64KiB", "The most of a body that is read, before and after decompression.")
    max_replay: v.Size = key("64MiB", "A larger request body is sent, but not kept for a retry.")
    nested: Choice[Literal["fail_fast", "retry"]] = key(
        "fail_fast",
        "For a request that is already its sender's retry: `fail_fast` gives it one attempt, "
        "and `retry` treats it like any other.",
    )
    veto_headers: Words[v.EditableHeader] = key(
        ["X-Should-Retry"], "Response headers whose value `false` forbids a retry on that URL."
    )


class TimeoutsSection(Section):
    """How long each part of a request may take."""

    connect: v.Timeout = key("2s", "For DNS, the connection and the TLS handshake.")
    attempt: v.TimeoutOrOff = key("off", "For one attempt, up to the response's head.")
    total: v.TimeoutOrAuto = key(
        "auto",
        "For all attempts and waits, up to the response's head. `auto`: no retry or wait starts "
        "after 60s, but the attempt under way goes on.",
    )
    idle: v.TimeoutOrAuto = key(
        "auto",
        "For a gap in a body or tunnel, and for a blocked write. `auto`: 5m, but streams and "
        "tunnels may be quiet for longer.",
    )


class BudgetSection(Section):
    """The limit on a route's retries."""

    ratio: v.RatioOrAuto = key(
        "auto", "Tokens earned by each success. `auto`: 20%, and more while retries help."
    )
    floor: v.Rate = key("10/s", "Tokens that need no successes.")
    window: v.Timeout = key("10s", "How long a success or a spent token counts.")


class BreakerSection(Section):
    """When requests to a failing URL are held, and then refused."""

    failures: v.Failures = key("10", "Failed attempts in a row that start the hold.")
    hold: v.Duration = key("5s", "How long requests wait for the upstream before it is given up.")
    open_for: v.Timeout = key("1s", "The time between probes while the breaker is open.")
    statuses: v.Statuses | None = key(
        None, "Statuses that count as failures; if absent, the transient ones from 500 up."
    )
    failure_ratio: v.ShareOrOff = key("off", "Also trip when this share of attempts fails.")
    slow: v.TimeoutOrOff = key("off", "Also trip when `slow_ratio` of attempts take longer.")
    slow_ratio: v.Share = key("50%", "The share of slow attempts that trips it.")
    window: v.Timeout = key("10s", "The time over which those shares are taken.")
    min_requests: v.Count = key("20", "Fewer attempts in the window have no share that counts.")

    def unused(self) -> str | None:
        """Asked once the policy has been merged with those that it extends."""
        if self.given("slow_ratio") and not self.given("slow"):
            return "slow_ratio needs to know what is slow; add slow, such as 2s"
        if not self.given("slow", "failure_ratio") and (
            keys := self.given("window", "min_requests")
        ):
            return f"{keys[0]} belongs to a ratio; add failure_ratio or slow"
        return None


class PauseSection(Section):
    """Which requests one `Retry-After` stops."""

    scope: Choice[Literal["route", "url"]] = key(
        "route", "What a `Retry-After` stops: the `route`, or only the `url` that sent it."
    )
    shared: v.Flag = key("false", "Pause all proxies that use the `store`.")
    json: v.JmesPath | None = key(  # type: ignore[assignment]
        None, "A value in the request's body, such as `model`; each is paused alone."
    )
    key: Words[v.HeaderName] | None = key(
        None,
        "Request headers; each set of their values is paused alone, and with `[]` the whole "
        "route. If absent, each caller is.",
    )


class HedgeSection(Section):
    """When a slow attempt is raced by a second."""

    after: v.HedgeAfter = key("p95", "A time, or a percentile of the route's recent latency.")


class DedupeSection(Section):
    """How a request with an idempotency key is run only once."""

    ttl: v.Timeout = key("24h", "How long a key is remembered after its request has ended.")
    max_size: v.Size = key("1MiB", "A larger response body is relayed, but not kept.")
    without_store: Choice[Literal["reject", "allow"]] = key(
        "reject", "When a key cannot be checked: `reject` with 503, or `allow` a second run."
    )
    key: Words[v.HeaderName] = key(
        [], "Request headers, such as a tenant's id; each set of values has keys of its own."
    )


class PolicySection(Section):
    """How a route's requests are retried, and its upstream protected."""

    extends: PolicyName | None = key(None, "The policy to start from; if absent, `default`.")
    retry: RetrySection = key({}, "What is retried, and how often.")
    caller_headers: Words[v.HeaderName] = key(
        ["Authorization", "X-Api-Key", "Api-Key"],
        "Further request headers that are credentials, and so tell callers apart.",
    )
    identity_ignores: Words[v.HeaderName] = key(
        [], "Further headers and cookies that say nothing about who is asking."
    )
    timeouts: TimeoutsSection = key({}, "How long things may take.")
    budget: Switch[BudgetSection] = key("on", "Limits a route's retries to a share of successes.")
    breaker: Switch[BreakerSection] = key("on", "Holds, then refuses, requests to a sick URL.")
    pause: Switch[PauseSection] = key("off", "Lets one `Retry-After` pace its caller's requests.")
    hedge: Switch[HedgeSection] = key("off", "Races a slow GET, HEAD or OPTIONS with a second.")
    dedupe: Switch[DedupeSection] = key("off", "Runs a request with an idempotency key only once.")
