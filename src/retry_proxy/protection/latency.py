"""How quickly one server answers, for choosing between two and for noticing that it hangs."""

from collections.abc import Callable, Sequence
from math import inf
from typing import TypeVar

# So that equals get equal shares, differences below these count for nothing.
NOISE = 0.005
TOLERANCE = 1.5

SMOOTHING = 0.9
# Whoever is passed over looks a little better each time, until a request finds out how it is. So
# one that is twenty times slower gets about one request in 400, whatever the rate.
DISCOUNT = 0.99

HUNG_REQUESTS, HUNG_AFTER = 5, 5.0
HUNG = f"{HUNG_REQUESTS} requests had no response in {HUNG_AFTER:g} s"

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
        self._estimate = self._latest = 0.0
        self._answered_at, self._successes = -inf, 0
        self.failures = 0  # in a row, so that a fast one does not look like speed
        self._unanswered = 0  # requests since the latest answer
        self._discount = self._weight = 1.0

    def beats(self, own_load: int, other: "Latency", other_load: int) -> bool:
        """The loads are the attempts in flight."""
        wins = self._cost(own_load, other) <= other._cost(other_load, self) * TOLERANCE
        (other if wins else self)._discount *= DISCOUNT
        return wins

    def _cost(self, load: int, rival: "Latency") -> float:
        """One that is new, or failing, is taken to be no quicker than its rival."""
        is_known = self._successes > 1 and not self.failures
        estimate = self._estimate if is_known else max(self._estimate, rival._estimate)
        return (estimate + NOISE) * (1 + load) * (1 + self.failures) * self._discount

    def is_answering(self, now: float) -> bool:
        return not self._unanswered or now < self._answered_at + HUNG_AFTER / 2

    def sending(self, now: float, may_be_slow: bool) -> None:
        self._weight, self._discount = SMOOTHING * self._discount, 1.0
        self._unanswered += not may_be_slow
        if self._unanswered == HUNG_REQUESTS and not may_be_slow:
            self.hung_at = now + HUNG_AFTER

    def ended(self, took: float, is_answered: bool, now: float) -> None:
        """The wait for a response's head. One slow response proves little, so it takes two."""
        self._estimate, self._latest = max(self._estimate, min(took, self._latest)), took
        if is_answered:
            self._unanswered, self.hung_at, self._answered_at = 0, inf, now

    def judge(self, succeeded: bool, took: float) -> None:
        """Only a success can lower the estimate."""
        self.failures = 0 if succeeded else self.failures + 1
        self._successes += succeeded
        if succeeded and took < self._estimate:
            self._estimate = took + (self._estimate - took) * self._weight
