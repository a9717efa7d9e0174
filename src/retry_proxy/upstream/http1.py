"""One HTTP/1.1 connection to an upstream. Socket events become an `Outcome` here alone."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Sequence
from math import inf
from typing import Protocol

from retry_proxy.http import framing, heads
from retry_proxy.http.framing import END_OF_HEAD, NO_BODY, ChunkedBody, Malformed, SizedBody
from retry_proxy.http.messages import WHOLE, Body, End, Response
from retry_proxy.http.outcome import Abort, Failure, Fault, MalformedResponse, Outcome, Reason
from retry_proxy.http.transport import ABANDONED, ConnectionHealth, UpstreamRequest
from retry_proxy.net import tls
from retry_proxy.net.flow import READ_SIZE, FlowControl
from retry_proxy.net.timer import SocketTimer
from retry_proxy.net.url import Url
from retry_proxy.upstream.parser import HeadParser
from retry_proxy.upstream.upload import Upload


def describe(error: BaseException | None) -> str:
    if isinstance(error, socket.gaierror):
        return f"DNS look-up failed: {error.strerror}"
    if isinstance(error, OSError):
        return os.strerror(error.errno).lower() if error.errno else "no address took the connection"
    return "the upstream closed the connection"


class Owner(Protocol):
    """The pool."""

    url: Url

    def put(self, connection: "Connection") -> None: ...

    def forget(self, connection: "Connection") -> None: ...


class Connection(FlowControl):
    """Idle in its pool, or busy with one exchange.

    The one timer stands for the pool's idle time, then the attempt's deadline, then the longest
    gap in the body.
    """

    def __init__(self, pool: Owner, head_limit: int) -> None:
        super().__init__()
        self.too_old_at = inf  # for the pool to keep it
        self.health = ConnectionHealth()
        self.idle_since = inf  # infinite until it has been in the pool
        self.timer = SocketTimer(self.loop, self._time_out)
        self._closed = self._is_made = False
        self._pool = pool
        # Why it could not be made, or None once it is. Only TLS makes that take a while.
        self.ready: asyncio.Future[Failure | None] = self.loop.create_future()
        self._parser = HeadParser(head_limit)
        self._heard = False  # whether any byte of this exchange's response has come
        self._reusable = True
        # Finds the end of the response's body. None if that ends with the connection.
        self._framing: SizedBody | ChunkedBody | None = None
        self._request: UpstreamRequest | None = None  # set while it is busy
        self._upload: Upload | None = None  # set while the request's body is unfinished
        self._chunking = False  # whether that goes in chunks
        self._response: Response | None = None  # until it is complete
        self._body: Body | None = None  # of the response, while it is arriving
        self._sending: asyncio.Task[None] | None = None  # the upload's rest, after an early 2xx
        self._head: asyncio.Future[Outcome] | None = None
        self._idle_timeout = inf  # for a write, and then for a gap in the response's body

    def send(self, request: UpstreamRequest) -> "asyncio.Future[Outcome]":
        """Begin an exchange. The future is resolved by the request's deadline."""
        start = f"{request.method} {request.target} HTTP/1.1\r\nHost: {request.host}"
        lines = request.lines
        whole: bytes | None = b""
        if request.upgrade:
            lines += framing.UPGRADE % request.upgrade
        if (client := request.client) is not None:
            if client.accepts_trailers and not request.upgrade:
                lines += framing.TRAILERS_WELCOME
            if client.noted and b"authorization" in client.noted:  # NTLM or Negotiate
                self._reusable = False
        deadline, self._idle_timeout = request.deadline, request.timeouts.idle
        if (body := request.body) is not None:
            if body.received and not body.is_replayable():
                self._pool.put(self)
                raise Abort(Reason.NOT_REPLAYABLE)
            if body.length is None:
                lines += framing.CHUNKED
            if (whole := body.whole()) is None:
                self._chunking = body.length is None
            elif body.length is None:
                whole = framing.chunk(whole) + framing.last_chunk(request.trailers())
            if whole is not None and body.lost:
                deadline = request.postpone(0.0)
        parts = start.encode("utf-8", "surrogateescape"), lines, END_OF_HEAD, whole or b""
        head = self._head = self.loop.create_future()
        self._request, self._heard = request, False
        request.carrier, request.connection = self, self.health
        self.timer.set(deadline)
        if body is not None and body.lost:  # it cannot go again, should the upstream close first
            self.transport.write(b"".join(parts))
        else:
            self.batch.add(self.transport, b"".join(parts))
        if whole is None:  # only now, so that its task runs after the head is written
            self._upload = Upload(self, request)
        return head

    def move_deadline(self, deadline: float) -> None:
        if self._head is not None:
            self.timer.set(deadline)

    def write(self, data: bytes) -> bool:
        """A piece of the request's body, or of a tunnel. Returns whether to `drain`."""
        if not self.transport.is_closing():
            self.transport.write(framing.chunk(data) if self._chunking else data)
            if self._head is None:
                self._expect_more()  # the upstream may be silent because it is listening
        return self.writable is not None

    def finish_upload(self, trailers: Sequence[heads.Field]) -> None:
        self._upload = None
        if self._chunking:
            self._chunking = False
            self.write(framing.last_chunk(trailers))

    async def finish_request(self) -> None:
        if self._upload is not None:
            await self._upload.wait()

    def write_eof(self) -> None:
        if not self.transport.is_closing():
            self.transport.write_eof()

    async def drain(self) -> None:
        """Wait until there is room to write, or the connection has ended."""
        if self.writable and not await self.drains_within(self._idle_timeout):
            self.fail(Failure(Fault.TIMEOUT, "the upstream stopped reading"))

    def fail(self, ending: Failure | Abort) -> None:
        """End the exchange, if there is one, and the connection."""
        if self._head is not None and self._head.done():  # whoever waited was cancelled
            self._head = None
        if self._sending and self._response and isinstance(ending, Failure):
            self._complete(b"")  # the upstream has answered, and takes no more
        if (head := self._head) is not None:
            if isinstance(ending, Abort):
                head.set_exception(ending)
            else:
                head.set_result(ending)
        elif self._body is not None:
            cut = End(abort=ending) if isinstance(ending, Abort) else End(failure=ending)
            self._body.finish(cut)
        self._request = self._head = self._response = self._body = self._framing = None
        if self._upload is not None:
            self._upload.stop()
            self._upload = None
        if not self._closed:
            self._closed = True
            self.timer.close()
            self._pool.forget(self)
            self.resume_writing()
            if self._is_made:
                self.transport.abort()

    def give_up(self, request: UpstreamRequest, failure: Failure, /) -> None:
        if self._request is request:
            self.fail(failure)

    def abort(self) -> None:
        self.fail(ABANDONED)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._is_made = True
        if not self.ready.done():
            self.ready.set_result(None)

    def eof_received(self) -> None:
        # A tunnel's own protocol shows whether it was cut.
        ending = self._response if self._body is not None and self._framing is None else None
        if ending and (ending.tunnel or not self.transport.get_extra_info("may_be_cut")):
            self._complete(b"")
        else:
            self._lost(describe(None))

    def connection_lost(self, exc: Exception | None) -> None:
        failure = Failure(Fault.CONNECT, describe(exc))
        if isinstance(exc, ssl.SSLError):
            failure = Failure(Fault.INVALID, tls.describe(exc), written=self._is_made)
            self.fail(failure)
        elif self._request and exc is not None:
            self._rescue()
        if not self.ready.done():
            self.ready.set_result(failure)
        self._lost(describe(exc))

    def data_received(self, data: bytes) -> None:
        if self._sending:
            return
        if (request := self._request) is None or self.transport in self.batch.unsent:
            self._lost("the upstream sent bytes that answer no request")
            return
        try:
            if self._head is None:
                self._receive_body(data)
                return
            self._heard = True
            while (response := self._parser.next_head(data)) is not None:
                if response.status >= 200 or self._switches(response, request):
                    self._receive_head(response, request)
                    return
                data = b""
        except Malformed as error:
            self.fail(MalformedResponse(f"the upstream's response is malformed: {error}"))
        except asyncio.InvalidStateError:  # whoever waited for the head was cancelled
            self.abort()

    def _switches(self, interim: Response, request: UpstreamRequest) -> bool:
        """Whether it is a 101, and so the last head. Any other is passed on."""
        self._parser.leave_message()
        interim.lines = heads.remove(interim.lines, heads.FRAMING)
        interim.length, interim.chunked = None, False
        if interim.status < 100:
            raise Malformed("its status is below 100")
        if interim.status != 101:
            request.inform(interim)
            if interim.status == 100 and self._upload is not None:
                self._upload.proceed()
            return False
        offered, chosen = (heads.items(each.upgrade.lower()) for each in (request, interim))
        if not (chosen and b"upgrade" in self._parser.hop_by_hop):
            raise Malformed("its 101 lacks Upgrade or Connection: Upgrade")
        if chosen[0] not in offered:  # any others are layers above it: RFC 9110, 7.8
            raise Malformed("it switches to a protocol that was not offered")
        interim.tunnel = self
        return True

    def _receive_head(self, response: Response, request: UpstreamRequest) -> None:
        parser, self._response = self._parser, response
        if self._upload is not None and response.status >= 300:
            self._upload.stop()  # RFC 9112, 9.5: the rest is not wanted
        if request.method == "HEAD" or response.status in NO_BODY:
            parser.leave_message()
        elif response.length == len(parser.unparsed):
            response.body, parser.unparsed = parser.unparsed, b""
        elif not self._begin_body(response, request) and (head := self._head):
            self._head = None
            head.set_result(response)
            return
        self._complete(parser.unparsed)

    def _begin_body(self, response: Response, request: UpstreamRequest) -> bool:
        """Returns whether all of it has come with the head after all."""
        parser = self._parser
        data, parser.unparsed = parser.unparsed, b""
        if response.chunked:
            self._framing = ChunkedBody(parser.limit, is_response=True)
        elif response.length is not None:
            self._framing = SizedBody(response.length)
        else:
            self._reusable = False
        if (ends := self._framing) is not None:
            data, parser.unparsed = ends.feed(data)
            if ends.done and not parser.trailers(ends.trailers):
                response.body = data
                return True
        response.body = self._body = Body(self.set_reading, self.abort)
        self._idle_timeout = request.timeouts.gap_in(response.length)
        if data:
            self._body.put(data)
        self._expect_more()
        return ends is not None and ends.done

    def _receive_body(self, data: bytes) -> None:
        assert self._body is not None
        ends, rest = self._framing, b""
        if ends is not None:
            data, rest = ends.feed(data)
        if data:
            self._body.put(data)
        if ends is not None and ends.done:
            self._complete(rest)
        elif self._idle_timeout != inf:
            self._expect_more()

    def _complete(self, surplus: bytes) -> None:
        """`surplus` came behind the response, and answers nobody."""
        assert self._response is not None
        if (upload := self._upload) is not None or self.writable is not None:
            self._reusable = False
            if self._response.status < 300 and not (self._sending or (upload and upload.held_back)):
                self._sending = self.loop.create_task(self._send_rest())
                return
        if self._head is not None:
            self._head.set_result(self._response)
        if self._body is not None:
            trailers = self._parser.trailers(self._framing.trailers) if self._framing else ()
            self._body.finish(End(trailers) if trailers else WHOLE)
            self.set_reading(True)
        self._request = self._head = self._response = self._body = self._framing = None
        if self._reusable and self._parser.keep_alive and not surplus:
            self._pool.put(self)
        else:
            self.abort()

    async def _send_rest(self) -> None:
        """Meanwhile the response's end is held back: a client that saw it might stop sending."""
        if self._request is not None and self._head is None:
            self._idle_timeout = self._request.timeouts.idle  # it may have been a stream's
            self._expect_more()
        await self.finish_request()
        await self.drain()
        self.abort()

    def set_reading(self, reading: bool) -> None:
        if reading != self.is_reading:
            super().set_reading(reading)
            self._expect_more()

    def _expect_more(self) -> None:
        # While we are not reading, the silence is the client's doing.
        self.timer.set(self.loop.time() + self._idle_timeout if self.is_reading else inf)

    def _rescue(self) -> None:
        """A failed write closes the transport unread, though an early response may be waiting."""
        with contextlib.suppress(OSError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            first = self.transport if isinstance(self.transport, tls.TlsTransport) else self
            while self._request and (data := os.read(descriptor, READ_SIZE)):
                first.data_received(data)

    def _lost(self, words: str) -> None:
        stale = self.idle_since != inf and not self._heard
        written = self._request is None or self.transport not in self.batch.unsent
        self.fail(Failure(Fault.RESET, words, written=written, stale=stale))

    def _time_out(self) -> None:
        what = "no response in time" if self._head is not None else "the response stalled"
        self.fail(Failure(Fault.TIMEOUT, what))
