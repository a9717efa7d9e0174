"""The parts of an exchange beside heads and bodies: trailers, interim responses, half-closes."""

import socket
import threading

import pytest

from tests.support.process import SHORT_TIMEOUT, one_route, until
from tests.support.steps import CHUNKED, early, noise
from tests.support.upstream import hang, raw, reply, response_bytes
from tests.support.wire import chunk, head, request_bytes

HINTS = head("HTTP/1.1 103 Early Hints", {"Link": "</a.css>; rel=preload"})
CONTINUE = head("HTTP/1.1 100 Continue")
EXPECTING = request_bytes("PUT", "/", {"Expect": "100-continue", "Content-Length": 2})


@pytest.mark.parametrize("size", [0, 2, 2_000_000])
def test_a_requests_trailers_reach_every_attempt_and_no_other_request(upstream, serve, size):
    app, body = upstream(reply(503), reply()), noise(size)
    client = serve(one_route(app)).connect()
    headers = CHUNKED | {"Trailer": "Sum", "TE": "trailers, gzip", "Connection": "TE"}
    client.send(
        request_bytes("PUT", "/", headers, chunk(body) * bool(size) + b"0\r\nSum: 1\r\n\r\n")
    )
    client.send(request_bytes())
    assert [client.read_response().verdict for _ in range(2)] == [(200, 2, None), (200, 1, None)]
    *attempts, following = app.requests
    for each in attempts:
        assert (each.body == body, each.trailers) == (True, [(b"Sum", b"1")])
        assert (each.header("trailer"), each.header("te")) == ("Sum", "trailers")
    assert following.fields == [(b"Host", b"proxy.test")]


def test_what_could_not_pass_as_a_header_does_not_pass_as_a_trailer(upstream, serve):
    app = upstream()
    running = serve(one_route(app, request_headers={"set": {"X-User": "guest"}}))
    trailers = b"Host: b\r\nX-User: admin\r\nX-Forwarded-For: 1\r\nX-Hop: 1\r\nSum: 1\r\n"
    running.request("PUT", "/", CHUNKED | {"Connection": "X-Hop"}, b"0\r\n%b\r\n" % trailers)
    assert app.requests[0].trailers == [(b"Sum", b"1")]


@pytest.mark.parametrize("pause", [None, 0.02], ids=["at once", "later"])
def test_a_responses_trailers_are_relayed_after_a_retry(upstream, serve, pause):
    start = head("HTTP/1.1 200 OK", CHUNKED | {"Trailer": "Grpc-Status"}) + chunk(b"body")
    end = b"0\r\nGrpc-Status: 0\r\nX-Retry-Stopped: no\r\nKeep-Alive: 1\r\n\r\n"
    app = upstream(reply(503), raw(start, pause, end) if pause else raw(start + end), reply())
    client = serve(one_route(app)).connect()
    response = client.request()
    assert (response.verdict, response.body, response.whole) == ((200, 2, None), b"body", True)
    assert (response.header("trailer"), response.trailers) == (
        "Grpc-Status",
        [(b"Grpc-Status", b"0")],
    )
    assert client.request().header("grpc-status") is None
    _, retry, following = app.requests
    assert following.connection == retry.connection


def test_interim_responses_are_relayed_at_once_and_the_request_is_still_retried(upstream, serve):
    heard = threading.Event()

    def hint_and_fail(peer, _):
        peer.send(CONTINUE + head("HTTP/1.1 102 Processing") + HINTS)
        heard.wait(30)

    app = upstream(hint_and_fail, reply())
    client = serve(one_route(app, match={"prefix": "/app"}, strip_prefix=True)).connect()
    assert client.request("GET", "/app").start == b"HTTP/1.1 102 Processing"
    assert client.read_response().fields == [(b"Link", b"</app/a.css>; rel=preload")]
    heard.set()
    response = client.read_response()
    assert (response.verdict, response.header("link")) == ((200, 2, None), None)


def test_an_http10_client_gets_neither_interim_responses_nor_trailers(upstream, serve):
    final = head("HTTP/1.1 200 OK", CHUNKED) + chunk(b"body") + b"0\r\nSum: 1\r\n\r\n"
    client = serve(one_route(upstream(raw(HINTS + final)))).connect()
    client.send(head("GET / HTTP/1.0"))
    response = client.read_response()
    assert (response.status, response.body, response.whole) == (200, b"body", True)


