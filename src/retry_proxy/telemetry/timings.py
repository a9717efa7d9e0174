"""How many things happened and how long each took: in buckets for ever, and closely for a while."""

import asyncio
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, takewhile
from math import ceil, inf
from typing import Any, NamedTuple

# From 0.1 to 60 s each bound is at most a third above the last, which bounds a quantile's error.
BUCKETS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.13, 0.16, 0.2, 0.25, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0, 1.3),
    *(1.6, 2.0, 2.5, 3.0, 4.0, 5.0, 6.5, 8.0, 10.0, 13.0, 16.0, 20.0, 25.0, 30.0, 40.0, 50.0),
    *(60.0, 300.0),
)
HISTORY, STEP = 60, 1  # seconds
MOST_TIMES = 100  # in a batch
_BOUNDS = (*BUCKETS, inf)

# The loop's clock moves in whole milliseconds, so a busy route has few different times. Those that
# wait to be sorted take a quarter of the memory if equal ones are one object: `shared(time, time)`.
_shared: dict[float, float] = {}
shared = _shared.setdefault

Histogram = list[float]  # the count in each bucket, and then the sum


class Batch(NamedTuple):
    """What ended with one key within a STEP."""

    began: float
    key: Any
    size: int
    times: Sequence[float]  # in order; of many, an even selection


class Timings:
    """Takes `new[key].append(seconds)`, and sorts many at once, which is far cheaper."""

    def __init__(self) -> None:
        self.new: dict[Any, list[float]] = defaultdict(self._new_times)
        self._totals: dict[Any, Histogram] = defaultdict(lambda: [0] * (len(_BOUNDS) + 1))
        self._batches: deque[Batch] = deque()

    def _new_times(self) -> list[float]:
        if not self.new:
            loop = asyncio.get_running_loop()
            self._began, self._timer = loop.time(), loop.call_later(STEP, self.totals)
        return []

    def totals(self) -> dict[Any, Histogram]:
        """By key, since the start."""
        for key, times in self.new.items():
            self._timer.cancel()
            times.sort()
            histogram, done, step = self._totals[key], 0, ceil(len(times) / MOST_TIMES)
            histogram[-1] += sum(times)
            while (below := done) < len(times):
                bucket = bisect_left(BUCKETS, times[below])
                done = bisect_right(times, _BOUNDS[bucket])
                histogram[bucket] += done - below
            self._batches.append(
                Batch(self._began, key, done, array("f", times[step // 2 :: step]))
            )
            while self._batches[0].began < self._began - HISTORY:
                self._batches.popleft()
        self.new.clear()
        _shared.clear()
        return self._totals

    def count_by(self, part: int | slice) -> Counter[Any]:
        """Since the start, by a part of the key."""
        counts: Counter[Any] = Counter()
        for key, histogram in self.totals().items():
            counts[key[part]] += int(sum(histogram[:-1]))
        return counts

    def histogram(self) -> Histogram:
        """Of all keys together."""
        return [*map(sum, zip(*self.totals().values(), strict=True))] or [0] * (len(_BOUNDS) + 1)

    def since(self, moment: float) -> list[Batch]:
        """The latest first."""
        self.totals()
        return list(takewhile(lambda batch: batch.began >= moment, reversed(self._batches)))


def count(batches: Iterable[Batch], test: Callable[[Any], object] = bool) -> int:
    """Of those whose keys pass the test."""
    return sum(batch.size for batch in batches if test(batch.key))


def quantiles(batches: Iterable[Batch], shares: Iterable[float]) -> list[float]:
    """There must be a batch."""
    weighted = sorted((time, size / len(times)) for _, _, size, times in batches for time in times)
    ranks = list(accumulate(weight for _, weight in weighted))
    return [round(weighted[bisect_left(ranks, share * ranks[-1])][0], 3) for share in shares]
