"""Copies of bodies, and the limits on how many bytes all requests together may keep in them."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import IO, TypeVar

from retry_proxy.http.heads import Field
from retry_proxy.http.messages import WHOLE, Body, Sink, UploadMeter
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.net.flow import READ_SIZE
from retry_proxy.net.timer import SocketTimeout


@dataclass(slots=True)
class Quota:
    limit: int = 0
    used: int = 0

    def reserve(self, size: int) -> bool:
        if self.used + size > self.limit:
            return False
        self.used += size
        return True

    def release(self, size: int) -> None:
        self.used -= size


@dataclass(slots=True)
class Quotas:
    memory: Quota = field(default_factory=Quota)  # for copies of request bodies
    disk: Quota = field(default_factory=Quota)
    responses: Quota = field(default_factory=Quota)  # for those that a layer keeps
    disk_failed: Callable[[str], None] = lambda error: None  # is told why a copy was dropped


# One thread keeps each file's jobs in order. It is not the loop's own pool, which DNS needs.
_disk = ThreadPoolExecutor(1, thread_name_prefix="spool")


class Spool:
    """A job that fails raises OSError from its future. Nothing is read after a failed write."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._file: IO[bytes] | None = None
        self.unwritten: deque[bytes] = deque()  # not in the jobs, so that `close` frees it
        self._usable = True

    def write(self, data: bytes) -> "asyncio.Future[None]":
        self.unwritten.append(data)
        return self._loop.run_in_executor(_disk, self._write)

    def read(self, offset: int, size: int) -> "asyncio.Future[bytes]":
        return self._loop.run_in_executor(_disk, self._read, offset, size)

    def close(self) -> None:
        self._usable = False
        self.unwritten.clear()
        _disk.submit(lambda: self._file and self._file.close())

    def _write(self) -> None:
        with suppress(IndexError):  # it was closed meanwhile
            data = self.unwritten.popleft()
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(data)
                self._file.flush()
            except OSError:
                self._usable = False
                raise

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset) if self._file and self._usable else b""


IN_MEMORY = 1024 * 1024  # of one body; the rest goes to disk
BACKLOG = 4  # pieces of one body, by which the disk may fall behind before the upload waits
DISK_TIMEOUT = 2.0

_T = TypeVar("_T")


