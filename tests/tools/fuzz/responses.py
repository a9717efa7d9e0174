"""An upstream's bytes, fed to the real connection whole, byte by byte and in random pieces.

The first byte says what was asked for and how the connection ends. However the rest is split, the
head and body are the same. The body holds only what a plain reading of RFC 9112 finds, and is whole
only if that is; and a connection is kept only if it then serves another request rightly.
"""

import asyncio
import functools
import itertools
import random
import re
from dataclasses import dataclass

from retry_proxy.http.transport import Timeouts, UpstreamRequest
from retry_proxy.upstream.http1 import Connection

HEAD, UPGRADE, RESET = 1, 2, 4
HEAD_LIMIT = 1024

_OK = b"HTTP/1.1 200 OK\r\n"
_CHUNKED = _OK + b"Transfer-Encoding: chunked\r\n\r\n"
_SWITCH = b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
SEEDS = [
    b"0" + _OK + b"Content-Length: 5\r\nLink: </a>\r\nConnection: a\r\nA: b\r\n\r\nhello",
    b"0" + _OK + b"Content-Length: 9\r\n\r\ncut",
    b"0" + _OK + b"Content-Length: 2\r\n\r\nok" + _OK,
    b"0" + _CHUNKED + b"2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\nTrailer: x\r\n\r\n",
    b"0" + _CHUNKED + b"2\r\nhe\r\n",
    b"0HTTP/1.1 103 Early\r\nLink: </a>\r\n\r\nHTTP/1.1 204 None\r\n\r\n",
    b"0HTTP/1.1 103 Early\r\nContent-Length: 2\r\n\r\n\r\n" + _OK + b"\r\nfinal",
    b"0HTTP/1.1 103 Early\r\n\r\n\r\nHTTP/1.1 200 a\0b\r\n\r\n",
    b"0HTTP/1.0 200\r\n\r\nuntil the end",
    b"4HTTP/1.0 200\r\n\r\nuntil the reset",
    b"1" + _OK + b"Content-Length: 5\r\n\r\n",
    b"2" + _SWITCH + b"frames",
    b"0HTTP/1.1 103 Early\n\nHTTP/1.1 200 OK\nTransfer-Encoding: chunked\n\n2\r\nok\r\n0\r\n\r\n",
    b"0" + _OK + b"A : b\r\n c\0\x01\r\nContent-Length: 2, 2\r\nContent-Length: 2\r\n\r\nok",
    b"0" + _OK + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2 \r\nok\r\n0\r\n\r\n",
    b"0" + _OK + b"A: " + b"a" * HEAD_LIMIT + b"\r\n\r\n",
]
WORDS = [
    *(b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", _OK, b"HTTP/1.1 100 Continue\r\n\r\n", b"304", b"101"),
    *(b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"Transfer-Encoding:\r\n"),
    *(b"Connection: close\r\n", b"Connection: Upgrade\r\n", b"Upgrade: websocket\r\n", b"RTSP"),
    *(b"\t", b" ", b",", b"\n", b"\r\n ", b"identity"),
]


class Wire:
    """The pool, the transport and the socket, as far as a connection uses them."""

    pooled = closed = False

    def put(self, _):
        self.pooled = True

    def forget(self, _):
        self.pooled = False

    def abort(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def write(self, _):
        pass

    set_write_buffer_limits = set_protocol = pause_reading = resume_reading = lambda *_: None

    def get_write_buffer_size(self):
        return 0

    def get_extra_info(self, _):
        return self

    def fileno(self):
        return -1


@dataclass
class Result:
    head: tuple | None = None
    body: bytes = b""
    whole: bool = False


def check(data):
    if len(data) < 2:
        return
    flags, wire, dice = data[0], data[1:], random.Random(data)
    splits = [[], range(1, len(wire)), *(dice.choices(range(len(wire)), k=k) for k in (1, 4))]
    results = [_loop().run_until_complete(_exchange(flags, wire, cuts)) for cuts in splits]
    for one, other in itertools.combinations(results, 2):
        assert None in (one.head, other.head) or one.head == other.head
        assert one.body.startswith(other.body) or other.body.startswith(one.body)
        # The limit on heads and trailers is checked between reads, so there the split may tell.
        assert one.whole == other.whole or len(wire) > HEAD_LIMIT, results
    for result in results:
        if result.head is not None:
            _can_be_relayed(*result.head)
            body, whole = _plain_reading(flags, wire)
            assert body.startswith(result.body), result
            assert not result.whole or (whole and result.body == body), result


async def _exchange(flags, wire, cuts):
    ends = Wire()
    connection = Connection(ends, HEAD_LIMIT)
    connection.connection_made(ends)
    pending = await _ask(connection, flags)
    for start, end in itertools.pairwise(sorted({0, *cuts, len(wire)})):
        if not ends.closed:
            connection.data_received(wire[start:end])
    if ends.pooled:
        assert _result(pending, peek=True).whole
        following = await _ask(connection, 0)
        connection.data_received(_OK + b"Content-Length: 4\r\n\r\nnext")
        expected = Result((200, b"OK", [(b"Content-Length", b"4")]), b"next", True)
        assert following.done()
        assert _result(following) == expected
    if not (ends.closed or flags & RESET):
        connection.eof_received()
    connection.connection_lost(ConnectionResetError() if flags & RESET else None)
    assert ends.closed
    assert not ends.pooled
    return _result(pending)


async def _ask(connection, flags):
    never = float("inf")
    method, timeouts = "HEAD" if flags & HEAD else "GET", Timeouts(never, never, never, never)
    offer = b"websocket" if flags & UPGRADE else b""
    request = UpstreamRequest(method, "/", "app", b"", timeouts, never)
    request.upgrade = offer
    pending = connection.send(request)
    await asyncio.sleep(0)  # for the write
    return pending


def _result(pending, peek=False):
    response = pending.result()
    if response.fault is not None:
        return Result()
    body = response.body
    if not isinstance(body, bytes):
        assert body.end is not None
        body = b"" if peek else body.take()
    # A repair puts Content-Length last. Only among fields of one name does the order matter.
    fields = sorted(response.fields, key=lambda field: field[0].lower() == b"content-length")
    return Result((response.status, response.phrase, fields), body, response.has_arrived())


def _can_be_relayed(status, phrase, fields):
    assert status == 101 or 200 <= status <= 999
    assert not re.search(rb"[\r\n]", phrase)
    for name, value in fields:
        assert re.fullmatch(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+", name)
        assert not re.search(rb"[\r\n\0]", value)
    names = [name.lower() for name, _ in fields]
    assert names.count(b"content-length") <= 1
    assert not {b"transfer-encoding", b"connection"} & set(names)


def _plain_reading(flags, wire):
    """RFC 9112, 6.3: as much of the body as there is, and whether that is all."""
    status = 100
    while status < 200 and status != 101:
        head, *rest = re.split(rb"\n\r?\n", wire.lstrip(b"\r\n"), maxsplit=1)
        head = re.sub(rb"[\0\r]|\n(?=[ \t])", b" ", head)
        if not (rest and (line := re.match(rb"\S+ +([0-9]{3})", head))):
            return b"", False
        [wire] = rest
        status = int(line[1])
    if flags & HEAD or status in (204, 304):
        return b"", True
    if status != 101 and re.search(rb"(?i)\ntransfer-encoding[ \t]*:\s*chunked", head):
        return _unchunked(wire)
    if status != 101 and (length := re.search(rb"(?i)\ncontent-length[ \t]*:[\s,]*([0-9]+)", head)):
        return wire[: int(length[1])], len(wire) >= int(length[1])
    return wire, not flags & RESET


def _unchunked(wire):
    body = b""
    while line := re.match(rb"([0-9A-Fa-f]+)[^\n]*\n", wire):
        size, wire = int(line[1], 16), wire[line.end() :]
        if not size:
            return body, bool(re.search(rb"\n\r?\n", b"\n" + wire))
        body, wire = body + wire[:size], wire[size:].partition(b"\n")[2]
    return body, False


@functools.cache
def _loop():
    return asyncio.new_event_loop()
