"""How quickly one server answers, for choosing between two and for noticing that it hangs."""

from collections.abc import Callable, Sequence
from math import inf
from typing import TypeVar

from retry_proxy.http.outcome import Outcome

# So that equals get equal shares, differences below these count for nothing.
NOISE = 0.005
TOLERANCE = 1.5

SMOOTHING = 0.9
# Whoever is passed over looks a little better each time, until a request finds out how it is. So
# one that is twenty times slower gets about one request in 400, whatever the rate.
DISCOUNT = 0.99

HUNG_REQUESTS, HUNG_AFTER = 5, 5.0

T = TypeVar("T")


def two_of(choices: Sequence[T], draw: Callable[[], float]) -> tuple[T, T]:
    """At random. They differ, unless there is only one."""
    first = int(draw() * len(choices))
    return choices[first], choices[first - 1 - int(draw() * (len(choices) - 1))]


def untried(choices: list[T], tried: Sequence[T]) -> list[T]:
    """A retry prefers those that it has not tried, and then any but the latest."""
    if not tried:
        return choices
    new = [each for each in choices if each not in tried]
    return new or [each for each in choices if each is not tried[-1]] or choices


class Latency:
    """A peak EWMA, as in Finagle: it rises at once, and falls by degrees."""

    def __init__(self) -> None:
        self.hung_at = inf  # unless it answers before
        self._estimate = 0.0
        self._latest = inf
        self._failures = 0  # in a row
        self._unanswered = 0  # requests since the latest answer
        self._discount = self._weight = 1.0

    def cost(self, in_flight: int) -> float:
        return (self._estimate + NOISE) * (1 + in_flight) * (1 + self._failures) * self._discount

    def passed_over(self) -> None:
        self._discount *= DISCOUNT

    def sending(self, now: float, may_be_slow: bool) -> None:
        self._weight, self._discount = SMOOTHING * self._discount, 1.0
        self._unanswered += not may_be_slow
        if self._unanswered == HUNG_REQUESTS and not may_be_slow:
            self.hung_at = now + HUNG_AFTER

    def ended(self, outcome: Outcome | None, took: float) -> None:
        """An attempt that was given up has no outcome. Only a success can lower the estimate."""
        sample, self._latest = min(took, self._latest), took  # one slow response proves little
        status = outcome.effective_status() if outcome else 0
        if 0 < status < 400:
            self._estimate = sample + (self._estimate - sample) * self._weight
        self._estimate = max(self._estimate, sample)
        if outcome is not None:
            self._failures = 0 if 0 < status < 500 and status != 429 else self._failures + 1
        if status:
            self._unanswered, self.hung_at = 0, inf
