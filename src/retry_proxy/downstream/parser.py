"""Finds the heads in a client's bytes, and refuses those that are not sound.

A head is taken apart here, and llhttp checks it. The further checks are strict wherever two parties
could disagree on where a request ends or whom it is for. No message repeats what the request held.
"""

import re

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from retry_proxy.http import framing, paths
from retry_proxy.http.framing import BAD_LENGTH, CR, END_OF_HEAD, STAND_IN, Malformed, TooLarge
from retry_proxy.http.http2.frames import PREFACE_LINE
from retry_proxy.http.messages import split_request
from retry_proxy.http.outcome import Abort, Reason

MOST_FIELDS = 1000

# The method, the target, whether that was a URL, the host, whether it is HTTP/1.0, the lines, those
# that pass, the other fields that were noted, and the length of the body, which is None for chunks.
Head = tuple[str, str, bool, str, bool, bytes, bytes, dict[bytes, bytes], int | None]
UNREADABLE: Head = "UNKNOWN", "/", False, "", True, b"", b"", {}, 0

_REQUEST_LINE = re.compile(rb"%b +[!-~\x80-\xff]+ +HTTP/1\.[01]\r\n" % framing.TOKEN)
# Host should be the first field (RFC 9110, 7.2). A client seldom changes that, or its version.
_VERSION_AND_HOST = re.compile(rb"HTTP/1\.([01])(?:\r\n[Hh]ost: *+([!-\xff]++))?(?=\r\n|\Z)")
_VERSION_SIZE = len("HTTP/1.1")
_KEEP_ALIVE = {b"connection": b"keep-alive"}  # as it is noted. In HTTP/1.1 it changes nothing.
_METHOD_SO_FAR = re.compile(rb"%b(?: |\Z)" % framing.TOKEN)
_BARE_LF = re.compile(rb"(?<!\r)\n")
_USUAL_METHODS = {each.encode(): each for each in ("GET", "POST", "PUT", "DELETE", "PATCH", "HEAD")}
# These change how a response is framed, and some servers ignore a method's case.
_FRAMING_METHODS = (b"HEAD", b"CONNECT")


class Preface(Malformed):
    """The start of HTTP/2 (RFC 9113, 3.4). Anywhere else than it may be, it is a bad request."""


def refusal(error: Malformed) -> Abort:
    if isinstance(error, TooLarge):
        return Abort(Reason.BAD_REQUEST, "the request's head is larger than the proxy accepts", 431)
    return Abort(Reason.BAD_REQUEST, f"the request is not valid HTTP/1.1 or HTTP/1.0: {error}")


