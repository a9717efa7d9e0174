"""The dashboard and the alerts against what clients and upstreams counted themselves.

Each round of requests to the real proxy is followed by a scrape, which is dated half a minute after
the last. So the queries and rules run as they are shipped, however fast or busy this machine is.
"""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.deploy.files import ALERTS, dashboard, expand, output_of
from tests.deploy.prometheus import holding
from tests.support.process import QUICK, Proxy, free_port, until
from tests.support.upstream import Upstream, reply

TROUBLE = 2, 9  # after the first of these minutes, up to the second
RELOAD, RESTART, RESTART_WITH_CHANGE, END = 4, 12, 15, 18
AT_ONCE, SLOW = 6, 0.14
ROUTES = "outage", "overload", "flaky", "slow", "denied", "blip"
TARGET = 'job="retry-proxy",instance="a"'


class Call(NamedTuple):
    minute: float
    route: str
    status: int
    attempts: int
    reason: str | None
    took: float


def script(route, minute):
    """What the route's upstream does in this round."""
    if route == "blip":  # fails for a minute, and then has no more traffic
        return [reply(503 if minute > 2 else 200)]
    if not TROUBLE[0] < minute <= TROUBLE[1]:
        return [reply(201)]
    return {
        "outage": [reply()],  # it is not listening
        "overload": [reply(), reply(), reply(503)],
        "flaky": [reply(503), reply()],
        "slow": [reply(after=SLOW)],
        "denied": [reply(403)],
    }[route]


def policy_file(ports, attempts):
    # Only the routes that are there for it have a breaker, since its clock cannot be sped up.
    breaker = {"failures": 3, "hold": "10ms", "open_for": "10ms"}
    policies = {
        name: {"breaker": breaker if name in ("outage", "blip") else "off"} for name in ports
    }
    return {
        "policies": {"default": {"retry": {"backoff": QUICK, "max_attempts": attempts}}},
        "routes": [
            {"name": name, "match": {"prefix": f"/{name}"}, "policy": policies[name]}
            | {"upstream": f"http://127.0.0.1:{port}"}
            for name, port in ports.items()
        ],
    }


def scrape(proxy):
    until(lambda: not any(each["in_flight"] for each in proxy.admin("/status").json()["routes"]))
    page = proxy.admin("/metrics").body.decode()
    lines = re.findall(r"(?m)^(retry_proxy_\w+)(?:\{(.*)\})? (\S+)$", page)
    series = {f"{name}{{{TARGET}{labels and ','}{labels}}}": x for name, labels, x in lines}
    return series | {f"up{{{TARGET}}}": "1"}


def live_through(stack, folder):
    ports = {name: free_port() for name in ROUTES}
    apps = {name: stack.enter_context(Upstream(port=port)) for name, port in ports.items()}
    threads, process = stack.enter_context(ThreadPoolExecutor(32)), contextlib.ExitStack()
    proxy = stack.enter_context(process).enter_context(Proxy(policy_file(ports, 2), folder))
    calls, received, scrapes = [], {}, {}

    def call(minute, route):
        began = time.monotonic()
        verdict = proxy.request(target=f"/{route}").verdict
        return Call(minute, route, *verdict, time.monotonic() - began)

    def has_recovered(minute):
        calls.append(call(minute, "outage"))
        return calls[-1].reason is None

    for minute in (half / 2 for half in range(2 * END + 1)):
        if minute in (RESTART, RESTART_WITH_CHANGE):
            process.close()
            file = policy_file(ports, 3 if minute == RESTART else 4)
            proxy = process.enter_context(Proxy(file, folder))
            scrapes[minute] = {f"up{{{TARGET}}}": "0"}
            continue
        if minute == RELOAD:
            proxy.reload(policy_file(ports, 3))
        if minute == TROUBLE[0] + 0.5:
            apps["outage"].stop()
        if minute == TROUBLE[1] + 0.5:
            apps["outage"] = stack.enter_context(Upstream(port=ports["outage"]))
        busy = [name for name in ROUTES if 0 < minute <= (3 if name == "blip" else END - 3.5)]
        for name, app in apps.items():
            app.script, app.requests = script(name, minute), []
        if minute == TROUBLE[1] + 0.5:
            until(partial(has_recovered, minute))
        calls += threads.map(call, [minute] * 100, busy * AT_ONCE)
        received |= {(minute, name): len(app.requests) for name, app in apps.items()}
        scrapes[minute] = scrape(proxy)
    return SimpleNamespace(calls=calls, received=received, scrapes=scrapes, ports=ports)


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    folder, start = tmp_path_factory.mktemp("day"), int(time.time()) - 3600
    with contextlib.ExitStack() as stack:
        day = live_through(stack, folder)
    day.clock = lambda minute: start + int(60 * minute)
    with holding(folder, {day.clock(m): each for m, each in day.scrapes.items()}) as day.prometheus:
        day.prometheus.wait_for("vector(1)")
        yield day


def read(day, title, minute):
    """{legend: value}, with rates over two minutes, and the whole day for a time range."""
    at = day.clock(minute)
    lines = day.prometheus.draw(title, at, at, rate_interval="2m", range=f"{minute}m")
    return {legend: value for legend, (value,) in lines.items()}


def by_route(day, first, last):
    calls = [each for each in day.calls if first < each.minute <= last]
    return {name: mine for name in ROUTES if (mine := [c for c in calls if c.route == name])}


def count(calls, test):
    return sum(bool(test(each)) for each in calls)


