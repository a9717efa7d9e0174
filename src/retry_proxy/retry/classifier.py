"""Judges a request (may it be repeated?) and an attempt's outcome (is it a fault?)."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Literal

from retry_proxy.http import grpc
from retry_proxy.http.content import Content, Reader
from retry_proxy.http.heads import Field, number
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Outcome
from retry_proxy.retry.policy import Backoff, Policy, Rule, WireSettings
from retry_proxy.retry.retry_after import least_wait

# What makes a request repeatable. A key does so only at the upstream that saw it.
RepeatableBy = Literal["method", "body", "key", "generated_key"]

CONDITIONAL_WRITES = frozenset({"PUT", "DELETE"})
CONDITIONS = ("if-match", "if-none-match", "if-unmodified-since")
_AMZ_ATTEMPT = re.compile(r"attempt=([0-9]+)")
# Header: the value that it has on a first attempt.
_ATTEMPT_COUNTERS = {
    "x-retry-attempt": 1,
    "x-envoy-attempt-count": 1,
    "x-stainless-retry-count": 0,
    grpc.PREVIOUS_ATTEMPTS: 0,
}
_NO_BACKOFF = Backoff("constant", 0, 1, 0, 0)


@dataclass(slots=True)
class Verdict:
    """On an outcome that is a fault."""

    rule: Rule  # how the policy treats it
    retry_after: float | None  # the seconds that the upstream asks us to wait
    vetoed: bool  # whether the upstream says not to retry
    vetoed_everywhere: bool = False  # and means its other URLs too

    @property
    def transient(self) -> bool:
        return self.rule.action != "cancel"


@dataclass(frozen=True, slots=True)
class Classifier:
    """For HTTP. A request's classifier is chosen once, by its protocol."""

    policy: Policy
    adds_condition: bool  # the route itself sets one of CONDITIONS
    passes: Callable[[bytes], bool]  # whether the route lets a header of the client's through

    @property
    def key_header(self) -> bytes:
        return self.policy.idempotency_header.encode()

    def classify_request(
        self, request: Request, content: Content | None = None
    ) -> RepeatableBy | None:
        """Why the request may be sent again after it was written; None if it may not."""
        method, policy = request.method, self.policy
        # Had a conditional write worked, its condition would now be false: a misleading 412.
        if method in policy.methods and not (
            method in CONDITIONAL_WRITES
            and (self.adds_condition or any(request.header(n) is not None for n in CONDITIONS))
        ):
            return "method"
        if content and any(each.mismatch(request, content) is None for each in policy.safe_when):
            return "body"
        if policy.idempotency_key == "off":
            return None
        name = self.key_header.lower()
        if self.passes(name) and name not in request.hop_by_hop and request.header(name.decode()):
            return "key"
        return "generated_key" if policy.idempotency_key == "generate" else None

    def needs_body(self, request: Request) -> bool:
        """Whether the request's body could change anything."""
        return self.policy.pause_json is not None or self.classify_request(request) != "method"

    def pause_value(self, content: Content | None) -> str | None:
        path = self.policy.pause_json
        return path.text_in(content) if path and content else None

    def reader_for(self, response: Response) -> Reader | None:
        """None if no rule will see the body, so that there is nothing to wait for."""
        # A call's client may wait for one message before it sends the next.
        is_wanted = self.policy.rules.need_body(response)
        if not is_wanted or grpc.is_grpc(response.header("content-type")):
            return None
        reader = self.policy.reader(response)
        return None if reader.done else reader

    def classify_outcome(self, outcome: Outcome, unix_time: Callable[[], float]) -> Verdict | None:
        """For one of which no more will come. None for a success."""
        if 0 < (status := outcome.status) < 500 and status not in self.policy.rules.statuses:
            return None
        reader = self.reader_for(outcome) if isinstance(outcome, Response) else None
        if reader is None or not isinstance(outcome.body, bytes):
            return self.classify_content(outcome, None, unix_time)
        reader.show(outcome.body, is_whole=True)
        return self.classify_content(outcome, reader.content, unix_time)

    def classify_content(
        self, outcome: Outcome, content: Content | None, unix_time: Callable[[], float]
    ) -> Verdict | None:
        """The same, for a response whose body the caller has read."""
        if (rule := self.policy.rules.classify(outcome, content)) is None:
            return None
        header, now, vetoes = outcome.header, unix_time(), self.policy.veto_headers
        vetoed = any((header(name.lower()) or "").lower() == "false" for name in vetoes)
        in_body = rule.wait_json.wait(content, header, now) if content and rule.wait_json else None
        return Verdict(rule, least_wait(header, rule.wait_header, now, in_body), vetoed)

    def classify_end(
        self, response: Response, trailers: Sequence[Field], unix_time: Callable[[], float]
    ) -> Verdict | None:
        """For a response whose head was no fault."""
        return None

    def client_timeout(self, request: Request) -> float:
        """The seconds for which the client says that it will wait."""
        if b"x-request-timeout-ms" not in request.noted:
            return inf
        return (number(request.header("x-request-timeout-ms")) or inf) / 1000  # 0 sets no limit

    def attempt_fields(
        self, request: Request, attempt: int, spent: float, left: float
    ) -> list[Field]:
        """Tell the upstream which attempt this is, and how long it has."""
        fields = [(b"X-Retry-Attempt", b"%d" % attempt)] if attempt > 1 else []
        if Classifier.client_timeout(self, request) != inf:
            fields.append((b"X-Request-Timeout-Ms", b"%d" % max(1, round(left * 1000))))
        return fields

    def veto_fields(self) -> list[Field]:
        """We have retried, so whoever is above us should not."""
        return [(name.encode(), b"false") for name in self.policy.veto_headers]

    def is_nested(self, request: Request) -> bool:
        """Whether the request gets one attempt only, because it is already its sender's retry."""
        if not self.policy.fail_fast_when_nested:
            return False
        header = request.header
        for name, first in _ATTEMPT_COUNTERS.items():
            if (text := header(name)) and (number(text) or 0) > first:
                return True
        amazon = _AMZ_ATTEMPT.search(text) if (text := header("amz-sdk-request")) else None
        return amazon is not None and (number(amazon[1]) or 0) > 1


