"""One pause for many proxies, in virtual time, on the real scripts."""

import asyncio

import pytest

from tests.features.fleet.simulated import Fleet, Quota, count_between
from tests.support.rig import Say, now, script, virtually

SHARED = {"pause": {"key": ["Authorization"], "shared": True}}
ALICE, BOB = {"Authorization": "alice"}, {"Authorization": "bob"}


def refusing_once(seconds):
    return script(Say(429, headers={"Retry-After": str(seconds)}), 200)


@virtually
async def test_a_pause_holds_its_caller_on_every_proxy_and_on_a_later_one(server):
    fleet = await Fleet(server, refusing_once(5), SHARED).grow(2)
    ends = now() + 5.01
    fleet[0].request(headers=ALICE)
    await asyncio.sleep(0.015)
    held, free = fleet[1].request(headers=ALICE), fleet[1].request(headers=BOB)
    await asyncio.sleep(2)
    late = await (await fleet.add()).request(headers=ALICE)
    assert (await free).took == 0.01
    for each in (await held, late):
        assert ends <= each.sent[0].at < ends + 1.01


@virtually
async def test_with_scope_url_the_others_rest_only_that_url(server):
    policy = {"pause": {"scope": "url", "shared": True}}
    settings = {"hosts": "ab", "balance": "failover"}
    first, second = await Fleet(server, refusing_once(5), policy, **settings).grow(2)
    assert (await first.request()).hosts == "ab"
    assert (await second.request()).hosts == "b"
    await asyncio.sleep(7)
    assert (await second.request()).hosts == "a"


@pytest.mark.parametrize("everywhere", [False, True])
@virtually
async def test_a_lifted_pause_stays_lifted(server, everywhere):
    fleet = await Fleet(server, refusing_once(600), SHARED).grow(2)
    await fleet[0].request()
    await asyncio.sleep(0.1)
    if everywhere:
        await fleet[1].fleet.lift("app")
    else:
        fleet[1].route.admission.pauses.lift()
    await asyncio.sleep(30)
    fleet[1].configure()
    await asyncio.sleep(0)
    fleet[1].configure(SHARED)
    await fleet.add()
    others = None if everywhere else "retry_after"
    assert [(await each.request()).reason for each in fleet] == [others, None, others]


@virtually
async def test_the_fleet_resumes_at_the_pace_that_the_upstream_took(server):
    quota = Quota(100)
    fleet = await Fleet(server, quota, SHARED).grow(4)
    start = now()
    await asyncio.gather(*(each.poisson(40, 12, timeout=5) for each in fleet))
    times, refused = fleet.times(), quota.refusals[0]
    assert count_between(times, refused + 0.02, refused + 1) == 0
    assert count_between(times, refused + 1, refused + 1.2) <= 40
    assert len(quota.refusals) < 0.05 * len(times)
    assert count_between(times, start + 5, start + 12) >= 0.85 * 700


@virtually
async def test_with_no_key_the_proxies_agree_on_the_caller_and_store_no_secret(server):
    first, second = await Fleet(server, refusing_once(600), {"pause": {"shared": True}}).grow(2)
    await first.request(headers=ALICE, timeout=5)
    await asyncio.sleep(0.1)
    reasons = [(await second.request(headers=each, timeout=5)).reason for each in (ALICE, BOB)]
    assert reasons == ["retry_after", None]
    (notice,) = server.client.xrange("retry-proxy:v1:{fleet}:pause")
    assert "alice" not in str(notice)
