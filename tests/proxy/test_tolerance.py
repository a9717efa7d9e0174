"""What a client and a server would accept from each other passes, and smuggles nothing."""

import pytest

from tests.support.process import one_route, until
from tests.support.steps import CHUNKED, LAST_CHUNK, in_chunks
from tests.support.upstream import hang, raw, reply, response_bytes
from tests.support.wire import chunk, head, request_bytes

H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAE"}
INNER = request_bytes("DELETE", "/inner")
# Method, target and headers. Text stands for its Latin-1 bytes.
UNUSUAL = {
    "repeated headers": ("PUT", "/", [("User-Agent", "a"), ("Content-Type", "b")] * 2),
    "raw UTF-8": ("PUT", "/caf\xc3\xa9?\xe2\x82\xac=\xff", []),
    "unknown method": ("LIST", "/", []),
    "odd token": ("x-Y.z_1!", "/", []),
    "method of another protocol": ("PLAY", "/", []),
    "control byte": ("PUT", "/", [("Cookie", "a=\x01b\x7fc")]),
    "many headers": ("PUT", "/", [(f"X-{n}", str(n)) for n in range(900)]),
}


@pytest.mark.parametrize(("method", "target", "fields"), UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_request_arrives_byte_for_byte(upstream, serve, method, target, fields):
    app = upstream()
    assert serve(one_route(app)).request(method, target, fields).verdict == (200, 1, None)
    [seen] = app.requests
    assert seen.start == f"{method} {target} HTTP/1.1".encode("latin-1")
    assert seen.fields[1:] == [(name.encode(), text.encode("latin-1")) for name, text in fields]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("method", "target", "fields"),
    [*UNUSUAL.values(), ("PUT", "/", [*H2C.items()]), ("GET", "/", [("Connection", "Host")])],
    ids=[*UNUSUAL, "h2c", "GET with a body"],
)
def test_a_request_within_the_body_of_an_unusual_one_stays_a_body(
    upstream, serve, method, target, fields, chunked
):
    app = upstream()
    client = serve(one_route(app)).connect()
    fields, body = ([*fields, *CHUNKED.items()], in_chunks(INNER)) if chunked else (fields, INNER)
    outer = request_bytes(method, target, fields, body)
    client.send(outer + outer[:-20])
    assert client.read_response().status == 200
    client.send(outer[-20:] + request_bytes("GET", "/last"))
    assert [client.read_response().status for _ in range(2)] == [200, 200]
    assert [(each.method, each.body) for each in app.requests] == [
        *[(method, INNER)] * 2,
        ("GET", b""),
    ]
    assert app.connections == 1


def test_routes_read_unusual_requests(upstream, serve):
    app = upstream(reply(503), reply())
    match = {"prefix": "/café", "headers": {"X-899": "899"}}
    running = serve(one_route(app, match=match, strip_prefix=True))
    many = UNUSUAL["many headers"][2]
    assert running.request("GET", "/caf\xc3\xa9/%20\xc3\xa9", many).verdict == (200, 2, None)
    assert running.request("GET", "/caf%C3\xa9/x", many).status == 200
    assert [each.target for each in app.requests] == ["/%20é", "/%20é", "/x"]
    assert running.request("GET", "/\xff", many).verdict == (404, 0, "no_route")
    until(lambda: running.events("request_failed"))


@pytest.mark.parametrize(
    ("headers", "body"), [(CHUNKED, in_chunks(b"up")), (H2C, b"up")], ids=["chunked", "h2c"]
)
def test_ten_requests_share_one_connection(upstream, serve, headers, body):
    app = upstream()
    client = serve(one_route(app)).connect()
    responses = [client.request("POST", "/", headers, body) for _ in range(10)]
    assert {(each.status, each.header("connection")) for each in responses} == {(200, None)}
    seen = {(each.body, each.header("upgrade"), each.connection) for each in app.requests}
    assert seen == {(b"up", None, 1)}


@pytest.mark.parametrize(
    "malformed", [b"GET /a b HTTP/1.1\r\n\r\n", request_bytes("PUT", "/", CHUNKED, b"zz\r\n")]
)
def test_a_sound_request_is_served_before_the_malformed_one_behind_it(upstream, serve, malformed):
    app = upstream()
    client = serve(one_route(app)).connect()
    client.send(request_bytes("POST", "/first", body=b"up") + malformed + INNER)
    assert [client.read_response().status for _ in range(2)] == [200, 400]
    assert client.is_closed()
    assert [each.target for each in app.requests] == ["/first"]


