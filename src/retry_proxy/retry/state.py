"""What is remembered about one request. Layers read it, and change it through its methods."""

import uuid
from collections.abc import Callable
from math import inf

from retry_proxy.http import heads
from retry_proxy.http.content import Content
from retry_proxy.http.heads import Field
from retry_proxy.http.identity import Identity
from retry_proxy.http.messages import DEADLINES, Body, Request, Response
from retry_proxy.http.outcome import Outcome
from retry_proxy.http.replay import Quotas, ReplayBody
from retry_proxy.net.timer import Clock
from retry_proxy.protection.context import RequestContext
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.events import Events
from retry_proxy.protection.request_class import RequestClass, class_of
from retry_proxy.retry.classifier import RouteSettings, Verdict

_RANGE_HEADERS = frozenset({b"range", b"if-range"})

# Whether a layer could serve the request in the upstream's place. It is told whether that would be
# after an attempt that may have run.
Standby = Callable[[bool], bool]


class RequestState(RequestContext):
    """Whoever makes one must `close` it."""

    may_have_run = False  # by the word of an attempt that failed
    without_effect = 0  # attempts that are known to have changed nothing
    last: Outcome | None = None  # how the latest failed attempt at this upstream ended
    left_behind: tuple[Endpoint, Outcome] | None = None  # the same, at the upstream that it left
    _class: RequestClass | None = None
    _standby: Standby | None = None
    _overtime = 0.0  # how much of `total` lies beyond `deadline`: see `outlast_client`

    # Python 3.11 is slow to read a class's default, and to add an attribute late.
    __slots__ = (
        *("attempts", "body", "classifier", "client_deadline", "clock", "config", "deadline"),
        *("endpoint", "events", "extra_fields", "hand_over_at", "owners", "policy", "queued"),
        *("quotas", "repeatable_by", "request", "responder", "response", "started"),
    )

    def __init__(
        self, config: RouteSettings, clock: Clock, quotas: Quotas, request: Request, events: Events
    ) -> None:
        self.config, self.clock, self.quotas = config, clock, quotas
        self.request, self.events, self.policy = request, events, config.policy
        self.classifier = config.grpc_classifier if request.is_grpc else config.classifier
        self.repeatable_by = self.classifier.classify_request(request)
        self.attempts, self.queued = 0, 0.0
        self.owners = 1  # a layer that outlasts the client is an owner too
        self.endpoint: Endpoint | None = None  # of the latest attempt
        self.response: Response | None = None  # the latest that may still be relayed
        self.responder: Endpoint | None = None  # where that came from
        self.extra_fields: tuple[Field, ...] = ()  # headers of ours, for every further attempt
        self.body: ReplayBody | None = None
        self.started = now = clock.loop.time()
        self.deadline = now + self.policy.timeouts.total  # no retry or wait starts after it
        self.client_deadline = self.hand_over_at = inf
        if request.noted and not DEADLINES.isdisjoint(request.noted):
            self.client_deadline = now + self.classifier.client_timeout(request)
            self.deadline = min(self.deadline, self.client_deadline)
        if request.body is not None or self.repeatable_by == "generated_key":
            self._prepare_for_repeats()

    def note_content(self, content: Content | None) -> None:
        """The request's body has been read ahead, before any attempt."""
        self.postpone(self.clock.now() - self.started)
        self.pause_value = self.classifier.pause_value(content)
        self._class = None  # if it has been asked for, it lacks that value
        self.repeatable_by = self.classifier.classify_request(self.request, content)
        self.extra_fields = ()
        self._prepare_for_repeats()

    def _prepare_for_repeats(self) -> None:
        request, policy = self.request, self.policy
        if self.repeatable_by == "generated_key":
            self.extra_fields = ((self.classifier.key_header, str(uuid.uuid4()).encode()),)
        if request.body is not None:
            most = policy.max_replay
            limit = most if self.repeatable_by or policy.rules.any_safe_to_repeat else 0
            self.body = ReplayBody(request.body, request.length, limit, self.quotas, most)

    # What is known.

    @property
    def identity(self) -> Identity:
        return self.policy.identity

    @property
    def request_class(self) -> RequestClass:
        if self._class is None:
            self._class = class_of(self.request, self.config.name, self.identity, self.pause_value)
        return self._class

    @property
    def repeatable(self) -> bool:
        return self.repeatable_by is not None

    @property
    def idempotent(self) -> bool:
        """Repeatable at any upstream. A key makes it so only at the one that saw the key."""
        return self.repeatable_by in ("method", "body")

    def is_replayable(self) -> bool:
        """Whether the body can be sent from its start now."""
        return self.body is None or self.body.is_replayable()

    def stays_replayable(self) -> bool:
        """Whether that is expected to hold after the next attempt too."""
        return self.body is None or not self.body.lost

    def may_have_side_effects(self) -> bool:
        """Attempts that succeeded, were interrupted or are still under way count too."""
        return self.attempts > self.without_effect

    def must_not_be_repeated(self) -> bool:
        key_holds = self.repeatable_by == "key" and not self.has_moved
        return self.may_have_side_effects() and not (self.idempotent or key_holds)

    # Time.

    def effective_deadline(self) -> float:
        is_sooner = self.hand_over_at < self.deadline
        return self.hand_over_at if is_sooner and self.can_hand_over(False) else self.deadline

    def attempt_deadline(self) -> float:
        """Until when the attempt under way may go on."""
        is_soft = self.policy.timeouts.is_total_soft
        limit = self.client_deadline if is_soft else self.deadline + self._overtime
        return self.hand_over_at if self.hand_over_at < limit and self.can_hand_over() else limit

    def hard_deadline(self) -> float:
        """The same, where no layer stands by."""
        return self.client_deadline if self.policy.timeouts.is_total_soft else self.deadline

    def is_client_out_of_time(self) -> bool:
        """Its clock started before ours, so it gives up a little before its deadline."""
        return self.clock.now() - self.started > 0.9 * (self.client_deadline - self.started)

    def outlast_client(self) -> float:
        """Become an owner, whose attempts neither end at the client's deadline nor pass it on.

        Returns that deadline. Still no retry or wait starts after it.
        """
        self.owners += 1
        until, self.client_deadline, request = self.client_deadline, inf, self.request
        if until != inf:
            timeout = self.classifier.client_timeout(request)
            self._overtime = max(0.0, self.policy.timeouts.total - timeout)
            request.lines = heads.remove(request.lines, DEADLINES)
            request.hop_by_hop |= DEADLINES
        return until

    def stand_by(self, after: float, can_serve: Standby) -> None:
        """A layer wants the request back after so long, provided that it could serve it then."""
        self._standby, self.hand_over_at = can_serve, self.clock.now() + after
        if self.policy.timeouts.is_total_soft:
            self.hand_over_at = min(self.hand_over_at, self.deadline + self._overtime)

    def can_hand_over(self, after_run: bool = True) -> bool:
        return self._standby is not None and self._standby(after_run)

    def postpone(self, seconds: float) -> None:
        """The timeouts stand still while the client's body is on its way."""
        self.deadline += seconds
        self.client_deadline += seconds
        self.hand_over_at += seconds

    # What has happened.

    def note_fault(
        self, endpoint: Endpoint, outcome: Outcome, verdict: Verdict, now: float
    ) -> None:
        self.tried += (endpoint,)
        may_have_run = outcome.written and not verdict.rule.safe_to_repeat
        self.may_have_run |= may_have_run
        self.without_effect += not may_have_run or outcome.synthetic or outcome.is_refusal()
        if verdict.vetoed:
            self.vetoed_by += (endpoint,)
        if verdict.retry_after is not None:
            self.waits += ((endpoint, now + verdict.retry_after),)

    def note_failure(self, endpoint: Endpoint, outcome: Outcome) -> None:
        """Keep the last real response, unless a request that is not repeatable has run since."""
        self.last = outcome
        if isinstance(outcome, Response):
            self.set_response(outcome, endpoint)
        elif outcome.written and not self.repeatable:
            self.set_response(None)

    def note_conflict(self) -> None:
        """A repeat may have met what an earlier attempt did, so the request is not repeatable."""
        self.repeatable_by = None
        if self.response is not self.last:
            self.set_response(None)

    def set_response(self, response: Response | None, responder: Endpoint | None = None) -> None:
        if self.response is not None:
            self.response.close()
        self.response, self.responder = response, responder

    def replace_body(self, data: bytes) -> None:
        assert self.body is not None
        self.body.close()
        self.body = ReplayBody(Body(whole=data), len(data), len(data), self.quotas)
        self.extra_fields += ((b"Content-Length", b"%d" % len(data)),)

    def move(self, passes_key: bool) -> None:
        """Further attempts go to another upstream, with their number and time anew."""
        if self.tried and self.last is not None:
            self.left_behind = self.tried[-1], self.last
        if not (self.idempotent or passes_key):
            self.repeatable_by = None
        self.has_moved, self.attempts_elsewhere, self.queued = True, self.attempts, 0.0
        self.tried, self.vetoed_by, self.waits, self.last = (), (), (), None
        self._restart(self.client_deadline)

    def begin_resume(self, byte_range: str, validator: str) -> None:
        """Further attempts fetch the rest of a download."""
        wanted = (b"Range", byte_range.encode()), (b"If-Range", heads.encode(validator))
        self.extra_fields = (*heads.without(self.extra_fields, _RANGE_HEADERS), *wanted)
        self._restart(inf)

    def stand_down(self) -> None:
        """No layer can take the request back any more."""
        self._standby, self.hand_over_at = None, inf

    def _restart(self, client_deadline: float) -> None:
        self.stand_down()
        self.client_deadline, self._overtime = client_deadline, 0.0
        self.deadline = min(self.clock.now() + self.policy.timeouts.total, client_deadline)

    def close(self) -> None:
        """Each of its owners calls this once."""
        self.owners -= 1
        if self.owners > 0:
            return
        if self.response is not None and type(self.response.body) is not bytes:
            self.response.close()
        if self.body is not None:
            self.body.close()
