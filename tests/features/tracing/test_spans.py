"""What the collector is told of a request."""

import pytest

from tests.features.tracing.collector import PARENT_ID, SAMPLED, TRACE_ID
from tests.support.process import free_port, one_route, until
from tests.support.upstream import hang, hang_up, raw, reply, response_bytes

STATUS, KIND = "http.response.status_code", "retry_proxy.attempt.kind"
RESENDS, REASON = "http.request.resend_count", "retry_proxy.reason"
VERSION = "network.protocol.version"


def test_each_attempt_is_a_span_under_the_requests_and_carries_its_own_id(
    traced, upstream, collector
):
    app = upstream(reply(503), hang_up(), reply(200))
    running = traced(one_route(app))
    headers = {"traceparent": SAMPLED, "tracestate": "a=1"}
    assert running.request("GET", "/items/7", headers).status == 200

    server, attempts = collector.trace()
    assert (server.name, server.trace_id, server.parent_id) == ("GET app", TRACE_ID, PARENT_ID)
    assert server.message.trace_state == "a=1"
    assert server.attributes.pop("server.address")
    assert server.attributes.pop("server.port")
    assert server.attributes == {
        "http.request.method": "GET",
        "http.route": "/*",
        VERSION: "1.1",
        "url.scheme": "http",
        "url.path": "/items/7",
        "client.address": "127.0.0.1",
        STATUS: 200,
        "retry_proxy.route": "app",
        "retry_proxy.attempts": 3,
        "retry_proxy.via": "retry",
    }
    assert attempts[0].attributes == {
        "http.request.method": "GET",
        "url.full": f"{app.url}/items/7",
        "server.address": "127.0.0.1",
        "server.port": app.port,
        VERSION: "1.1",
        STATUS: 503,
        "error.type": "503",
        KIND: "first",
        "retry_proxy.attempt.result": "status",
        "retry_proxy.url": app.url,
    }
    assert [(each.name, each[RESENDS], each[STATUS], each.error) for each in attempts] == [
        ("GET", None, 503, "503"),
        ("GET", 1, None, "reset"),
        ("GET", 2, 200, None),
    ]
    assert [(each.header("traceparent"), each.header("tracestate")) for each in app.requests] == [
        (f"00-{TRACE_ID}-{each.id}-01", "a=1") for each in attempts
    ]
    assert running.metric("attempts_total") == 3


@pytest.mark.parametrize(
    ("match", "template"), [({"prefix": "/items/"}, "/items/*"), ({"path": "/items/7"}, "/items/7")]
)
def test_a_server_span_is_named_for_the_routes_path(traced, upstream, collector, match, template):
    traced(one_route(upstream(), match=match)).connect().send(b"GET /items/7 HTTP/1.0\r\n\r\n")
    server, (attempt,) = collector.trace()
    assert (server.name, server["http.route"]) == (f"GET {template}", template)
    assert (server[VERSION], attempt[VERSION]) == ("1.0", "1.1")


