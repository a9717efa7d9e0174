"""What must hold with no key set, for clients and upstreams of either version of HTTP."""

import contextlib
import socket
import threading
import time
from pathlib import Path

import pytest

from tests.support import upstream as http1
from tests.support.process import free_port, one_route, until
from tests.support.steps import CHUNKED, LAST_CHUNK
from tests.support.wire import chunk, head, request_bytes

# The defaults are minutes. These lines shorten them in the process under test.
SHORT_AUTO = """
from retry_proxy.config import compiled
compiled.AUTO_TOTAL = compiled.AUTO_IDLE = 0.5
"""


@pytest.mark.parametrize(
    ("method", "route", "policy", "status"),
    [
        *((method, {}, {}, 502) for method in ("POST", "PUT", "DELETE", "PATCH")),
        *((method, {}, {}, 200) for method in ("GET", "OPTIONS")),
        ("POST", {"match": {"methods": "POST"}}, {}, 200),
        ("POST", {}, {"safe_when": {"json": "op == 'read'"}}, 200),
        ("POST", {"fallback": {"status": 500}}, {}, 500),
    ],
)
def test_a_static_200_answers_no_write(http, serve, method, route, policy, status):
    policy = {"retry": {"max_attempts": 1, **policy}, "breaker": "off"}
    dead = f"http://127.0.0.1:{free_port()}"
    running = serve(http.file(dead, policy, **{"fallback": {"body": "fine"}} | route))
    assert http.request(running, method, body=b'{"op": "read"}').status == status


@pytest.mark.parametrize(
    ("status", "headers", "runs"),
    [(503, {}, 1), (408, {}, 1), (503, {"retry-after": "0"}, 2), (429, {}, 2), (529, {}, 2)],
)
def test_llm_repeats_a_post_only_after_a_refusal(http, serve, status, headers, runs):
    app = http.start(http.reply(status, headers=headers), http.reply())
    running = serve(http.file(app, {"extends": "llm", "retry": {"backoff": {"base": "1ms"}}}))
    assert http.request(running, "POST", body=b"{}").status == (200 if runs == 2 else status)
    assert len(app.requests) == runs


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
@pytest.mark.parametrize("conflict", [409, 412])
def test_a_write_that_may_conflict_with_itself_gets_its_earlier_failure(
    http, serve, method, conflict
):
    lost = http.start(http.lose_response, http.reply(conflict))
    assert http.request(serve(http.file(lost)), method).verdict == (502, 2, "not_idempotent")
    gateway = http.start(http.reply(504), http.reply(conflict))
    assert http.request(serve(http.file(gateway)), method).verdict == (504, 2, "not_idempotent")
    refused = http.start(http.reply(429), http.reply(conflict))
    assert http.request(serve(http.file(refused)), method).verdict == (conflict, 2, None)


@pytest.mark.parametrize("fallback", ["off", {"status": 503, "headers": {"Retry-After": "5"}}])
def test_no_refusal_reaches_a_client_whose_post_may_have_run(http, serve, fallback):
    app = http.start(http.lose_response, http.reply(429))
    policy = {"retry": {"idempotency_key": "generate", "max_attempts": 2}}
    response = http.request(serve(http.file(app, policy, fallback=fallback)), "POST", body=b"")
    assert (response.status, response.header("retry-after")) == (502, None)


@pytest.mark.parametrize(("method", "status"), [("POST", 502), ("GET", 503)])
def test_a_shutdown_invites_no_second_run(http, proxy, method, status):
    app = http.start(http.hang)
    running = proxy(http.file(app), "--shutdown-timeout", "100ms")
    stopping = threading.Thread(
        target=lambda: until(lambda: app.requests) and running.process.terminate()
    )
    stopping.start()
    response = http.request(running, method)
    stopping.join()
    assert response.verdict == (status, 1, "shutdown")
    assert (response.header("retry-after") is None) == (method == "POST")
    assert running.process.wait(30) == 0


@pytest.mark.parametrize(("asked", "made"), [("0", 1), ("1", 1), ("2", 2), ("9", 4), ("x", 4)])
def test_a_client_can_lower_the_attempts_but_not_raise_them(http, serve, asked, made):
    running = serve(http.file(http.start(http.reply(503))))
    response = http.request(running, headers={"x-retry-max-attempts": asked})
    assert response.verdict == (503, made, "attempts_exhausted")


@pytest.mark.parametrize("target", ["//pay/1", "/%2Fpay/1", "///pay//1"])
def test_repeated_slashes_do_not_lead_past_a_route(http, serve, target):
    app = http.start(http.reply(503))
    file = http.file(app, {"retry": {"methods": "POST"}})
    pay = {"name": "pay", "match": {"prefix": "/pay"}, "upstream": "app", "policy": "none"}
    file["routes"].insert(0, pay)
    http.request(serve(file), "POST", target, body=b"")
    pay["strip_prefix"] = True
    http.request(serve(file), "POST", target, body=b"")
    sent = [each.header(":path") if http.is_http2 else each.target for each in app.requests]
    assert sent == [target, target.partition("pay")[2]]


