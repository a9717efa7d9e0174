"""Requests, responses and their bodies, as they stand between the adapters."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from http.client import responses
from math import inf
from typing import Protocol, Self

from retry_proxy.http import heads
from retry_proxy.http.heads import Field
from retry_proxy.http.outcome import Abort, Failure, GrpcStatus, Outcome, Reason

HIGH_WATER = 16 * 1024  # with more than this unread, the sender is asked to stop
_MOST_PIECES = 64  # a trickle would otherwise take many times its size

BUFFERED = 64 * 1024  # a response that declares no more than this is read whole before its relay

NEVER_FORWARDED = heads.HOP_BY_HOP | {b"host", b"transfer-encoding"}
DEADLINES = frozenset({b"x-request-timeout-ms", b"grpc-timeout"})
# After these, the upstream may take whatever follows on the connection for the same caller's.
_CONNECTION_AUTH = rb"authorization(?=:[ \t]*+(?:ntlm|negotiate)\b)"
split_request = heads.splitter(
    NEVER_FORWARDED, b"content-length", b"expect", *DEADLINES, _CONNECTION_AUTH
)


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
        """The callbacks pause or resume the sender, and tell it that the rest is not wanted.

        A body that has all arrived needs neither, and is given `whole`.
        """
        self.size = 0 if whole is None else len(whole)  # bytes that have arrived and are unread
        self.end: End | None = None if whole is None else WHOLE
        self._set_reading = set_reading
        self.close = abandon  # gives up whatever has not arrived
        self._pieces = [] if whole is None else [whole]
        self._reader: asyncio.Future[None] | None = None
        self._sink: Sink | None = None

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


class Message:
    """Has header fields, which are parsed when they are asked for."""

    lines: bytes  # see `heads`
    version = "1.1"  # of HTTP, as the message came
    never_indexed = heads.NO_NAMES  # fields that HPACK must go on protecting: RFC 7541, 7.1.3

    @property
    def fields(self) -> list[Field]:
        return heads.to_fields(self.lines)

    def header(self, name: str) -> str | None:
        """The first value of the field with this lower-case name."""
        return heads.first_value(self.lines, name)


class Request(Message):
    """What a client asks for. An adapter's subclass adds the way to respond."""

    listener: tuple[str, int] | None = None  # that it came to, unless that is the main one
    body: Body | None = None
    length: int | None = None  # of the body, if the client declared it
    min_body_rate: float | None = None  # the bytes a second that the client must keep up
    forwards_expect = False  # whether its client is to send no body until the upstream says so
    awaits_continue = False  # whether the client may hold its body back until it gets a 100
    accepts_trailers = False  # whether it said `TE: trailers`
    upgrade = b""  # the protocols that it offers to switch to, of those that may be tunnelled
    hop_by_hop = heads.NO_NAMES  # further headers that are meant for the proxy alone
    trace_id: str | None = None  # of its spans, if it has any
    secure = False  # whether it came under TLS
    certificate: bytes | None = None  # the SHA-256 digest of the client's, if TLS verified one
    is_grpc = False  # whether it came over HTTP/2 as `application/grpc` or `application/grpc+...`
    grpc_status: GrpcStatus | None = None  # that the client of such a call was given
    reset_code: int | None = None  # with which an HTTP/2 upstream cut its response, to pass on

    is_waiting = False  # whether it is in one of our queues, or between two attempts
    may_have_left = False  # whether its client has shut its sending half, and so gets one attempt

    def __init__(
        self, method: str, target: str, fields: Iterable[Field] = (), authority: str | None = None
    ) -> None:
        """`authority` is the host within the target, if that was a whole URL."""
        self.method = method
        self.target = target  # the path and query, not decoded
        self.lines = heads.to_lines(fields)
        self.passing, self.noted = split_request(self.lines)
        self.absolute = authority is not None
        self.host = (self.header("host") or "") if authority is None else authority

    def peer(self) -> bytes:
        """The client's address."""
        return b"unknown"

    def has_left(self) -> bool:
        """Whether the client has gone, though its request has not been cancelled."""
        return False

    def inform(self, interim: "Response") -> None:
        """Give the client an interim response, if it can take one now. Never raises."""


class Tunnel(Sink, Protocol):
    """The way to the upstream after it has switched protocols."""

    async def finish_request(self) -> None:
        """Wait until the request's own body, if it has one, has been sent."""

    def write_eof(self) -> None: ...


class Response(Message, Outcome):
    """Owns its connection until the body has all arrived. Whoever holds it must `close` it."""

    chunked = False  # whether the upstream announced chunks; a response to HEAD may do that too
    upgrade = b""  # its Upgrade, which says what a 101 switches to or a 426 asks for
    tunnel: Tunnel | None = None
    trailers: Sequence[Field] = ()  # after plain bytes, which only a call that has succeeded has

    __slots__ = (
        *("body", "grpc_status", "has_links", "length", "lines", "phrase", "status"),
        "synthetic",
    )

    def __init__(
        self,
        status: int,
        fields: bytes | Iterable[Field],
        body: bytes | Body = b"",
        length: int | None = None,
        phrase: bytes = b"",
    ) -> None:
        self.status = status
        # Without the hop-by-hop ones.
        self.lines = fields if isinstance(fields, bytes) else heads.to_lines(fields)
        self.body: bytes | Body = body  # plain bytes if all of it came at once
        self.length = length  # of the body, if it is declared
        self.phrase = phrase
        self.has_links = False  # whether it has a header in `links.NAMES`
        self.grpc_status, self.synthetic = None, False

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str], text: str = "") -> Self:
        """A response that the proxy makes itself."""
        body = heads.encode(text)
        fields = [(name.encode(), heads.encode(value)) for name, value in headers.items()]
        if status not in (204, 304):
            fields.append((b"Content-Length", b"%d" % len(body)))
        return cls(status, fields, body, len(body), responses.get(status, "").encode())

    def has_arrived(self) -> bool:
        return isinstance(self.body, bytes) or self.body.has_arrived()

    async def buffer_body(self) -> Outcome:
        """Wait for all of a small body. Returns the response, or the failure that cut it."""
        body = self.body
        assert isinstance(body, Body)
        await body.peek(BUFFERED + 1)
        assert body.end is not None
        if body.end.abort is not None:
            raise body.end.abort
        if not body.end.trailers:
            self.body = body.take()
        return body.end.failure or self

    def close(self) -> None:
        if not isinstance(self.body, bytes):
            self.body.close()


CONTINUE = Response(100, b"", phrase=b"Continue")
