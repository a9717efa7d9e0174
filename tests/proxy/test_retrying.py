"""Retries as a client and an upstream see them, through the real process."""

import socket
import time
from collections import Counter
from email.utils import formatdate
from random import Random

import pytest

from tests.support.process import BEYOND_SHORT_TIMEOUT, SHORT_TIMEOUT, free_port, one_route, until
from tests.support.steps import download, noise
from tests.support.upstream import hang, hang_up, raw, reply, response_bytes
from tests.support.wire import chunk, head, request_bytes

SLOW_BACKOFF = {"retry": {"backoff": {"base": "30s", "jitter": 0}}}


def test_a_crash_with_700_gets_in_flight_fails_none_in_whatever_order_they_break(upstream, proxy):
    app = upstream(hang(), port=free_port())
    running = proxy(one_route(app))
    clients = [running.connect() for _ in range(700)]
    for client in clients:
        client.send(request_bytes())
    until(lambda: len(app.requests) == 700)
    app.script = [reply()]  # it is back at once, so no refused connection trips the breaker
    for each in Random(1).sample(sorted(app.open, key=app.open.get), k=700):
        each.shutdown(socket.SHUT_RDWR)
    assert Counter(client.read_response().status for client in clients) == {200: 700}


def test_a_transient_status_is_retried_until_it_succeeds(upstream, proxy):
    app = upstream(reply(503), reply(502), reply(200, b"at last"))
    response = proxy(one_route(app)).request()
    assert (response.verdict, response.body) == ((200, 3, None), b"at last")
    assert [each.header("x-retry-attempt") for each in app.requests] == [None, "2", "3"]


@pytest.mark.parametrize(("step", "status"), [(hang_up(), 502), (reply(503), 503), (hang(), 504)])
def test_a_post_that_was_read_is_never_repeated(upstream, proxy, step, status):
    app = upstream(step, reply())
    policy = {"timeouts": {"attempt": SHORT_TIMEOUT if status == 504 else "off"}}
    response = proxy(one_route(app, policy)).request("POST", body=b"pay")
    assert response.verdict == (status, 1, "not_idempotent")
    assert [each.body for each in app.requests] == [b"pay"]


def test_a_post_that_was_never_written_is_retried(upstream, proxy):
    port = free_port()
    running = proxy(one_route(f"http://127.0.0.1:{port}"))
    client = running.connect()
    client.send(request_bytes("POST", body=b"pay"))
    until(lambda: running.events("attempt_failed"))
    app = upstream(port=port)
    assert client.read_response().verdict == (200, 2, None)
    assert [each.body for each in app.requests] == [b"pay"]


def test_one_attempt_means_one_upstream_request(upstream, proxy):
    app = upstream(reply(), hang_up(), reply())
    running = proxy(one_route(app, {"retry": {"max_attempts": 1}}))
    running.request()
    assert running.request().verdict == (502, 1, "attempts_exhausted")
    assert len(app.requests) == 2


def test_a_get_that_dies_on_a_pooled_connection_goes_again_at_once_on_a_new_one(upstream, proxy):
    app = upstream(reply(), hang_up(), reply())
    running = proxy(one_route(app, SLOW_BACKOFF))
    running.request()
    assert running.request().verdict == (200, 2, None)
    assert [each.connection for each in app.requests] == [1, 1, 2]


def test_a_stray_response_on_an_idle_connection_reaches_nobody(upstream, proxy):
    app = upstream(raw(response_bytes(), 0.05, response_bytes(408)), reply(200, b"mine"))
    running = proxy(one_route(app))
    running.request()
    until(lambda: not app.open)
    response = running.request()
    assert (response.verdict, response.body) == ((200, 1, None), b"mine")


def test_giving_up_relays_the_last_real_response(upstream, proxy):
    app = upstream(*(reply(503, b'{"try": %d}' % n, {"X-Try": n}) for n in range(1, 5)))
    response = proxy(one_route(app)).request()
    assert response.verdict == (503, 4, "attempts_exhausted")
    assert (response.header("x-try"), response.json()) == ("4", {"try": 4})


def test_a_real_response_outlives_later_attempts_that_got_none(upstream, proxy):
    app = upstream(reply(503, b"busy"), hang_up())
    response = proxy(one_route(app)).request()
    assert (response.verdict, response.body) == ((503, 4, "attempts_exhausted"), b"busy")


def test_an_earlier_refusal_is_not_relayed_once_the_post_may_have_run(upstream, proxy):
    app = upstream(reply(429), hang_up(), reply())
    rule = {"when": {"statuses": 429}, "safe_to_repeat": True}
    response = proxy(one_route(app, {"retry": {"rules": [rule]}})).request("POST", body=b"pay")
    assert response.verdict == (502, 2, "not_idempotent")
    assert [each.body for each in app.requests] == [b"pay", b"pay"]


