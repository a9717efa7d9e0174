"""The OTEL_ variables, and collectors that fail."""

import json
import ssl
import threading

import pytest
import trustme

from retry_proxy import __version__
from tests.features.tracing.collector import Collector
from tests.support.process import cli, free_port, one_route, until
from tests.support.upstream import hang, reply

PATIENT = {"EXPORTER_OTLP_TIMEOUT": 600_000, "BSP_EXPORT_TIMEOUT": 600_000}


def test_the_standard_variables_set_up_the_export(traced, upstream, collector):
    traced(
        one_route(upstream()),
        SERVICE_NAME="web-proxy",
        RESOURCE_ATTRIBUTES="k8s.pod.name=web-1",
        PROPAGATORS="tracecontext,baggage",
        EXPORTER_OTLP_PROTOCOL="grpc",
        EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
        EXPORTER_OTLP_HEADERS="Authorization=Bearer%20abc",
        EXPORTER_OTLP_COMPRESSION="gzip",
    ).request()
    resource = collector.trace()[0].resource
    assert (resource["service.name"], resource["k8s.pod.name"]) == ("web-proxy", "web-1")
    export = collector.requests[0]
    assert (export.target, export.header("authorization")) == ("/v1/traces", "Bearer abc")
    assert export.header("content-encoding") == "gzip"


def test_spans_go_over_mutual_tls(traced, upstream, cleanup, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("proxy.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me")
    secure = cleanup.enter_context(Collector(tls=context))
    traced(
        one_route(upstream()),
        EXPORTER_OTLP_ENDPOINT=secure.url,
        EXPORTER_OTLP_CERTIFICATE=tmp_path / "ca",
        EXPORTER_OTLP_CLIENT_CERTIFICATE=tmp_path / "me",
    ).request()
    resource = secure.trace()[0].resource
    assert (resource["service.name"], resource["service.version"]) == ("retry-proxy", __version__)


@pytest.mark.parametrize("variable", [{"SDK_DISABLED": "true"}, {"TRACES_EXPORTER": "none"}])
def test_a_variable_can_turn_tracing_off(traced, upstream, variable):
    app = upstream()
    traced(one_route(app), **variable).request()
    assert app.requests[0].header("traceparent") is None


def refusal(collector, variables):
    given = {"EXPORTER_OTLP_ENDPOINT": collector.url} | variables
    env = {f"OTEL_{name}": value for name, value in given.items()}
    listeners = ("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0")
    result = cli("run", "--upstream", collector.url, "--tracing", "otlp", *listeners, env=env)
    assert (result.returncode, result.stdout) == (2, "")
    assert "SECRET" not in result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


def test_each_variable_that_cannot_be_obeyed_is_named_at_start(collector, tmp_path):
    variables = {
        "CONFIG_FILE": str(tmp_path / "otel.yaml"),
        "TRACES_EXPORTER": "zipkin",
        "PROPAGATORS": "tracecontext,b3",
        "TRACES_SAMPLER": "jaeger_remote",
        "RESOURCE_ATTRIBUTES": "SECRET",
        "BSP_MAX_QUEUE_SIZE": "0",
        "EXPORTER_OTLP_PROTOCOL": "grpc",
        "EXPORTER_OTLP_TRACES_ENDPOINT": "127.0.0.1/SECRET",
        "EXPORTER_OTLP_HEADERS": "Authorization: SECRET",
        "EXPORTER_OTLP_COMPRESSION": "zstd",
        "EXPORTER_OTLP_TIMEOUT": "5s",
        "EXPORTER_OTLP_CERTIFICATE": str(tmp_path / "missing"),
        "EXPORTER_OTLP_CLIENT_CERTIFICATE": __file__,
    }
    errors = refusal(collector, variables)
    assert [name for name in variables if f"OTEL_{name}: " not in errors] == []
    assert "OTEL_EXPORTER_OTLP_PROTOCOL: the proxy supports only http/protobuf" in errors


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"TRACES_SAMPLER": "traceidratio", "TRACES_SAMPLER_ARG": "1%"}, "_ARG: expected a number"),
        ({"BSP_MAX_QUEUE_SIZE": "10", "BSP_MAX_EXPORT_BATCH_SIZE": "20"}, "from 1 to 10"),
        ({"SPAN_EVENT_COUNT_LIMIT": "many"}, "OTEL_SPAN_EVENT_COUNT_LIMIT: expected"),
        ({"EXPORTER_OTLP_CLIENT_KEY": __file__}, "CLIENT_CERTIFICATE too"),
    ],
)
def test_a_bad_value_stops_the_start(collector, variables, words):
    assert words in refusal(collector, variables)