@dataclass(frozen=True, slots=True)
class GrpcClassifier(Classifier):
    """For calls, whose status is in their trailers."""

    def classify_outcome(self, outcome: Outcome, unix_time: Callable[[], float]) -> Verdict | None:
        if isinstance(outcome, Response) and outcome.status == 200:
            return self.classify_end(outcome, (), unix_time)
        return Classifier.classify_outcome(self, outcome, unix_time)

    def classify_end(
        self, response: Response, trailers: Sequence[Field], unix_time: Callable[[], float]
    ) -> Verdict | None:
        """The call's status is noted on the response."""
        if response.status != 200:
            return None
        response.grpc_status = status = grpc.final_status(response, trailers)
        if status is grpc.OK:
            return None
        head = Response(200, [*trailers, *response.fields])
        head.grpc_status = status
        verdict = self.classify_content(head, None, unix_time)
        if verdict is None or (text := head.header(grpc.PUSHBACK)) is None:
            return verdict
        if (wait := grpc.pushback(text)) is None:
            return Verdict(verdict.rule, None, vetoed=True, vetoed_everywhere=True)
        # It is the whole wait, not the least.
        return Verdict(replace(verdict.rule, backoff=_NO_BACKOFF), wait or None, verdict.vetoed)

    def client_timeout(self, request: Request) -> float:
        of_call = grpc.timeout(request)
        return min(Classifier.client_timeout(self, request), inf if of_call is None else of_call)

    def attempt_fields(
        self, request: Request, attempt: int, spent: float, left: float
    ) -> list[Field]:
        fields = Classifier.attempt_fields(self, request, attempt, spent, left)
        # This bounds the whole call, and `total` only the wait for its head. Until some of it is
        # spent, the client's own header says what is left.
        if spent and (timeout := grpc.timeout(request)) is not None:
            fields.append(grpc.timeout_field(timeout - spent))
        if attempt > 1:
            earlier = int(number(request.header(grpc.PREVIOUS_ATTEMPTS)) or 0)
            fields.append((grpc.PREVIOUS_ATTEMPTS.encode(), b"%d" % (earlier + attempt - 1)))
        return fields

    def veto_fields(self) -> list[Field]:
        fields = Classifier.veto_fields(self)
        return fields and [*fields, grpc.pushback_field(None)]


@dataclass(slots=True)
class RouteSettings:
    """What the core needs of a route."""

    name: str
    policy: Policy
    wire: WireSettings
    classifier: Classifier = field(init=False)
    grpc_classifier: Classifier = field(init=False)
