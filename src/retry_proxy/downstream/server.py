"""The clients' connections, and the loop over the requests of one that speaks HTTP/1."""

import asyncio
import contextlib
from typing import Protocol, cast

from retry_proxy.downstream.http1 import ClientSocket, Http1Request, RefusedPreface
from retry_proxy.downstream.parser import UNREADABLE, Preface, refusal
from retry_proxy.downstream.request import Handler
from retry_proxy.http.body import HIGH_WATER, WHOLE, Body, End
from retry_proxy.http.framing import ChunkedBody, Malformed, SizedBody
from retry_proxy.http.http2 import frames
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.net.timer import SocketTimer

# Closing with unread input resets the connection, which can destroy a response not yet read.
LINGER = 10.0
# A client that shuts its sending half this soon after its request may be waiting, as `nc` does.
PROMPT_HALF_CLOSE = 0.25
# With `half_close: auto`, for the response to a client that may have left.
HALF_OPEN_FOR = 60.0
# Closing a connection as its client sends on it loses that request. Busy clients are told to close
# by their next response; only connections that stay quiet for this long are closed under them.
QUIET_FOR = 0.5


class Client(Protocol):
    """A client's connection, in either protocol."""

    transport: asyncio.Transport

    def follow_limits(self) -> None:
        """After a reload: one that is waiting for a request takes the new `client_idle`."""

    def close_if_quiet(self) -> None: ...

    def interrupt(self) -> None: ...


class Server:
    """Makes the protocol for each connection, and knows those that are open."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.closing = False  # whether each response is the last on its connection
        self.clients: set[Client] = set()

    def __call__(self) -> "Connection":
        return Connection(self)


class Connection(ClientSocket):
    """Serves one request at a time, in one task. What is sent behind it waits, unparsed."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.server: Server = server
        self.loop = asyncio.get_running_loop()
        self._request: Http1Request | None = None  # that is being served
        self._waiter: asyncio.Future[None] | None = None  # for the next one's bytes
        self._idle_since = self._heard_at = self.loop.time()
        self._timer = SocketTimer(self.loop, self._time_out)
        self._arriving: tuple[SizedBody | ChunkedBody, Body] | None = None  # an unfinished body
        self._discarding = False  # whether nothing more can be the start of a request
        self._task: asyncio.Task[None] | None = None

    async def _serve(self) -> None:
        handler, heads, loop = self.server.handler, self.heads, self.loop
        may_be_http2 = self.alpn in (None, "h2") or not frames.is_installed()
        try:
            while True:
                while not (heads.unparsed and (request := self._next_request())):
                    if self.half_closed:
                        return
                    if not self.is_reading:
                        self.set_reading(True)
                    self._waiter = loop.create_future()
                    await self._waiter
                self._request, may_be_http2 = request, False
                await handler.handle(request)
                if not request.keep_alive:
                    break
                self._request = request = None
                self._idle_since = loop.time()
        except (Malformed, Abort) as error:
            if not (isinstance(error, Preface) and may_be_http2):
                abort = error if isinstance(error, Abort) else refusal(error)
                handler.reject(Http1Request(self, UNREADABLE), abort)
            elif self._switch_to_http2(error.data):
                return
            self._discarding = True
        if self._arriving or self._discarding or heads.unparsed:
            await self._linger()

    def _next_request(self) -> Http1Request | None:
        """Raises Malformed or Abort."""
        heads, limits = self.heads, self.server.handler.client_limits
        if (head := heads.next_head(limits.header_size)) is None:
            return None
        request, length = Http1Request(self, head), head[-1]
        if length != 0:
            data = heads.unparsed
            if length == len(data):
                request.body, heads.unparsed = Body.of(data), b""
            else:
                request.body = body = Body(self.set_reading)
                request.min_body_rate = limits.min_body_rate
                parser = SizedBody(length) if length else ChunkedBody(limits.header_size, False)
                self._arriving = parser, body
                self.set_reading(True)
                heads.unparsed = self._feed_body(data)
                if body.end is None:
                    return request
                if body.end.abort is not None:
                    raise body.end.abort
        if not self.is_reading or heads.unparsed:
            self.set_reading(len(heads.unparsed) <= HIGH_WATER)
        return request

    # What the transport calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.server.clients.add(self)
        self.follow_limits()
        self._task = self.loop.create_task(self._serve())
        self._task.add_done_callback(self._close)

    def data_received(self, data: bytes) -> None:
        self._heard_at = self.loop.time()
        if (waiter := self._waiter) is not None and not waiter.done():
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
        is_quiet = self.loop.time() - self._idle_since >= QUIET_FOR
        if is_quiet and self._is_waiting() and not self.heads.unparsed:
            self.transport.close()

    def interrupt(self) -> None:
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

    def _is_waiting(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def _time_out(self) -> None:
        """Requests do not move the timer, so it finds out here what is due."""
        request, limits = self._request, self.server.handler.client_limits
        if request is not None and request.may_have_left:
            self.transport.abort()
        elif not self._is_waiting():
            self._timer.set(self.loop.time() + (HALF_OPEN_FOR if self.half_closed else limits.idle))
        elif self.loop.time() < self._idle_since + limits.idle:
            self.follow_limits()
        elif self.heads.unparsed:
            late = Abort(Reason.CLIENT_TIMEOUT, "the request's head took too long")
            cast("asyncio.Future[None]", self._waiter).set_exception(late)
        else:
            self.transport.close()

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
        self.set_reading(True)
        self._forget()
        from retry_proxy.downstream.http2 import Http2Connection  # only now is ngh2 imported

        successor = Http2Connection(self.server.handler, self.server.clients.discard)
        self.server.clients.add(successor)
        successor.connection_made(self.transport)
        successor.data_received(data)
        return True

    async def _linger(self) -> None:
        """Discard input until the client hangs up, which cancels this."""
        self._discard_input()
        self.heads.unparsed, self.tunnel, self._request = b"", None, None
        self.set_reading(True)
        if not (self.transport.is_closing() or self.half_closed):
            with contextlib.suppress(OSError):
                self.transport.write_eof()
            await asyncio.sleep(LINGER)
            self.transport.abort()

    def _close(self, _: object) -> None:
        self._task = self._request = None  # they refer back to us
        self.transport.close()

    def _forget(self) -> None:
        self.server.clients.discard(self)
        self._timer.close()
        self._discard_input()
        self.tunnel = None  # it refers back to us, and would keep its bytes in a cycle
