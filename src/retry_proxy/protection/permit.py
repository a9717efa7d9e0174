"""One attempt's dealings with the budget, the breaker and the throttle."""

from collections.abc import Callable, Sequence
from math import inf

from retry_proxy.http.outcome import Failure, Fault, Kind, Outcome
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.protection.breaker import Breaker, State
from retry_proxy.protection.budget import Budget, Headroom, Ledger
from retry_proxy.protection.context import RequestContext
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.health import Replica
from retry_proxy.protection.latency import HUNG_AFTER
from retry_proxy.protection.live import Live
from retry_proxy.protection.request_class import target_of

SAMPLE_EVERY = 0.1  # to learn from every good response would cost a healthy route too much
LONG_UPLOAD = 64 * 1024  # while such a body is on its way, no answer is due
_SLOW = "the upstream took {:.1f} s to respond"


class Permit:
    """Holds what the gates have granted, so that one call gives it back, and reports to them.

    Each grant is written on it before its request wakes, so nothing is lost if the request is
    cancelled in between.
    """

    state: RequestContext
    budget: Budget | None
    live: Live
    kind: Kind
    is_granted: bool  # whether it holds `replica`
    endpoint: Endpoint
    replica: Replica
    sent: float
    _serial: int  # its number at the replica, whose breaker must hear once how it ended

    held = False  # whether it had to wait for a healthy URL
    probe = False  # whether its outcome is to tell the breaker if the URL has recovered
    in_slow_start = False  # whether it counts toward the window of the URL's slow start
    out_of_time = False  # whether its request ran out of time, or its client left, while it ran
    lost_in_crash = False  # whether it was lost with all that its replica had in flight
    # With `pause.scope: url`: the URL whose turn comes first, and those that are paused.
    preferred: Endpoint | None = None
    paused: Sequence[Endpoint] = ()
    leave_throttle: Callable[[], None] | None = None
    _headroom: Headroom | None = None  # if that has counted the attempt, until its end
    _token: tuple[Ledger, float] | None = None  # where and when it took one

    def grant(
        self, endpoint: Endpoint, replica: Replica, probe: bool = False, in_slow_start: bool = False
    ) -> None:
        self.endpoint, self.replica, self.is_granted = endpoint, replica, True
        endpoint.health.in_flight += 1
        replica.in_flight += 1
        if probe:
            self.probe = True
            replica.probes_out += 1
        elif in_slow_start:
            self.in_slow_start = True
            replica.slow_start.in_flight += 1

    def release(self) -> None:
        """Give back the replica and the throttle's slot."""
        if self.is_granted:
            self.endpoint.health.in_flight -= 1
            self.replica.in_flight -= 1
            if self.probe or self.in_slow_start:
                self._make_room()
            self.is_granted = False
        if (leave := self.leave_throttle) is not None:
            self.leave_throttle = None
            leave()

    def take_token(self, now: float) -> None:
        budget, which = self.budget, self.state.request_class
        if budget is not None and (ledger := budget.ledger_for(which, now)):
            ledger.take(which, now)
            self._token = ledger, now

    def refund_token(self) -> None:
        if self._token is not None:
            (ledger, taken), self._token = self._token, None
            ledger.refund(self.state.request_class, taken)

    async def send_among_several(self, request: UpstreamRequest) -> Outcome:
        """Send it, and measure the replica. If that takes no connection, go on to another.

        Nothing has been written then, and a client with no proxy would try the next address too.
        So this is part of one attempt, whatever the request and the policy.
        """
        state, health, body = self.state, self.endpoint.health, request.body
        while True:
            replica, began, outcome = self.replica, state.clock.now(), None
            state.sent_to += (replica,)
            is_upload = body and not body.source.end and (body.length or inf) > LONG_UPLOAD
            is_slow = bool(health.slow) and state.request_class.operation in health.slow
            replica.latency.sending(began, bool(is_upload or is_slow))
            try:
                outcome = await replica.transport.send(request)
            finally:
                now = state.clock.now()
                took = now - (began if body is None else max(began, body.moved_at))
                replica.latency.ended(took, outcome is not None and outcome.status > 0, now)
            if outcome.status and took > HUNG_AFTER / 2:
                health.slow.put(state.request_class.operation, None)
            elif outcome.status and is_slow:
                health.slow.pop(state.request_class.operation, None)
            if outcome.fault is not Fault.CONNECT or outcome.synthetic or not health.healthy:
                return outcome
            other = health.pick(state.sent_to)
            is_late = now >= min(request.deadline, state.effective_deadline())
            if is_late or other in state.sent_to or (body and not body.is_replayable()):
                return outcome
            self.report_fault(outcome, now, took)
            replica.latency.judge(False, took)
            slot, self.leave_throttle = self.leave_throttle, None  # which it keeps
            self.release()
            self.grant(self.endpoint, other)
            self.leave_throttle = slot
            self._serial = next(other.numbers)

    def report_to_budget(self, succeeded: bool) -> None:
        if (headroom := self._headroom) is not None:
            self._headroom = None
            headroom.ended(self.sent, succeeded)

    def report_response(self, response: Outcome, now: float, took: float, ok: bool = True) -> None:
        """To the breaker it is no fault, even if not `ok`, unless its own settings say so."""
        replica, health = self.replica, self.endpoint.health
        if ok:
            if self._headroom is not None:
                self.report_to_budget(succeeded=True)
            # An attempt that needed no token earns new ones. Any other gets back its own at most.
            if self._token is None and self.budget is not None:
                self.budget.successes.add(now)
            elif self.kind is not Kind.HEDGE:
                self.refund_token()
            replica.crash.losses = 0
            if replica.latency.failures or not health.is_alone:
                replica.latency.judge(response.effective_status() < 400, took)
        if (breaker := replica.breaker) is None:
            return
        statuses = breaker.settings.statuses
        if statuses is not None and response.effective_status() in statuses:
            self.report_fault(response, now, took)
            return
        if breaker.ratios is not None and self._count_ratios(breaker, now, took):
            return
        is_usual = replica.healthy and not (health.watchers or self.in_slow_start or self.probe)
        if now >= health.sample_at:
            health.sample_at = now + SAMPLE_EVERY
            breaker.failing.proven.put(self.state.request_class, None)
            if is_usual:
                replica.slow_start.learn(took)
        breaker.good(self._serial, now)
        if not is_usual:
            replica.note_state()
            replica.slow_start.good(took, now)
            self._make_room()

    def report_fault(self, outcome: Outcome, now: float, took: float) -> None:
        replica = self.replica
        if outcome.fault is Fault.RESET or outcome.status == 502:  # a gateway's word for a reset
            self.lost_in_crash = replica.crash.explains(self.sent, now)
        if (breaker := replica.breaker) is not None:
            replica.note_fault(outcome)
            breaker.count(self._serial, True, took, now)
            self._report_bad(breaker, now, outcome.fault is Fault.CONNECT)

    def report_nothing(self, out_of_time: bool = False) -> None:
        """The attempt ended in a way that says nothing about the upstream."""
        self.out_of_time = out_of_time
        self.report_to_budget(succeeded=False)
        if (breaker := self.replica.breaker) is not None:
            breaker.remember(self._serial, None)

    def _count_ratios(self, breaker: Breaker, now: float, took: float) -> bool:
        """Returns whether the response was too slow to pass for a sign of health."""
        breaker.count(self._serial, False, took, now)
        if breaker.state is State.CLOSED:
            return False
        if not breaker.is_slow(took):
            breaker.failing.forget(self.state.request_class)
            self.replica.note_state()
            return False
        self.replica.note_fault(Failure(Fault.TIMEOUT, _SLOW.format(took)))
        self._report_bad(breaker, now, connect=False)
        return True

    def _report_bad(self, breaker: Breaker, now: float, connect: bool) -> None:
        replica, state = self.replica, self.state
        if not connect:
            which = state.request_class
            breaker.failing.note_failure(which, target_of(state.request, which))
            self.endpoint.health.sample_at = now
        breaker.failed(self._serial, hash((id(state), state.started)), self.sent, now, connect)
        replica.slow_start.bad(now)
        self._make_room()

    def _make_room(self) -> None:
        """For the next probe, or the next of the backlog."""
        replica = self.replica
        replica.probes_out -= self.probe
        replica.slow_start.in_flight -= self.in_slow_start
        self.probe = self.in_slow_start = False
        replica.sync()
