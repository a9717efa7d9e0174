"""Back-pressure on a socket, so that a connection which must wait holds little.

Left to itself the loop reads 250 KiB at a time, and a stalled stream keeps what it last read. That
is the cheapest way to read, so a few HTTP/1 connections are allowed it.
"""

import asyncio
import mmap
from functools import lru_cache
from typing import cast

from retry_proxy.net.timer import SocketTimeout

READ_SIZE = 48 * 1024
FEW = 192  # descriptors are given out lowest first, so a higher one shows that many are open


class SmallReads(asyncio.BaseProtocol):
    """Stands between a transport and its protocol, by `set_protocol`, and limits each read."""

    def __init__(
        self, protocol: asyncio.Protocol, transport: asyncio.Transport, exempts_few: bool = False
    ) -> None:
        self._protocol, self._transport = protocol, transport
        self.data_received = receive = protocol.data_received
        for name in ("pause_writing", "resume_writing", "connection_lost"):
            setattr(self, name, getattr(protocol, name))
        if not (exempts_few and transport.get_extra_info("socket").fileno() < FEW):
            buffer, _ = _shared_within(asyncio.get_running_loop())
            self.get_buffer = lambda _: buffer  # for uvloop, this makes it a BufferedProtocol
            self.buffer_updated = lambda size: receive(buffer[:size])

    def eof_received(self) -> bool | None:
        if not (stays := self._protocol.eof_received()) and self._transport.get_write_buffer_size():
            self._transport.abort()  # or it would wait, with no limit, for the peer to read
        return stays


class WriteBatch:
    """Holds writes until the loop's turn is over. Made one after another, they cost far less CPU.

    Until then a transport must get no other write, and to close it drops this one. A task or a
    callback that is scheduled after `add` runs after the write.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.unsent: dict[asyncio.Transport, bytes] = {}

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        if not self.unsent:
            self._loop.call_soon(self._write)
        self.unsent[transport] = data

    def _write(self) -> None:
        unsent, self.unsent = self.unsent, {}
        for transport, data in unsent.items():
            try:
                if not transport.is_closing():
                    transport.write(data)
            except Exception as error:  # it must not cost the others their writes
                transport.abort()
                self._loop.call_exception_handler({"exception": error})


@lru_cache(maxsize=1)
def _shared_within(loop: asyncio.AbstractEventLoop) -> tuple[mmap.mmap, WriteBatch]:
    """One buffer will do, as each read is copied out before the next. Its slices are bytes."""
    return mmap.mmap(-1, READ_SIZE, mmap.MAP_PRIVATE), WriteBatch(loop)


class FlowControl(asyncio.Protocol):
    """A connection that knows when its socket is full, and can stop reading from it."""

    transport: asyncio.Transport  # is closing a turn of the loop before we hear why

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        _, self.batch = _shared_within(self.loop)
        self.is_reading = True
        self.half_closed = False  # whether the peer has shut its sending half, and we stay
        self.writable: asyncio.Event | None = None  # exists only while writing is blocked

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # With no room above the kernel's buffer, a drained write is one that an abort cannot lose.
        self.transport.set_write_buffer_limits(0)
        transport.set_protocol(SmallReads(self, self.transport, exempts_few=True))

    def pause_writing(self) -> None:
        self.writable = asyncio.Event()

    def resume_writing(self) -> None:
        if self.writable is not None:
            self.writable.set()
            self.writable = None

    async def drains_within(self, seconds: float) -> bool:
        try:
            if self.writable is not None:
                async with SocketTimeout.after(seconds):
                    await self.writable.wait()
        except TimeoutError:
            return False
        return True

    def set_reading(self, reading: bool) -> None:
        if reading != self.is_reading and not (self.half_closed or self.transport.is_closing()):
            self.is_reading = reading
            (self.transport.resume_reading if reading else self.transport.pause_reading)()
