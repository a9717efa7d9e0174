"""A client's HTTP/2 connection and its streams. Each request has a task, which a reset cancels."""

import asyncio
import contextlib
from collections.abc import Sequence

from retry_proxy.downstream.parser import MOST_FIELDS, refusal
from retry_proxy.downstream.server import DownstreamRequest, Server
from retry_proxy.http import grpc, heads
from retry_proxy.http.framing import MOST_TRAILERS, NO_BODY, TooLarge
from retry_proxy.http.heads import Field
from retry_proxy.http.http2 import frames
from retry_proxy.http.http2.session import Session, never_indexed, to_head
from retry_proxy.http.http2.stream import Stream
from retry_proxy.http.messages import HIGH_WATER, WHOLE, End, Response, split_request
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.net.timer import SocketTimer
from retry_proxy.net.tls import certificate_digest
from retry_proxy.retry.policy import WireSettings

RESETS = (5000, 500)  # from a client: at once, and then in each second
PONG_WAIT = 1.0  # between our two GOAWAYs, at the longest
# Closing with unread input resets the connection, which can destroy a response not yet read. So we
# wait for the client to close, or to be silent for this long.
LINGER = 1.0
# Of one connection: small responses that may wait in its queue after their requests have ended.
MOST_LEFT_BEHIND = 128 * 1024

_UNREADABLE = [(b":method", b"UNKNOWN")]
_NOT_IN_LINES = frozenset({b":method", b":scheme", b":authority", b":path", b"host"})
_COOKIE = frozenset({b"cookie"})
_FOR_A_FIELD = 256  # what it takes as objects, beyond its text
_WITH_A_BODY = frozenset({"POST", "PUT", "PATCH"})
_CUT = grpc.status_fields(grpc.status_of_cut(None), "retry-proxy: the response was cut")


class Http2Connection(Session):
    """It leaves in steps, each with the one timer: GOAWAY announced, GOAWAY sent, lingering."""

    secure = False
    certificate: bytes | None = None

    def __init__(self, server: Server) -> None:
        super().__init__(False, server.handler.client_limits.header_size)
        self.server, self.handler = server, server.handler
        self.left_behind = 0
        self._in_flight = 0
        self._idle_since = self.loop.time()
        self._timer = SocketTimer(self.loop, self._time_out)
        self._announced = self._gone_away = self._hurried = False
        self._reads_seen = 0
        self._resets_paid_at = 0.0  # when their allowance is whole again

    # What the service calls.

    def follow_limits(self) -> None:
        if not self.closed and self._announced == self._gone_away:
            self._timer.set(self._idle_since + self.handler.client_limits.idle)

    def close_if_quiet(self) -> None:
        """GOAWAY loses no request, so it need not wait for quiet."""
        if not (self._announced or self.closed):
            self._announced = True
            self._timer.set(self.loop.time() + PONG_WAIT)
            self.announce_goaway()

    def interrupt(self) -> None:
        self._announced = self._hurried = True
        self.on_pong()
        self.flush()
        for request in self.streams.values():
            if isinstance(request, Http2Request):
                request.interrupt()

    # What the transport, the session and the requests call.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        address = transport.get_extra_info("peername")
        self.address = address[0].encode() if address else b"unknown"
        if (tls := transport.get_extra_info("ssl_object")) is not None:
            self.secure, self.certificate = True, certificate_digest(tls)
        self.server.clients.add(self)
        self.follow_limits()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.close()
        self._close_streams()
        self.server.clients.discard(self)

    def on_request(self, stream: int, head: Sequence[Field], /) -> None:
        # The library takes streams for as long as our GOAWAY waits in its queue. That will tell
        # the client that they did not run, and may be sent again: RFC 9113, 8.7.
        if self._gone_away:
            self.reset(stream, frames.REFUSED_STREAM)
            return
        self.last_request = stream
        request = self.streams[stream] = Http2Request(self, stream, head)
        self._in_flight += 1
        request.task = self.loop.create_task(request.serve())

    def on_malformed_request(self) -> None:
        """The library has reset its stream. It is left to us to count it."""
        request = Http2Request(self, 0, _UNREADABLE)
        request.is_open, request.status = False, 400
        self.handler.reject(request, Abort(Reason.BAD_REQUEST, "the request is not valid HTTP/2"))

    def request_ended(self) -> None:
        self._in_flight -= 1
        if self._hurried:
            self.flush()
        if not self._in_flight:
            self._idle_since = self.loop.time()
            self.follow_limits()

    def on_reset(self) -> None:
        now, (burst, rate) = self.loop.time(), RESETS
        self._resets_paid_at = max(self._resets_paid_at, now) + 1 / rate
        if self._resets_paid_at - now > burst / rate:
            self._announced = True
            self.on_pong()

    def on_pong(self) -> None:
        if self._announced and not self._gone_away:
            self._gone_away = True
            self.send_goaway()
            self.follow_limits()

    def on_finished(self, code: int, /) -> None:
        self._close_streams()
        self._idle_since, self._reads_seen = self.loop.time(), self.reads
        self._timer.set(self._idle_since + LINGER)
        if not self.transport.is_closing():
            with contextlib.suppress(OSError):
                self.transport.write_eof()

    def _close_streams(self) -> None:
        self.closed = True
        while self.streams:
            self.streams.popitem()[1].on_closed(frames.CANCEL)

    def _time_out(self) -> None:
        if self.closed:
            self._linger()
        elif self._announced and not self._gone_away:
            self._idle_since = self.loop.time()
            self.on_pong()
        elif self._gone_away and not self._in_flight:
            self.transport.abort()
        elif not self._in_flight:
            self._idle_since = self.loop.time()
            self.close_if_quiet()

    def _linger(self) -> None:
        now, is_busy = self.loop.time(), self.blocked or self.reads != self._reads_seen
        if is_busy and now < self._idle_since + self.handler.client_limits.idle:
            self._reads_seen = self.reads
            self._timer.set(now + LINGER)
        else:
            self.transport.abort()


