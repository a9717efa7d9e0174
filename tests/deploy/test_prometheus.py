"""A real Prometheus watches the real proxy have a bad day. Then every query is put to it.

The app, the load and the first two routes are those of docker-compose.yml.
"""

import contextlib
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tests.deploy.files import (
    DEPLOY,
    alert_rules,
    compose_services,
    dashboard,
    expand,
    output_of,
    panels,
    read_yaml,
)
from tests.deploy.prometheus import WINDOW, watching
from tests.support.process import Proxy, cli, free_port, until
from tests.support.store import Server
from tests.support.terminal import started
from tests.support.upstream import Upstream, hang, reply
from tests.support.wire import Client, request_bytes

pytestmark = pytest.mark.timeout(300)

TOKEN = {"RETRY_PROXY_ADMIN_TOKEN": "an-admin-token-of-some-length"}


@contextlib.contextmanager
def background(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def flaky_app(port):
    """Compose's app, but its outage is the time outside this block."""
    overrides = ("--listen", f"127.0.0.1:{port}", "--outage-after", "1h", "--seed", "1")
    with started(*compose_services()["app"]["command"], *overrides) as process:
        assert process.stdout.readline()
        yield


def proxy_file(app_port, store, **upstreams):
    file = read_yaml(DEPLOY / "compose" / "retry-proxy.yaml")
    file["upstreams"]["app"]["urls"] = [f"http://127.0.0.1:{app_port}"]
    file["policies"] = {
        "default": {"breaker": {"hold": "2s"}},
        "poor": {"breaker": "off", "budget": {"ratio": 0, "floor": "1/m", "window": "1m"}},
    }
    for name, upstream in upstreams.items():
        route = {"name": name, "match": {"prefix": f"/{name}"}, "upstream": upstream.url}
        file["routes"].insert(0, route | {"policy": "poor" if name == "broken" else "default"})
    quota = {"rate": "1000/s", "shared": True}
    file["upstreams"]["healthy"] = {"urls": upstreams["healthy"].url, "throttle": quota}
    healthy = next(each for each in file["routes"] if each["name"] == "healthy")
    healthy |= {"upstream": "healthy", "inject": [{"share": "100%", "delay": "1ms"}]}
    return file | {"store": store.section()}


def visit_the_other_routes(proxy, hung):
    assert proxy.request(target="/healthy").status == 200
    assert proxy.request(target="/broken").status == 503
    seen = len(hung.requests)
    with Client(proxy.port) as impatient:
        impatient.send(request_bytes(target="/hung"))
        until(lambda: len(hung.requests) > seen)
        impatient.reset()  # after so prompt a close, its attempt would go on


def firing(alert, route=""):
    return f'ALERTS{{alertname="RetryProxy{alert}", alertstate="firing", route="{route}"}}'


def live_through_the_day(stack, folder):
    healthy, broken, hung = (
        stack.enter_context(Upstream(step)) for step in (reply(), reply(503), hang())
    )
    port = free_port()
    store = stack.enter_context(Server(folder / "store"))
    file = proxy_file(port, store, healthy=healthy, broken=broken, hung=hung)
    with Proxy(file, folder, env=TOKEN) as proxy:
        prometheus = stack.enter_context(watching(folder, proxy.admin_port))
        # Counters are first seen at zero, so nothing that follows is missed.
        prometheus.wait_for("retry_proxy_build_info")
        start = time.time()
        load = (sys.executable, DEPLOY / "compose" / "load.py", proxy.url, "--seconds", "240")
        with contextlib.ExitStack() as traffic:
            with flaky_app(port):
                traffic.enter_context(background(*load))
                prometheus.wait_for(firing("RetriesHideFailures", "orders"))
                prometheus.wait_for("sum(retry_proxy_successes_total) > 150")
            assert proxy.reload("routes: [")["result"] == "failure"
            admin = "--admin-listen", f"127.0.0.1:{proxy.admin_port}"
            assert cli("control", "healthy", "--retries", "off", *admin, env=TOKEN).returncode == 0
            store.client.set("retry-proxy:v1:{throttle:healthy}:starved", "of the wrong type")
            failing = firing("RequestsFailing", "hung"), firing("BudgetSpent", "broken")
            for alert in (*failing, firing("StoreFailing")):
                for _ in range(300):
                    visit_the_other_routes(proxy, hung)
                    if prometheus.query(alert):
                        break
                    time.sleep(0.2)
            store.client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", 1)
            prometheus.wait_for(firing("StoreEvicting"))
            store.kill()
            prometheus.wait_for(firing("RequestsFailing", "orders"))
            prometheus.wait_for(firing("BreakerNotClosed", "orders"))
            prometheus.wait_for(firing("FallbacksServed", "catalog"))
            prometheus.wait_for(firing("ReloadFailed"))
            prometheus.wait_for(firing("StoreDown"))
            store.start()
            assert proxy.reload(file)["result"] == "success"
            stack.enter_context(flaky_app(port))
            prometheus.wait_for('absent(retry_proxy_breaker_state{state="closed"} == 0)')
        until(lambda: proxy.metric("requests_in_flight") == 0)
        requests = proxy.metric("requests_total")
        prometheus.wait_for(f"sum(retry_proxy_requests_total) == {requests}")
        prometheus.wait_for("absent(ALERTS)")
        day = SimpleNamespace(prometheus=prometheus, start=start, end=time.time(), proxy=proxy)
        day.page = proxy.admin("/metrics").body.decode()
    prometheus.wait_for(firing("Down"))
    return day


def test_the_dashboard_and_the_alerts_tell_the_story_of_a_bad_day(cleanup, tmp_path):
    day = live_through_the_day(cleanup, tmp_path)
    output_of("promtool", "check", "metrics", input=day.page)
    check_alerts(day)
    check_variables(day)
    graphs = [title for title in panels() if title != "Routes"]
    drawn = {t: day.prometheus.draw(t, day.start, day.end, rate_interval=WINDOW) for t in graphs}
    check_every_graph_has_data_that_fits_its_unit(drawn)
    check_story(day, drawn)


def check_alerts(day):
    history = day.prometheus.query('max_over_time(ALERTS{alertstate="firing"}[10m])')
    fired = {(labels["alertname"], labels.get("route")) for labels, _ in history}
    assert {name for name, _ in fired} == alert_rules().keys()
    assert {name for name, route in fired if route == "hung"} == {"RetryProxyRequestsFailing"}
    assert ("RetryProxyRequestsFailing", "catalog") not in fired
    assert ("RetryProxyBudgetSpent", "broken") in fired
    assert "healthy" not in {route for _, route in fired}
    for rule in alert_rules().values():  # as shipped, with the real windows
        assert day.prometheus.query_range(rule["expr"], day.start, time.time()), rule["alert"]


def check_variables(day):
    offered = {}
    for variable in dashboard()["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered[variable["name"]] = day.prometheus.label_values(expand(selector), label)
    assert offered == {
        "job": ["retry-proxy"],
        "instance": [f"127.0.0.1:{day.proxy.admin_port}"],
        "route": ["_unmatched", "broken", "catalog", "healthy", "hung", "orders"],
    }


def check_every_graph_has_data_that_fits_its_unit(drawn):
    most = {"percentunit": 1.25, "s": 60, "reqps": 1000, "bytes": 2**30}
    for title, lines in drawn.items():
        values = [value for line in lines.values() for value in line]
        unit = panels()[title]["fieldConfig"]["defaults"]["unit"]
        assert 0 <= min(values) <= max(values) <= most.get(unit, 100_000), title
        assert max(values) > 0, title


def check_story(day, drawn):
    assert drawn["Responses by status"].keys() >= {"orders: 200", "hung: 499", "broken: 503"}
    helped = drawn["Success with and without help"]
    assert sum(helped["orders: in the end"]) > sum(helped["orders: at the first try"])
    assert drawn["Final failures by reason"].keys() >= {
        "orders: breaker_open",
        "catalog: breaker_open",
        "hung: client_left",
        "broken: budget",
    }
    made_up = drawn["Fallbacks and injected faults"]
    assert made_up.keys() == {"catalog: fallback static", "healthy: injected delay"}
    assert drawn["Overrides"].keys() == {"healthy: retries"}
    assert set(drawn["Instances"]["refused a file"]) == {1}
    assert set(drawn["Fleet"]["without the store"]) == {0, 1}
    breakers = {legend.split()[0]: values for legend, values in drawn["Breakers"].items()}
    assert (breakers["orders"][0], max(breakers["orders"]), breakers["orders"][-1]) == (0, 2, 0)
    assert set(breakers["healthy"]) == {0}
    urls = {legend.split()[0]: legend.split()[1] for legend in drawn["Breakers"]}
    assert set(drawn["Failed attempts by URL"][urls["healthy"]]) == {0}
    assert f"{urls['hung']} cancelled" in drawn["How attempts fail"]
    assert min(drawn["Retry budget"]["broken"]) < 1 < min(drawn["Retry budget"]["healthy"])
    assert max(drawn["Waiting requests"]["orders: hold"]) > 0
    for title in ("CPU", "Memory"):
        assert list(drawn[title]) == [f"127.0.0.1:{day.proxy.admin_port}"]
