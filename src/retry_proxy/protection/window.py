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
        self._count = self._newest = 0  # in the newest slice, and its number
        self._older = [0] * (SLICES - 1)  # the latest first
        self._ends = 0.0

    def add(self, now: float) -> None:
        if now >= self._ends:
            self._advance(now)
        self._count += 1

    def total(self, now: float) -> int:
        if now >= self._ends:
            self._advance(now)
        return self._count + sum(self._older)

    def _advance(self, now: float) -> None:
        newest = int(now / self._width)
        counts = [0] * min(newest - self._newest, SLICES) + [self._count, *self._older]
        self._newest, self._count, self._older = newest, counts[0], counts[1:SLICES]
        self._ends = (newest + 1) * self._width
