"""URLs with a weight, a name and headers of their own, and a pause for each."""

from collections import Counter
from random import Random

import pytest

from retry_proxy.http import heads
from retry_proxy.simulator.model import Behaviour, Model, Quota
from tests.support.rig import Rig, Say, finished, now, script, virtually

BY_URL = {"pause": {"scope": "url"}}


def keyed(key, host="a", **more):
    headers = {"set": {"Authorization": key}}
    return {"url": f"http://{host}", "name": f"{host}-{key}", "request_headers": headers, **more}


def key_of(sent):
    return heads.first_value(sent.lines, "authorization")


def keys(request):
    return "".join(map(key_of, request.sent))


def limited(seconds):
    return Say(429, headers={"retry-after": str(seconds)})


@pytest.mark.parametrize("balance", ["least_requests", "round_robin"])
@pytest.mark.parametrize("gap", [0.001, 0.05])
@virtually
async def test_attempts_are_shared_by_weight(balance, gap):
    urls = [keyed("x", weight=3), keyed("y")]
    route = Rig(script(Say(after=0.04)), urls=urls, balance=balance)
    await finished(await route.requests(400, gap=gap))
    assert Counter(map(key_of, route.sent))["x"] == pytest.approx(300, abs=8)


@virtually
async def test_each_entry_has_its_own_label_and_breaker():
    urls = [keyed("x"), keyed("y"), "http://a/v2", "http://a/v3"]
    route = Rig(lambda sent: 503 if key_of(sent) == "x" else 200, urls=urls)
    healths = [each.health for each in route.route.endpoints]
    labels = [each.label for each in healths]
    assert labels == ["http://a#a-x", "http://a#a-y", "http://a", "http://a#2"]
    assert {each.reason for each in await finished(await route.requests(40, gap=0.02))} == {None}


@virtually
async def test_a_retry_after_rests_one_entry_and_the_retry_takes_another_at_once():
    urls = [keyed("x"), keyed("y")]
    route = Rig(script(limited(30), 200), BY_URL, urls=urls, balance="failover")
    first = await route.request()
    assert (keys(first), first.times) == ("xy", [0, 0.01])
    later = await finished(await route.requests(4, gap=9))
    assert "".join(map(keys, later)) == "yyyy"
    assert keys(await route.request()) == "x"


@virtually
async def test_when_every_entry_rests_the_request_waits_for_the_first_to_wake():
    urls = [keyed("x"), keyed("y")]
    route = Rig(script(limited(30), limited(5), 200), BY_URL, urls=urls, balance="failover")
    request = await route.request()
    assert keys(request) == "xyy"
    assert 5 < request.times[2] < 6.1


@virtually
async def test_a_request_is_refused_only_if_every_entry_rests_past_its_deadline():
    route = Rig(script(limited(300)), BY_URL, urls=[keyed("x"), keyed("y")])
    assert (await route.request()).attempts == 2
    request = await route.request()
    assert (request.reason, request.attempts) == ("retry_after", 0)


@pytest.mark.parametrize("other", [20, 600])
@virtually
async def test_a_short_wait_for_one_entry_beats_a_long_pause_of_another(other):
    urls = [keyed("x"), keyed("y")]
    route = Rig(script(limited(other), 200, limited(1), 200), BY_URL, urls=urls, balance="failover")
    await route.request()
    request = await route.request()
    assert (keys(request), request.reason) == ("yy", None)
    assert 1 < request.took < 1.3


@pytest.mark.parametrize("other", [200, "reset"])
@virtually
async def test_an_entry_that_rests_is_not_probed(other):
    down = Say(503, headers={"retry-after": "600"})
    policy = {"breaker": {"failures": 1}} | BY_URL
    urls = [keyed("x"), keyed("y")]
    route = Rig(lambda sent: down if key_of(sent) == "x" else other, policy, urls=urls)
    await finished(await route.requests(100, gap=0.5, method="POST"))
    assert Counter(map(key_of, route.sent))["x"] == 1


@virtually
async def test_an_entry_that_has_recovered_is_noticed_while_the_healthy_one_rests():
    policy = {"breaker": {"failures": 1}} | BY_URL
    urls = [keyed("x"), keyed("y")]
    route = Rig(script(503, limited(600), 200), policy, urls=urls, balance="failover")
    await route.requests(1, gap=1)
    assert keys(await route.request()) == "x"


@pytest.mark.parametrize("burst", [5, None])
@virtually
async def test_three_keys_give_a_job_three_quotas(burst):
    quota = Behaviour(0.05, quota=Quota(20, burst))
    models = {key: Model(quota, Random(key)) for key in "xyz"}

    def upstream(sent):
        reply = models[key_of(sent)].reply(now())
        return limited(1) if reply.retry_after else Say(after=reply.delay)

    async def worker(count):
        return [(await route.request()).reason for _ in range(count)]

    policy = {"extends": "batch"} | BY_URL
    route = Rig(upstream, policy, urls=[keyed(key) for key in "xyz"])
    jobs = [route.clock.loop.create_task(worker(60)) for _ in range(30)]
    assert {reason for job in jobs for reason in await job} == {None}
    assert 1800 / now() >= 0.9 * 60


@pytest.mark.parametrize(("fault", "accounts"), [("reset", 1), ("connect", 2)])
@virtually
async def test_a_key_that_may_have_been_used_stays_with_its_account(fault, accounts):
    urls = [keyed("x"), keyed("y"), keyed("x", host="b")]
    policy = {"retry": {"idempotency_key": "honor"}}
    route = Rig(script(fault, fault, 200), policy, urls=urls, balance="failover")
    request = await route.request("POST", {"idempotency-key": "k"})
    assert (request.reason, len(set(keys(request)))) == (None, accounts)
    assert "b" in request.hosts


@virtually
async def test_it_is_held_for_its_account_though_another_is_healthy():
    policy = {"retry": {"idempotency_key": "honor"}}
    urls = [keyed("x"), keyed("y", host="b")]
    route = Rig(script("reset", "connect", 200), policy, urls=urls, balance="failover")
    route.reachable = lambda _: now() > 2
    request = await route.request("POST", {"idempotency-key": "k"})
    assert (keys(request), request.reason) == ("xxx", None)
    assert request.took > 2
