"""How HTTP/1 marks where heads and bodies end. Only the adapters may import this."""

import re
from collections.abc import Sequence

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from retry_proxy.http import heads

TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
STATUS_LINES = tuple(b"HTTP/1.1 %d " % status for status in range(1000))  # up to the phrase
# Lines, to add to a message's.
CHUNKED = b"\r\nTransfer-Encoding: chunked"
UPGRADE = b"\r\nConnection: Upgrade\r\nUpgrade: %b"
TRAILERS_WELCOME = b"\r\nConnection: TE\r\nTE: trailers"
CR = ord("\r")
END_OF_HEAD = b"\r\n\r\n"
NO_BODY = frozenset({204, 304})
MOST_TRAILERS = 100
BAD_LENGTH = "its Content-Length is not one number"
# llhttp knows a fixed list of methods, and only ASCII in a target. This line it always takes.
STAND_IN = b"PUT / HTTP/1.1"

_PROTOCOL = re.compile(rb"(%b)(?:/%b)?" % (TOKEN, TOKEN))
_HTTP2 = (b"h2c", b"h2", b"http")
# Control bytes that end no line and no string. RFC 9110, 5.5 lets a value keep them.
_CONTROL = re.compile(rb"[\x01-\x08\x0b\x0c\x0e-\x1f\x7f]")
# Where chunks may end: at an empty line, which may have begun in the read before.
_POSSIBLE_END = re.compile(rb"\r\n\r\n(?<!\n\r\n\r\n)")


class Malformed(Exception):
    """Its words are ours or llhttp's fixed ones, and quote nothing of the message."""


class TooLarge(Malformed):
    """A head or a trailer is over its limit."""

    def __init__(self) -> None:
        super().__init__("its head or trailer is larger than limits.header_size")


def masked(head: bytes) -> bytes:
    """For llhttp to check. Its own leniency for control bytes would also allow folded lines."""
    return _CONTROL.sub(b"\xff", head)


def chunk(data: bytes) -> bytes:
    """An empty chunk would be the last, so none is made."""
    return b"%x\r\n%b\r\n" % (len(data), data) if data else data


def last_chunk(trailers: Sequence[heads.Field] = ()) -> bytes:
    return b"0%b\r\n\r\n" % heads.to_lines(trailers)


def is_chunked(coding: bytes) -> bool:
    """llhttp passes over spaces only, and so may other parsers: a tab makes it another coding."""
    return coding.rstrip(b" ").lower() == b"chunked"


def tunnelled(upgrade: bytes) -> bytes:
    """An Upgrade without HTTP/2, by any of its names: its requests would bypass the routes."""
    protocols = map(_PROTOCOL.fullmatch, heads.items(upgrade))
    return b", ".join(each[0] for each in protocols if each and each[1].lower() not in _HTTP2)


class SizedBody:
    """Finds the end of a body of declared length. `feed` it until `done`."""

    trailers: Sequence[heads.Field] = ()

    def __init__(self, length: int) -> None:
        self.done = False
        self._left = length

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the body's bytes, and those that follow its end."""
        left = self._left
        self._left, self.done = left - len(data), left <= len(data)
        return data[:left], data[left:]


class _Chunks:
    """What llhttp finds. Apart from the parser's owner, which it would hold in a cycle."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.trailers: list[heads.Field] = []
        self.done = False
        self.on_body = self.pieces.append

    def on_header(self, name: bytes, value: bytes) -> None:
        self.trailers.append((name, value.rstrip(b" \t")))

    def on_message_complete(self) -> None:
        self.done = True

    def on_message_begin(self) -> None:
        if self.done:
            raise ValueError  # which llhttp reports as an error of its own


class ChunkedBody:
    """The same, for a body in chunks."""

    def __init__(self, limit: int, is_response: bool) -> None:
        """`limit` is for the trailers, and for anything else between two pieces of the body."""
        self.done = False
        self._limit = limit
        self._since_data = 0
        self._chunks = _Chunks()
        self._llhttp = HttpRequestParser(self._chunks)
        self._llhttp.set_dangerous_leniencies(lenient_spaces_after_chunk_size=is_response)
        self._llhttp.feed_data(STAND_IN + CHUNKED + END_OF_HEAD)
        self._chunks.trailers.clear()
        self.trailers = self._chunks.trailers

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """llhttp does not say where a message ended, so it is stopped wherever one might.

        Raises Malformed.
        """
        chunks, at = self._chunks, 0
        while at < len(data) and not chunks.done:
            if not (stop := data.find(b"\n", at, 3) + 1):
                found = _POSSIBLE_END.search(data, max(0, at - 2))
                stop = found.end() if found else len(data)
            try:
                self._llhttp.feed_data(data[at:stop])
            except HttpParserUpgrade:
                raise Malformed("a trailer offers an upgrade") from None
            except HttpParserError as error:
                raise Malformed(str(error)) from None
            at = stop
        body = b"".join(chunks.pieces)
        chunks.pieces.clear()
        self._since_data = 0 if body else self._since_data + at
        is_large = self.trailers and len(heads.to_lines(self.trailers)) > self._limit
        if is_large or self._since_data > self._limit or len(self.trailers) > MOST_TRAILERS:
            raise TooLarge
        self.done = chunks.done
        return body, data[at:]
