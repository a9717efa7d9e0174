"""Several URLs."""

import asyncio

import pytest

from tests.support.rig import HANG, Rig, Say, finished, script, virtually


def hosts(requests):
    return "".join(each.hosts for each in requests)


@pytest.mark.parametrize(
    ("balance", "expected"),
    [("round_robin", "abcabc"), ("failover", "aaaaaa"), ("least_requests", "abcccc")],
)
@virtually
async def test_each_kind_of_balance(balance, expected):
    route = Rig(
        lambda sent: Say(after=0.01 if sent.host == "c" else 1), hosts="abc", balance=balance
    )
    assert hosts(await finished(await route.requests(6, gap=0.1))) == expected


@virtually
async def test_a_retry_prefers_another_url():
    assert (await Rig(script(503), hosts="abc", balance="failover").request()).hosts == "abca"


@virtually
async def test_after_connect_the_retry_goes_elsewhere_with_no_backoff():
    route = Rig(lambda sent: "connect" if sent.host == "a" else 200, hosts="ab", balance="failover")
    route.reachable = lambda _: False
    request = await route.request("POST")
    assert (request.hosts, request.times) == ("ab", [0, 0.01])
    assert (await route.request("POST")).hosts == "b"


async def bad_twin(sick):
    route = Rig(lambda sent: 503 if sent.host == "a" else 200, hosts="ab", balance="failover")
    await finished(await route.requests(10, method="POST"))
    assert route.state() == "holding"
    route.upstream = lambda sent: sick if sent.host == "a" else 200
    return route


@virtually
async def test_beside_a_healthy_url_an_unrepeatable_request_probes_only_when_that_is_long_overdue():
    route = await bad_twin(503)
    requests = await finished(await route.requests(150, gap=0.1, method="POST"))
    assert [round(each.times[0]) for each in requests if each.hosts == "a"] == [10]


@virtually
async def test_beside_a_healthy_url_repeatable_requests_probe_and_are_then_retried():
    route = await bad_twin(503)
    requests = await finished(await route.requests(20, gap=0.11))
    assert {(each.hosts, each.reason) for each in requests} == {("b", None), ("ab", None)}


@virtually
async def test_beside_a_healthy_url_a_hung_probe_is_not_followed_by_more():
    route = await bad_twin(HANG)
    requests = await route.requests(50, gap=0.1)
    assert hosts(requests).count("a") == 1


@virtually
async def test_failover_returns_to_the_first_url_when_it_recovers():
    route = await bad_twin(200)
    await asyncio.sleep(0.1)
    await route.request()
    assert (await route.request("POST")).hosts == "a"


@virtually
async def test_least_latency_avoids_a_slow_url():
    route = Rig(
        lambda sent: Say(after=0.4 if sent.host == "a" else 0.02),
        hosts="abc",
        balance="least_latency",
    )
    assert hosts(await finished(await route.requests(1000, gap=0.01))).count("a") < 20


@pytest.mark.parametrize("balance", ["least_requests", "least_latency", "round_robin"])
@virtually
async def test_written_weights_are_followed_whatever_the_latencies(balance):
    urls = [{"url": "http://a", "weight": 90}, {"url": "http://b", "weight": 10}]
    route = Rig(lambda sent: Say(after=1 if sent.host == "a" else 0.01), urls=urls, balance=balance)
    assert hosts(await finished(await route.requests(800, gap=0.01))).count("b") == 80


@pytest.mark.parametrize("balance", ["least_requests", "failover"])
@virtually
async def test_a_url_of_weight_zero_gets_nothing_even_in_an_outage(balance):
    route = Rig(script(503), urls=[{"url": "http://a", "weight": 0}, "http://b"], balance=balance)
    requests = await finished(await route.requests(100, gap=0.1))
    assert (set(hosts(requests)), requests[-1].reason) == ({"b"}, "breaker_open")