def test_the_table_adds_up_what_clients_counted_across_restarts(day):
    titles = "Requests", "Failed", "4xx", "Saved", "Attempts per request"
    shown = {title: read(day, title, END) for title in titles}
    for route, calls in by_route(day, 0, END).items():
        expected = (
            len(calls),
            count(calls, lambda c: c.reason) / len(calls),
            count(calls, lambda c: c.status == 403) / len(calls),
            count(calls, lambda c: c.attempts > 1 and not c.reason),
            sum(c.attempts for c in calls) / count(calls, lambda c: c.attempts),
        )
        # Prometheus extrapolates, to the edges of the range and to a new series' start.
        row = [shown[title].get(route, 0) for title in titles]
        assert row == pytest.approx(expected, rel=0.05), route


def test_during_the_trouble_each_graph_reads_what_was_counted(day):
    now, routes = TROUBLE[1], by_route(day, TROUBLE[1] - 2, TROUBLE[1])

    def check(title, *legends, as_share=False):
        """Each of `legends` takes a call, and names the line that it counts for, if any."""
        expected = {}
        for calls in routes.values():
            for name in filter(None, (legend(each) for each in calls for legend in legends)):
                expected[name] = expected.get(name, 0) + 1 / (len(calls) if as_share else 120)
        shown = {name: value for name, value in read(day, title, now).items() if value}
        assert shown == pytest.approx(expected), title

    check("Failing now", lambda c: c.reason and c.route, as_share=True)
    check(
        "Requests that fail",
        lambda c: c.reason and f"{c.route}: failed",
        lambda c: c.status == 403 and f"{c.route}: 4xx",
        as_share=True,
    )
    check(
        "Success with and without help",
        lambda c: not c.reason and f"{c.route}: in the end",
        lambda c: not c.reason and c.attempts == 1 and f"{c.route}: at the first try",
        as_share=True,
    )
    check("Responses by status", lambda c: f"{c.route}: {c.status}")
    check("Final failures by reason", lambda c: c.reason and f"{c.route}: {c.reason}")
    check(
        "Added attempts and saved requests",
        *(lambda c, n=n: c.attempts > n and f"{c.route}: added by retry" for n in (1, 2)),
        lambda c: not c.reason and c.attempts > 1 and f"{c.route}: saved by retry",
    )

    url = {name: f"http://127.0.0.1:{port}" for name, port in day.ports.items()}
    received = sum(day.received[now - half / 2, "overload"] for half in range(4))
    failed, how = (read(day, t, now) for t in ("Failed attempts by URL", "How attempts fail"))
    assert (failed[url["outage"]], failed[url["slow"]]) == (1, 0)
    assert failed[url["overload"]] == pytest.approx(1 - 8 / received)  # it serves two in a round
    assert how[f"{url['overload']} status 503"] == pytest.approx((received - 8) / 120)
    assert read(day, "Endpoints shut out now", now)["outage"] == 1
    assert read(day, "Endpoints shut out", now)[url["outage"]] == 1

    slowest = max(each.took for each in routes["slow"])
    assert SLOW <= read(day, "Time of a request", now)["slow: p99"] <= 1.33 * slowest
    assert SLOW <= read(day, "Time of one attempt, p99", now)["slow"] <= 1.33 * slowest
    assert read(day, "p99", now)["slow"] >= SLOW


def test_a_quiet_spell_reads_as_nothing(day):
    for title in (
        *("Failing now", "Requests that fail", "Failed attempts by URL", "How attempts fail"),
        *("Responses by status", "Time of a request", "Success with and without help"),
    ):
        assert read(day, title, END) == {}, title
    assert set(read(day, "In flight now", END).values()) == {0}


def test_a_changed_file_is_marked_once_and_a_plain_restart_is_not(day):
    (annotation,) = dashboard()["annotations"]["list"]
    query = expand(annotation["expr"], interval="30s")
    marked = [m for m in day.scrapes if day.prometheus.query(query, time=day.clock(m))]
    assert marked == [RELOAD, RESTART_WITH_CHANGE + 0.5]


def test_alerts_fire_after_five_minutes_of_trouble_and_end_with_it(day, tmp_path):
    def firing(minute):
        alerts = [("RequestsFailing", "outage"), ("RequestsFailing", "overload")]
        alerts = [*alerts, ("BreakerNotClosed", "outage")] if 7.5 <= minute <= TROUBLE[1] else []
        labels = (f'{{alertname="RetryProxy{name}", route="{route}"}}' for name, route in alerts)
        return {
            "expr": 'group by (alertname, route) (ALERTS{alertstate="firing"})',
            "eval_time": f"{int(60 * minute)}s",
            "exp_samples": [{"labels": each, "value": 1} for each in labels],
        }

    names = {name for each in day.scrapes.values() for name in each if "_bucket" not in name}
    series = [
        {
            "series": name,
            "values": " ".join(each.get(name, "stale") for each in day.scrapes.values()),
        }
        for name in names
    ]
    # They may take a minute to end.
    expected = [firing(minute) for minute in day.scrapes if not 0 < minute - TROUBLE[1] <= 1]
    test = {"interval": "30s", "input_series": series, "promql_expr_test": expected}
    file = {"rule_files": [str(ALERTS)], "evaluation_interval": "30s", "tests": [test]}
    (tmp_path / "test.yml").write_text(json.dumps(file))
    output_of("promtool", "test", "rules", tmp_path / "test.yml")
