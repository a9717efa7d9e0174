"""A client's HTTP/1 connection: the loop over its requests, and the writing of their responses."""

import asyncio
import select
import socket
import struct
from contextlib import suppress

from retry_proxy.downstream.parser import UNREADABLE, Head, HeadParser, Preface, refusal
from retry_proxy.downstream.server import QUIET_FOR, DownstreamRequest, Server
from retry_proxy.http import framing, heads
from retry_proxy.http.framing import (
    END_OF_HEAD,
    NO_BODY,
    STATUS_LINES,
    ChunkedBody,
    Malformed,
    SizedBody,
)
from retry_proxy.http.heads import NO_NAMES
from retry_proxy.http.http2 import frames
from retry_proxy.http.messages import HIGH_WATER, WHOLE, Body, End, Response
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.net.flow import FlowControl
from retry_proxy.net.timer import SocketTimer
from retry_proxy.net.tls import certificate_digest
from retry_proxy.retry.policy import WireSettings

# Closing with unread input resets the connection, which can destroy a response not yet read.
LINGER = 10.0
# A client that shuts its sending half this soon after its request may be waiting, as `nc` does.
PROMPT_HALF_CLOSE = 0.25
# With `half_close: auto`, for the response to a client that may have left.
HALF_OPEN_FOR = 60.0

_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)  # only Linux has the former


