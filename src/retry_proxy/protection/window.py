"""The recent past, in bounded memory."""

from collections import OrderedDict
from typing import TypeVar

SLICES = 10

K = TypeVar("K")
V = TypeVar("V")


class Latest(OrderedDict[K, V]):
    """Keeps only so many keys: those that were `put` last."""

    def __init__(self, most: int) -> None:
        self._most = most

    def put(self, key: K, value: V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._most:
            self.popitem(last=False)


class Window:
    """Counts events in the last `length` seconds, to within a tenth of that length."""

    def __init__(self, length: float) -> None:
        self._width = length / SLICES
        self._counts = [0] * SLICES  # the newest first
        self._newest = 0
        self._ends = 0.0

    def add(self, now: float) -> None:
        if now >= self._ends:
            self._advance(now)
        self._counts[0] += 1

    def total(self, now: float) -> int:
        if now >= self._ends:
            self._advance(now)
        return sum(self._counts)

    def _advance(self, now: float) -> None:
        newest = int(now / self._width)
        self._counts = ([0] * min(newest - self._newest, SLICES) + self._counts)[:SLICES]
        self._newest = newest
        self._ends = (newest + 1) * self._width
