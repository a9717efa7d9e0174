"""The release of held requests."""

from math import inf

# A response is slow beyond SLOW_FACTOR times the usual latency, plus SLOW_MARGIN.
FLOOR = 4  # the smallest window
SLOW_FACTOR = 1.5
SLOW_MARGIN = 0.02
SMOOTHING = 0.05
DOUBLES_AFTER = 0.1  # of silence
EVIDENCE_LASTS = 1.0


class SlowStart:
    """Limits how fast held requests follow once a breaker closes.

    Let go all at once, a backlog knocks over an upstream that has only just come back. So only a
    window of it is unanswered at a time. A fault, or responses that grow slower, shrink the
    window. Silence does not, since requests may be slow by nature: the window then grows.
    """

    def __init__(self, now: float) -> None:
        self.in_flight = 0
        self._usual = inf  # the latency of good responses when nobody is held
        self.restart(now, timed_out=False)  # a backlog may be waiting for a new replica

    def restart(self, now: float, timed_out: bool) -> None:
        """An upstream that `timed_out` is known to struggle, until it is as quick as it was."""
        self.window, self._was_slow = FLOOR, timed_out
        self._baseline = self._usual if timed_out else inf  # what responses are compared with
        self.doubles_at = now + (EVIDENCE_LASTS if timed_out else DOUBLES_AFTER)  # unless answered

    def has_room(self, now: float) -> bool:
        if self.in_flight >= self.window and now >= self.doubles_at:
            self.window, self.doubles_at = 2 * self.window, now + DOUBLES_AFTER
        return self.in_flight < self.window

    def learn(self, latency: float) -> None:
        usual = self._usual
        self._usual = latency if usual == inf else usual + (latency - usual) * SMOOTHING

    def good(self, latency: float, now: float) -> None:
        # With the window at its floor, the backlog cannot be what makes the upstream slow.
        if self._baseline == inf or (self.window == FLOOR and not self._was_slow):
            self._baseline = latency
        if latency <= self._baseline * SLOW_FACTOR + SLOW_MARGIN:
            self.window, self.doubles_at = self.window + 1, now + DOUBLES_AFTER
        else:
            self.bad(now)

    def bad(self, now: float) -> None:
        self.window, self.doubles_at = max(FLOOR, self.window - 1), now + EVIDENCE_LASTS