def test_queued_spans_are_sent_at_shutdown(traced, upstream, collector):
    running = traced(one_route(upstream()), BSP_SCHEDULE_DELAY=600_000)
    running.request()
    assert collector.spans == []
    running.process.terminate()
    assert len(collector.trace()[1]) == 1
    assert running.process.wait(20) == 0


def test_a_collector_that_hangs_holds_up_neither_requests_nor_shutdown(traced, upstream):
    stuck = upstream(hang())
    running = traced(one_route(upstream()), EXPORTER_OTLP_ENDPOINT=stuck.url, **PATIENT)
    running.request()
    until(lambda: stuck.requests)
    assert running.request().status == 200
    running.process.terminate()
    assert running.process.wait(20) == 0


def test_the_timeout_is_in_milliseconds(traced, upstream):
    stuck = upstream(hang())
    variables = {"EXPORTER_OTLP_ENDPOINT": stuck.url, "EXPORTER_OTLP_TIMEOUT": 100}
    running = traced(one_route(upstream()), **variables)
    running.request()
    assert until(lambda: running.events("tracing_failed"))


def test_a_timeout_of_0_is_no_limit(traced, upstream, collector):
    traced(one_route(upstream()), EXPORTER_OTLP_TIMEOUT=0, BSP_EXPORT_TIMEOUT=0).request()
    assert len(collector.trace()[1]) == 1


def test_a_stalled_collector_costs_the_oldest_spans_and_one_line(traced, upstream, collector):
    recovered, receive = threading.Event(), collector.script[0]
    collector.script[0] = lambda *exchange: recovered.wait(60) and receive(*exchange)
    sizes = {"BSP_MAX_QUEUE_SIZE": 20, "BSP_MAX_EXPORT_BATCH_SIZE": 10}
    running = traced(one_route(upstream()), **sizes, **PATIENT)
    client = running.connect()
    assert {client.request("GET", f"/{number}").status for number in range(200)} == {200}
    recovered.set()
    until(lambda: any(span["url.path"] == "/199" for span in collector.servers()))
    assert len(collector.spans) <= 32  # the queue, one batch, and the last request's
    (line,) = until(lambda: running.events("tracing_failed"))
    assert "queue is full" in line["error"]


def test_a_batch_is_sent_again_after_the_wait_that_the_collector_asks_for(
    traced, upstream, collector
):
    collector.script.insert(0, reply(503, b"", {"Retry-After": "0.1"}))
    traced(one_route(upstream())).request()
    assert len(collector.trace()[1]) == 1
    assert collector.requests[0].body == collector.requests[1].body


def test_a_collector_that_keeps_refusing_is_logged_once(traced, upstream):
    refusing = upstream(reply(401))
    running = traced(one_route(upstream()), EXPORTER_OTLP_ENDPOINT=refusing.url)
    until(lambda: running.request() and len(refusing.requests) >= 10)
    (line,) = until(lambda: running.events("tracing_failed"))
    assert "401" in line["error"]


def test_a_dead_collector_is_logged_without_its_url(traced, upstream):
    dead = f"http://user:SECRET@127.0.0.1:{free_port()}/SECRET"
    running = traced(one_route(upstream()), EXPORTER_OTLP_ENDPOINT=dead)
    assert running.request().status == 200
    assert "not reached" in until(lambda: running.events("tracing_failed"))[0]["error"]
    assert "SECRET" not in json.dumps(running.logs)
