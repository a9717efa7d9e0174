import importlib
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from retry_proxy import __version__
from retry_proxy.admin.app import admin_app
from retry_proxy.features.control.overrides import Control
from retry_proxy.http.outcome import Reason
from retry_proxy.net.timer import Clock
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.metrics import FAMILIES, Metrics
from tests.support.process import ROOT, free_port, one_route, program, until
from tests.support.upstream import hang, hang_up, raw, reply
from tests.support.wire import chunk, head, request_bytes


def series(running, name, *labels):
    sums = Counter()
    for each in running.samples():
        if each.name == f"retry_proxy_{name}":
            sums[tuple(each.labels[label] for label in labels)] += each.value
    return sums


def counted(running, name, *labels):
    return {key: value for key, value in series(running, name, *labels).items() if value}


def test_successes_and_failures_stand_at_zero_from_the_start(upstream, proxy):
    running = proxy(one_route(upstream()))
    failures = series(running, "final_failures_total", "route", "reason")
    assert {reason for _, reason in failures} == set(Reason)
    assert {via for _, via in series(running, "successes_total", "route", "via")} == {
        *("first", "retry", "hedge", "resume", "hold")
    }
    assert set(failures.values()) == {0}
    assert counted(running, "build_info", "version") == {(__version__,): 1}
    assert "process_resident_memory_bytes" in {each.name for each in running.samples()}


def test_attempts_successes_and_failures_are_counted_by_what_happened(upstream, proxy):
    app = upstream(reply(503), hang_up(), reply(200), reply(404), reply(500))
    running = proxy(one_route(app, match={"prefix": "/app"}))
    for target in ("/app", "/app", "/app", "/elsewhere"):
        running.request(target=target)
    assert counted(running, "attempts_total", "url", "kind", "result", "code") == {
        (app.url, "first", "status", "503"): 1,
        (app.url, "retry", "reset", ""): 1,
        (app.url, "retry", "ok", "200"): 1,
        (app.url, "first", "ok", "404"): 1,
        (app.url, "first", "status", "500"): 1,
    }
    assert counted(running, "successes_total", "via") == {("retry",): 1, ("first",): 1}
    assert counted(running, "final_failures_total", "route", "reason") == {
        ("app", "not_transient"): 1,
        ("_unmatched", "no_route"): 1,
    }
    assert running.metric("request_duration_seconds_count", route="app") == 3
    assert running.metric("attempt_duration_seconds_bucket", le="+Inf") == 5
    assert counted(running, "wait_duration_seconds_count", "cause") == {("backoff",): 2}


def test_the_breaker_and_who_waits_show_in_metrics_log_and_status(upstream, proxy):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    running = proxy(one_route(f"{url}/token-in-the-path", {"breaker": {"hold": "1m"}}))
    client = running.connect()
    client.send(request_bytes())
    until(lambda: running.metric("requests_waiting", cause="hold") == 1)
    assert counted(running, "breaker_state", "url", "state") == {(url, "holding"): 1}
    (route,) = running.admin("/status").json()["routes"]
    assert (route["waiting"]["hold"], route["budget_tokens"]) == (1, 100)
    assert [(each["url"], each["breaker"]) for each in route["urls"]] == [(url, "holding")]
    assert route["urls"][0]["error"] == "connection refused"
    assert running.admin("/readyz").status == 200
    upstream(port=port)
    assert client.read_response().status == 200
    assert counted(running, "breaker_transitions_total", "state") == {
        ("holding",): 1,
        ("closed",): 1,
    }
    until(
        lambda: (
            [line["state"] for line in running.events("breaker_changed")] == ["holding", "closed"]
        )
    )
    assert "token" not in str([running.logs, running.admin("/status").json()["routes"][0]["urls"]])
    assert b"token-in" not in running.admin("/metrics").body


def test_a_page_of_many_slices_and_odd_names_satisfies_promtool(upstream, proxy):
    app, names = upstream(), ['say "hi" \\ {ü}', *(f"route-{n}" for n in range(120))]
    routes = [{"name": n, "match": {"prefix": f"/{n}"}, "upstream": app.url} for n in names[1:]]
    running = proxy({"routes": [*routes, {"name": names[0], "upstream": app.url}]})
    running.request()
    assert counted(running, "successes_total", "route") == {(names[0],): 1}
    assert len(series(running, "requests_in_flight", "route")) == len(names)
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=running.admin("/metrics").body, capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")


def test_every_request_is_counted_once_whatever_happens(upstream, proxy):
    random = Random(4)
    cut = raw(head("HTTP/1.1 200 OK", {"Transfer-Encoding": "chunked"}), chunk(b"x"), keep=False)
    steps = [reply(), reply(), reply(404), reply(500), reply(503), hang_up(), hang(), cut]
    app = upstream(*random.choices(steps, k=2000))
    policy = {"timeouts": {"attempt": "100ms"}, "hedge": {"after": "50ms"}}
    running = proxy(one_route(app, policy, fallback={"status": 200, "after": "300ms"}))

    def send(method):
        response = running.request(method)
        return response.header("x-retry-stopped") or (
            None if response.whole else "response_started"
        )

    with ThreadPoolExecutor(8) as clients:
        seen = Counter(clients.map(send, random.choices(["GET", "POST"], k=300)))
    until(lambda: running.metric("requests_total") == 300)
    assert running.metric("successes_total") == seen.pop(None)
    failures = counted(running, "final_failures_total", "reason")
    assert {reason: count for (reason,), count in failures.items()} == seen
    assert running.metric("attempts_total") >= len(app.requests)


async def test_the_admin_listener_only_reads_and_readiness_follows_the_service(aiohttp_client):
    ready, log = [True], Log("off", as_text=False)
    clock, metrics = Clock(), Metrics(log, False, "_unmatched")
    control = Control(clock, metrics, log, lambda: None)
    admin = await aiohttp_client(
        admin_app(metrics, lambda: ready[0], control, lambda: None, {}.get)
    )
    assert [(await admin.get(path)).status for path in ("/healthz", "/readyz")] == [200, 200]
    ready[0] = False
    assert [(await admin.get(path)).status for path in ("/healthz", "/readyz")] == [200, 503]
    assert (await admin.post("/metrics")).status == 405
    assert (await admin.get("/metrics")).content_type == "text/plain"
    log.close()


def test_the_manual_names_every_metric_and_every_reason_in_order():
    telemetry, requests = (
        (ROOT / "docs" / f"{page}.md").read_text() for page in ("telemetry", "requests")
    )
    for layer in ("fallback.layer", "inject.transport"):  # each adds a metric
        importlib.import_module(f"retry_proxy.features.{layer}")
    for family in FAMILIES:
        labels = ", ".join(f"`{label}`" for label in ("route", *family.labels))
        assert f"| `{family.name}` | {labels} |" in telemetry
    assert re.findall(r"^\| `(\w+)` \|", requests.partition("| Reason |")[2], re.M) == list(Reason)
