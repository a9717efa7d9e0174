"""What a rule sees of a body: a decompressed copy of all of it, or of a stream's first events."""

import re
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from retry_proxy.http import heads
from retry_proxy.http.messages import Request, Response

LONGEST_PREAMBLE = 1000  # events; each is parsed and tested while other requests wait
_ZSTD_WINDOW_LOG = 23  # 8 MiB, the most that RFC 9659 lets a sender use

NOT_JSON: Any = object()

_NDJSON = re.compile(r"application/(x-)?(ndjson|jsonl|jsonlines)")
# Or no type at all. gRPC puts frames around its JSON.
_READABLE_REQUEST = re.compile(
    r"|text/(plain|json)|application/(graphql|(?!grpc)(?=.*json)[\w.+-]+)"
)
_UTF8 = re.compile(rb'charset=("?)(?:utf-?8|us-ascii)\1[ \t]*(?:;|\Z)')


class Undecodable(Exception):
    """The body cannot be decompressed. There is no message, since one could quote the body."""


class Decoder:
    """Decompresses one body as it arrives. Brotli and zstd are imported only when they are met."""

    def __init__(self, coding: str) -> None:
        """For a `Content-Encoding` in lower case. Raises Undecodable, also for a list."""
        self._stream: Any = None  # for deflate, until its first byte shows which kind it is
        self._error: type[Exception] = zlib.error
        if coding in ("gzip", "x-gzip"):
            self._stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
        elif coding == "br":
            import brotli  # type: ignore[import-untyped]

            self._stream, self._error = _Brotli(brotli.Decompressor()), brotli.error
        elif coding == "zstd":
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd

            window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
            self._stream, self._error = zstd.ZstdDecompressor(options=window), zstd.ZstdError
        elif coding != "deflate":
            raise Undecodable

    def decode(self, data: bytes, most: int) -> bytes:
        """Raises Undecodable. After it has returned `most` bytes, it may not be called again."""
        if self._stream is None:
            # Some servers send `deflate` without its zlib wrapper, whose first byte ends in 8.
            is_wrapped = data[0] & 0x0F == 8
            self._stream = zlib.decompressobj(zlib.MAX_WBITS if is_wrapped else -zlib.MAX_WBITS)
        try:
            return bytes(self._stream.decompress(data, most))
        except (self._error, EOFError):
            raise Undecodable from None

    def is_finished(self) -> bool:
        """Whether the compressed data has ended, with nothing after it."""
        return self._stream is not None and self._stream.eof and not self._stream.unused_data


class _Brotli:
    """Gives brotli's decompressor the interface that zlib's and zstd's share."""

    eof = False
    unused_data = b""  # the library raises an error at any

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def decompress(self, data: bytes, most: int) -> bytes:
        # The library takes its limit as a hint: it may return twice as much, or keep some back.
        output = piece = self._stream.process(data, output_buffer_limit=most)
        while piece and len(output) < most and not self._stream.is_finished():
            output += (piece := self._stream.process(b"", output_buffer_limit=most))
        self.eof = self._stream.is_finished()
        return bytes(output[:most])


