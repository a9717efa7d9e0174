"""An HTTP/2 connection to an upstream, and its attempts. Frames become an `Outcome` here alone."""

import asyncio
import ssl
from collections.abc import Callable, Sequence
from functools import partial
from http.client import responses
from math import inf

from retry_proxy.http import grpc, heads, links
from retry_proxy.http.http2 import frames
from retry_proxy.http.http2.session import MOST_STREAMS, Session, never_indexed, to_head
from retry_proxy.http.http2.stream import Stream
from retry_proxy.http.messages import HIGH_WATER, WHOLE, End, Response
from retry_proxy.http.outcome import Abort, Failure, Fault, MalformedResponse, Outcome
from retry_proxy.http.transport import ABANDONED, PoolSettings, UpstreamRequest
from retry_proxy.net import tls
from retry_proxy.net.timer import SocketTimer, Timer
from retry_proxy.upstream.http1 import describe
from retry_proxy.upstream.parser import NOT_RELAYED
from retry_proxy.upstream.upload import Upload

SILENCE = 1.0  # after a request. Then the connection gets a PING, and no requests until it answers.
PING_TIMEOUT = 20.0  # as in gRPC's keepalive
# A gRPC server hangs up on a client that pings more often, unless it has sent a response between.
PING_INTERVAL = 300.0
# Servers take many resets for an attack, and hang up: Envoy after 250 of requests that are
# unanswered and younger than 2 s. So a connection is retired, and resets the rest of those later.
MOST_RESETS = 100
RESET_DELAY = 2.5
SAFE_HEAD = 8 * 1024  # for a server that names no limit. This is nginx's for one field.
CLOCK_SKEW = 0.01

# By REFUSED_STREAM, or by a GOAWAY that names an earlier stream as the last: RFC 9113, 8.7.
NOT_PROCESSED = Failure(Fault.RESET, "the upstream refused the stream", written=False)

_TICK = 0.001  # of the loop's clock
_NOT_HTTP2 = Failure(
    Fault.INVALID, "the upstream does not speak HTTP/2; set protocol: http1", written=False
)
_SEND_IT_AGAIN = frames.REFUSED_STREAM, frames.HTTP_1_1_REQUIRED  # as a client reads them
_TOO_LARGE = MalformedResponse(
    "the upstream's response is malformed: its head or trailer is larger than limits.header_size"
)
_UNUSUAL = (NOT_RELAYED | links.NAMES) - {b"content-length"}
_PHRASES = {int(status): phrase.encode() for status, phrase in responses.items()}