class Connection(FlowControl):
    """Serves one request at a time, in one task. What is sent behind it waits, unparsed."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.server = server
        self.heads = HeadParser()
        self.tunnel: Body | None = None  # takes all that arrives, after a 101
        self.alpn: str | None = None  # under TLS, the protocol that was chosen, or nothing
        self.certificate: bytes | None = None
        self.shut_promptly = False  # its sending half
        self._request: Http1Request | None = None  # that is being served
        self._waiter: asyncio.Future[None] | None = None  # for the next one's bytes
        self._idle_since = self._heard_at = self.loop.time()
        self._timer = SocketTimer(self.loop, self._time_out)
        self._arriving: tuple[SizedBody | ChunkedBody, Body] | None = None  # an unfinished body
        self._discarding = False  # whether nothing more can be the start of a request
        self._task: asyncio.Task[None] | None = None

    async def _serve(self) -> None:
        handler, parser, loop = self.server.handler, self.heads, self.loop
        may_be_http2 = self.alpn in (None, "h2") or not frames.is_installed()
        try:
            while True:
                if self.writable and not await self.drains_within(handler.client_limits.idle):
                    return
                head = parser.unparsed and parser.next_head(handler.client_limits.header_size)
                if not head:
                    if self.half_closed:
                        return
                    if not self.is_reading:
                        self.set_reading(True)
                    self._waiter = loop.create_future()
                    await self._waiter
                    continue
                request, may_be_http2 = Http1Request(self, head), False
                if request.length != 0:
                    request.body = self._begin_body(request)
                if (parser.unparsed or not self.is_reading) and self._arriving is None:
                    self.set_reading(len(parser.unparsed) <= HIGH_WATER)
                self._request = request
                await handler.handle(request)
                if not request.keep_alive:
                    break
                del request, head
                self._request, self._idle_since = None, loop.time()
        except (Malformed, Abort) as error:
            if not (isinstance(error, Preface) and may_be_http2):
                abort = error if isinstance(error, Abort) else refusal(error)
                handler.reject(Http1Request(self, UNREADABLE), abort)
            elif self._switch_to_http2(parser.unparsed):
                return
            self._discarding = True
        if self._arriving or self._discarding or parser.unparsed:
            await self._linger()

    def _begin_body(self, request: "Http1Request") -> Body:
        """Raises Abort if what has come of it is malformed."""
        data, length = self.heads.unparsed, request.length
        if length == len(data):
            self.heads.unparsed = b""
            return Body(whole=data)
        body, limits = Body(self.set_reading), self.server.handler.client_limits
        request.min_body_rate = limits.min_body_rate
        parser = SizedBody(length) if length else ChunkedBody(limits.header_size, False)
        self._arriving = parser, body
        self.set_reading(True)
        self.heads.unparsed = self._feed_body(data)
        if body.end is not None and body.end.abort is not None:
            raise body.end.abort
        return body

    # What the transport calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if (tls := transport.get_extra_info("ssl_object")) is not None:
            self.alpn = tls.selected_alpn_protocol() or ""
            self.certificate = certificate_digest(tls)
        self.server.clients.add(self)
        self.follow_limits()
        self._task = self.loop.create_task(self._serve())
        self._task.add_done_callback(self._close)

    def data_received(self, data: bytes) -> None:
        self._heard_at = self.loop.time()
        if (waiter := self._waiter) is not None:
            self._waiter = None
            self.heads.unparsed += data
            waiter.set_result(None)
        elif self._arriving is not None and not (data := self._feed_body(data)):
            return
        elif self.tunnel is not None:
            self.tunnel.put(data)
        elif not self._discarding:
            self.heads.unparsed += data
            if len(self.heads.unparsed) > HIGH_WATER:
                self.set_reading(False)

    def eof_received(self) -> bool:
        """True keeps our half open."""
        self.half_closed = True
        self.shut_promptly = self.loop.time() <= self._heard_at + PROMPT_HALF_CLOSE
        if self._arriving is not None or self._discarding:
            return False
        if self.tunnel is not None:
            self.tunnel.finish()
            return True
        self.data_received(b"")
        self._timer.set(self.loop.time() + HALF_OPEN_FOR)
        return self._request is None or self._request.outlives_half_close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self.interrupt()

    # What the service calls.

    def follow_limits(self) -> None:
        if not self.half_closed:
            since = self._idle_since if self._request is None else self.loop.time()
            self._timer.set(since + self.server.handler.client_limits.idle)

    def close_if_quiet(self) -> None:
        is_busy = self.heads.unparsed or self.writable or self.transport in self.batch.unsent
        if self._waiter and not is_busy and self.loop.time() - self._idle_since >= QUIET_FOR:
            self.transport.close()

    def interrupt(self) -> None:
        """The only way to cancel the task, since a `_waiter` must never be done."""
        self._waiter = None
        if self._task is not None:
            self._task.cancel()

    def _feed_body(self, data: bytes) -> bytes:
        """Returns what lies behind the body."""
        assert self._arriving is not None
        parser, body = self._arriving
        try:
            data, rest = parser.feed(data)
        except Malformed as error:
            self._discard_input(refusal(error))
            return b""
        if data:
            body.put(data)
        if parser.done:
            self._arriving = None
            body.finish(End(parser.trailers) if parser.trailers else WHOLE)
            self.set_reading(True)  # to notice if the client leaves
        return rest

    def _discard_input(self, abort: Abort | None = None) -> None:
        self._discarding = True
        if self._arriving is not None:
            self._arriving[1].finish(End(abort=abort or Abort(Reason.CLIENT_LEFT)))
            self._arriving = None

    def _time_out(self) -> None:
        """Requests do not move the timer, so it finds out here what is due."""
        request, limits = self._request, self.server.handler.client_limits
        if request is not None and request.may_have_left:
            self.transport.abort()
        elif (waiter := self._waiter) is None:
            self._timer.set(self.loop.time() + (HALF_OPEN_FOR if self.half_closed else limits.idle))
        elif self.loop.time() < self._idle_since + limits.idle:
            self.follow_limits()
        elif self.heads.unparsed:
            self._waiter = None
            waiter.set_exception(Abort(Reason.CLIENT_TIMEOUT, "the request's head took too long"))
        else:
            (self.transport.abort if self.writable else self.transport.close)()

    def _switch_to_http2(self, data: bytes) -> bool:
        if not frames.is_installed():
            words = f"a client speaks HTTP/2, which needs an extra; {frames.INSTALL}"
            missing = Abort(Reason.BAD_REQUEST, words, 505)
            self.server.handler.reject(RefusedPreface(self, UNREADABLE), missing)
        if not frames.is_installed() or self.half_closed or self.transport.is_closing():
            return False
        assert self._task is not None
        self._task.remove_done_callback(self._close)
        self._task = None
        self.set_reading(False)  # the loop takes up a protocol's way of reading only at a restart
        self._forget()
        from retry_proxy.downstream.http2 import Http2Connection  # only now is ngh2 imported

        successor = Http2Connection(self.server)
        successor.connection_made(self.transport)
        self.set_reading(True)
        successor.data_received(data)
        return True

    async def _linger(self) -> None:
        """Discard input until the client hangs up, which cancels this."""
        self._discard_input()
        self.heads.unparsed, self.tunnel, self._request = b"", None, None
        self.set_reading(True)
        if not (self.transport.is_closing() or self.half_closed):
            with suppress(OSError):
                self.transport.write_eof()
            await asyncio.sleep(LINGER)
            self.transport.abort()

    def _close(self, _: object) -> None:
        self._task = self._request = None  # they refer back to us
        (self.transport.abort if self.writable else self.transport.close)()

    def _forget(self) -> None:
        self.server.clients.discard(self)
        self._timer.close()
        self._discard_input()
        self.tunnel = None  # it refers back to us, and would keep its bytes in a cycle


class Http1Request(DownstreamRequest):
    """A request, and the way back to its client over HTTP/1."""

    # Python 3.11 is slow to read a class's default, and to add an attribute late.
    __slots__ = (
        *("_chunking", "_connection", "_half_close", "_http10", "_idle", "_until_close", "body"),
        *("absolute", "accepts_trailers", "hop_by_hop", "host", "is_grpc", "keep_alive", "length"),
        *("lines", "listener", "method", "noted", "passing", "status", "target", "upgrade"),
    )

    def __init__(self, connection: Connection, head: Head) -> None:
        (
            self.method, self.target, self.absolute, self.host, self._http10,
            self.lines, self.passing, self.noted, self.length,
        ) = head  # fmt: skip
        self._connection, self.status, self.body = connection, 0, None
        self.upgrade, self.hop_by_hop = b"", NO_NAMES
        self.is_grpc = self.accepts_trailers = False
        self._half_close, self.listener = "wait", connection.server.listener
        self._chunking = False  # whether the response's body is being written in chunks
        self._until_close = False  # whether it ends with the connection
        self.keep_alive = not self._http10
        if connection.alpn is not None:
            self.secure, self.certificate = True, connection.certificate
        if self._http10 or self.noted:
            self._read_hop_by_hop()

    def peer(self) -> bytes:
        address = self._connection.transport.get_extra_info("peername")
        return address[0].encode() if address else super().peer()

    def has_left(self) -> bool:
        """While a body waits to be read, the loop does not watch its socket."""
        transport = self._connection.transport
        if transport.is_closing() or transport.is_reading():
            return False
        gone = select.POLLHUP if self._half_close == "wait" else _HUNG_UP
        watch = select.poll()
        watch.register(transport.get_extra_info("socket").fileno(), gone)
        return bool(watch.poll(0))

    def outlives_half_close(self) -> bool:
        """Whether it is still served, now that the client has shut its sending half."""
        if self.body is not None and not self.body.has_arrived():
            return False
        if self._half_close == "auto":
            self.may_have_left = self._connection.shut_promptly and not self.is_waiting
        return self.may_have_left or self._half_close == "wait"

    def accept(self, settings: WireSettings) -> None:
        self._half_close = settings.half_close
        if self._connection.half_closed and not self.outlives_half_close():
            raise Abort(Reason.CLIENT_LEFT)
        if self.noted and self.body is not None and b"expect" in self.noted and not self._http10:
            self.answer_expect(settings)

    def inform(self, interim: Response) -> None:
        # RFC 9110, 15.2
        if not self._http10 and self.takes(interim, self._connection.writable is not None):
            with suppress(Abort):
                self._send(_head(interim, interim.lines))

    def respond(self, response: Response, lines: bytes, idle: float) -> bool:
        self.status = status = response.status
        self._idle, body, connection = idle, response.body, self._connection
        if response.length is None:
            lines += self._choose_framing(response)
        if status == 426 and (wanted := framing.tunnelled(response.upgrade)):
            lines += framing.UPGRADE % wanted  # RFC 9110, 15.5.22
        if (
            connection.server.closing
            or (self.body is not None and not self.body.has_arrived())
            # What was sent behind an offer that is now declined may be of the other protocol.
            or (self.upgrade and connection.heads.unparsed)
        ):
            self.keep_alive = False
        if (self._http10 or not self.keep_alive) and status != 101:
            lines += b"\r\nConnection: keep-alive" if self.keep_alive else b"\r\nConnection: close"
        if not isinstance(body, bytes):
            self._send(_head(response, lines))
            return False
        if self._chunking:
            body, self._chunking = framing.chunk(body) + framing.last_chunk(), False
        if self.method == "HEAD" or status in NO_BODY:
            body = b""
        elif len(body) > HIGH_WATER:  # a client that does not read would keep a second copy
            self._send(_head(response, lines))
            return not (self._send(body) or self._until_close)
        whole = b"".join((STATUS_LINES[status], response.phrase, lines, END_OF_HEAD, body))
        # The write may be put off if all that follows is the wait for another request. Should the
        # kernel not take it whole, the timeout of that wait covers the rest.
        will_wait = self.keep_alive and not (connection.heads.unparsed or connection.half_closed)
        if not will_wait or connection.writable or connection.transport.is_closing():
            return not (self._send(whole) or self._until_close)
        connection.batch.add(connection.transport, whole)
        return True

    def write(self, data: bytes) -> bool:
        return self._send(framing.chunk(data) if self._chunking else data)

    async def drain(self) -> None:
        """A lost connection cancels the request's task."""
        if self._connection.writable and not await self._connection.drains_within(self._idle):
            raise Abort(Reason.CLIENT_TIMEOUT, "the client stopped reading")

    async def finish(self, end: End) -> None:
        if self._chunking:
            self._send(framing.last_chunk(end.trailers))
        await self.drain()
        if self._until_close:
            self._reset_on_close(False)

    def abort(self) -> None:
        self.keep_alive = False
        self._connection.transport.abort()

    def open_tunnel(self) -> Body:
        connection, parser = self._connection, self._connection.heads
        tunnel = connection.tunnel = Body(connection.set_reading)
        early, parser.unparsed = parser.unparsed, b""
        tunnel.put(early)
        if connection.half_closed:
            tunnel.finish()
        return tunnel

    def _read_hop_by_hop(self) -> None:
        noted, self.version = self.noted, "1.0" if self._http10 else "1.1"
        if noted.keys().isdisjoint((b"connection", b"proxy-connection", b"te")):
            return
        options = heads.named_by(noted.get(b"connection", b""))
        self.hop_by_hop = options - {b"keep-alive", b"close"}
        options |= heads.named_by(noted.get(b"proxy-connection", b""))
        self.keep_alive = b"close" not in options and (self.keep_alive or b"keep-alive" in options)
        if self._http10:  # it can take neither trailers nor a 101
            return
        self.accepts_trailers = b"trailers" in heads.items(noted.get(b"te", b"").lower())
        if b"upgrade" in options:
            self.upgrade = framing.tunnelled(noted.get(b"upgrade", b""))

    def _choose_framing(self, response: Response) -> bytes:
        """For a response of no declared length. Returns the line that says how it ends."""
        if response.status == 101:
            self.keep_alive = False
            return framing.UPGRADE % response.upgrade
        if self.method == "HEAD" or response.status in NO_BODY:
            announced = response.chunked and response.status != 204 and not self._http10
            return framing.CHUNKED if announced else b""
        if self._http10:
            self.keep_alive, self._until_close = False, True
            self._reset_on_close(True)
            return b""
        self._chunking = True  # even if the upstream's ends with its connection, so a cut shows
        return framing.CHUNKED

    def _send(self, data: bytes) -> bool:
        if (transport := self._connection.transport).is_closing():
            raise Abort(Reason.CLIENT_LEFT)
        transport.write(data)
        return self._connection.writable is not None

    def _reset_on_close(self, reset: bool) -> None:
        """For a body that ends with its connection: only a reset can show that it was cut."""
        if not (transport := self._connection.transport).is_closing():
            tcp = transport.get_extra_info("socket")
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


class RefusedPreface(Http1Request):
    """An HTTP/2 client, turned away in its own protocol because the extra is not installed."""

    def respond(self, response: Response, lines: bytes, idle: float) -> bool:
        self.status = response.status
        return not self._send(frames.refusal(b"retry-proxy is installed without HTTP/2"))


def last_response(response: Response, lines: bytes) -> bytes:
    """For a connection that is turned away before anything has been read from it."""
    assert isinstance(response.body, bytes)
    return _head(response, lines + b"\r\nConnection: close") + response.body


def _head(response: Response, lines: bytes) -> bytes:
    return STATUS_LINES[response.status] + response.phrase + lines + END_OF_HEAD