class ReplayBody:
    """Reads from the client only as fast as an attempt sends. One attempt reads at a time.

    The copy is the start of the body in memory and the remainder in an unlinked file. When it
    cannot be continued it is dropped whole: that costs the retry, never the attempt under way.
    """

    trailers: Sequence[Field] = ()  # once it has ended
    meter: UploadMeter | None = None  # the client's, over all attempts
    moved_at = -inf  # when an attempt last passed on a piece
    _is_for_resend = False
    _filed = 0
    _awaited: "asyncio.Future[None] | None" = None  # the latest write, if the disk is behind

    def __init__(
        self, source: Body, length: int | None, limit: int, quotas: Quotas, resend_limit: int = 0
    ) -> None:
        self.source = source  # an attempt that reads from it must `keep` each piece, then `end`
        self.length = length
        self.received = 0
        self.on_piece: Callable[[bytes], None] | None = None  # sees each of the client's once
        self.ended = False  # whether all of the source has been read
        self.lost = length is not None and length > limit
        self._limit = limit
        self._resend_limit = resend_limit  # for a copy that only a transport asks for
        self._quotas = quotas
        self._start: bytes | bytearray = b""
        self._spool: Spool | None = None

    def is_replayable(self) -> bool:
        return not (self.lost and self.received)

    def keep_for_resend(self) -> None:
        """The upstream may say that it has not processed the request, so any body may go again."""
        if not (self._limit or self.received):
            self._limit, self._is_for_resend = self._resend_limit, True
            self.lost = self.length is not None and self.length > self._limit

    def forgo_resend(self) -> None:
        """The upstream has taken the request."""
        if self._is_for_resend:
            self.forgo_copy()

    def forgo_copy(self) -> None:
        """It goes when the next piece comes, since until then an attempt may be reading it."""
        self._limit = 0

    def whole(self) -> bytes | None:
        """The entire body, if it is at hand and can go out in one write with the head."""
        if not self.received and (end := self.source.end) and (end is WHOLE or end.is_whole):
            self.ended, self.trailers = True, end.trailers
            self.keep(data := self.source.take())
            return data
        is_small = self._spool is None and self.received <= READ_SIZE
        return bytes(self._start) if self.ended and is_small else None

    async def reread(self, offset: int) -> bytes:
        """The piece of the copy at an offset below `received`. Raises Abort."""
        data = b""
        if offset < len(self._start):
            await asyncio.sleep(0)  # memory never makes us wait, but others need the loop
            data = bytes(self._start[offset : offset + READ_SIZE])
        elif self._spool is not None:
            reading = self._spool.read(offset - len(self._start), READ_SIZE)
            data = await self._from_disk(reading) or b""
        if self.lost or not data:
            raise Abort(Reason.NOT_REPLAYABLE, "the copy of the body could not be read")
        return data

    def keep(self, data: bytes) -> bool:
        """Add the client's next piece. Returns whether the disk is behind, so that we `drain`."""
        self.received += len(data)
        if self.on_piece is not None:
            self.on_piece(data)
        if self.lost or not data:
            return False
        memory = self._quotas.memory
        if self.received > self._limit:
            self.close()
        elif self._spool is None and self.received <= IN_MEMORY and memory.reserve(len(data)):
            self._start = self._start or bytearray()
            self._start += data
        elif self._quotas.disk.reserve(len(data)):
            self._spill(data)
        else:
            self.close()
        return self._awaited is not None

    def end(self) -> None:
        self.ended, self.trailers = True, (self.source.end or WHOLE).trailers

    async def drain(self) -> None:
        if (write := self._awaited) is not None:
            await self._from_disk(write)
            self._awaited = None

    def close(self) -> None:
        self.lost = True
        if self._start:
            self._quotas.memory.release(len(self._start))
            self._start = b""
        if self._spool is not None:
            self._quotas.disk.release(self._filed)
            self._spool.close()
            self._spool = self._awaited = None

    def _spill(self, data: bytes) -> None:
        self._spool = self._spool or Spool()
        self._filed += len(data)
        write = self._spool.write(data)
        write.add_done_callback(self._written)
        self._awaited = write if len(self._spool.unwritten) >= BACKLOG else None

    def _written(self, write: "asyncio.Future[None]") -> None:
        if not write.cancelled() and (error := write.exception()):
            self._drop(error)

    async def _from_disk(self, job: "asyncio.Future[_T]") -> _T | None:
        """None if the disk fails or hangs. The job is not cancelled with the attempt."""
        try:
            async with SocketTimeout.after(DISK_TIMEOUT):
                return await asyncio.shield(job)
        except OSError as error:  # TimeoutError is one
            self._drop(error)
            return None

    def _drop(self, error: BaseException) -> None:
        if not self.lost:
            self.close()
            slow = f"the disk took more than {DISK_TIMEOUT:g} s"
            self._quotas.disk_failed(getattr(error, "strerror", None) or str(error) or slow)


class Tee:
    """A sink that passes a body on to another, and copies it for as long as the copy fits."""

    def __init__(self, sink: Sink, memory: Quota, limit: int, on_overflow: Callable[[], None]):
        self.copy: bytearray | None = bytearray()  # None once it is dropped
        self.drain = sink.drain
        self._sink, self._memory, self._limit = sink, memory, limit
        self._on_overflow = on_overflow
        self._charged = 0

    def write(self, data: bytes) -> bool:
        if self.copy is not None:
            if len(self.copy) + len(data) <= self._limit and self._memory.reserve(len(data)):
                self._charged += len(data)
                self.copy += data
            else:
                self.copy = None
                self._on_overflow()
        return self._sink.write(data)

    def close(self) -> None:
        """Drop the copy. Its memory is charged until now, since the sink may still hold as much."""
        self._memory.release(self._charged)
        self.copy, self._charged = None, 0
        self._on_overflow = lambda: None  # it may refer back to this, in a cycle
