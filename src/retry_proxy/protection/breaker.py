"""The circuit breaker of one replica of one route.

Between closed and open stands `holding`: the upstream may only be restarting, so requests wait
instead of failing. The methods turn what attempts report into events; TRANSITIONS says what each
event does in each state.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from retry_proxy.protection.request_class import FailingClasses
from retry_proxy.protection.window import Latest, Window

TRIAL = 10  # after a ratio has tripped it, so many of the latest attempts must be within the ratios

PROBE_INTERVAL = 0.1  # while holding
CONNECT_PROBE_INTERVAL = 1.0  # at the longest: a bare connection costs the upstream nothing
SHARED_INTERVAL = 10.0  # at the longest, where a URL's sick replicas share its probes
DISTINCT_REQUESTS = 5  # so that one bad request and its retries cannot trip the breaker
# For GRACE_PERIOD after closing, a trip also needs SILENCE without a good response. Classes cannot
# tell apart requests that fail for their ids or bodies, and those would keep holding the others.
# So would the connect faults of one server among several, unless they come in a run.
GRACE_PERIOD = 10.0
SILENCE = 0.25
REMEMBERED = 2048  # failed or abandoned attempts, for finding runs
NEVER = float("-inf")


@dataclass(frozen=True, slots=True)
class RatioSettings:
    """The shares at which a breaker trips."""

    failure_ratio: float  # infinite when off
    slow: float  # infinite when off
    slow_ratio: float
    window: float
    min_requests: int


class Ratios:
    """A breaker's other two reasons to trip: the share of failures, and that of slow attempts."""

    def __init__(self, settings: RatioSettings) -> None:
        self.settings = settings
        self._trial: deque[tuple[bool, bool]] = deque(maxlen=min(TRIAL, settings.min_requests))
        self._all, self._failed, self._slow = (Window(settings.window) for _ in range(3))

    def add(self, failed: bool, slow: bool, now: float) -> None:
        self._all.add(now)
        self._trial.append((failed, slow))
        if failed:
            self._failed.add(now)
        if slow:
            self._slow.add(now)

    def are_exceeded(self, now: float) -> bool:
        total = self._all.total(now)
        return total >= self.settings.min_requests and self._exceed(
            self._failed.total(now) / total, self._slow.total(now) / total
        )

    def passed_trial(self) -> bool:
        """One success proves little of an upstream that was succeeding now and then all along."""
        trial = self._trial
        failed, slow = (sum(column) / len(trial) for column in zip(*trial, strict=True))
        return len(trial) == trial.maxlen and not self._exceed(failed, slow)

    def _exceed(self, failed: float, slow: float) -> bool:
        return failed >= self.settings.failure_ratio or slow >= self.settings.slow_ratio


class State(StrEnum):
    CLOSED = "closed"
    HOLDING = "holding"
    OPEN = "open"


_CLOSED = State.CLOSED  # every good response asks, and Python 3.11 is slow to look up a member


class Event(Enum):
    TRIPPED = auto()  # a connect fault, a run of failures, or too high a ratio
    HOLD_SPENT = auto()  # a probe sent `hold` or more into holding has failed
    RECOVERED = auto()  # a good response to something sent since the trip
    WENT_STALE = auto()  # nothing has tested the verdict for `open_for`


TRANSITIONS = {
    (State.CLOSED, Event.TRIPPED): State.HOLDING,
    (State.CLOSED, Event.HOLD_SPENT): State.OPEN,  # with `hold: 0s`
    (State.HOLDING, Event.HOLD_SPENT): State.OPEN,
    (State.HOLDING, Event.RECOVERED): State.CLOSED,
    (State.OPEN, Event.RECOVERED): State.CLOSED,
    (State.OPEN, Event.WENT_STALE): State.HOLDING,
}


@dataclass(frozen=True, slots=True)
class BreakerSettings:
    failures: int
    hold: float
    open_for: float
    ratios: RatioSettings | None = None
    statuses: frozenset[int] | None = None  # that are faults; None for the transient ones from 500


