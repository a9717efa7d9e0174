"""One try at an upstream: send it, classify its outcome, and tell whoever must know."""

from collections.abc import Awaitable, Sequence
from math import inf

from retry_proxy.http.heads import Field
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Abort, Failure, Kind, Outcome, Reason
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.net.timer import CLOCK_SLACK
from retry_proxy.protection.admission import Admission
from retry_proxy.protection.permit import Permit
from retry_proxy.retry.classifier import Verdict
from retry_proxy.retry.decide import FIRST_TRY, Retry
from retry_proxy.retry.policy import Rule
from retry_proxy.retry.reading import classify_arriving
from retry_proxy.retry.state import RequestState

NOTABLE_WAIT = 0.1  # of a request's time
PROBE_STREAM = 0.5  # seconds after which a stream that has not failed shows a recovery


class Attempt(Permit, UpstreamRequest):
    """To the gates it is a permit, and to a transport the request to send.

    It exists from before it waits until its response has been relayed. Its owner must `end` it.
    """

    state: RequestState
    client: Request
    _expires: float  # by `timeouts.attempt` alone
    # Set when it has an outcome.
    took: float
    verdict: Verdict | None  # None for a success

    # Python 3.11 is slow to read a class's default, and to add an attribute late.
    __slots__ = (
        *("_expires", "_headroom", "_postponed", "_serial", "_token", "body", "client", "deadline"),
        *("endpoint", "held", "host", "in_slow_start", "leave_throttle", "lines", "method"),
        *("probe", "sent", "target", "timeouts", "took", "upgrade", "verdict", "_awaits_end"),
        *("replica", "state", "admission", "kind", "budget", "live", "retry", "number", "outcome"),
        *("is_granted", "fresh", "avoid", "connection", "carrier"),
    )

    def __init__(
        self, state: RequestState, admission: Admission, kind: Kind, retry: Retry = FIRST_TRY
    ) -> None:
        self.state, self.admission, self.kind = state, admission, kind
        self.budget, self.live = admission.budget, admission.live
        self.retry = retry  # the decision that led to it
        self.number = 0  # among the request's attempts; 0 until it is sent
        self.outcome: Outcome | None = None
        self._postponed = 0.0  # seconds for which the client's body was on its way
        self.is_granted = self.held = self.probe = self.in_slow_start = False
        self.fresh = self._awaits_end = False
        self.avoid = self.connection = self.carrier = None
        self.leave_throttle = self._headroom = self._token = None

    def send(self) -> Awaitable[Outcome]:
        """It must have been granted a URL. Give the outcome to `receive`."""
        state, endpoint = self.state, self.endpoint
        self.client = request = state.request
        self.body = state.body
        self.timeouts = timeouts = state.policy.timeouts
        limit = timeouts.attempt
        if state.attempts or state.queued:
            self._catch_up()
            limit = self.live.attempt_timeout
        self.number = state.attempts = state.attempts + 1
        state.endpoint = endpoint
        self.sent = now = state.clock.loop.time()
        if self.budget is not None and self.budget.headroom is not None:
            self._headroom = self.budget.note_attempt(now)
        self._serial = next(self.replica.numbers)
        if self.admission.pauses is not None:
            self.admission.pauses.queue_for(state, endpoint).pause.sending(now)

        self._expires = expires = now + limit
        deadline = state.attempt_deadline()
        self.deadline = expires if expires < deadline else deadline
        if timeouts.is_total_soft:
            self.live.waiters.unanswered[self] = now

        ours = state.extra_fields
        if self.number > 1 or state.client_deadline != inf:
            times = now - state.started, state.hard_deadline() - now
            ours += (*state.classifier.attempt_fields(request, self.number, *times),)
        self.method, self.upgrade = request.method, request.upgrade
        self.target, self.host, self.lines = endpoint.forward(request, ours)
        if endpoint.health.is_alone:
            return self.replica.transport.send(self)
        return self.send_among_several(self)

    def receive(self, outcome: Outcome) -> Awaitable[None] | None:
        """Classify the outcome. If its body is still arriving, returns what must be awaited."""
        state, self.carrier = self.state, None
        now = state.clock.loop.time()
        if type(outcome.body) is not bytes:
            return self._receive_arriving(outcome, now)
        self._settle(outcome, state.classifier.classify_outcome(outcome, state.clock.unix), now)
        return None

    async def _receive_arriving(self, response: Outcome, now: float) -> None:
        state, until = self.state, min(self.deadline, self.state.deadline)
        self._settle(*await classify_arriving(state, response, until, self._can_take_over), now)

    def _settle(self, outcome: Outcome, verdict: Verdict | None, now: float) -> None:
        self.outcome, self.verdict, self.took = outcome, verdict, now - self.sent
        if (connection := self.connection) is not None and connection.note(outcome):
            self.avoid = connection
        if verdict is None:
            if type(outcome.body) is bytes or outcome.status == 101:
                self.report_response(outcome, now, self.took - self._postponed)
            else:
                self._await_end()
            if outcome.synthetic or (outcome.status > 400 and outcome.is_refusal()):
                self.state.without_effect += 1
        else:
            state, pauses = self.state, self.admission.pauses
            state.note_fault(self.endpoint, outcome, verdict, now := state.clock.now())
            if verdict.transient and verdict.retry_after is not None and pauses is not None:
                pauses.queue_for(state, self.endpoint).refused(verdict.retry_after, self.sent, now)
            self._report_failure(outcome, verdict)
            self.end()

    def cut(self, failure: Failure) -> None:
        """The response that was being relayed has broken off."""
        self.outcome = failure
        self.verdict = self.state.classifier.classify_outcome(failure, self.state.clock.unix)
        self.end()

    def discard(self, lost_race: bool = False) -> None:
        """End it, with whatever response it has."""
        if self.outcome is not None:
            self.outcome.close()
        self.end(lost_race)

    def end(self, lost_race: bool = False) -> None:
        """Count the attempt if it was sent, and give back all that it holds. May be repeated."""
        if not self.number:
            self.refund_token()
        elif self.is_granted:
            self.live.waiters.unanswered.pop(self, None)
            if (outcome := self.outcome) is None:
                result, self.took = "cancelled", self.state.clock.now() - self.sent
                self.abandon()
                self.report_nothing(out_of_time=not lost_race)
            else:
                if self._awaits_end:
                    self._report_end()
                result = "ok" if self.verdict is None else outcome.fault or "status"
            label = self.endpoint.health.label
            self.state.events.attempt_ended(label, self.kind, result, outcome, self.took)
        self.release()

    # What a transport asks.

    def survives_reset(self) -> bool:
        return self._is_retried(self.state.policy.rules.on_reset)

    def postpone(self, seconds: float) -> float:
        """The deadline is worked out anew: a body whose copy is lost cannot be handed over."""
        if not seconds and self.state.hand_over_at == inf:
            return self.deadline
        self.state.postpone(seconds)
        self._expires += seconds
        self._postponed += seconds
        self.deadline = min(self._expires, self.state.attempt_deadline())
        return self.deadline

    def inform(self, interim: Response) -> None:
        self.endpoint.inform(self.client, interim)

    def trailers(self) -> Sequence[Field]:
        sent = self.body.trailers if self.body is not None else ()
        return sent and self.endpoint.forwarding.trailers(self.client, sent)

    def _catch_up(self) -> None:
        """With what has happened during a wait, or an earlier attempt."""
        state = self.state
        if state.body is not None and state.request.has_left():
            raise Abort(Reason.CLIENT_LEFT)
        if state.response is not None and not state.response.has_arrived():
            # A body that never ends could tie up the very worker that this attempt needs.
            state.set_response(None)

    def _can_take_over(self) -> bool:
        """Whether a retry or a layer would serve the request if this attempt timed out now."""
        state, now = self.state, self.state.clock.now()
        rule = state.policy.rules.on_timeout
        retry_at = now + rule.backoff.longest(self.retry.backoffs + 1) + CLOCK_SLACK
        if self._is_retried(rule) and retry_at < state.effective_deadline():
            return self.admission.has_token(state, now) or state.can_hand_over()
        is_wanted = rule.action != "cancel" or now + CLOCK_SLACK >= state.hand_over_at
        return is_wanted and state.can_hand_over()

    def _is_retried(self, rule: Rule) -> bool:
        state = self.state
        return (
            state.repeatable
            and state.stays_replayable()
            and rule.action != "cancel"
            and state.attempts_here < rule.max_attempts
            and not self.live.forbids_retry(state)
            and not state.classifier.is_nested(state.request)
        )

    def _await_end(self) -> None:
        """A response's end is its outcome. No other request is kept waiting for that."""
        self._awaits_end = True
        if self.in_slow_start:
            self._make_room()
        if not self.replica.healthy:
            self.state.clock.loop.call_later(PROBE_STREAM, self._report_end)

    def _report_end(self) -> None:
        if not self._awaits_end:
            return
        self._awaits_end, state, outcome = False, self.state, self.outcome
        assert outcome is not None
        is_unfinished = isinstance(outcome, Response) and not outcome.has_arrived()
        if self.verdict is not None:
            self._report_failure(outcome, self.verdict)
        elif is_unfinished and state.is_client_out_of_time():
            self.report_nothing(out_of_time=True)
        else:
            self.report_response(outcome, state.clock.now(), max(0.0, self.took - self._postponed))

    def _report_failure(self, outcome: Outcome, verdict: Verdict) -> None:
        self.report_to_budget(succeeded=False)
        self.replica.latency.judge(False, self.took)
        now, breaker = self.state.clock.now(), self.state.policy.breaker
        took = self.took - self._postponed
        by_default = breaker is None or breaker.statuses is None
        if outcome.fault is None and not (
            by_default and verdict.transient and outcome.effective_status() >= 500
        ):
            self.report_response(outcome, now, took, ok=False)
        elif outcome.already_counted:
            self.report_nothing()
        elif self._was_cut_short(now):
            self.report_nothing(out_of_time=True)
        # A lasting fault trips nothing, but neither is it the recovery that a probe looks for.
        elif verdict.transient or self.probe:
            self.report_fault(outcome, now, took)
        else:
            self.report_nothing()

    def _was_cut_short(self, now: float) -> bool:
        """Whether time ran out because the client, or a queue of ours, left the upstream little."""
        state = self.state
        if now < self.deadline - 0.001 or self.deadline == self._expires:
            return False
        waited_long = state.queued > NOTABLE_WAIT * (self.deadline - state.started)
        return self.deadline == state.client_deadline or (waited_long and not self.probe)