@pytest.mark.parametrize("scheme", ["NTLM", "Negotiate", "negotiate"])
def test_a_connection_that_has_been_logged_in_serves_nobody_else(http, serve, scheme):
    app = http.start(http.reply())
    running = serve(http.file(app))
    for headers in ({}, {"authorization": f"{scheme} TlRMTVNTUAADAAAA"}, {}, {}):
        assert http.request(running, headers=headers).status == 200
    assert [each.connection for each in app.requests] == [1, 1, 2, 2]


def test_a_call_and_a_stream_outlast_auto_but_a_stalled_download_does_not(upstream, proxy):
    stream = head("HTTP/1.1 200 OK", CHUNKED), 1.0, chunk(b"late"), LAST_CHUNK
    download = head("HTTP/1.1 200 OK", {"Content-Length": 100_000})
    app = upstream(http1.reply(after=1.0), http1.raw(*stream), http1.hang(download))
    running = proxy(one_route(app), prelude=SHORT_AUTO)
    assert [running.request().body for _ in range(2)] == [b"ok", b"late"]
    assert not running.request().whole


def test_a_subscription_may_be_quiet_both_ways_before_its_first_message(upstream2, proxy, connect):
    def publish(server, request):
        time.sleep(1.0)
        server.send_head(request.number, [(":status", "200"), ("content-type", "application/grpc")])
        time.sleep(1.0)
        server.send_rest(request.number, bytes(5), {"grpc-status": "0"})

    client = connect(proxy(one_route(upstream2(publish)), prelude=SHORT_AUTO))
    call = client.begin("POST", "/feed.Feed/Watch", {"content-type": "application/grpc"})
    assert client.finish(call).body == bytes(5)


@pytest.mark.parametrize(
    "flags", [(), ("--max-connections", "64")], ids=["in_flight", "descriptors"]
)
def test_a_route_that_hangs_for_ever_neither_grows_nor_shuts_out_the_others(upstream, proxy, flags):
    hung, well = upstream(http1.hang()), upstream()
    file = one_route(hung, "none", match={"prefix": "/hung"})
    file["routes"].append({"name": "well", "upstream": well.url})
    running = proxy(
        file | {"limits": {"in_flight": 1000 if flags else 20}}, *flags, prelude=SHORT_AUTO
    )
    for _ in range(3):
        for _ in range(25):
            with contextlib.suppress(OSError):
                running.connect().send(request_bytes("GET", "/hung", {"Connection": "close"}))
        time.sleep(0.6)
        assert until(lambda: running.request().status == 200, timeout=5)
        assert len(hung.open) <= 32
    assert running.metric("attempts_total", route="app", result="timeout") >= 15


def test_an_upload_that_moves_outlasts_a_written_total(upstream, serve):
    def read_slowly(server, request):
        left = len(body)
        while left:
            time.sleep(0.02)
            left -= len(server.file.read(min(left, 64 * 1024)))
        server.send(http1.response_bytes())

    body = bytes(8_000_000)
    running = serve(one_route(upstream(read_slowly), {"timeouts": {"total": "1500ms"}}))
    assert running.request("POST", body=body).verdict == (200, 1, None)


def test_a_client_that_shuts_its_half_at_once_gets_one_attempt(upstream, serve):
    app = upstream(http1.reply(after=0.1), http1.reply(503, after=0.1))
    running = serve(one_route(app))
    for method, verdict in [("POST", (200, 1, None)), ("PUT", (503, 1, "attempts_exhausted"))]:
        client = running.connect()
        client.send(request_bytes(method, body=b"order"))
        client.socket.shutdown(socket.SHUT_WR)
        assert (client.read_response().verdict, client.is_closed()) == (verdict, True)
    assert [each.body for each in app.requests] == [b"order"] * 2


@pytest.mark.parametrize(("after", "keys"), [(0.4, {}), (0, {"half_close": "leave"})])
def test_one_that_shuts_it_later_has_left(upstream, serve, after, keys):
    running = serve(one_route(upstream(http1.hang()), **keys))
    client = running.connect()
    client.send(request_bytes())
    time.sleep(after)
    client.socket.shutdown(socket.SHUT_WR)
    assert (client.is_closed(), running.failed("client_left")) == (True, 1)


def test_one_that_may_have_left_is_never_held(upstream, serve):
    app = upstream()
    file = one_route("app") | {"upstreams": {"app": {"urls": app.url, "throttle": {"rate": "2/m"}}}}
    running = serve(file)
    running.request()
    client = running.connect()
    client.send(request_bytes("POST", body=b"order"))
    client.socket.shutdown(socket.SHUT_WR)
    assert (client.is_closed(), running.failed("client_left"), len(app.requests)) == (True, 1, 1)


def test_the_kernel_watches_both_peers(upstream, serve):
    app = upstream()
    running = serve(one_route(app))
    assert running.connect().request().status == 200
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ours = [
        r
        for r in rows
        if r[1].endswith(f":{running.port:04X}") or r[2].endswith(f":{app.port:04X}")
    ]
    established = [row[5].split(":") for row in ours if row[3] == "01"]
    assert len(established) >= 2
    assert all(timer in ("01", "02") and int(ticks, 16) <= 3000 for timer, ticks in established)
