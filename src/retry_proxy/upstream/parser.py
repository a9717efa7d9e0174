"""Finds the heads in an upstream's bytes. llhttp checks them, and one that it refuses is repaired.

Each repair is one that RFC 9112 or RFC 9110 allows a proxy, and none guesses where the body ends.
"""

import re
from collections.abc import Sequence

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from retry_proxy.http import framing, heads, links
from retry_proxy.http.framing import BAD_LENGTH, CR, END_OF_HEAD, Malformed, TooLarge
from retry_proxy.http.messages import Response

_OURS = frozenset({b"x-retry-attempts", b"x-retry-stopped", b"x-retry-fallback"})
NOT_RELAYED = heads.HOP_BY_HOP | heads.FRAMING | _OURS

_split = heads.splitter(NOT_RELAYED - {b"content-length"}, b"content-length", *links.NAMES)
_HINT = {b"keep-alive"}  # a field that changes nothing
_LOOSE_END = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\r?\n")
_FOLD = re.compile(rb"\r?\n[ \t]+")
# In the status line, or before a field that says where the body ends. A space would hide that.
_UNCLEAR_CR = re.compile(rb"\A[^\r\n]*\r(?!\n)|\r(?:content-length|transfer-encoding)", re.I)
_UNSAFE = bytes.maketrans(b"\0\r\n", b"   ")


class HeadParser:
    """For one connection."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.unparsed = b""  # the caller takes a body's bytes from it
        # Of the latest head.
        self.keep_alive = False
        self.hop_by_hop = heads.NO_NAMES  # the further fields that are for this connection alone
        self._read_status_line(b"HTTP/1.1 200 OK")
        self._searched = 0  # how much of `unparsed` is known to hold no end of a head
        self._llhttp: HttpResponseParser | None = None  # kept only while it is between messages

    def next_head(self, data: bytes) -> Response | None:
        """Add to `unparsed`, and take a head off it if all of one is there. Raises Malformed."""
        if self.unparsed:
            data = self.unparsed + data
        if not self._searched or END_OF_HEAD in data[self._searched :]:
            head, ended, self.unparsed = data.partition(END_OF_HEAD)
            if ended and len(head) + 4 <= self.limit:
                self._searched = 0
                try:
                    return self._parse(head, data)
                except Malformed:
                    pass
        return self._next_repaired_head(data)

    def leave_message(self) -> None:
        """For a message that has no body, whatever it declares."""
        self._llhttp = None

    def trailers(self, fields: Sequence[heads.Field]) -> list[heads.Field]:
        relayed = heads.without(fields, self.hop_by_hop | NOT_RELAYED)
        return [(name, _value(value)) for name, value in relayed]

    def _parse(self, head: bytes, data: bytes) -> Response:
        """`data` is for llhttp: the head, its end, and whatever is behind it in `unparsed`."""
        lines = head.removeprefix(self._status_line)  # it is mostly the same as the last
        if not 0 < len(lines) < len(head) or lines[0] != CR:  # it is not, or is longer
            lines = head.removeprefix(self._read_status_line(head.partition(b"\r")[0]))
        lines, noted = _split(lines)
        declared = noted.pop(b"content-length", None)
        llhttp = self._llhttp or HttpResponseParser(None)
        try:
            length = None if declared is None else int(declared)  # llhttp refuses `+5`
            # To take llhttp past a body that is at hand is cheaper than to make another.
            is_whole = length == len(self.unparsed)
            self._llhttp = llhttp if is_whole else None
            llhttp.feed_data(data if is_whole else data[: len(head) + 4])
        except HttpParserUpgrade:
            pass
        except HttpParserError as error:
            raise Malformed(str(error)) from None
        except ValueError:
            raise Malformed(BAD_LENGTH) from None
        response = Response(self._status, lines, b"", length, self._phrase)
        self.keep_alive, self.hop_by_hop = self._is_http11, heads.NO_NAMES
        usual = b"keep-alive" if self._is_http11 else b""
        listed = noted.pop(b"connection", usual)
        if listed != usual or (noted and noted.keys() != _HINT):
            self._read_others(response, listed, noted)
        return response

    def _read_status_line(self, line: bytes) -> bytes:
        """llhttp checks it too, but takes RTSP, and a NUL in the phrase."""
        if not (line.startswith(b"HTTP/") and line[9:12].isdigit()) or 0 in line:
            raise Malformed("its status line is not valid")
        self._is_http11, self._status, self._phrase = line[7] == 0x31, int(line[9:12]), line[13:]
        self._status_line = line
        return line

    def _read_others(self, response: Response, listed: bytes, noted: dict[bytes, bytes]) -> None:
        options = heads.named_by(listed)
        if named := options - {b"keep-alive", b"close"}:
            self.hop_by_hop, response.lines = named, heads.remove(response.lines, named)
        options |= heads.named_by(noted.get(b"proxy-connection", b""))
        self.keep_alive = b"close" not in options and (self.keep_alive or b"keep-alive" in options)
        response.has_links = not links.NAMES.isdisjoint(noted)
        if b"upgrade" in noted:
            response.upgrade = b", ".join(heads.items(noted[b"upgrade"]))
        if b"transfer-encoding" in noted:
            if not framing.is_chunked(noted[b"transfer-encoding"]):
                raise Malformed("it has a transfer coding that the proxy did not offer")
            response.chunked = True

    def _next_repaired_head(self, data: bytes) -> Response | None:
        """The connection is not used again after one."""
        data = self.unparsed = data.lstrip(b"\r\n")
        if not b"HTTP/".startswith(data[:5]):
            raise Malformed("it does not start with HTTP/1")
        end = _LOOSE_END.search(data, self._searched)
        if (end.end() if end else len(data)) > self.limit:
            raise TooLarge
        if end is None:
            self._searched = max(0, len(data) - 3)
            return None
        head = _repair(data[: end.end()])
        self.unparsed, self._searched, self._llhttp = data[end.end() :], 0, None
        response = self._parse(head, framing.masked(head) + END_OF_HEAD)
        self.keep_alive = False
        return response


def _value(text: bytes) -> bytes:
    """Other control bytes may stay: RFC 9110, 5.5."""
    return text.translate(_UNSAFE).strip(b" \t")


def _repair(head: bytes) -> bytes:
    """What this leaves wrong, llhttp refuses again."""
    if _UNCLEAR_CR.search(head):
        raise Malformed("a line of its head ends in a bare CR")
    start, _, rest = head.partition(b"\n")
    lines, lengths, codings = [_value(start)], [], []
    for line in filter(None, _LINE_END.split(_FOLD.sub(b" ", rest))):  # RFC 9112, 2.2 and 5.2
        name, colon, text = line.partition(b":")
        name, text = name.rstrip(b" \t"), _value(text)  # 5.1
        if colon and name.lower() == b"content-length":
            lengths += heads.items(text) or [text]
        elif colon and name.lower() == b"transfer-encoding":
            codings.append(text)
        else:
            lines.append(b"%b%b %b" % (name, colon, text))
    if [coding.lower() for coding in codings] not in ([], [b"identity"]):
        lines += [b"Transfer-Encoding: " + coding for coding in codings]  # 6.3: it overrides
    else:
        lines += [b"Content-Length: " + length for length in dict.fromkeys(lengths)]  # 6.3, rule 5
    return b"\r\n".join(lines)
