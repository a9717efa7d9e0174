"""The retry budget.

A limit per request still lets an outage multiply the load by `max_attempts`. The budget limits
retries per route instead, as a share of recent successes. A retry that succeeds gets its token
back, so useful retries are free and useless ones are few.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from math import inf, sqrt

from retry_proxy.protection.request_class import RequestClass
from retry_proxy.protection.window import SLICES, Window

# For `Headroom`.
SLICE = 0.1  # seconds; an attempt belongs to the slice in which it was sent
OPEN_SLICES = 100  # at most so many wait for slow attempts to end
MEMORY = 0.98  # the weight that the past keeps at each slice: about five seconds
FEWEST_SLICES = 8
# An added attempt must succeed at least half as often as the average one, allowing for error.
LEAST_SLOPE = 0.5
STANDARD_ERRORS = 1.0

AUTO_RATIO = 0.2
EXTRA = 7  # times that ratio, on top, while more attempts are seen to bring more successes
# Nobody may hold more than so many times the tokens that are left. One class can thus have 75% of
# them, and one caller or operation 95%; whoever comes next finds some.
CLASS_LIMIT, GROUP_LIMIT = 3, 19
MOST_KEYS = 65  # in one slice of a ledger. Those that come later are rare, and go uncounted in it.

CRASH_LOSSES = 10
CRASH_EVERY = 10.0  # at the most often. If it is more, the retries may be the cause.


class Crash:
    """Notices that a server has dropped all that it had in flight.

    The retries of those attempts add nothing to the load that it had, so they need no tokens. The
    breaker cannot say so in time: it goes by the order sent, and connections break in any order.
    """

    def __init__(self) -> None:
        self.losses = 0  # in a row, of attempts that were in flight at the first
        self._first_at = self._crashed_at = -inf

    def explains(self, sent: float, now: float) -> bool:
        """Count an attempt that was lost, and say whether that was in a crash."""
        if sent > self._first_at:
            self._first_at, self.losses = now, 0
        self.losses += 1
        if self.losses >= CRASH_LOSSES and now >= self._crashed_at + CRASH_EVERY:
            self._crashed_at = now
        return sent <= self._crashed_at


class Headroom:
    """Estimates whether an upstream that fails has room for more attempts, or is overloaded.

    The load varies from moment to moment. Where failures are random, a moment with more attempts
    has more successes, and under overload it has only more failures. So this fits the slope of
    successes against attempts.
    """

    def __init__(self) -> None:
        self.has_room = False
        self._open: dict[int, list[int]] = {}  # slice: attempts sent, ended, and successful
        self._previous: tuple[int, int] | None = None
        self._slices = self._attempts = self._successes = 0.0
        self._xx = self._xy = self._yy = 0.0  # sums over the changes from slice to slice

    def sent(self, now: float) -> None:
        index = int(now / SLICE)
        if (counts := self._open.get(index)) is None:
            self._close_slices(index)
            counts = self._open[index] = [0, 0, 0]
        counts[0] += 1

    def ended(self, sent: float, succeeded: bool) -> None:
        if (counts := self._open.get(int(sent / SLICE))) is not None:
            counts[1] += 1
            counts[2] += succeeded

    def _close_slices(self, newest: int) -> None:
        for index, (sent, ended, successes) in list(self._open.items()):
            if ended < sent and index > newest - OPEN_SLICES:
                return
            del self._open[index]
            self._fit(sent, successes)

    def _fit(self, attempts: int, successes: int) -> None:
        previous, self._previous = self._previous, (attempts, successes)
        if previous is None:
            return
        x, y = attempts - previous[0], successes - previous[1]
        self._xx, self._xy = self._xx * MEMORY + x * x, self._xy * MEMORY + x * y
        self._yy, self._slices = self._yy * MEMORY + y * y, self._slices * MEMORY + 1
        self._attempts = self._attempts * MEMORY + attempts
        self._successes = self._successes * MEMORY + successes
        self.has_room = self._slices >= FEWEST_SLICES and self._xx > 0 and self._slope_is_steep()

    def _slope_is_steep(self) -> bool:
        slope = self._xy / self._xx
        error = sqrt(max(0.0, self._yy / self._xx - slope * slope) / self._slices)
        return slope - STANDARD_ERRORS * error > LEAST_SLOPE * self._successes / self._attempts


@dataclass(frozen=True, slots=True)
class BudgetSettings:
    ratio: float
    floor: float  # tokens a second that need no successes
    window: float
    grows: bool = False  # a ratio that the user wrote never does


class Ledger:
    """The tokens that were taken in one window, and by whom."""

    def __init__(self, window: float) -> None:
        self._width = window / SLICES
        self._slices: dict[int, Counter[Hashable]] = defaultdict(Counter)
        self._spent: Counter[Hashable] = Counter()  # in all slices; None counts everybody's

    def left(self, earned: float, now: float) -> float:
        oldest = int(now / self._width) - SLICES + 1
        while self._slices and (first := next(iter(self._slices))) < oldest:
            self._spent -= self._slices.pop(first)
        return max(0.0, earned - self._spent[None])

    def allows(self, which: RequestClass, earned: float, now: float) -> bool:
        if (left := self.left(earned, now)) < 1:
            return False
        of_group = max(self._spent[which.caller], self._spent[which.operation])
        return self._spent[which] < CLASS_LIMIT * left and of_group < GROUP_LIMIT * left

    def take(self, which: RequestClass, now: float) -> None:
        counts = self._slices[int(now / self._width)]
        for key in (None, which, *which):
            if key in counts or len(counts) < MOST_KEYS:
                counts[key] += 1
                self._spent[key] += 1

    def refund(self, which: RequestClass, taken: float) -> None:
        counts = self._slices.get(int(taken / self._width))
        for key in (None, which, *which):
            for table in (counts, self._spent) if counts and key in counts else ():
                if (count := table.pop(key)) > 1:
                    table[key] = count - 1


class Budget:
    def __init__(self, settings: BudgetSettings) -> None:
        self.settings = settings
        self.successes = Window(settings.window)
        self.headroom: Headroom | None = None  # measured only while retries are being asked for
        self._last_asked = -inf
        # Extra tokens are counted apart, so that their end does not leave the others in debt.
        self._regular, self._extra = Ledger(settings.window), Ledger(settings.window)

    def tokens(self, now: float) -> float:
        regular, extra = self._earned(now)
        return self._regular.left(regular, now) + self._extra.left(extra, now)

    def ledger_for(self, which: RequestClass, now: float) -> Ledger | None:
        """Where this class may take a token now."""
        if self.settings.grows:
            self._last_asked, self.headroom = now, self.headroom or Headroom()
        regular, extra = self._earned(now)
        if self._regular.allows(which, regular, now):
            return self._regular
        return self._extra if extra and self._extra.allows(which, extra, now) else None

    def note_attempt(self, now: float) -> Headroom | None:
        """Call it while there is a `headroom`. Returns who must be told how the attempt ends."""
        if self.headroom is None or now - self._last_asked > self.settings.window:
            self.headroom = None
        else:
            self.headroom.sent(now)
        return self.headroom

    def _earned(self, now: float) -> tuple[float, float]:
        """Regular tokens, and extra ones."""
        settings, has_room = self.settings, self.headroom is not None and self.headroom.has_room
        by_successes = settings.ratio * self.successes.total(now)
        return by_successes + settings.floor * settings.window, by_successes * EXTRA * has_room
