"""What the panels read, on made-up series, through `promtool test rules`.

Each series has a sample every 15 s for 20 minutes, and the panels are read at the end.
"""

import json
from itertools import pairwise

import pytest

from retry_proxy.telemetry.timings import BUCKETS
from tests.deploy.files import expand, output_of, queries_of
from tests.deploy.test_alerts import closed, failures, of_process, of_route, requests

URL = "http://app"
ZERO = "0x80"


def per_second(count):
    return f"0+{15 * count}x80"


def attempts(kind, result, code):
    return of_route("attempts_total", url=URL, kind=kind, result=result, code=code)


def all_taking(seconds, name):
    bounds = (*BUCKETS, float("inf"))
    return {of_route(f"{name}_bucket", le=le): per_second(seconds <= le) for le in bounds}


SCRAPED = of_process("build_info", version="1")
ALL_ATTEMPTS = of_route("attempt_duration_seconds_count")
FIRST_201S = {
    requests(): "0x78 50x1",
    failures("deadline"): ZERO,
    ALL_ATTEMPTS: "0x78 50x1",
    of_route("requests_total", code=201): "_x79 50x1",
    attempts("first", "ok", 201): "_x79 50x1",
    attempts("retry", "ok", 200): ZERO,
}
OLD_COUNTS = {SCRAPED: "_x79 1x1", of_route("requests_total", code=200): "_x79 9000x1"}
REFUSING = {
    closed(): "1x70 0x9",
    attempts("first", "ok", 200): "0+150x70 10500x9",
    attempts("first", "connect", ""): "0x70 5x9",
    failures("breaker_open"): "0x70 150+150x9",
}
SICK_PODS = {
    of_route("endpoints", instance=instance, url=URL, state=state): "1x80"
    for instance in "ab"
    for state in ("closed", "holding", "open")
}
OVERLOAD = {
    requests(): per_second(39),
    ALL_ATTEMPTS: per_second(32),
    attempts("first", "status", 503): per_second(22),
    attempts("retry", "status", 503): per_second(10),
}
BOTH_WAYS = {
    requests(route="in"): per_second(1),
    requests(route="out"): per_second(3),
    failures("deadline", route="in"): ZERO,
    failures("deadline", route="out"): per_second(3),
}
RESTARTED = {
    requests(): "0x30 0+10x39 0+10x9",
    of_route("requests_total", code=404): "_x32 10+10x38 _ 10+10x8",
}
APP, AT_URL = 'route="app"', f'url="{URL}"'
ROW, IN, OUT = (f'job="retry-proxy", route="{name}"' for name in ("app", "in", "out"))

# The series; the panel; by their labels, the values of its lines to two places.
READINGS = {
    "the first 201s are requests": (FIRST_201S, "Requests", {ROW: 50}),
    "the first 201s succeeded": (FIRST_201S, "Failed", {ROW: 0}),
    "a restart loses no status that was new": (RESTARTED, "4xx", {ROW: 1}),
    "the first 201s are drawn": (FIRST_201S, "Responses by status", {f'{APP}, code="201"': 0.83}),
    "the first 201s add no load": (FIRST_201S, "Attempts per request", {ROW: 1}),
    "a proxy's past is no burst at its first scrape": (OLD_COUNTS, "Responses by status", {}),
    "two proxies shut the same pods out": (SICK_PODS, "Endpoints shut out now", {ROW: 2}),
    "a refusing URL fails wholly": (REFUSING, "Failed attempts by URL", {AT_URL: 1}),
    "a refusing URL stops requests": (REFUSING, "How attempts fail", {APP: 10}),
    "refused requests hide no retries": (OVERLOAD, "Attempts per request", {ROW: 1.45}),
    "attempts that time out at 1 s": (
        all_taking(1.001, "attempt_duration_seconds"),
        "Time of one attempt, p99",
        {APP: 1.3},
    ),
    "directions count apart": (BOTH_WAYS, "Requests", {IN: 900, OUT: 2700}),
    "directions fail apart": (BOTH_WAYS, "Failing now", {IN: 0, OUT: 1}),
}


@pytest.mark.parametrize("situation", READINGS)
def test_a_panel_reads_what_happened(situation, tmp_path):
    series, title, lines = READINGS[situation]
    query = " or ".join(f"({target['expr']})" for target in queries_of(title))
    query = expand(query, range="15m", rate_interval="1m")
    samples = [{"labels": f"{{{labels}}}", "value": value} for labels, value in lines.items()]
    given = {SCRAPED: "1x80"} | series
    test = {
        "interval": "15s",
        "input_series": [{"series": name, "values": values} for name, values in given.items()],
        "promql_expr_test": [
            {"expr": f"round(100 * ({query})) / 100", "eval_time": "20m", "exp_samples": samples}
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    output_of("promtool", "test", "rules", tmp_path / "test.yml")


def test_from_a_tenth_of_a_second_to_a_minute_no_quantile_can_be_off_by_over_a_third():
    bounds = [bound for bound in BUCKETS if 0.1 <= bound <= 60]
    assert (bounds[0], bounds[-1]) == (0.1, 60)
    assert all(1 < round(upper / lower, 2) <= 1.33 for lower, upper in pairwise(bounds))