@pytest.mark.parametrize(
    ("method", "header"),
    [("PUT", "If-Match"), ("DELETE", "If-None-Match"), ("PUT", "If-Unmodified-Since")],
)
def test_a_conditional_write_is_not_repeated(upstream, proxy, method, header):
    app = upstream(hang_up(), reply())
    response = proxy(one_route(app)).request(method, headers={header: '"1"'}, body=b"x")
    assert response.verdict == (502, 1, "not_idempotent")
    assert len(app.requests) == 1


@pytest.mark.parametrize(
    ("mode", "headers", "attempts"),
    [
        ("off", {"Idempotency-Key": "k"}, 1),
        ("honor", {}, 1),
        ("honor", {"Idempotency-Key": ""}, 1),
        ("honor", {"Idempotency-Key": "k", "Connection": "idempotency-key"}, 1),
        ("honor", {"Idempotency-Key": "k"}, 2),
        ("generate", {"Idempotency-Key": "k"}, 2),
    ],
)
def test_only_a_key_that_the_upstream_sees_makes_a_post_repeatable(
    upstream, proxy, mode, headers, attempts
):
    app = upstream(reply(503), reply())
    proxy(one_route(app, {"retry": {"idempotency_key": mode}})).request("POST", "/", headers, b"x")
    assert len(app.requests) == attempts
    assert [each.header("idempotency-key") for each in app.requests[1:]] == ["k"] * (attempts - 1)


def test_a_generated_key_is_the_same_on_each_attempt_and_new_for_each_request(upstream, proxy):
    app = upstream(reply(503), reply())
    running = proxy(one_route(app, {"retry": {"idempotency_key": "generate"}}))
    running.request("POST", body=b"x")
    running.request("POST", body=b"x")
    first, retry, second = (each.header("idempotency-key") for each in app.requests)
    assert first == retry != second
    assert len(first) == len(second) == 36


@pytest.mark.parametrize(
    ("header", "value", "least"),
    [("Retry-After", "1", 1), ("Retry-After", "0.5", 0.5), ("Retry-After-Ms", "300", 0.3)],
)
def test_a_retry_after_sets_the_least_wait(upstream, proxy, header, value, least):
    app = upstream(reply(429, headers={header: value}), reply())
    assert proxy(one_route(app)).request().verdict == (200, 2, None)
    assert app.requests[1].at - app.requests[0].at >= least


def test_a_date_sets_the_least_wait(upstream, proxy):
    app = upstream()
    running = proxy(one_route(app))
    moment = int(time.time()) + 2
    app.script = [reply(503, headers={"Retry-After": formatdate(moment, usegmt=True)}), reply()]
    assert running.request().verdict == (200, 2, None)
    assert time.time() >= moment


def test_a_junk_retry_after_means_the_normal_backoff(upstream, proxy):
    junk = ["Sun, 06 Nov 1994 08:49:37 GMT", "-3", "soon", "", "1e9", "inf"]
    app = upstream(*(reply(503, headers={"Retry-After": value}) for value in junk), reply())
    backoff = {"kind": "constant", "base": "7ms", "jitter": 0}
    running = proxy(one_route(app, {"retry": {"max_attempts": 7, "backoff": backoff}}))
    assert running.request().verdict == (200, 7, None)
    until(lambda: len(running.events("attempt_failed")) == 6)
    assert {line["delay_ms"] for line in running.events("attempt_failed")} == {7}


def test_a_retry_after_beyond_the_deadline_relays_that_response_at_once(upstream, proxy):
    app = upstream(reply(429, b"later", {"Retry-After": 3600}), reply())
    response = proxy(one_route(app, {"timeouts": {"total": "5m"}})).request()
    assert response.verdict == (429, 1, "retry_after")
    assert (response.header("retry-after"), response.body) == ("3600", b"later")


def test_attempts_differ_only_in_their_number_and_deadline(upstream, proxy):
    app = upstream(reply(503), reply(503), reply())
    headers = {"X-Forwarded-For": "203.0.113.7", "X-Request-Timeout-Ms": 9000}
    proxy(one_route(app, forwarded_headers="append")).request(headers=headers)
    varying = (b"X-Retry-Attempt", b"X-Request-Timeout-Ms")
    first, second, third = (
        [field for field in each.fields if field[0] not in varying] for each in app.requests
    )
    assert first == second == third
    assert app.requests[2].header("x-forwarded-for") == "203.0.113.7, 127.0.0.1"
    left = [int(each.header("x-request-timeout-ms")) for each in app.requests]
    assert 9000 >= left[0] > left[1] > left[2]


@pytest.mark.parametrize("framing", [{"Transfer-Encoding": "chunked"}, {"Content-Length": 100}])
def test_a_fault_whose_body_never_ends_neither_delays_the_retry_nor_leaks(upstream, proxy, framing):
    app = upstream(hang(head("HTTP/1.1 503 Busy", framing), chunk(b"and so on")), reply())
    assert proxy(one_route(app)).request().verdict == (200, 2, None)
    until(lambda: len(app.open) == 1)