OK = b"HTTP/1.1 200 OK\r\n"
IN_CHUNKS = b"Transfer-Encoding: chunked\r\n\r\n" + in_chunks(b"ok")
WITH_LENGTH = b"Content-Length: 2\r\n\r\nok"
# The response, and the value of its header A when it is relayed.
REPAIRED = {
    "bare LF": (b"HTTP/1.1 200 OK\nA: b\nContent-Length: 2\n\nok", "b"),
    "one bare LF": (OK + b"A: b\n" + WITH_LENGTH, "b"),
    "bare LF before chunks": (
        b"HTTP/1.1 200 OK\nTransfer-Encoding: chunked\n\n" + in_chunks(b"ok"),
        None,
    ),
    "folded": (OK + b"A: b\r\n\t Content-Length: 9\r\n" + WITH_LENGTH, "b Content-Length: 9"),
    "blank before colon": (OK + b"A : b\r\n" + WITH_LENGTH, "b"),
    "one length twice": (OK + b"Content-Length: 2\r\n" + WITH_LENGTH, None),
    "a list of one length": (OK + b"Content-Length: 2, 2\r\n\r\nok", None),
    "length and chunks": (OK + b"Content-Length: 1\r\n" + IN_CHUNKS, None),
    "tab after chunked": (OK + IN_CHUNKS.replace(b"chunked", b"chunked\t"), None),
    "identity": (OK + b"Transfer-Encoding: identity\r\n" + WITH_LENGTH, None),
    "control byte": (OK + b"A: b=\x01c\r\n" + WITH_LENGTH, "b=\x01c"),
    "NUL and CR": (OK + b"A: b\0c\rD: e\r\n" + WITH_LENGTH, "b c D: e"),
}


@pytest.mark.parametrize("cut", [1000, 25], ids=["at once", "in two"])
@pytest.mark.parametrize(("wire", "value"), REPAIRED.values(), ids=REPAIRED)
def test_a_mended_response_is_relayed_and_its_connection_is_not_used_again(
    upstream, serve, wire, value, cut
):
    app = upstream(raw(wire[:cut], 0.01, wire[cut:]), reply(200, b"next"))
    client = serve(one_route(app)).connect()
    response = client.request()
    assert (response.verdict, response.body, response.whole) == ((200, 1, None), b"ok", True)
    assert response.header("a") == value
    assert bool(response.header("content-length")) != bool(response.header("transfer-encoding"))
    assert (client.request().body, app.connections) == (b"next", 2)


@pytest.mark.parametrize("wire", [each for each, _ in REPAIRED.values()], ids=REPAIRED)
def test_a_response_behind_a_mended_one_reaches_nobody(upstream, serve, wire):
    app = upstream(raw(wire + response_bytes(200, b"planted")), reply(200, b"next"))
    client = serve(one_route(app)).connect()
    assert [client.request().body for _ in range(2)] == [b"ok", b"next"]


def test_blanks_may_follow_the_size_of_a_responses_chunk(upstream, serve):
    app = upstream(raw(head("HTTP/1.1 200 OK", CHUNKED) + b"2   \r\nok\r\n0 \r\n\r\n"))
    response = serve(one_route(app)).request()
    assert (response.body, response.whole) == (b"ok", True)


@pytest.mark.parametrize(
    ("wire", "words"),
    [
        (b"RTSP/1.0 200 OK\r\n\r\n", "does not start with HTTP"),
        (b"Hello hunter2\r\n", "does not start with HTTP"),
        (b"HTTP/1.1 000 Zero\r\n\r\n", "below 100"),
        (OK + b"Content-Length: 3\r\n" + WITH_LENGTH, "not one number"),
        (OK + b"Content-Length: hunter2\r\n\r\n", "Content-Length"),
        (OK + b"Transfer-Encoding: gzip, chunked\r\n\r\n", "transfer coding"),
        (OK + b"Transfer-Encoding: chunked\r\n" + IN_CHUNKS, "transfer coding"),
        (OK + b"Transfer-Encoding: \r\n" + WITH_LENGTH, "malformed"),
        (b"HTTP/1.1 200 OK\r" + WITH_LENGTH, "bare CR"),
        (OK + b"A: hunter2\r" + WITH_LENGTH, "bare CR"),
        (OK + b"A: b\r" + IN_CHUNKS, "bare CR"),
        (OK + b"hunter2\r\n\r\n", "header"),
        (OK + b" Content-Length: 0\r\n\r\n", "space"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n" + chunk(b"a") + LAST_CHUNK, "chunk size"),
        (b"HTTP/1.1 200 OK\nTransfer-Encoding: chunked\n\n2\n\nk\n0\n\n", "chunk size"),
        (head("HTTP/1.1 101 Go", {"Connection": "Upgrade", "Upgrade": "tcp"}), "not offered"),
        (head("HTTP/1.1 200 OK", {"X-Long": "l" * 70_000}), "limits.header_size"),
    ],
    ids=lambda each: repr(each[:50]),
)
def test_a_response_beyond_mending_becomes_a_502_that_says_why(upstream, serve, wire, words):
    running = serve(one_route(upstream(hang(wire))))
    response = running.request()
    message = response.json()["error"]["message"]
    assert response.verdict == (502, 1, "not_transient")
    assert (words in message, "hunter2" in message, "certificate" in message) == (
        True,
        False,
        False,
    )
    assert running.count("attempts_total", result="invalid") == 1
