"""Rules that read bodies, as a client and an upstream see them."""

import gzip
import json
import threading
import zlib

import pytest

from tests.support.process import SHORT_TIMEOUT, one_route, until
from tests.support.steps import CHUNKED, LAST_CHUNK, in_chunks
from tests.support.upstream import hang, hang_up, raw, reply
from tests.support.wire import chunk, head, request_bytes

QUICK = {"base": "1ms"}
BUSY = b'{"error": {"code": "busy", "detail": "kept-from-logs"}}'
FINE = b'{"data": 1}'
WHEN_BUSY = {"statuses": [200], "json": "error.code=='busy'"}
JSON = {"Content-Type": "application/json"}
EVENTS = head("HTTP/1.1 200 OK", CHUNKED | {"Content-Type": "text/event-stream"})
QUERY, MUTATION = b'{"query": "{ a }"}', b'{"query": "mutation { a }"}'


def policy(*rules, timeouts=None, **retry):
    rules = list(rules) or [{"when": WHEN_BUSY}]
    return {"retry": {"backoff": QUICK, "rules": rules, **retry}, "timeouts": timeouts}


def chunked(body, headers=None):
    start = head("HTTP/1.1 200 OK", CHUNKED | (headers or {}))
    return raw(start, 0.01, in_chunks(body, size=max(7, len(body) // 5)))


@pytest.mark.parametrize(
    "busy",
    [
        reply(200, BUSY),
        chunked(BUSY),
        raw(head("HTTP/1.1 200 OK", {"Content-Length": len(BUSY)}), BUSY[:5], 0.01, BUSY[5:]),
        raw(head("HTTP/1.1 200 OK"), BUSY, keep=False),
        reply(200, gzip.compress(BUSY), {"Content-Encoding": "gzip"}),
        hang(EVENTS, chunk(b": ping\n\n"), 0.01, chunk(b"event: error\ndata: %b\n\n" % BUSY)),
    ],
    ids=["at once", "chunks", "in two", "until close", "gzip", "first event"],
)
def test_a_200_that_a_rule_matches_is_retried_however_it_arrives(upstream, serve, busy):
    app = upstream(busy, reply(200, FINE))
    response = serve(one_route(app, policy())).request()
    assert (response.verdict, response.body) == ((200, 2, None), FINE)


def test_when_retries_run_out_the_client_gets_the_200_and_it_counts_as_a_failure(upstream, serve):
    packed = gzip.compress(BUSY)
    running = serve(one_route(upstream(chunked(packed, {"Content-Encoding": "gzip"})), policy()))
    response = running.request()
    assert response.verdict == (200, 4, "attempts_exhausted")
    assert (response.body, response.whole) == (packed, True)
    assert running.failed("attempts_exhausted") == 1
    until(lambda: len(running.events("attempt_failed")) == 3)
    assert (
        "kept-from-logs" not in json.dumps(running.logs) + running.admin("/metrics").body.decode()
    )


def test_such_a_200_spends_the_budget_and_does_not_trip_the_breaker(upstream, serve):
    guarded = {"budget": {"ratio": 0, "floor": "2/1h", "window": "1h"}, "breaker": {"failures": 1}}
    running = serve(one_route(upstream(reply(200, BUSY)), policy() | guarded))
    assert [running.request().verdict for _ in range(2)] == [(200, 3, "budget"), (200, 1, "budget")]


def test_a_body_rule_does_not_make_a_post_repeatable_unless_it_says_so(upstream, serve):
    app = upstream(reply(200, BUSY), reply(200, BUSY), reply(200, FINE))
    response = serve(one_route(app, policy())).request("POST", body=b"pay")
    assert (response.verdict, response.body) == ((200, 1, "not_idempotent"), BUSY)
    vouched = policy({"when": WHEN_BUSY, "safe_to_repeat": True})
    assert serve(one_route(app, vouched)).request("POST", body=b"pay").verdict == (200, 2, None)
    assert [each.body for each in app.requests] == [b"pay"] * 3


def test_a_rule_cancels_by_the_body_and_leaves_other_bodies_to_the_status(upstream, serve):
    spent = {"when": {"statuses": [429], "body": ["billing", "quota"]}, "action": "cancel"}
    app = upstream(reply(429, b"slow down"), reply(429, b"no quota"), reply())
    response = serve(one_route(app, policy(spent))).request()
    assert (response.verdict, response.body) == ((429, 2, "not_transient"), b"no quota")


def test_nothing_after_the_first_event_is_read_or_waited_for(upstream, serve):
    first, later, got_first = b"data: %b\n\n" % FINE, b"data: %b\n\n" % BUSY, threading.Event()

    def stream(peer, _):
        peer.send(EVENTS + chunk(first))
        got_first.wait(30)
        peer.send(chunk(later) + LAST_CHUNK)

    client = serve(one_route(upstream(stream), policy())).connect()
    client.send(request_bytes())
    response = client.read_head()
    assert client.file.read(len(chunk(first))) == chunk(first)
    got_first.set()
    assert (response.verdict, client.read_body(response).body) == ((200, 1, None), later)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (BUSY + b" " * 300_000, {}),
        (BUSY[:-1] + b', "x": ' + b"[" * 200_000, {}),  # how deep a parser gets depends on Python
        (BUSY[:-1], {}),
        (zlib.compress(BUSY + b" " * 20_000_000), {"Content-Encoding": "deflate"}),
        (BUSY, {"Content-Encoding": "br"}),
    ],
    ids=["huge", "deep", "malformed", "bomb", "not compressed"],
)
def test_a_body_that_cannot_be_read_matches_nothing_and_passes_unchanged(
    upstream, serve, body, headers
):
    running = serve(
        one_route(upstream(chunked(body, headers), reply(200, body, headers)), policy())
    )
    for _ in range(2):
        response = running.request()
        assert (response.verdict, response.body, response.whole) == ((200, 1, None), body, True)


def test_a_head_that_no_body_rule_matches_is_not_held_back(upstream, serve):
    rule = {"when": WHEN_BUSY | {"headers": {"Content-Type": {"regex": "json"}}}}
    client = serve(one_route(upstream(hang(EVENTS)), policy(rule))).connect()
    client.send(request_bytes())
    assert client.read_head().verdict == (200, 1, None)


def test_a_stream_that_is_cut_or_silent_before_its_first_event_is_retried(upstream, serve):
    app = upstream(raw(EVENTS, chunk(b"data: {"), keep=False), hang(EVENTS), reply(200, FINE))
    response = serve(one_route(app, policy(timeouts={"attempt": SHORT_TIMEOUT}))).request()
    assert (response.verdict, response.body) == ((200, 3, None), FINE)


def test_a_silent_stream_is_relayed_when_nothing_can_take_over(upstream, serve):
    app = upstream(hang(EVENTS))
    client = serve(one_route(app, policy(timeouts={"attempt": SHORT_TIMEOUT}))).connect()
    client.send(request_bytes("POST", body=b"pay"))
    assert client.read_head().verdict == (200, 1, None)
    client.close()
    until(lambda: not app.open)


def test_the_wait_is_read_from_the_body(upstream, serve):
    rule = {"when": {"statuses": [429]}, "wait_json": {"path": "parameters.retry_after"}}
    waits = [reply(429, b'{"parameters": {"retry_after": %b}}' % n) for n in (b"0.2", b'"5m"')]
    app = upstream(*waits)
    assert serve(one_route(app, policy(rule))).request().verdict == (429, 2, "retry_after")
    assert app.requests[1].at - app.requests[0].at >= 0.2


@pytest.mark.parametrize(
    ("headers", "body", "attempts"),
    [
        ({}, QUERY, 2),
        (CHUNKED, QUERY, 2),
        ({"Content-Encoding": "gzip"}, gzip.compress(QUERY), 2),
        ({}, MUTATION, 1),
        ({}, QUERY + b" " * 300_000, 1),
        (CHUNKED, QUERY + b" " * 300_000, 1),
    ],
    ids=["query", "chunks", "gzip", "mutation", "huge", "huge chunks"],
)
def test_only_a_request_that_is_read_as_safe_is_repeated_and_each_arrives_whole(
    upstream, serve, headers, body, attempts
):
    app = upstream(hang_up(), reply())
    running = serve(one_route(app, policy(safe_when={"graphql": "query"})))
    sent = in_chunks(body) if headers is CHUNKED else body
    assert running.request("POST", headers=JSON | headers, body=sent).verdict[1] == attempts
    assert [each.body for each in app.requests] == [body] * attempts


def test_a_request_that_is_safe_by_its_body_may_go_to_the_fallback(upstream, serve):
    app, other = upstream(reply(503)), upstream(reply())
    safe = policy(safe_when={"graphql": "query"}, max_attempts=1)
    running = serve(one_route(app, safe, fallback={"upstream": other.url}))
    statuses = [running.request("POST", "/", JSON, each).status for each in (MUTATION, QUERY)]
    assert (statuses, [each.body for each in other.requests]) == ([503, 200], [QUERY])


def test_a_client_that_leaves_while_its_body_is_read_is_counted(upstream, serve):
    running = serve(one_route(upstream(), policy(safe_when={"graphql": "query"})))
    client = running.connect()
    client.send(request_bytes("POST", headers=JSON, body=QUERY)[:-3])
    until(lambda: running.count("requests_in_flight"))
    client.close()
    assert running.failed("client_left") == 1


def test_a_pause_for_one_value_in_the_body_spares_the_others(upstream, serve):
    app = upstream(reply(429, headers={"Retry-After": "600"}), reply())
    running = serve(one_route(app, {"pause": {"json": "model"}}))
    bodies = [b'{"model": "a"}', b'{"model": "b"}', b'{"n": 2, "model": "a"}']
    assert [running.request("POST", "/", JSON, each).verdict[1] for each in bodies] == [1, 1, 0]
    assert [each.body for each in app.requests] == bodies[:2]


def test_the_key_may_have_another_name(upstream, serve):
    named = {"idempotency_header": "PayPal-Request-Id"}
    running = serve(one_route(upstream(reply(503)), policy(idempotency_key="honor", **named)))
    keys = [{"paypal-request-id": "1"}, {"Idempotency-Key": "1"}]
    assert [running.request("POST", "/", each, b"pay").verdict[1] for each in keys] == [4, 1]
    app = upstream(reply(503), reply())
    serve(one_route(app, policy(idempotency_key="generate", **named))).request("POST", body=b"pay")
    first, second = (each.header("paypal-request-id") for each in app.requests)
    assert first == second is not None
    assert app.requests[0].header("idempotency-key") is None
