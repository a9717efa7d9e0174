"""Timers that are cheap to put off, timeouts that excuse our own lag, and background tasks."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from math import inf
from typing import Any, Self, TypeVar

HEARTBEAT = 0.005
# The loop's clock moves in whole milliseconds, so a timer may be off by that much either way.
CLOCK_SLACK = 0.002

T = TypeVar("T")


class Timer:
    """Stays armed when it is put off, and looks again when it goes off."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        self.when = self._armed_for = inf
        self._loop, self._callback = loop, callback
        self._timer: asyncio.Handle | None = None

    def set(self, when: float) -> None:
        self.when = when
        if when < self._armed_for:
            if self._timer is not None:
                self._timer.cancel()
            self._armed_for = when
            # uvloop rounds to the millisecond, and would spin on anything shorter.
            self._timer = self._loop.call_later(max(0.001, when - self._loop.time()), self._ring)

    def close(self) -> None:
        """For good. Letting go of `callback` frees its owner without the garbage collector."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._armed_for, self._callback = None, -inf, lambda: None

    def _ring(self) -> None:
        due = self.when <= self._armed_for
        self._timer, self._armed_for = None, inf
        if due:
            self.when = inf
            self._callback()
        else:
            self.set(self.when)


class SocketTimer(Timer):
    """For a peer's silence. Before it calls back, the loop reads whatever has arrived.

    After a stall the loop runs its timers first. It polls its sockets between any two rounds of
    callbacks, so waiting for the second round is enough.
    """

    def _ring(self) -> None:
        self._timer = self._loop.call_soon(self._wait_for_poll)

    def _wait_for_poll(self) -> None:
        self._timer = self._loop.call_soon(super()._ring)


class SocketTimeout:
    """`asyncio.timeout_at`, on a `SocketTimer`."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._loop = asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)
        self._timer = SocketTimer(self._loop, self._expire)

    @classmethod
    def after(cls, seconds: float) -> Self:
        return cls(asyncio.get_running_loop().time() + seconds)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._timer.set(self._deadline)
        return self

    async def __aexit__(self, *exception: Any) -> None:
        self._timer.close()
        timeout = self._timeout
        del self._timeout  # it refers to the task, whose traceback may lead back here
        await timeout.__aexit__(*exception)

    def _expire(self) -> None:
        self._timeout.reschedule(-inf)  # takes effect after the tasks that the poll has woken


class ConnectTimeout(SocketTimeout):
    """For work that takes many rounds of the loop. It stands still while the loop is behind."""

    lag = 0.0  # for how long it has stood still; final once the block is left

    async def __aenter__(self) -> Self:
        self._meter = _meters.get(self._loop) or _LagMeter(self._loop)
        self._meter.readers += 1
        self._before = self._meter.read()
        return await super().__aenter__()

    async def __aexit__(self, *exception: Any) -> None:
        self.lag = self._meter.read() - self._before
        self._meter.leave()
        await super().__aexit__(*exception)

    def _expire(self) -> None:
        deadline = self._deadline + self._meter.read() - self._before
        if deadline > self._loop.time() + HEARTBEAT:
            self._timer.set(deadline)
        else:
            super()._expire()


class _LagMeter:
    """Adds up how late a heartbeat comes. A loop has one for as long as anybody reads it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.readers = 0
        self._total, self._due = 0.0, inf
        _meters[loop] = self
        self._beat()

    def leave(self) -> None:
        self.readers -= 1
        if not self.readers:
            self._next.cancel()
            del _meters[self._loop]

    def read(self) -> float:
        late = self._loop.time() - self._due
        return self._total + (late if late > HEARTBEAT else 0.0)  # any timer is a little late

    def _beat(self) -> None:
        self._total = self.read()
        self._due = self._loop.time() + HEARTBEAT
        self._next = self._loop.call_later(HEARTBEAT, self._beat)


_meters: dict[asyncio.AbstractEventLoop, _LagMeter] = {}


class Clock:
    """Time and chance, which the core is handed so that they can be simulated."""

    def __init__(
        self, unix: Callable[[], float] = time.time, draw: Callable[[], float] = random.random
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.now = self.loop.time  # `loop.time()` is a little quicker, where that counts
        self.unix, self.draw = unix, draw

    def date_of(self, loop_time: float) -> str:
        unix = self.unix() + loop_time - self.now()
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix))


def spawn(tasks: set[asyncio.Task[Any]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task, which stays in `tasks` until it ends. The loop alone would not keep it."""
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    if not event.is_set():
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
    return event.is_set()