def test_a_stream_that_its_client_leaves_is_no_error(traced, upstream, collector):
    app = upstream(hang(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"))
    client = traced(one_route(app)).connect()
    client.send(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    client.read_head()
    client.reset()
    server, (attempt,) = collector.trace()
    assert (server[STATUS], server.error, attempt.error) == (200, None, None)


def test_a_wait_is_an_event_between_the_attempts(traced, upstream, collector):
    policy = {"retry": {"backoff": {"base": "50ms", "jitter": 0}}}
    traced(one_route(upstream(reply(503), reply(200)), policy)).request()
    server, (first, second) = collector.trace()
    (event,) = server.message.events
    cause, duration = (each.value for each in event.attributes)
    assert (event.name, cause.string_value) == ("wait", "backoff")
    assert duration.double_value >= 0.045
    assert first.start < event.time_unix_nano < second.start


def test_a_hedge_runs_beside_the_first_attempt_whose_cancellation_is_no_error(
    traced, upstream, collector
):
    app = upstream(hang(), reply(200))
    assert traced(one_route(app, {"hedge": {"after": "50ms"}})).request().status == 200
    _, attempts = collector.trace()
    first, hedge = attempts
    assert (first[KIND], hedge[KIND], hedge[RESENDS]) == ("first", "hedge", 1)
    assert hedge.start < first.end
    results = {(each["retry_proxy.attempt.result"], each.error) for each in attempts}
    assert results == {("cancelled", None), ("ok", None)}
    assert {each.header("traceparent").split("-")[2] for each in app.requests} == {
        first.id,
        hedge.id,
    }


def test_a_resumed_download_has_a_span_for_each_part(traced, upstream, collector):
    body, tag = b"x" * 200_000, {"ETag": '"1"'}
    cut = raw(response_bytes(200, body, tag)[:-100_000], keep=False)

    def rest(connection, request):
        first = int(request.header("range")[6:].partition("-")[0])
        headers = tag | {"Content-Range": f"bytes {first}-199999/200000"}
        return reply(206, body[first:], headers)(connection, request)

    assert traced(one_route(upstream(cut, rest))).request().body == body
    server, attempts = collector.trace()
    assert server.error is None
    assert [(each[KIND], each.error) for each in attempts] == [("first", "reset"), ("resume", None)]


@pytest.mark.parametrize(
    ("method", "status", "reason", "server_error", "attempt_error"),
    [
        ("GET", 404, None, None, "404"),
        ("GET", 429, "attempts_exhausted", None, "429"),
        ("GET", 503, "attempts_exhausted", "attempts_exhausted", "503"),
        ("POST", 502, "not_idempotent", "not_idempotent", "502"),
    ],
)
def test_the_reason_for_giving_up_is_on_the_span_and_a_4xx_is_an_error_only_of_the_attempt(
    traced, upstream, collector, method, status, reason, server_error, attempt_error
):
    traced(one_route(upstream(reply(status)))).request(method)
    server, attempts = collector.trace()
    assert (server[STATUS], server[REASON], server.error) == (status, reason, server_error)
    assert {each.error for each in attempts} == {attempt_error}


def test_a_200_that_a_rule_matches_is_an_error(traced, upstream, collector):
    policy = {"retry": {"rules": [{"when": {"statuses": [200], "body": ["busy"]}}]}}
    traced(one_route(upstream(reply(200, b"busy"), reply(200)), policy)).request()
    assert [each.error for each in collector.trace()[1]] == ["rule", None]


def test_a_request_that_a_fallback_serves_has_a_reason_but_no_error(traced, upstream, collector):
    config = one_route(upstream(reply(503)), fallback={"upstream": upstream().url})
    assert traced(config).request().status == 200
    server, attempts = collector.trace()
    assert (server[REASON], server.error) == ("attempts_exhausted", None)
    assert (server["retry_proxy.fallback"], attempts[-1][KIND]) == ("upstream", "fallback")


def test_a_refused_connection_is_an_attempt(traced, collector):
    policy = {"breaker": "off", "retry": {"max_attempts": 1}}
    traced(one_route(f"http://127.0.0.1:{free_port()}", policy)).request()
    assert {(each.error, each[STATUS]) for each in collector.trace()[1]} == {("connect", None)}


def test_a_client_that_leaves_ends_its_spans(traced, upstream, collector):
    app = upstream(hang())
    client = traced(one_route(app)).connect()
    client.send(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    until(lambda: app.requests)
    client.reset()
    server, (attempt,) = collector.trace()
    assert (server[STATUS], server.error) == (None, "client_left")
    assert attempt["retry_proxy.attempt.result"] == "cancelled"


def test_a_request_with_no_route_and_a_malformed_one_have_spans(traced, upstream, collector):
    running = traced(one_route(upstream(), match={"prefix": "/api"}))
    assert running.request().status == 404
    running.connect().send(b"nonsense\r\n\r\n")
    assert [collector.trace(index)[0][REASON] for index in (0, 1)] == ["no_route", "bad_request"]


@pytest.mark.parametrize(("known", "name"), [("", "HTTP"), ("GET,PROPFIND", "PROPFIND")])
def test_an_unknown_method_does_not_name_a_span(traced, upstream, collector, known, name):
    traced(one_route(upstream()), INSTRUMENTATION_HTTP_KNOWN_METHODS=known).request("PROPFIND")
    server, (attempt,) = collector.trace()
    assert (server.name, attempt.name) == (f"{name} app", name)
    methods = server["http.request.method"], server["http.request.method_original"]
    assert methods == (("PROPFIND", None) if known else ("_OTHER", "PROPFIND"))


def test_no_query_string_or_credential_is_exported(traced, upstream, collector):
    app = upstream(reply(503, b"SECRET", {"Set-Cookie": "a=SECRET"}), reply(200))
    edits = {"set": {"X-Api-Key": "SECRET"}}
    running = traced(one_route(f"{app.url}/SECRET", request_headers=edits))
    headers = dict.fromkeys(("Authorization", "Cookie", "User-Agent", "baggage"), "a=SECRET")
    target = "/bot123456:SECRET-abcdefghij/send;session=SECRET?key=SECRET"
    assert running.request("PUT", target, headers, b"SECRET").status == 200
    server, attempts = collector.trace()
    assert app.requests[0].target == f"/SECRET{target}"
    assert server["url.path"] == "/REDACTED/send"
    assert attempts[0]["url.full"] == f"{app.url}/REDACTED/REDACTED/send"
    running.request("CONNECT", "user:SECRET@example.test:443")
    collector.trace(1)
    assert not any(b"SECRET" in each.body for each in collector.requests)


def test_long_or_undecodable_text_is_cut_and_loses_no_batch(traced, upstream, collector):
    fields = b"Host: \xff\r\ntraceparent: %b\r\ntracestate: \xff=\r\n" % SAMPLED.encode()
    client = traced(one_route(upstream())).connect()
    client.send(b"GET /\xff%b HTTP/1.1\r\n%b\r\n" % (b"/abc" * 1500, fields))
    server, _ = collector.trace()
    assert server["url.path"].startswith("/%FF/abc/")
    assert len(server["url.path"]) < 600


def test_the_log_names_the_trace_that_the_proxy_began(traced, upstream, collector):
    running = traced(one_route(upstream(reply(503), reply(200))))
    running.request()
    (line,) = until(lambda: running.events("attempt_failed"))
    assert line["trace_id"] == collector.trace()[0].trace_id


def test_the_events_that_make_no_span_still_reach_the_metrics_and_the_log(traced, upstream):
    running = traced(one_route(upstream(reply(503), reply(200))))
    running.request()
    assert until(lambda: running.events("attempt_failed"))
    assert running.metric("requests_waiting", cause="backoff") == 0


def test_the_variables_limit_what_a_span_holds(traced, upstream, collector):
    limits = {"ATTRIBUTE_COUNT_LIMIT": 1, "SPAN_ATTRIBUTE_COUNT_LIMIT": 20}
    limits |= {"ATTRIBUTE_VALUE_LENGTH_LIMIT": 5, "SPAN_EVENT_COUNT_LIMIT": 1}
    app = upstream(reply(503), reply(503), reply(200))
    traced(one_route(app), **limits).request("GET", "/items/7")
    server, _ = collector.trace()
    assert server["url.path"] == "/item"
    assert [len(event.attributes) for event in server.message.events] == [1]
