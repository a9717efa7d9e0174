"""One HTTP/2 connection, as client or server. This is the only file that knows ngh2.

ngh2 does no I/O. What streams queue in one turn of the loop goes out in one write, and nothing is
taken from the queue while the socket is full.
"""

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import ngh2
from ngh2 import Setting

from retry_proxy.http.heads import NO_NAMES, Field
from retry_proxy.http.http2 import frames
from retry_proxy.net.flow import SmallReads

MOST_STREAMS = 1000  # at once, on one connection
MOST_FIELDS = 2000
# From a client: at once, and then in each second. A head for a closed stream is one. An upstream
# has no limit, because it sends one whenever its response crosses our reset.
USELESS_FRAMES = (10_000, 330)
MOST_UNSENT_ACKS = 1000  # of PING and SETTINGS
# Of anything but DATA, from a peer that does not read our replies. Then we stop reading too.
READ_WHILE_BLOCKED = 64 * 1024

_IN_ONE_WRITE = 64 * 1024
_IN_ONE_STEP = 4 * 1024  # from a client: HPACK can make 4 KiB of headers from each byte
_LARGEST_WINDOW = 2**31 - 1
_NO_LIMIT = (2**32, 2**32)
_OF_A_MESSAGE = {ngh2.RequestReceived, ngh2.ResponseReceived, ngh2.DataReceived}
_OF_A_MESSAGE |= {ngh2.TrailersReceived, ngh2.StreamClosed}
_AS_CLIENT = {Setting.ENABLE_PUSH: 0}
_AS_SERVER = {Setting.MAX_CONCURRENT_STREAMS: MOST_STREAMS}
# A message has lost the fields of its connection on its way in, but the file may have added one.
# HTTP/2 allows none, and no blank at the end of a value. The library puts names in lower case.
_to_fields: Callable[[bytes], list[Field]] = re.compile(
    rb"\r\n(?!(?i:te|keep-alive|proxy-connection):)([^:]*+):[ \t]*+([^\r]*[^\r \t]|)"
).findall