class Http2Connection(Session):
    """It is `ready` once the upstream's SETTINGS have come, so no request is sent on a guess."""

    def __init__(self, settings: PoolSettings, forget: Callable[..., object]) -> None:
        super().__init__(True, settings.head_limit)
        self.ready: asyncio.Future[Failure | None] = self.loop.create_future()
        self.most_streams = MOST_STREAMS
        # Exchanges under way. One that we end keeps its stream until the socket takes the reset.
        self.busy = 0
        self.idle_since = 0.0  # while there are none
        self.expires = self.loop.time() + settings.max_age
        self._idle = settings.idle
        self._forget = forget
        self.takes_requests = True
        self._has_served = False
        self._is_taken = False  # by a request that `needs_all` of it
        self._largest_head = SAFE_HEAD
        self._resets = 0
        # What `reads` was at the latest request, PING and silence, and when the wait for that
        # began. Any read outdates them all.
        self._asked_after = self._pinged_after = self._silent_after = self._timed_after = -1
        self.may_ping_at = 0.0
        self._silence = SocketTimer(self.loop, self._check_silence)
        self._timer = Timer(self.loop, self._close_if_idle)
        self._deadlines = SocketTimer(self.loop, self._time_out)  # one each would cost too much

    def send(self, request: UpstreamRequest, scheme: bytes) -> "Exchange | None":
        """None if the connection turns out to take no more requests."""
        self._is_taken = not self.busy and self.needs_all(request)
        head, end = _head(request, scheme), request.body is None
        if not self.takes_requests or (number := self.send_request(head, end)) is None:
            self.retire()
            return None
        self.busy += 1
        exchange = self.streams[number] = Exchange(self, number, request)
        if request.client is not None and b"authorization" in request.client.noted:  # NTLM
            self.retire()
        if self.reads != self._asked_after:
            self._asked_after = self._timed_after = self.reads
            self._silence.set(self.loop.time() + SILENCE)
        return exchange

    def has_room(self, request: UpstreamRequest) -> bool:
        if len(self.streams) >= self.most_streams or self._silent_after == self.reads:
            return False
        return not (self.busy and (self._is_taken or self.blocked or self.needs_all(request)))

    def needs_all(self, request: UpstreamRequest) -> bool:
        """Whether it could harm others here: servers hang up on a head that is too large, and a
        body that they do not read uses up the window that all streams share. One of unknown length
        may be large, but calls must share: they never declare one, and may be open for days.
        """
        lines, body = request.lines, request.body
        # Each field counts 32 bytes more (RFC 9113, 6.5.2), and five are not among the lines.
        head = len(lines) + len(request.target) + len(request.host) + 32 * (lines.count(13) + 7)
        if head > self._largest_head:
            return True
        if body is None:
            return False
        is_call = request.client is not None and request.client.is_grpc
        unknown = HIGH_WATER if is_call or body.source.has_arrived() else inf
        return (body.length or unknown) > self.window()

    def cancel(self, stream: int, is_answered: bool, /) -> None:
        self._resets += 1
        if self._resets <= MOST_RESETS or is_answered:
            self.reset(stream, frames.CANCEL)
        else:
            self.loop.call_later(RESET_DELAY, self.reset, stream, frames.CANCEL)
        if self._resets == MOST_RESETS:
            self.retire()

    def retire(self) -> None:
        """Take no more requests, and close after the last."""
        self.takes_requests = False
        self._forget(self)
        self._close_if_idle()

    def exchange_ended(self) -> None:
        self.busy -= 1
        if self.closed:
            return
        self._has_served = True
        if not self.busy:
            self.idle_since = now = self.loop.time()
            is_done = not self.takes_requests or self._silent_after == self.reads
            self._timer.set(now if is_done else min(now + self._idle, self.expires))

    def check_by(self, when: float) -> None:
        """Call `time_out` of each exchange that is `due` by then."""
        if when < self._deadlines.when:
            self._deadlines.set(when)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        secured = transport.get_extra_info("ssl_object")
        if secured is not None and secured.selected_alpn_protocol() != "h2":
            self._lose(_NOT_HTTP2)

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, ssl.SSLError):
            self._lose(Failure(Fault.INVALID, tls.describe(exc)))
        else:
            self._lose(Failure(Fault.RESET, describe(exc)))

    def on_settings(self, most_streams: int | None, largest_head: int | None, /) -> None:
        self._largest_head = largest_head or self._largest_head
        if most_streams is not None:
            self.most_streams = min(most_streams, MOST_STREAMS)
        if not self.ready.done():
            self.ready.set_result(None)
            self.idle_since = self.loop.time()  # it may find no request waiting
            self._timer.set(self.idle_since + max(self._idle, 1.0))

    on_goaway = retire

    def on_finished(self, code: int, /) -> None:
        words = f"the HTTP/2 connection ended with code {code}" if code else describe(None)
        self._lose(Failure(Fault.RESET, words) if self.ready.done() else _NOT_HTTP2)

    def _time_out(self) -> None:
        now = self.loop.time()
        for exchange in [each for each in self.streams.values() if each.due <= now + _TICK]:
            exchange.time_out()
        self.check_by(min((each.due for each in self.streams.values()), default=inf))

    def _check_silence(self) -> None:
        """A slow server and a dead connection look alike, and no timeout need ever end the wait."""
        now = self.loop.time()
        if self.reads != self._timed_after:
            if any(each.awaits_head() for each in self.streams.values()):
                self._timed_after = self.reads
                self._silence.set(max(now + SILENCE, self.may_ping_at))
            return
        self._silent_after = self.reads
        if not self.busy:
            self.retire()  # its clients gave up, and gRPC forbids a PING between calls
        elif self.reads == self._pinged_after:
            self._lose(Failure(Fault.RESET, "the upstream did not answer a PING"))
        elif now + _TICK < self.may_ping_at:
            self._silence.set(self.may_ping_at)
        else:
            self._pinged_after, self.may_ping_at = self.reads, now + PING_INTERVAL
            self._silence.set(now + PING_TIMEOUT)
            self.ping()

    def _close_if_idle(self) -> None:
        if not (self.busy or self.closed):
            self.send_goaway()
            self.flush()
            self._lose(ABANDONED)

    def _lose(self, failure: Failure) -> None:
        """The newest attempt that waits for a head reports the fault. The others only suffer it."""
        if self.closed:
            return
        self.closed, self.takes_requests = True, False
        self._timer.close()
        self._deadlines.close()
        self._silence.close()
        self._forget(self)
        if not self.ready.done():
            fault = Fault.INVALID if failure.fault is Fault.INVALID else Fault.CONNECT
            self.ready.set_result(Failure(fault, failure.error, written=False))
        assert failure.fault is not None
        reported = False
        while self.streams:
            exchange: Exchange = self.streams.popitem()[1]
            if exchange.writes_before == self.writes:
                exchange.fail(NOT_PROCESSED)  # it never left our queue
            else:
                stale = self._has_served and exchange.reads_before == self.reads
                own = Failure(failure.fault, failure.error, stale=stale)
                own.already_counted = reported
                reported |= exchange.awaits_head()
                exchange.fail(own)
            exchange.on_closed(frames.CANCEL)
        if hasattr(self, "transport"):  # it has none if TLS's handshake failed
            self.transport.abort()


