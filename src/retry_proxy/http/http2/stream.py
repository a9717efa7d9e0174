"""One stream's body and flow control, for either end of a connection: RFC 9113, 5.2."""

import asyncio
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from retry_proxy.http.heads import Field
from retry_proxy.http.http2.session import Session
from retry_proxy.http.messages import HIGH_WATER, Body, End
from retry_proxy.net.timer import SocketTimeout

WINDOW = 65_535  # the protocol's default: what a peer may send beyond what has been passed on
# That is too little for a fast stream from far away. So a few at a time get more.
WIDE_WINDOW = 1024 * 1024
MOST_IN_USE = 16  # of those: fast within the last second, or with unread bytes
MOST_WIDE = 128  # with the quiet ones, since window that was given cannot be taken back
FAST = 2 * WINDOW  # bytes within a second

# When each was last fast. A body counts while it exists: its bytes outlast its stream.
_wide: WeakKeyDictionary[Body, float] = WeakKeyDictionary()


class Stream:
    """The peer gets window back only as the body's reader keeps up.

    Most messages have all come by the time that the task which their head woke gets its turn. So
    the first bytes wait in `early`, and only `open_body` sets up the relay of a body.
    """

    _sent: "asyncio.Future[None] | None" = None
    _recent = 0  # bytes since `_recent_from`
    _recent_from = 0.0

    def __init__(self, session: Session, number: int) -> None:
        self.session, self.number = session, number
        self.is_open, self.is_reading = True, False
        self.early = b""
        self.incoming: Body | None = None  # while it arrives
        self.end: End | None = None  # of the peer's body. Whatever comes after it is dropped.
        self._held = 0  # bytes for which the peer has not been given window back

    def on_end(self, trailers: Sequence[Field], /) -> None:
        """The peer has sent all."""

    def on_data(self, data: bytes, /) -> None:
        self._held += len(data)
        if (body := self.incoming) is not None:
            body.put(data)
            self._recent += len(data)
            if self._recent > FAST:
                self._widen_if_fast(body)
        elif self.end is None:
            self.early += data
        if self.is_reading:
            self.set_reading(True)

    def on_sent(self) -> None:
        if self._sent is not None and not self._sent.done():
            self._sent.set_result(None)

    def on_closed(self, code: int, /) -> None:
        self.is_open = False
        Stream.on_sent(self)

    def open_body(self, abandon: Callable[[], None] = lambda: None) -> Body:
        if self.end is None:
            body = self.incoming = Body(self.set_reading, abandon, self.early)
            self.set_reading(body.size <= HIGH_WATER)
        else:
            body = Body(whole=self.early)
        body.end, self.early = self.end, b""
        return body

    def end_body(self, end: End) -> None:
        body, self.incoming, self.end = self.incoming, None, end
        Stream.set_reading(self, True)
        if body is not None:
            body.finish(end)

    def set_reading(self, reading: bool) -> None:
        self.is_reading = reading
        if reading and self._held:
            self.session.acknowledge(self.number, self._held)
            self._held = 0

    async def is_sent_within(self, idle: float) -> bool:
        """Wait until all that is queued has left, for as long as some does in each `idle`."""
        while self.is_open:
            before, self._sent = self.session.queued(self.number), self.session.loop.create_future()
            self.session.watch(self.number)
            try:
                async with SocketTimeout.after(idle):
                    await self._sent
                break
            except TimeoutError:
                if self.session.queued(self.number) >= before:
                    return False
        return True

    def _widen_if_fast(self, body: Body) -> None:
        now = self.session.loop.time()
        if now - self._recent_from < 1:
            in_use = (each.size > 0 or now - fast_at < 1 for each, fast_at in _wide.items())
            if body in _wide or (len(_wide) < MOST_WIDE and sum(in_use) < MOST_IN_USE):
                _wide[body] = now
                self.session.set_window(self.number, WIDE_WINDOW)
        self._recent, self._recent_from = 0, now