def test_the_attempt_timeout_ends_with_the_head(upstream, proxy):
    start = head("HTTP/1.1 200 OK", {"Content-Length": 4})
    app = upstream(raw(start, BEYOND_SHORT_TIMEOUT, b"sl", 0.05, b"ow"))
    timeouts = {"attempt": SHORT_TIMEOUT, "total": SHORT_TIMEOUT}
    response = proxy(one_route(app, {"timeouts": timeouts})).request()
    assert (response.verdict, response.body) == ((200, 1, None), b"slow")


@pytest.mark.parametrize("moment", ["uploading", "waiting", "backoff"])
def test_a_client_that_leaves_causes_no_further_attempt(upstream, proxy, moment):
    app = upstream(reply(503) if moment == "backoff" else hang(), reply())
    running = proxy(one_route(app, SLOW_BACKOFF))
    client = running.connect()
    client.send(
        request_bytes("PUT", "/", {"Content-Length": 9 if moment == "uploading" else 1}, b"x")
    )
    until(lambda: app.requests)
    until(lambda: running.metric("requests_waiting") == (moment == "backoff"))
    if moment == "waiting":
        time.sleep(0.3)  # any sooner, and it might only have shut its sending half
    client.close()
    until(lambda: running.metric("final_failures_total", reason="client_left"))
    gauges = ("requests_in_flight", "requests_waiting", "replay_bytes")
    assert [running.metric(name) for name in gauges] == [0, 0, 0]
    assert (running.metric("requests_total", code="499"), running.metric("budget_tokens")) == (
        1,
        100,
    )
    until(lambda: len(app.open) == (moment == "backoff"))
    assert len(app.requests) == 1


@pytest.mark.parametrize(
    ("step", "status", "reason", "error"),
    [
        (hang_up(), 502, "attempts_exhausted", "connection_terminated"),
        (hang(), 504, "attempts_exhausted", "http_response_timeout"),
        (raw(b"SSH-2.0-OpenSSH\r\n"), 502, "not_transient", "http_protocol_error"),
    ],
)
def test_our_own_error_gives_the_reason_and_no_address(
    upstream, proxy, step, status, reason, error
):
    app = upstream(step)
    timeouts = {"attempt": SHORT_TIMEOUT if status == 504 else "off"}
    response = proxy(one_route(app, {"timeouts": timeouts, "retry": {"max_attempts": 2}})).request()
    assert (response.status, response.header("x-retry-stopped")) == (status, reason)
    assert response.header("content-type") == "application/json"
    assert response.header("proxy-status") == f"retry-proxy; error={error}"
    assert response.json()["error"]["type"] == reason
    assert b"127.0.0.1" not in response.body


@pytest.mark.parametrize(("total", "asked"), [("1h", 200), ("200ms", 3_600_000)])
def test_the_clients_deadline_shortens_total_but_never_lengthens_it(upstream, proxy, total, asked):
    running = proxy(one_route(upstream(hang()), {"timeouts": {"total": total}}))
    response = running.request(headers={"X-Request-Timeout-Ms": asked})
    assert response.verdict == (504, 1, "deadline")


def test_the_upstream_is_told_the_shorter_of_the_clients_deadline_and_total(upstream, proxy):
    app = upstream()
    running = proxy(one_route(app, {"timeouts": {"total": "1m"}}))
    for asked in (20_000, 3_600_000):
        running.request(headers={"X-Request-Timeout-Ms": asked})
    short, long = (int(each.header("x-request-timeout-ms")) for each in app.requests)
    assert 0 < short <= 20_000 < long <= 60_000


def test_three_proxies_in_a_chain_make_four_attempts(upstream, proxy):
    app = upstream(reply(503))
    outermost = proxy(one_route(proxy(one_route(proxy(one_route(app))))))
    response = outermost.request()
    assert response.verdict == (503, 1, "told_not_to")
    assert response.header("x-should-retry") == "false"
    assert len(app.requests) == 4


def test_our_headers_replace_the_upstreams(upstream, proxy):
    theirs = {"X-Retry-Attempts": 9, "x-retry-fallback": "static", "x-should-retry": "true"}
    response = proxy(one_route(upstream(reply(503, headers=theirs)))).request()
    assert response.verdict == (503, 4, "attempts_exhausted")
    assert (response.header("x-retry-fallback"), response.header("x-should-retry")) == (
        None,
        "false",
    )


def test_a_put_that_the_route_makes_conditional_is_not_repeated(upstream, proxy):
    app = upstream(hang_up(), reply(412))
    running = proxy(one_route(app, request_headers={"set": {"If-None-Match": "*"}}))
    assert running.request("PUT", body=b"x").verdict == (502, 1, "not_idempotent")


@pytest.mark.parametrize(("signed", "resumed"), [("host", True), ("host;range", False)])
def test_a_cut_download_is_resumed_only_if_its_range_is_not_signed(
    upstream, serve, signed, resumed
):
    content, tag = noise(300_000), {"ETag": '"1"'}
    app = upstream(download(content, tag, stop_after=100_000), download(content, tag))
    headers = {"Range": "bytes=10-", "Authorization": f"AWS4-HMAC-SHA256 SignedHeaders={signed}"}
    response = serve(one_route(app)).request(headers=headers)
    assert (response.whole, len(app.requests)) == (resumed, 1 + resumed)