class Breaker:
    """Attempts are numbered as they are sent, and report back with that number."""

    def __init__(self, settings: BreakerSettings, numbers: Iterator[int]) -> None:
        self.ratios: Ratios | None = None
        self.on_trial = False  # whether a ratio tripped it, so that one success cannot close it
        self.configure(settings)
        self.state = State.CLOSED
        self.unreachable = False  # whether the latest fault was a connect fault
        self.probe_due = NEVER
        self.failing = FailingClasses()
        self._forgets_at = NEVER
        self._numbers = numbers
        self._epoch = 0  # attempts up to this one predate the last trip or recovery
        self._newest_good = 0
        self._succeeded_at = NEVER
        self._failed: Latest[int, int | None] = Latest(REMEMBERED)  # attempt: its request
        self._tripped_at = self._hold_ends = NEVER
        self._grace_ends = NEVER

    def configure(self, settings: BreakerSettings) -> None:
        self.settings = settings
        if settings.ratios != (self.ratios and self.ratios.settings):
            self.ratios = Ratios(settings.ratios) if settings.ratios else None
            self.on_trial = False

    def is_slow(self, took: float) -> bool:
        return self.ratios is not None and took > self.ratios.settings.slow

    def count(self, attempt: int, failed: bool, took: float, now: float) -> None:
        """Comes before the attempt's `good` or `failed`."""
        if (ratios := self.ratios) is not None and attempt > self._epoch:
            ratios.add(failed, self.is_slow(took), now)
            if self.state is State.CLOSED and ratios.are_exceeded(now):
                self.on_trial = True
                self.trip(now, connect=False)

    def good(self, attempt: int, now: float) -> None:
        self._succeeded_at = now
        if attempt > self._newest_good:
            self._newest_good = attempt
        if (self.state is _CLOSED and not self.failing.failed) or attempt <= self._epoch:
            return
        if self.on_trial and self.ratios is not None and not self.ratios.passed_trial():
            self.probe_due = min(self.probe_due, now + PROBE_INTERVAL)
            return
        if self.failing.failed:
            self.failing.forget_all()
        self._apply(Event.RECOVERED, now)

    def connected(self, attempt: int, now: float) -> None:
        """A bare connection succeeded. That says nothing about answers."""
        if attempt > self._epoch:
            self._apply(Event.RECOVERED, now)

    def failed(self, attempt: int, request: int, sent: float, now: float, connect: bool) -> None:
        if attempt <= self._epoch:
            return
        if self.state is not State.CLOSED:
            self.unreachable = connect
            if sent >= self._hold_ends:
                self._apply(Event.HOLD_SPENT, now)
            return
        self.remember(attempt, request)
        if attempt < self._newest_good:
            return  # old news: something sent later has been answered well
        run = self._ends_a_run(attempt)
        if (connect and run) or ((connect or run) and not self._extends_grace(now)):
            self.trip(now, connect)

    def remember(self, attempt: int, request: int | None) -> None:
        """With no request, the attempt had no verdict: it neither joins a run nor breaks one."""
        self._failed.put(attempt, request)

    def probing(self, now: float, sick: int = 1, unhurried: bool = False) -> None:
        """Probes go by the clock, whatever became of the last, so none can wedge the breaker.

        If nobody is held, they need not hurry, and the interval grows to `open_for`.
        """
        interval = self.settings.open_for if self.state is State.OPEN else PROBE_INTERVAL
        if self.unreachable:
            interval = min(interval, CONNECT_PROBE_INTERVAL)
        elif unhurried:
            interval = max(interval, min(2 * (now - self._tripped_at), self.settings.open_for))
        if sick > 1:
            interval = max(interval, min(sick * PROBE_INTERVAL, SHARED_INTERVAL))
        self.probe_due = now + interval

    def review(self, now: float) -> None:
        """Stop refusing requests on a verdict that nothing has tested lately."""
        if now >= self.probe_due + self.settings.open_for and self._apply(Event.WENT_STALE, now):
            self.probe_due = now
        if now >= self._forgets_at:
            self._forgets_at = now + self.settings.open_for
            self.failing.forget_oldest()

    def hung(self, now: float) -> None:
        """Trip, but let a late answer to any attempt close it again."""
        self.trip(now, connect=False)
        self._epoch = 0

    def trip(self, now: float, connect: bool) -> None:
        self.unreachable, self._tripped_at = connect, now
        self._hold_ends = now + self.settings.hold
        self._apply(Event.TRIPPED if self.settings.hold else Event.HOLD_SPENT, now)

    def _apply(self, event: Event, now: float) -> bool:
        state = TRANSITIONS.get((self.state, event))
        if state is None:
            return False
        if State.CLOSED in (self.state, state):
            self._epoch = next(self._numbers)
            self._failed.clear()
            self._forgets_at = now + self.settings.open_for
            self._grace_ends = now + GRACE_PERIOD
            self.on_trial &= state is not State.CLOSED
            self.ratios = self.ratios and Ratios(self.ratios.settings)
        self.state = state
        self.probing(now)
        return True

    def _ends_a_run(self, attempt: int) -> bool:
        """Runs are in the order sent: fast failures overtake slow successes on the way back."""
        needed = self.settings.failures
        length, requests = 0, set()
        for index, step in ((attempt, -1), (attempt + 1, 1)):
            while index in self._failed:
                if (request := self._failed[index]) is not None:
                    length += 1
                    requests.add(request)
                    if length >= needed and len(requests) >= min(needed, DISTINCT_REQUESTS):
                        return True
                index += step
        return False

    def _extends_grace(self, now: float) -> bool:
        """Whether a trip is excused. Each one that is begins the grace period anew."""
        if now >= self._grace_ends or now - self._succeeded_at >= SILENCE:
            return False
        self._grace_ends = now + GRACE_PERIOD
        return True