class Events:
    """Finds a stream's events as they arrive: server-sent ones (HTML, 9.2.6), or lines of JSON."""

    def __init__(self, is_sse: bool) -> None:
        self._is_sse = is_sse
        self._unfinished = bytearray()  # line
        self._data: list[bytes] = []  # of the unfinished event
        self._after_cr = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The data of each event that is now whole. One without any is only a keep-alive."""
        if self._is_sse and data:
            rest = data.removeprefix(b"\n") if self._after_cr else data
            self._after_cr = data.endswith(b"\r")
            data = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        self._unfinished += rest
        return filter(None, self._blocks(lines) if self._is_sse else map(bytes.strip, lines))

    def _blocks(self, lines: list[bytes]) -> Iterator[bytes]:
        for line in lines:
            name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
            if name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line:
                yield b"\n".join(self._data)
                self._data.clear()


class Content:
    """The bytes that rules test, and their JSON."""

    def __init__(self, data: bytes, strict: bool = False) -> None:
        """If `strict`, JSON that another parser might read differently is not JSON."""
        self.data, self._strict = data, strict

    @cached_property
    def json(self) -> Any:
        """The value as `lazy_json` gives it, or NOT_JSON. However many ask, it is parsed once."""
        from retry_proxy.http.lazy_json import parse

        try:
            return parse(self.data.removeprefix(BOM_UTF8), self._strict)
        except (ValueError, RecursionError):
            return NOT_JSON


class Reader:
    """Makes `content` of a body as it arrives, until `done`. It holds at most `limit` bytes."""

    done = False
    content: Content | None = None
    problem = ""  # why there is no content, in words
    is_preamble: Callable[[Content], bool] | None = None  # whether to read on past an event
    preamble = 0  # events that it has read past

    _seen = 0  # bytes, as they arrived
    _size = 0  # and decompressed
    _decoder: Decoder | None = None

    def __init__(self, message: Request | Response, limit: int, events: Events | None) -> None:
        self._limit = limit
        self._events, self.is_stream = events, events is not None
        self._strict = isinstance(message, Request)
        self._data = b""
        if events is None and (message.length or 0) > limit:
            self.give_up("it is larger than retry.peek")
        coding = b",".join(heads.values(message.lines, b"content-encoding")).lower()
        if coding not in (b"", b"identity"):
            try:
                self._decoder = Decoder(coding.decode("latin-1"))
            except Undecodable:
                self.give_up("its Content-Encoding is not one of gzip, deflate, br and zstd")

    def wanted(self) -> int:
        """How much of the body to wait for, if it does not end sooner."""
        return (self._limit if self._events is None else self._seen) + 1

    def show(self, arrived: bytes, is_whole: bool) -> None:
        """`arrived` is the body from its start."""
        if self.done:
            return
        data, room = arrived[self._seen : self._limit], self._limit - self._size
        self._seen += len(data)
        if self._decoder is not None and data:
            try:
                data = self._decoder.decode(data, room + 1)
            except Undecodable:
                self.give_up("it cannot be decompressed")
                return
        self._size += len(data)
        if self._events is None:
            self._data += data
        elif self._find_output(self._events.feed(data[:room])):
            return
        if len(arrived) > self._limit or self._size > self._limit:
            self.give_up("it is larger than retry.peek")
        elif is_whole:
            self._finish()

    def give_up(self, problem: str) -> None:
        self.done, self.problem = True, problem

    def _finish(self) -> None:
        if self._decoder is not None and not self._decoder.is_finished():
            self.give_up("it cannot be decompressed")
        elif self._events is None:
            self.done, self.content = True, Content(self._data, self._strict)
        elif not self._find_output(self._events.feed(b"\n\n\n")):  # its end ends an event too
            self.give_up("the stream has no event" + " but its preamble" * bool(self.preamble))

    def _find_output(self, events: Iterator[bytes]) -> bool:
        for event in map(Content, events):
            may_go_on = self.preamble < LONGEST_PREAMBLE
            if not (may_go_on and self.is_preamble and self.is_preamble(event)):
                self.done, self.content = True, event
                break
            self.preamble += 1
        return self.done


def media_type(message: Request | Response) -> str:
    return (message.header("content-type") or "").partition(";")[0].strip().lower()


def response_reader(response: Response, limit: int) -> Reader:
    is_sse = (kind := media_type(response)) == "text/event-stream"
    reader = Reader(response, limit, Events(is_sse) if is_sse or _NDJSON.fullmatch(kind) else None)
    if response.status == 206:
        reader.give_up("it is only a part")
    elif response.length is None and kind.startswith("multipart/"):
        reader.give_up("it is a multipart stream")
    return reader


def request_reader(request: Request, limit: int) -> Reader:
    """The upstream must read the body as we do: a form can be made to look like JSON, too."""
    reader = Reader(request, limit, None)
    types = heads.values(request.lines, b"content-type")
    beyond_utf8 = _UTF8.sub(b"", b"".join(types).lower())
    if len(types) > 1 or not _READABLE_REQUEST.fullmatch(media_type(request)):
        reader.give_up("its Content-Type is not JSON or GraphQL")
    elif b"charset" in beyond_utf8:
        reader.give_up("its charset is not UTF-8")
    elif request.hop_by_hop & {b"content-type", b"content-encoding"}:
        reader.give_up("its Connection header keeps its type from the upstream")
    return reader
