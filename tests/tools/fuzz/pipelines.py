"""A client's bytes, fed to the real connection whole, byte by byte and in random pieces.

Each request that it finds is sent on by the real upstream side. h11, a parser that shares nothing
with ours, then reads both the client's bytes and the upstream's. All three must agree on the number
of requests and on the method, target and body of each, as far as the proxy served them.
"""

import asyncio
import functools
import itertools
import random
import re
from unittest.mock import Mock

import h11

from retry_proxy.downstream.http1 import Connection as Downstream
from retry_proxy.downstream.server import ClientLimits, Server
from retry_proxy.http.forwarding import Forwarding
from retry_proxy.http.heads import encode
from retry_proxy.http.replay import Quotas, ReplayBody
from retry_proxy.http.transport import Timeouts, UpstreamRequest
from retry_proxy.net.url import parse_url
from retry_proxy.protection.endpoint import Endpoint, Entry
from retry_proxy.upstream.http1 import Connection

NEVER = float("inf")
HEAD_LIMIT = 4096  # longer than any input, so that how it is split cannot tell

_GET = b"GET /next HTTP/1.1\r\nHost: a\r\n\r\n"
_PUT = b"PUT / HTTP/1.1\r\nHost: a\r\n"
_LENGTH = b"Content-Length: %d\r\n\r\n%b" % (len(_GET), _GET)
_CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x;a=b\r\n%b\r\n0\r\n" % (len(_GET), _GET)
SEEDS = [
    _GET + b"\r\n" + _GET + b"junk\r\n\r\n",
    _PUT + _LENGTH + _GET,
    _PUT + _CHUNKED + b"\r\n" + _GET,
    _PUT + b"TE: trailers\r\n" + _CHUNKED + b"Host: b\r\nSum: 1\r\n\r\n" + _GET,
    _PUT + b"Connection: Upgrade\r\nUpgrade: h2c\r\n" + _LENGTH + _GET,
    _PUT + b"Connection: Upgrade\r\nUpgrade: tcp\r\n" + _CHUNKED + b"\r\n" + _GET,
    _PUT + b"Connection: content-length, host\r\nA: \x01\r\nA: b\r\n" + _LENGTH + _GET,
    b"LIST /caf\xc3\xa9\xff HTTP/1.1\r\nHost: a\r\n" + _LENGTH + _GET,
    b"GET http://b/c HTTP/1.0\r\nConnection: keep-alive\r\n\r\n" + _GET,
]
WORDS = [
    *(b"\r\n", b"\r\n\r\n", b"\n", b"\r", b"0\r\n\r\n", b"\t", b" ", b",", b":", b"\x0b", _GET),
    *(b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"Transfer-Encoding:\r\n"),
    *(b"Connection: close\r\n", b"Connection: Upgrade\r\n", b"Upgrade: h2c\r\n", b"Host: b\r\n"),
]
ENDPOINT = Endpoint(Entry(parse_url("http://app"), Forwarding([], True, "keep")), Mock())


class Wire:
    """A transport, its socket and a pool, as far as a connection uses them."""

    def __init__(self):
        self.written = b""

    def write(self, data):
        self.written += data

    def get_extra_info(self, name, default=None):
        return Mock(fileno=lambda: -1) if name == "socket" else default

    def __getattr__(self, _):
        return lambda *_: None


class Handler:
    client_limits = ClientLimits(HEAD_LIMIT, NEVER, None)

    def __init__(self):
        self.served, self.upstream = [], Wire()

    async def handle(self, request):
        body = request.body and await request.body.peek(HEAD_LIMIT)
        if request.method == "CONNECT" or (request.body and not request.body.has_arrived()):
            request.keep_alive = False
            return
        self.served.append((request.method.encode(), encode(request.target), body or b""))
        copy = request.body and ReplayBody(request.body, request.length, 0, Quotas())
        sent = UpstreamRequest(
            *(request.method, *ENDPOINT.forward(request, ()), Timeouts(*[NEVER] * 4), NEVER),
        )
        sent.upgrade, sent.body, sent.client = request.upgrade, copy, request
        sent.trailers = lambda: ENDPOINT.forwarding.trailers(request, copy.trailers)
        connection = Connection(self.upstream, HEAD_LIMIT)
        connection.connection_made(self.upstream)
        connection.send(sent)
        await asyncio.sleep(0)  # for the write
        connection.abort()

    def reject(self, *_):
        pass


def check(data):
    dice = random.Random(data)
    splits = [[], range(len(data)), dice.choices(range(len(data) + 1), k=3)]
    first, *others = (_loop().run_until_complete(_serve(data, cuts)) for cuts in splits)
    for other in others:
        assert (other.served, other.upstream.written) == (first.served, first.upstream.written)
    assert read_requests(first.upstream.written) == (first.served, b"")
    # h11 refuses a little that we take, such as two blanks in a request line; it cannot differ.
    sent, unread = read_requests(data)
    assert len(sent) >= len(first.served) or unread is None
    for (method, target, body), ours in zip(sent, first.served, strict=False):
        assert (method, body) == ours[::2]
        assert target == ours[1] or not target.startswith(b"/")


async def _serve(data, cuts):
    handler = Handler()
    connection = Downstream(Server(handler))
    connection.connection_made(Wire())
    task = connection._task
    for start, end in itertools.pairwise(sorted({0, *cuts, len(data)})):
        connection.data_received(data[start:end])
        await asyncio.sleep(0)
    for _ in range(data.count(b"\r\n\r\n") + 1):  # each request takes a turn of the loop
        await asyncio.sleep(0)
        await asyncio.sleep(0)
    connection.connection_lost(None)
    await asyncio.wait([task])
    assert task.cancelled() or task.exception() is None, task.exception()
    return handler


def read_requests(wire):
    """The whole requests that h11 finds, and what follows them; None for that if it gives up."""
    requests = []
    while wire := wire.lstrip(b"\r\n"):
        head, ended, rest = wire.partition(b"\r\n\r\n")
        # h11 takes neither raw bytes in a target nor these two control bytes in a value.
        line, _, fields = head.partition(b"\r\n")
        masked = re.sub(rb"[\x80-\xff]", b"x", line) + _ + re.sub(rb"[\x0b\x0c]", b"\xff", fields)
        reader = h11.Connection(h11.SERVER)
        reader.receive_data(masked + ended + rest)
        events = []
        try:
            while not events or type(events[-1]) is not h11.EndOfMessage:
                events.append(reader.next_event())
                if events[-1] is h11.NEED_DATA:
                    return requests, wire
        except h11.RemoteProtocolError:
            return requests, None
        body = b"".join(each.data for each in events[1:-1])
        requests.append((events[0].method, line.split(b" ")[1], body))
        wire = reader.trailing_data[0]
    return requests, b""


@functools.cache
def _loop():
    return asyncio.new_event_loop()
