"""One message of any fields and body, from HTTP/2 to HTTP/1, as a request and as a response.

The input is the head's fields, an empty line, the body, and perhaps an empty line and trailers.
`|` ends a field and `=` its name, so that a field can hold any line end. h11, which shares nothing
with the proxy, must find in what is written no more than that one message, and in it that body.
"""

import asyncio
import functools
from unittest.mock import Mock

import h11
import hpack
from hyperframe import frame as frames

from retry_proxy.downstream.http1 import Http1Request
from retry_proxy.downstream.http2 import Http2Connection as Downstream
from retry_proxy.downstream.server import Server
from retry_proxy.http.messages import Response
from retry_proxy.http.transport import PoolSettings, Timeouts, UpstreamRequest
from retry_proxy.upstream.http2 import Http2Connection as Upstream
from tests.http2.peer import PREFACE
from tests.tools.fuzz.pipelines import HEAD_LIMIT, NEVER, Handler, Wire, read_requests

_PUT = b":method=PUT|:scheme=http|:authority=a|:path=/p"
_NEXT = b"GET /next HTTP/1.1\r\nHost: a\r\n\r\n"
SEEDS = [
    _PUT + b"|cookie=a|x=\xff|cookie=b||" + _NEXT,
    _PUT + b"|content-length=%d||%b" % (len(_NEXT), _NEXT),
    _PUT + b"|te=trailers||0\r\n\r\n" + _NEXT + b"||sum=1|host=b",
    _PUT + b"|content-length=1||ab",
    _PUT + b"|x=a\r\nb: c",
    b":method=OPTIONS|:scheme=https|:path=*|host=a",
    b":status=200|set-cookie=a|set-cookie=b||0\r\n\r\n||sum=1",
    b":status=200|content-length=2||ok",
    b":status=204|content-length=0",
    b":status=304|content-length=9",
    b":status=200|content-length=1||okHTTP/1.1 200 OK\r\n\r\n",
]
WORDS = [
    *(b"|", b"||", b"=", b"\r\n", b"\n", b"\0", b" ", b"\t", b":", b"@", b"|cookie=", b"|host=a"),
    *(b"|content-length=3", b"|transfer-encoding=chunked", b"|connection=close", b"|upgrade=h2c"),
    *(b":status=101", b":status=100", b":method=HEAD", b":method=CONNECT", b"|:protocol=x"),
]


def check(data):
    head, body, trailers = [*data.split(b"||", 2), b"", b""][:3]
    fields = _fields(head)
    sent = _frames(fields, body, _fields(trailers))
    _loop().run_until_complete(_as_request(sent, fields, body))
    _loop().run_until_complete(_as_response(sent, body))


def _fields(text):
    return [each.partition(b"=")[::2] for each in text.split(b"|") if each]


def _frames(fields, body, trailers):
    encoder = hpack.Encoder()
    made = [frames.HeadersFrame(1, encoder.encode(fields), flags=["END_HEADERS"])]
    if body:
        made.append(frames.DataFrame(1, body))
    if trailers:
        made.append(frames.HeadersFrame(1, encoder.encode(trailers), flags=["END_HEADERS"]))
    made[-1].flags.add("END_STREAM")
    return b"".join(each.serialize() for each in (frames.SettingsFrame(0), *made))


async def _as_request(sent, fields, body):
    handler = Handler()
    connection = Downstream(Server(handler))
    connection.connection_made(Wire())
    connection.data_received(PREFACE + sent)
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    connection.connection_lost(None)
    written, given = handler.upstream.written, dict(fields)
    if handler.served:
        assert read_requests(written) == ([(given[b":method"], given[b":path"], body)], b"")
        lines = written.partition(b"\r\n\r\n")[0].lower().split(b"\r\n")[1:]
        names = [line.partition(b":")[0] for line in lines]
        assert (names.count(b"host"), names.count(b"cookie")) == (1, b"cookie" in given)
        assert set(names) <= {*given, b"host", b"connection", b"transfer-encoding"}
    else:
        assert written == b""


async def _as_response(sent, body):
    connection = Upstream(PoolSettings(NEVER, NEVER, NEVER, HEAD_LIMIT, None), lambda _: None)
    connection.connection_made(Wire())
    request = UpstreamRequest("GET", "/", "a", b"", Timeouts(*[NEVER] * 4), NEVER)
    exchange = connection.send(request, b"http")
    connection.flush()
    connection.data_received(sent)
    connection.connection_lost(None)
    response = await exchange.outcome
    if not isinstance(response, Response):
        return
    response.body = exchange.open_body()
    head, wire = ("GET", "/", False, "", False, b"", b"", {}, 0), Wire()
    client = Http1Request(Mock(transport=wire, writable=None), head)
    client.respond(response, response.lines, NEVER)
    end = await response.body.pipe_to(client)
    if end.is_whole:
        await client.finish(end)
    found, is_whole, rest = _read_response(wire.written)
    assert rest == b""
    assert found == body if end.is_whole else body.startswith(found)
    # A body that has filled its declared length is whole, whatever becomes of its stream.
    is_filled = response.length == len(found) or response.status in (204, 304)
    assert is_whole == (end.is_whole or is_filled)


def _read_response(written):
    reader, body = h11.Connection(h11.CLIENT), b""
    reader.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    reader.receive_data(written)
    while (event := reader.next_event()) is not h11.NEED_DATA:
        if type(event) is h11.EndOfMessage:
            return body, True, reader.trailing_data[0]
        body += event.data if type(event) is h11.Data else b""
    return body, False, b""


@functools.cache
def _loop():
    return asyncio.new_event_loop()