class Exchange(Stream):
    """One attempt's stream. `due` is its deadline, and then for the longest gap either way."""

    session: Http2Connection

    def __init__(self, session: Http2Connection, number: int, request: UpstreamRequest) -> None:
        """The request's head has been queued."""
        Stream.__init__(self, session, number)
        self.outcome: asyncio.Future[Outcome] = session.loop.create_future()
        self.reads_before, self.writes_before = session.reads, session.writes
        self.due = request.deadline
        self._request: UpstreamRequest | None = request  # until the exchange ends
        self._response: Response | None = None
        self._is_call = request.client is not None and request.client.is_grpc
        self._idle = request.timeouts.idle
        self._upload: Upload | None = None  # set while the request's body is unfinished
        self._ending: End | None = None  # of the response, held back while the upload goes on
        if (body := request.body) is not None:
            body.keep_for_resend()
            if (whole := body.whole()) is None:
                self._upload = Upload(self, request)
            else:
                session.send_frames(number, (), whole, body.trailers and request.trailers())
                if body.lost:
                    self.due = request.postpone(0.0)
        session.check_by(self.due)

    def add_body(self) -> None:
        """For whoever has awaited the response. It is plain bytes if no more is to be judged."""
        response, end = self._response, self.end
        assert response is not None
        trailers = end.trailers if end and self._is_call else ()
        if end is WHOLE or (trailers and grpc.final_status(response, trailers) is grpc.OK):
            response.body, response.trailers = self.early, trailers
        else:
            response.body = self.open_body(partial(self.fail, ABANDONED))

    def fail(self, ending: Failure | Abort, /) -> None:
        if self._request is None:
            return
        if isinstance(ending, Abort):
            self._end(End(abort=ending))
            if self.awaits_head():
                self.outcome.set_exception(ending)
        else:
            self._end(self._ending or End(failure=ending))
            if self.awaits_head():
                self.outcome.set_result(ending)
        if self.is_open:
            self.session.cancel(self.number, self._response is not None)

    def give_up(self, _: UpstreamRequest, failure: Failure, /) -> None:
        self.fail(failure)

    def awaits_head(self) -> bool:
        return not self.outcome.done()

    # The outlet of the upload.

    def write(self, data: bytes) -> bool:
        self._expect_more()
        return self.session.send_frames(self.number, (), data, None) > HIGH_WATER

    async def drain(self) -> None:
        """Once the response has begun, an upstream that is sending need not also read."""
        if self.session.queued(self.number) > HIGH_WATER:
            is_sent = await self.is_sent_within(self._idle if self.awaits_head() else inf)
            if not is_sent and self.awaits_head():
                self.fail(Failure(Fault.TIMEOUT, "the upstream stopped reading"))

    def finish_upload(self, trailers: Sequence[heads.Field]) -> None:
        self._upload = None
        self.session.send_frames(self.number, (), b"", trailers)

    def move_deadline(self, deadline: float) -> None:
        if self._request is not None and self.awaits_head():
            self.due = deadline
            self.session.check_by(deadline)

    # What the session calls.

    def on_head(self, head: Sequence[heads.Field], /) -> None:
        request = self._request
        if request is None or self.outcome.done():
            return
        response = _response(head)
        if len(response.lines) > self.session.head_limit:
            self.fail(_TOO_LARGE)
        elif response.status < 200:
            response.lines = heads.remove(response.lines, heads.FRAMING)
            request.inform(response)
            if response.status == 100 and self._upload is not None:
                self._upload.proceed()
        else:
            self._response, self.due, self.session.may_ping_at = response, inf, 0.0
            self._idle = request.timeouts.gap_in(response.length)
            self.outcome.set_result(response)
            if request.body is not None:
                request.body.forgo_resend()
            if self._upload is not None:
                self._upload.stop_timing_client()
                if response.status >= 300:
                    self._upload.stop()  # a retry may need the rest

    def on_end(self, trailers: Sequence[heads.Field], /) -> None:
        request, response, upload = self._request, self._response, self._upload
        if request is None or response is None:
            return
        if len(heads.to_lines(trailers)) > self.session.head_limit:
            self.fail(_TOO_LARGE)
            return
        relayed = trailers and heads.without(trailers, NOT_RELAYED)
        self._ending = End(relayed) if relayed else WHOLE
        if upload is None and not self.session.queued(self.number):
            self._end(self._ending)
        elif self._is_call or response.status >= 300 or (upload and upload.held_back):
            self.fail(ABANDONED)
        else:  # the upload goes on until the stream closes
            self._idle = request.timeouts.idle
            self._expect_more()

    def on_closed(self, code: int, /) -> None:
        Stream.on_closed(self, code)
        if (request := self._request) is None:
            return
        client, is_due = request.client, self.due - self.session.loop.time() < CLOCK_SKEW
        if self._response is None and code == frames.REFUSED_STREAM:
            self.fail(NOT_PROCESSED)
        elif self._response is None and code == frames.CANCEL and is_due:
            self.time_out()  # a gRPC server does that at the deadline that we gave it
        else:
            if client and (self._response or client.is_grpc) and code not in _SEND_IT_AGAIN:
                client.reset_code = code
            self.fail(_reset(code))

    def set_reading(self, reading: bool) -> None:
        Stream.set_reading(self, reading)
        self._expect_more()

    def _expect_more(self) -> None:
        if self.incoming is not None:  # while we hold its window shut, silence is not its fault
            self.due = self.session.loop.time() + self._idle if self.is_reading else inf
            self.session.check_by(self.due)

    def time_out(self) -> None:
        what = "no response in time" if self.awaits_head() else "the response stalled"
        self.fail(Failure(Fault.TIMEOUT, what))
        if self.session.reads == self.reads_before:
            self.session.retire()  # it may be dead, and would fail every request that it got

    def _end(self, end: End) -> None:
        self.end_body(end)
        self._request, self.due = None, inf
        if self._upload is not None:
            self._upload.stop()
            self._upload = None
        self.session.exchange_ended()