class Session(asyncio.Protocol):
    """One HTTP/2 connection. Sending never raises: a stream hears of its end by `on_closed`."""

    transport: asyncio.Transport

    def __init__(self, is_client: bool, head_limit: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.streams: dict[int, Any] = {}  # each a `Stream`, until it closes
        self.closed = False
        self.blocked = False  # whether the socket is full
        self.reads = 0
        self.writes = 0
        self.last_request = 0  # the highest stream of the peer's that may have been processed
        self._is_client = is_client
        self.head_limit = head_limit
        role = ngh2.Role.CLIENT if is_client else ngh2.Role.SERVER
        self._codec = ngh2.Connection(role, _configuration(is_client, head_limit))
        self.queued = self._codec.queued_body_size  # of a stream, in bytes
        self._flush_due = False
        self._read_while_blocked = 0
        self._watched: set[int] = set()
        self._stalled: set[int] = set()  # watched, but out of window until the peer says more

    # For the subclass to fill in.

    def on_request(self, stream: int, head: Sequence[Field], /) -> None: ...

    def on_malformed_request(self) -> None: ...

    def on_settings(self, most_streams: int | None, largest_head: int | None, /) -> None: ...

    def on_goaway(self) -> None: ...

    def on_pong(self) -> None: ...

    def on_reset(self) -> None: ...

    def on_finished(self, code: int, /) -> None:
        """No more frames will pass. It must set `closed`, and see to the transport."""

    # Sending.

    def send_request(self, head: list[Field], end: bool) -> int | None:
        """Returns the stream's number, or None if the connection takes no more."""
        self._flush_soon()
        try:
            return self._codec.send_request(head, end_stream=end)
        except ngh2.NGH2Error:
            return None

    def send_frames(
        self, stream: int, head: Sequence[Field], data: bytes, trailers: Sequence[Field] | None
    ) -> int:
        """Queue any of these. Trailers end the stream, even if there are none; None does not.

        Returns how many bytes of its body the stream has queued.
        """
        codec, is_last = self._codec, trailers is not None and not trailers
        try:
            if head:
                codec.send_response(stream, head, end_stream=is_last and not data)
            if data or (is_last and not head):
                codec.send_data(stream, data, end_stream=is_last)
            if trailers:
                codec.send_trailers(stream, trailers)
        except ngh2.NGH2Error:
            return 0
        self._flush_soon()
        return codec.queued_body_size(stream)

    def send_interim(self, stream: int, head: list[Field]) -> None:
        self._queue(self._codec.send_informational_response, stream, head)

    def reset(self, stream: int, code: int) -> None:
        """Drops whatever the stream has queued."""
        self._queue(self._codec.reset_stream, stream, code)

    def acknowledge(self, stream: int, size: int) -> None:
        """Let the peer send so many bytes more. Every byte needs it, even of a closed stream."""
        self._queue(self._codec.acknowledge_received_data, size, stream)

    def set_window(self, stream: int, size: int) -> None:
        self._queue(partial(self._codec.set_local_window_size, stream_id=stream), size)

    def announce_goaway(self) -> None:
        """By the time of `on_pong`, the client has stopped opening streams: RFC 9113, 6.8."""
        self._queue(self._codec.send_shutdown_notice)
        self.flush()  # or the PING would overtake it
        self.ping()

    def ping(self) -> None:
        self._queue(self._codec.ping)

    def send_goaway(self) -> None:
        """The session finishes with its last stream."""
        self._queue(self._codec.send_goaway)

    def window(self) -> int:
        """How much the peer lets all streams together send now."""
        try:
            return self._codec.remote_window_size
        except ngh2.ConnectionStateError:
            return 0

    def watch(self, stream: int) -> None:
        """Call its `on_sent` once all that it has queued has gone to the transport."""
        self._watched.add(stream)
        self._flush_soon()

    def flush(self) -> None:
        self._flush_due = False
        if self.closed or self.transport.is_closing():
            return
        has_more = True
        while has_more and not self.blocked:
            try:
                data = self._codec.data_to_send(_IN_ONE_WRITE)
            except ngh2.NGH2Error:
                self.on_finished(frames.INTERNAL_ERROR)
                return
            has_more = len(data) == _IN_ONE_WRITE
            if data:
                self.writes += 1
                self.transport.write(data)
        self._dispatch()
        if self._watched and not (has_more or self.closed) and self.window() > 0:
            self._tell_watchers()

    # The transport's side.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)
        transport.set_protocol(SmallReads(self, self.transport))
        limit = {Setting.MAX_HEADER_LIST_SIZE: min(self.head_limit, _LARGEST_WINDOW)}
        self._codec.initiate_connection(limit | (_AS_CLIENT if self._is_client else _AS_SERVER))
        # Only streams have a window that can fill, so one that is not read stalls no other.
        self.set_window(0, _LARGEST_WINDOW)

    def data_received(self, data: bytes) -> None:
        self.reads += 1
        was_due, self._flush_due = self._flush_due, True
        step, body_bytes = _LARGEST_WINDOW if self._is_client else _IN_ONE_STEP, 0
        for at in range(0, len(data), step):
            body_bytes += self._receive(data[at : at + step])
        if not was_due:
            self.flush()
        if self.blocked and not self.closed:
            self._read_while_blocked += len(data) - body_bytes
            if self._read_while_blocked > READ_WHILE_BLOCKED:
                self.transport.pause_reading()

    def pause_writing(self) -> None:
        self.blocked = True

    def resume_writing(self) -> None:
        if self._read_while_blocked > READ_WHILE_BLOCKED and not self.transport.is_closing():
            self.transport.resume_reading()
        self.blocked, self._read_while_blocked = False, 0
        self._flush_soon()

    def _receive(self, data: bytes) -> int:
        if self.closed:
            return 0
        try:
            self._codec.receive_data(data)
        except ngh2.NGH2Error as error:
            flood = isinstance(error, ngh2.DenialOfServiceError)
            code = frames.ENHANCE_YOUR_CALM if flood else frames.PROTOCOL_ERROR
            # The library is past sending it. Ours may follow only SETTINGS, and a whole frame.
            if self.writes and not self.blocked:
                self.transport.write(frames.goaway(self.last_request, code))
            self.on_finished(code)
            return 0
        return self._dispatch()

    def _queue(self, send: Callable[..., None], *arguments: Any) -> None:
        try:
            send(*arguments)
        except ngh2.NGH2Error:
            return
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self.loop.call_soon(self.flush)

    def _dispatch(self) -> int:
        """Returns how many bytes of bodies there were."""
        streams, body_bytes = self.streams, 0
        event: Any
        for event in self._codec.events():
            kind = type(event)
            if kind is ngh2.RequestReceived:
                self.on_request(event.stream_id, event.headers)
            if kind not in _OF_A_MESSAGE or (stream := streams.get(event.stream_id)) is None:
                self._dispatch_other(event)
            elif kind is ngh2.StreamClosed:
                self._stalled.discard(stream.number)
                streams.pop(stream.number).on_closed(event.error_code)
            elif kind is ngh2.TrailersReceived:
                stream.on_end(event.headers)
            else:
                if kind is ngh2.ResponseReceived:
                    stream.on_head(event.headers)
                elif kind is ngh2.DataReceived and (data := event.data):
                    body_bytes += len(data)
                    stream.on_data(data)
                if event.end_stream:
                    stream.on_end(())
        return body_bytes

    def _dispatch_other(self, event: ngh2.Event) -> None:
        match event:
            case ngh2.WindowUpdated(stream) if stream in self._stalled:
                self._stalled.remove(stream)
                self._watched.add(stream)
            case ngh2.InformationalResponseReceived(stream, head) if stream in self.streams:
                self.streams[stream].on_head(head)
            case ngh2.StreamClosed(_, frames.PROTOCOL_ERROR):  # with no head that we have seen
                self.on_malformed_request()
            case ngh2.SettingsReceived(settings):
                self._watched |= self._stalled  # the windows may have grown
                self._stalled.clear()
                limits = Setting.MAX_CONCURRENT_STREAMS, Setting.MAX_HEADER_LIST_SIZE
                self.on_settings(*map(settings.get, limits))
            case ngh2.StreamReset():
                self.on_reset()
            case ngh2.PingAcknowledged():
                self.on_pong()
            case ngh2.GoAwayReceived():
                self.on_goaway()
            case ngh2.ConnectionClosed(code) if not self.closed:
                self.on_finished(code)

    def _tell_watchers(self) -> None:
        """The library serves the oldest stream first. So while the socket or the connection's
        window holds streams up, none may queue more until all have had their turn.

        The end of a stream waits for window too, though it takes none.
        """
        watched, self._watched = self._watched, set()
        for number in watched & self.streams.keys():
            if self._codec.stream_remote_window_size(number) <= 0:
                self._stalled.add(number)
            else:
                self.streams[number].on_sent()


def to_head(first: list[Field], lines: bytes, secret: frozenset[bytes]) -> list[Field]:
    """The pseudo-headers and then the lines. Fields of the `secret` names are never indexed."""
    head = first + _to_fields(lines)
    if not secret:
        return head
    return [ngh2.NeverIndexedHeader(*each) if each[0] in secret else each for each in head]


def never_indexed(head: Sequence[Field]) -> frozenset[bytes]:
    """The library gives those fields a type of their own."""
    names = [each[0] for each in head if type(each) is not tuple]
    return frozenset(names) if names else NO_NAMES


def _configuration(is_client: bool, head_limit: int) -> ngh2.Configuration:
    """A head over the library's limit ends the connection, so ours is the lower of the two."""
    outer_limit = 2 * head_limit + 32 * MOST_FIELDS
    return ngh2.Configuration(
        auto_window_update=False,
        max_inbound_header_list_size=outer_limit,
        max_inbound_header_count=MOST_FIELDS,
        max_continuations=outer_limit // (16 * 1024) + 1,  # the size of a frame
        max_send_header_block_length=16 * outer_limit,  # HTTP/1 may have many more, short fields
        max_outbound_ack=MOST_UNSENT_ACKS,
        stream_reset_rate_limit=_NO_LIMIT,  # or it would queue a GOAWAY, and not tell us
        glitch_rate_limit=_NO_LIMIT if is_client else USELESS_FRAMES,
    )
