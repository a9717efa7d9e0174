"""The figures of `status`, and the timings that they come from."""

import asyncio
import time
from itertools import accumulate
from random import Random

import pytest

from retry_proxy.telemetry.timings import BUCKETS, Timings, count, quantiles
from tests.support import rig
from tests.support.process import cli, one_route
from tests.support.upstream import reply


@rig.virtually
async def test_timings_keep_every_count_and_the_last_minute_closely():
    timings, random, times = Timings(), Random(1), []
    now = asyncio.get_running_loop().time
    for second in range(100):
        for _ in range(500):
            times.append(random.uniform(0.66, 0.79) if second >= 90 else random.choice(BUCKETS) * 2)
            timings.new["key", second % 2].append(times[-1])
            await asyncio.sleep(0.002)
    *buckets, total = timings.histogram()
    assert [*accumulate(buckets)] == [
        *(sum(t <= bound for t in times) for bound in BUCKETS),
        50_000,
    ]
    assert total == pytest.approx(sum(times))
    assert timings.count_by(1) == {0: 25_000, 1: 25_000}
    assert 29_000 <= count(timings.since(0)) <= 31_500
    latest = timings.since(now() - 9)
    assert quantiles(latest, (0.5, 0.99)) == pytest.approx([0.725, 0.789], abs=0.005)
    await asyncio.sleep(11)
    assert timings.since(now() - 10) == []


def test_status_has_figures_for_a_route_and_for_each_of_its_urls(upstream, proxy):
    sick, well = upstream(reply(503)), upstream()
    file = one_route("it", {"breaker": "off"})
    file["upstreams"] = {"it": {"urls": [sick.url, well.url], "balance": "failover"}}
    running = proxy(file)
    (idle,) = running.admin("/status").json()["routes"]
    assert set(idle["latest"].values()) == {0, None}
    began = time.monotonic()
    for _ in range(9):
        running.request()
    (route,) = running.admin("/status").json()["routes"]
    figures = [each["latest"] for each in (route, *route["urls"])]
    assert [(each["success_rate"], each["retries"]) for each in figures] == [
        (1, 1),
        (0, 0),
        (1, None),
    ]
    (rate,) = {each["rate"] for each in figures}  # since the first request, and not over 10 s
    assert 8.9 / max(1, time.monotonic() - began) <= rate <= 9
    assert route["latest"]["p99"] >= route["latest"]["p50"] >= 0.004  # the backoff
    _, *rows = cli("status", "--admin-listen", running.admin_port).stdout.splitlines()
    shown = [(words[0], *words[2:4]) for words in map(str.split, rows)]
    assert shown == [
        ("app", "100.0%", "1.00"),
        (sick.url, "0.0%", "0.00"),
        (well.url, "100.0%", "-"),
    ]
