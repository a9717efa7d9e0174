"""Which requests are sampled, and what the upstream is told."""

import os
import random
import sys

import pytest
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from retry_proxy.features.tracing.spans import parent_in
from tests.features.tracing.collector import PARENT_ID, SAMPLED, TRACE_ID, UNSAMPLED
from tests.support.process import cli, one_route, until
from tests.support.upstream import reply


def test_without_the_setting_the_header_is_untouched_and_nothing_is_imported(
    proxy, upstream, collector, tmp_path
):
    app = upstream(reply(503), reply(200))
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['opentelemetry'] = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    env = {"PYTHONPATH": path, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    running = proxy(one_route(app), env=env)
    assert running.request("GET", "/", {"traceparent": SAMPLED}).status == 200
    running.request()
    assert [each.header("traceparent") for each in app.requests] == [SAMPLED, SAMPLED, None]

    result = cli("run", "--upstream", app.url, "--tracing", "otlp", env=env)
    assert result.returncode == 2
    assert "--tracing: this needs the otel extra" in result.stderr


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("always_on", [True, True, True]),
        ("always_off", [False, False, False]),
        ("parentbased_always_on", [True, False, True]),
        ("parentbased_always_off", [False, False, True]),
    ],
)
def test_the_sampler_decides_and_the_upstream_is_told(
    traced, upstream, collector, sampler, expected
):
    app = upstream()
    running = traced(one_route(app), TRACES_SAMPLER=sampler)
    for headers in ({}, {"traceparent": UNSAMPLED}, {"traceparent": SAMPLED}):
        running.request("GET", "/", headers)
    sent = [each.header("traceparent").split("-") for each in app.requests]
    assert [bool(int(flags, 16) & 1) for *_, flags in sent] == expected
    assert [trace_id == TRACE_ID for _, trace_id, *_ in sent] == [False, True, True]
    assert running.metric("requests_total") == 3
    until(lambda: len(collector.servers()) == sum(expected))


def test_a_ratio_exports_just_the_traces_that_the_upstream_is_told_are_sampled(
    traced, upstream, collector
):
    app = upstream()
    running = traced(one_route(app), TRACES_SAMPLER="traceidratio", TRACES_SAMPLER_ARG=0.5)
    client = running.connect()
    for _ in range(60):
        client.request("GET", "/")
    sent = [each.header("traceparent").split("-") for each in app.requests]
    sampled = {trace_id for _, trace_id, _, flags in sent if int(flags, 16) & 1}
    assert 0 < len(sampled) < 60
    until(lambda: {span.trace_id for span in collector.servers()} == sampled)


def test_an_invalid_parent_starts_a_new_trace_without_its_state(traced, upstream, collector):
    app = upstream()
    headers = {"traceparent": f"00-{'0' * 32}-{PARENT_ID}-01", "tracestate": "a=1"}
    traced(one_route(app)).request("GET", "/", headers)
    server, (attempt,) = collector.trace()
    assert server.parent_id == ""
    assert app.requests[0].header("traceparent").startswith(f"00-{server.trace_id}-{attempt.id}")
    assert app.requests[0].header("tracestate") is None


@pytest.mark.parametrize("sampler", ["always_on", "always_off"])
def test_a_route_that_removes_the_header_sends_none(traced, upstream, sampler):
    app = upstream()
    config = one_route(app, request_headers={"remove": ["traceparent"]})
    traced(config, TRACES_SAMPLER=sampler).request("GET", "/", {"traceparent": SAMPLED})
    assert app.requests[0].header("traceparent") is None


@pytest.mark.parametrize("sampler", ["always_on", "always_off"])
def test_a_signed_header_is_left_as_it_is(traced, upstream, sampler):
    app, signature = upstream(), "AWS4-HMAC-SHA256 SignedHeaders=host;traceparent, Signature=0"
    headers = {"traceparent": SAMPLED, "Authorization": signature}
    traced(one_route(app), TRACES_SAMPLER=sampler).request("GET", "/", headers)
    assert app.requests[0].header("traceparent") == SAMPLED


def test_a_header_is_read_as_the_official_propagator_reads_it():
    chance, official = random.Random(1), TraceContextTextMapPropagator()
    valid = 0
    for _ in range(2000):
        parts = [
            chance.choice(["00", "00", "01", "ff", "0", "0g"]),
            chance.choice([TRACE_ID, TRACE_ID, "0" * 32, TRACE_ID.upper(), TRACE_ID[1:]]),
            chance.choice([PARENT_ID, PARENT_ID, "0" * 16, PARENT_ID + "0"]),
            chance.choice(["00", "01", "03", "ff", "1", "01x"]),
            *chance.choice([[], [], [""], ["more"]]),
        ]
        header = "-".join(parts)
        context = get_current_span(official.extract({"traceparent": header})).get_span_context()
        expected = context.trace_id, context.span_id, context.trace_flags
        assert parent_in(header.encode()) == (expected if context.is_valid else None)
        valid += context.is_valid
    assert valid > 50