class Http2Request(Stream, DownstreamRequest):
    """One stream: its request, and the writing of its response."""

    session: Http2Connection
    task: "asyncio.Task[None]"  # that runs `serve`
    version, absolute = "2", False
    _refusal: Abort | None = None
    _ends_in_status = False  # whether the response is gRPC's, which any status may end

    def __init__(self, session: Http2Connection, number: int, head: Sequence[Field]) -> None:
        Stream.__init__(self, session, number)
        self._is_handled = False  # whether the handler has it, and can be cancelled
        self._size = _FOR_A_FIELD * len(head)  # grows to all that the stream keeps but bodies
        self._left_behind = 0
        self._finished = False  # whether the end of the response, or a reset, has been queued
        self._unfinished = True  # whether the client may send more
        if session.secure:
            self.secure, self.certificate = True, session.certificate
        first = dict(reversed(head))
        self.method = first[b":method"].decode()
        self.target = first.get(b":path", b"/").decode("utf-8", "surrogateescape")
        self.accepts_trailers = b"te" in first  # it can have no other value
        self.is_grpc = grpc.is_grpc(first.get(b"content-type", b"").decode("latin-1"))
        # Python 3.11 is slow to add an attribute late.
        self.body = self.length = self.grpc_status = self.reset_code = None
        self.status, self._idle, self.listener = 0, 0.0, session.server.listener
        try:
            self._read_fields(head, first)
        except Abort as abort:
            self._refusal, self._size = abort.with_traceback(None), len(self.target) + 1024
            self.lines, self.noted, self.host = b"", {}, ""
            self.end_body(WHOLE)

    async def serve(self) -> None:
        handler = self.session.handler
        try:
            if self._refusal is not None:
                return handler.reject(self, self._refusal)
            if self.early or self.end is not WHOLE:
                self.body = self.open_body()
                if b"content-length" in self.noted:
                    self.length = int(self.noted[b"content-length"])
                if not self.is_grpc:
                    self.min_body_rate = handler.client_limits.min_body_rate
            self._is_handled = True
            await handler.handle(self)
        finally:
            self._is_handled = False
            del self.task
            if self.end is None:
                self.end_body(End(abort=Abort(Reason.CLIENT_LEFT)))
            self.session.request_ended()

    def interrupt(self) -> None:
        if self._is_handled:
            self.task.cancel()
        elif self.is_open:  # for the case that it has not begun
            self._refusal = Abort(Reason.SHUTDOWN)

    # What the handler and the engine call.

    def peer(self) -> bytes:
        return self.session.address

    def accept(self, settings: WireSettings) -> None:
        body = self.body
        if not self.is_open:
            raise Abort(Reason.CLIENT_LEFT)
        if body is None:
            if self.method in _WITH_A_BODY and b"content-length" not in self.noted:
                self.lines += b"\r\ncontent-length: 0"  # RFC 9110, 8.6
                self.passing += b"\r\ncontent-length: 0"
        elif body.end is None and b"expect" in self.noted:
            self.answer_expect(settings)

    def inform(self, interim: Response) -> None:
        if self.is_open and self.takes(interim, self.session.blocked):
            self.session.send_interim(self.number, _head(interim, interim.lines))

    def respond(self, response: Response, lines: bytes, idle: float) -> bool:
        if not self.is_open:
            raise Abort(Reason.CLIENT_LEFT)
        self.status, self._idle, body = response.status, idle, response.body
        self._size += len(lines)
        if isinstance(body, bytes):
            data = b"" if self.method == "HEAD" or self.status in NO_BODY else body
            return self._send_rest(_head(response, lines), data, response.trailers)
        self._ends_in_status = self.is_grpc and self.status == 200 and response.length is None
        self.session.send_frames(self.number, _head(response, lines), b"", None)
        return False

    def write(self, data: bytes) -> bool:
        if not self.is_open:
            raise Abort(Reason.CLIENT_LEFT)
        return self.session.send_frames(self.number, (), data, None) > HIGH_WATER

    async def drain(self) -> None:
        must_wait = self._finished or self.session.queued(self.number) > HIGH_WATER
        if must_wait and not await self.is_sent_within(self._idle):
            raise Abort(Reason.CLIENT_TIMEOUT, "the client stopped reading")

    async def finish(self, end: End) -> None:
        if not (self._finished or self.is_open):
            raise Abort(Reason.CLIENT_LEFT)
        if self._finished or not self._send_rest((), b"", end.trailers):
            await self.drain()

    def abort(self) -> None:
        """gRPC takes a reset for INTERNAL, but a server that it has lost for UNAVAILABLE."""
        if not self.is_open:
            return
        self.session.flush()  # a reset drops what is queued
        says_status = self._ends_in_status and self.reset_code is None and not self._finished
        if self.is_open and not (says_status and self._send_rest((), b"", _CUT)):
            self._finished = True
            self.session.reset(self.number, self.reset_code or frames.INTERNAL_ERROR)
            # The reset may wait for long in the queue, and must not keep the request.
            self.session.streams[self.number] = Stream(self.session, self.number)
            self.on_closed(frames.NO_ERROR)

    # What the session calls.

    def on_end(self, trailers: Sequence[Field], /) -> None:
        self._unfinished = False
        if self.end is None and not trailers:
            self.end_body(WHOLE)
        elif self.end is None:
            limit = self.session.handler.client_limits.header_size
            fit = len(trailers) <= MOST_TRAILERS and len(heads.to_lines(trailers)) <= limit
            self.end_body(End(trailers) if fit else End(abort=refusal(TooLarge())))

    def on_sent(self) -> None:
        super().on_sent()
        if self._finished and self._unfinished:  # the rest is not wanted: RFC 9113, 8.1
            self._unfinished = False
            self.session.reset(self.number, frames.NO_ERROR)

    def on_closed(self, code: int, /) -> None:
        Stream.on_closed(self, code)
        self.session.left_behind -= self._left_behind
        if self.end is None:
            self.end_body(End(abort=Abort(Reason.CLIENT_LEFT)))
        if code != frames.NO_ERROR or not self._finished:
            self.interrupt()

    def _read_fields(self, head: Sequence[Field], first: dict[bytes, bytes]) -> None:
        """Raises Abort. The library has checked the characters, and that none is missing."""
        fields = [each for each in head if each[0] not in _NOT_IN_LINES]
        if b"cookie" in first:  # HTTP/1 allows only one: RFC 9113, 8.2.3
            joined = b"; ".join(value for name, value in head if name == b"cookie" and value)
            at = fields.index((b"cookie", first[b"cookie"]))
            fields[at:] = [(b"cookie", joined), *heads.without(fields[at:], _COOKIE)]
        lines = heads.to_lines(fields)
        authority = first.get(b":authority") or first.get(b"host", b"")
        size = len(self.method) + len(self.target) + len(authority) + len(lines)
        if size > self.session.handler.client_limits.header_size or len(fields) > MOST_FIELDS:
            raise refusal(TooLarge())
        self._size += size
        self.host = authority.decode()
        if b"host" in first:  # RFC 9113, 8.3.1
            port = b":443" if first.get(b":scheme") == b"https" else b":80"
            if first[b"host"].lower().removesuffix(port) != authority.lower().removesuffix(port):
                raise _malformed("its Host and its :authority differ")
        if "@" in self.host:
            raise _malformed("its :authority names a user")
        if not self.target.startswith("/") and (self.method, self.target) != ("OPTIONS", "*"):
            raise _malformed("its :path does not start with /")
        if self.method != self.method.upper() in ("HEAD", "CONNECT"):
            raise _malformed("HEAD and CONNECT must be written in capitals")
        if b"trailer" in first:  # HTTP/1 can send one only after chunks
            lines = heads.remove(lines, heads.FRAMING)
        self.passing, self.noted = split_request(lines)
        self.lines = b"\r\nhost: " + authority + lines
        self.never_indexed = never_indexed(head)

    def _send_rest(self, head: Sequence[Field], data: bytes, trailers: Sequence[Field]) -> bool:
        """Returns whether the request may end, and leave what is still queued to the connection."""
        self._finished = True
        session, unfinished = self.session, self._unfinished
        size = self._size + session.send_frames(self.number, head, data, trailers)
        size += self.body.size if self.body else 0
        for name, value in trailers:
            size += len(name) + len(value)
        if unfinished:
            session.watch(self.number)
        if size <= HIGH_WATER and session.left_behind < MOST_LEFT_BEHIND:
            self._left_behind = size
            session.left_behind += size
            return True
        session.flush()
        return not self.is_open or (unfinished and not self._unfinished)


def _head(response: Response, lines: bytes) -> list[Field]:
    if response.status == 204:
        lines = heads.remove(lines, heads.FRAMING)  # or clients take it for malformed
    return to_head([(b":status", b"%d" % response.status)], lines, response.never_indexed)


def _malformed(why: str) -> Abort:
    return Abort(Reason.BAD_REQUEST, f"the request is not valid HTTP/2: {why}")