class HeadParser:
    """For one connection."""

    def __init__(self) -> None:
        self.unparsed = b""  # the caller adds to it, and takes a body's bytes from it
        self._searched = 0  # how much of that is known to hold no end of a head
        # The latest head's version and the Host behind it, if one was: as they came, and as read.
        self._start, self._is_http10 = b"HTTP/1.0", True
        self._host: str | None = None
        self._llhttp: HttpRequestParser | None = None  # kept only while it is between messages

    def next_head(self, limit: int) -> Head | None:
        """Take a head off `unparsed`, which is not empty, if it is all there. Raises Malformed."""
        data = self.unparsed
        if data[0] < 0x20:
            data = self.unparsed = data.lstrip(b"\r\n")  # RFC 9112, 2.2
        is_unended = self._searched and END_OF_HEAD not in data[self._searched :]
        head, ended, rest = (data, b"", b"") if is_unended else data.partition(END_OF_HEAD)
        if not ended:
            self._check_beginning(data, limit)
            return None
        size = len(head) + 4
        if size > limit or (size > MOST_FIELDS and head.count(b"\n") > MOST_FIELDS):
            raise TooLarge
        try:
            name, target, tail = head.split(None, 2)  # any blank but a space is refused below
        except ValueError:
            raise _bad_request_line(data) from None
        if (others := tail.removeprefix(self._start)) and others[0] != CR:  # it starts otherwise
            others = self._read_version_and_host(tail)
        lines, host = tail[_VERSION_SIZE:], self._host
        passing, noted = split_request(others)
        declared = noted.pop(b"content-length", None) if noted else None
        try:
            length: int | None = 0 if declared is None else int(declared)  # llhttp refuses `+5`
            # To take llhttp past a body that is at hand is cheaper than to make another.
            is_whole = length == len(rest)
            (self._llhttp or self._new_llhttp()).feed_data(data if is_whole else data[:size])
        except (HttpParserError, HttpParserUpgrade):
            self._check_unusual(data, lines)
        except ValueError:
            raise Malformed(BAD_LENGTH) from None
        is_http10 = self._is_http10
        if host is None or (noted and b"host" in noted):
            host = _check_host(host, noted.pop(b"host", None), lines, is_http10)
        if noted and not is_http10 and noted == _KEEP_ALIVE:
            noted = {}
        elif noted and b"transfer-encoding" in noted:
            _check_coding(noted[b"transfer-encoding"], is_http10 or declared is not None)
            length, is_whole = None, False
        self.unparsed, self._searched = rest, 0
        if not is_whole:
            self._llhttp = None
        path, url = target.decode("utf-8", "surrogateescape"), None
        if (method := _USUAL_METHODS.get(name)) is None or target[0] != 0x2F:
            url = paths.split_absolute(path)
            method = _check_request_line(name, target, url is not None)
            host, path = url or (host, path)
        return method, path, url is not None, host, is_http10, lines, passing, noted, length

    def _read_version_and_host(self, tail: bytes) -> bytes:
        """`tail` is the head from its version on. Returns the lines that follow those two."""
        if (found := _VERSION_AND_HOST.match(tail)) is None:
            raise _bad_request_line(self.unparsed)
        self._start, self._is_http10 = found[0], found[1] == b"0"
        self._host = found[2].decode("utf-8", "surrogateescape") if found[2] else None
        return tail[found.end() :]

    def _check_beginning(self, data: bytes, limit: int) -> None:
        """What is not HTTP is refused at once: its sender may be waiting for us."""
        if len(data) > limit:
            raise TooLarge
        if data and not self._searched and not _METHOD_SO_FAR.match(data):
            raise _bad_request_line(data)
        if _BARE_LF.search(data, self._searched):
            raise Malformed("a line ends in a bare LF")
        self._searched = max(0, len(data) - 3)

    def _new_llhttp(self) -> HttpRequestParser:
        llhttp = self._llhttp = HttpRequestParser(None)
        llhttp.set_dangerous_leniencies(lenient_keep_alive=True)  # we decide on that
        return llhttp

    def _check_unusual(self, data: bytes, lines: bytes) -> None:
        """llhttp has stopped. That may be for what is sound: see `STAND_IN` and `masked`."""
        if not _REQUEST_LINE.match(data):
            raise _bad_request_line(data)
        try:
            self._new_llhttp().feed_data(STAND_IN + framing.masked(lines) + END_OF_HEAD)
        except HttpParserUpgrade:
            pass
        except HttpParserError as error:
            raise Malformed(str(error)) from None
        finally:
            self._llhttp = None
        if framing.masked(host := split_request(lines)[1].get(b"host", b"")) != host:
            raise Malformed("its Host has a control byte")


def _check_request_line(method: bytes, target: bytes, is_url: bool) -> str:
    """Returns the method."""
    if method not in _FRAMING_METHODS and method.upper() in _FRAMING_METHODS:
        raise Malformed("HEAD and CONNECT must be written in capitals")
    needs_no_path = method == b"CONNECT" or (method, target) == (b"OPTIONS", b"*")
    if not (target.startswith(b"/") or needs_no_path or is_url):
        raise Malformed("its target is neither a path nor a URL")
    return method.decode()


def _check_host(first: str | None, later: bytes | None, lines: bytes, is_http10: bool) -> str:
    """Unless the first field is the only Host. Repeats among the later ones have become a list."""
    if later is None and not is_http10:
        raise Malformed("it has no Host")
    if first or (later and b"," in later and lines.lower().count(b"\nhost:") > 1):
        raise Malformed("it has more than one Host")
    return (later or b"").rstrip().decode("utf-8", "surrogateescape")


def _check_coding(coding: bytes, is_ambiguous: bool) -> None:
    if is_ambiguous:  # RFC 9112, 6.1
        raise Malformed("it has Transfer-Encoding beside Content-Length, or in HTTP/1.0")
    if not framing.is_chunked(coding):
        raise Malformed("the only transfer coding supported is chunked, given once")


def _bad_request_line(head: bytes) -> Malformed:
    if head.startswith(PREFACE_LINE):
        return Preface("HTTP/2 must begin its connection, and under TLS be chosen by ALPN")
    line, ended, _ = head.partition(b"\n")
    if not re.match(framing.TOKEN + b" ", line):
        return Malformed("it does not start with a method")
    if ended and not line.endswith(b"\r"):
        return Malformed("a line ends in a bare LF")
    if not line.endswith((b" HTTP/1.1\r", b" HTTP/1.0\r")):
        return Malformed("its first line does not end in one of those versions")
    return Malformed("its target has a blank or a control byte, which must be percent-encoded")