def test_a_forwarded_expect_is_refused_before_the_body(upstream, serve):
    app = upstream(early(response_bytes(401)))
    client = serve(one_route(app, expect="forward")).connect()
    client.send(EXPECTING)
    assert client.read_response().verdict == (401, 1, None)
    assert app.requests[0].header("expect") == "100-continue"


def test_a_forwarded_expect_gets_one_100_from_the_first_attempt_that_sends_one(upstream, serve):
    def accept(status):
        return lambda peer, request: peer.send(CONTINUE) or reply(status)(peer, request)

    app = upstream(early(response_bytes(503)), accept(503), accept(200))
    client = serve(one_route(app, expect="forward")).connect()
    client.send(EXPECTING)
    assert (client.read_response().status, len(app.requests)) == (100, 2)
    client.send(b"up")
    assert client.read_response().verdict == (200, 3, None)
    assert [each.body for each in app.requests] == [b"", b"up", b"up"]


def test_a_client_need_not_wait_for_an_upstream_that_ignores_expect(upstream, serve):
    app = upstream()
    client = serve(one_route(app, expect="forward")).connect()
    client.send(EXPECTING)
    until(lambda: app.requests)
    client.send(b"up")
    assert (client.read_response().status, app.requests[0].body) == (200, b"up")


def test_silence_after_a_forwarded_expect_is_the_upstreams(upstream, serve):
    policy = {"timeouts": {"total": SHORT_TIMEOUT, "idle": "500ms"}}
    client = serve(one_route(upstream(hang()), policy, expect="forward")).connect()
    client.send(EXPECTING)
    assert client.read_response().verdict == (504, 1, "deadline")


def test_with_half_close_wait_all_whole_requests_are_served(upstream, serve):
    app, body = upstream(reply(503), reply(after=0.05)), noise(100_000)
    client = serve(one_route(app, half_close="wait")).connect()
    client.send(request_bytes("PUT", body=body) + request_bytes())
    client.socket.shutdown(socket.SHUT_WR)
    assert [client.read_response().verdict for _ in range(2)] == [(200, 2, None), (200, 1, None)]
    assert client.is_closed()
    assert [each.body for each in app.requests] == [body, body, b""]


def test_with_half_close_wait_half_a_request_is_still_a_client_that_left(upstream, serve):
    app = upstream()
    running = serve(one_route(app, half_close="wait"))
    client = running.connect()
    client.send(request_bytes("PUT", "/", {"Content-Length": 9}, b"half"))
    client.socket.shutdown(socket.SHUT_WR)
    assert (client.is_closed(), running.failed("client_left")) == (True, 1)
    assert not any(each.whole for each in app.requests)


@pytest.mark.parametrize(
    ("method", "sent", "seen"),
    [("OPTIONS", "1", "0"), ("TRACE", "10", "9"), ("OPTIONS", "x", "x"), ("PUT", "0", "0")],
)
def test_max_forwards_counts_down_on_options_and_trace_alone(upstream, serve, method, sent, seen):
    app = upstream()
    serve(one_route(app)).request(method, "/", {"Max-Forwards": sent})
    assert app.requests[0].header("max-forwards") == seen


def test_the_proxy_itself_answers_at_max_forwards_zero(upstream, serve):
    app = upstream()
    running = serve(one_route(app))
    client, headers = running.connect(), {"Max-Forwards": 0, "Cookie": "hunter2"}
    options, trace = (client.request(method, "/", headers) for method in ("OPTIONS", "TRACE"))
    assert (options.verdict, "GET" in options.header("allow")) == ((200, 0, None), True)
    assert (trace.verdict, b"hunter2" in trace.body) == ((405, 0, "bad_request"), False)
    assert (running.count("successes_total"), running.failed("bad_request")) == (1, 1)
    assert app.connections == 0


def test_a_body_below_min_body_rate_gets_408(upstream, proxy):
    shorter = "from retry_proxy.http import messages; messages.WINDOW = 0.2"
    running = proxy(
        one_route(upstream()) | {"limits": {"min_body_rate": "1KiB/s"}}, prelude=shorter
    )
    response = running.request("PUT", "/", {"Content-Length": 1000}, b"some")
    assert (response.status, response.header("x-retry-stopped")) == (408, "client_timeout")
    assert "min_body_rate" in response.json()["error"]["message"]
