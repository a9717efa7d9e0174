"""A body on its way from a connection's callbacks to the task that passes it on."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Protocol, Self

from retry_proxy.http.heads import Field
from retry_proxy.http.outcome import Abort, Failure, Reason

HIGH_WATER = 16 * 1024  # with more than this unread, the sender is asked to stop
_MOST_PIECES = 64  # a trickle would otherwise take many times its size


@dataclass(slots=True)
class End:
    """How a body ended: whole, perhaps with trailers, or cut."""

    trailers: Sequence[Field] = ()
    failure: Failure | None = None  # if the upstream cut it
    abort: Abort | None = None  # if the client or the proxy did

    @property
    def is_whole(self) -> bool:
        return self.failure is None and self.abort is None


WHOLE = End()


class Sink(Protocol):
    def write(self, data: bytes, /) -> bool:
        """Returns whether the sink is now full, and must be drained."""

    async def drain(self) -> None: ...


def _ignore(*_: object) -> None: ...


class Body:
    """Has one writer, which calls `put` and `finish`, and one reader.

    A sender that was asked to stop goes on only when the reader is back and waits for more.
    """

    _wanted = 0  # by a `peek` that is waiting

    def __init__(
        self,
        set_reading: Callable[[bool], None] = _ignore,
        abandon: Callable[[], None] = _ignore,
        whole: bytes | None = None,
    ) -> None:
        """The callbacks pause or resume the sender, and tell it that the rest is not wanted."""
        self.size = 0 if whole is None else len(whole)  # bytes that have arrived and are unread
        self.end: End | None = None if whole is None else WHOLE
        self._set_reading = set_reading
        self.close = abandon  # gives up whatever has not arrived
        self._pieces = [] if whole is None else [whole]
        self._reader: asyncio.Future[None] | None = None
        self._sink: Sink | None = None

    @classmethod
    def of(cls, data: bytes) -> Self:
        """A body that has all arrived."""
        return cls(_ignore, _ignore, data)

    def put(self, data: bytes) -> None:
        if self._sink is not None and self._reader is not None and not self._reader.done():
            try:
                if self._sink.write(data):
                    self._wake()
                    self._set_reading(False)
            except Exception as error:
                self._reader.set_exception(error)
            return
        self._pieces.append(data)
        self.size += len(data)
        if len(self._pieces) > _MOST_PIECES:
            self._pieces = [b"".join(self._pieces)]
        self._wake()
        if self.size > HIGH_WATER and self.size >= self._wanted:
            self._set_reading(False)

    def finish(self, end: End = WHOLE) -> None:
        self.end = end
        self._set_reading = self.close = _ignore  # the connection may go on to serve others
        self._wake()

    def has_arrived(self) -> bool:
        """Whether the body is whole, so that `take` gives all that is left of it."""
        return self.end is WHOLE or (self.end is not None and self.end.is_whole)

    def take(self) -> bytes:
        """All that has arrived and is unread."""
        data = b"".join(self._pieces)
        self._pieces.clear()
        self.size = 0
        return data

    async def read(self) -> bytes:
        """The next bytes; empty at the end."""
        await self.peek(1)
        return self.take()

    async def peek(self, size: int) -> bytes:
        """Wait for so many unread bytes or for the end, and return what there is, still unread."""
        while self.size < size and self.end is None:
            self._wanted = size
            await self._changed()
        if len(self._pieces) != 1:
            self._pieces = [b"".join(self._pieces)]
        return self._pieces[0]

    async def pipe_to(self, sink: Sink) -> End:
        """Pass the body on at the sink's pace. Raises the `abort` of its end, if it has one.

        Bytes go straight from `put` to the sink. If they waited for the reader's task, every busy
        stream would hold a few reads in memory at once.
        """
        while self.size or self.end is None:
            if self.size:
                sink.write(self.take())
            else:
                self._sink = sink
                try:
                    await self._changed()
                finally:
                    self._sink = None
            await sink.drain()
        if self.end.abort is not None:
            raise self.end.abort
        return self.end

    async def _changed(self) -> None:
        self._reader = asyncio.get_running_loop().create_future()
        try:
            self._set_reading(True)
            await self._reader
        finally:
            self._reader, self._wanted = None, 0

    def _wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None and not reader.done():
            reader.set_result(None)


WINDOW = 10.0  # seconds of waiting, over which the rate is averaged


class UploadMeter:
    """Is told the time as the seconds waited so far, for the whole body."""

    def __init__(self, idle: float, min_rate: float | None) -> None:
        self.waited = 0.0  # its owner adds each wait that is over
        self._idle = idle
        self._least = (min_rate or 0.0) * WINDOW
        self._last_received = 0.0
        self._window_ends = WINDOW if min_rate else inf
        self._in_window = 0

    def received(self, size: int, now: float) -> None:
        self._last_received = now
        self._in_window += size

    def next_check(self) -> float:
        return min(self._last_received + self._idle, self._window_ends)

    def check(self, now: float) -> Abort | None:
        if now >= self._last_received + self._idle:
            return Abort(Reason.CLIENT_TIMEOUT, "the request's body stopped arriving")
        if now >= self._window_ends:
            if self._in_window < self._least:
                words = "the request's body is slower than limits.min_body_rate"
                return Abort(Reason.CLIENT_TIMEOUT, words)
            self._window_ends, self._in_window = now + WINDOW, 0
        return None