def _head(request: UpstreamRequest, scheme: bytes) -> list[heads.Field]:
    head = [
        (b":method", request.method.encode()),
        (b":scheme", scheme),
        (b":authority", request.host.encode("utf-8", "surrogateescape")),
        (b":path", request.target.encode("utf-8", "surrogateescape")),
    ]
    client = request.client
    if client is not None and client.accepts_trailers:
        head.append((b"te", b"trailers"))
    return to_head(head, request.lines, client.never_indexed if client else heads.NO_NAMES)


def _response(head: Sequence[heads.Field]) -> Response:
    status, values = int(head[0][1]), dict(head)
    response = Response(status, heads.to_lines(head[1:]), b"", None, _PHRASES.get(status, b""))
    response.version, response.never_indexed = "2", never_indexed(head)
    if b"content-length" in values:
        response.length = int(values[b"content-length"])
    if not _UNUSUAL.isdisjoint(values):
        response.lines = heads.remove(response.lines, _UNUSUAL - links.NAMES)
        response.has_links = not links.NAMES.isdisjoint(values)
    return response


def _reset(code: int) -> Failure:
    if code == frames.HTTP_1_1_REQUIRED:
        return Failure(Fault.INVALID, "the upstream requires HTTP/1.1; set protocol: http1")
    if code == frames.PROTOCOL_ERROR:
        return MalformedResponse("the upstream's stream ended with PROTOCOL_ERROR")
    return Failure(Fault.RESET, f"the upstream reset the stream with code {code}")
