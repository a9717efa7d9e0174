import asyncio
from random import Random

import pytest

from tests.support.rig import Rig, Say, finished, script, virtually


def rig(upstream, **policy):
    budget = {"ratio": "50%", "floor": "0.3/s", "window": "10s"}
    return Rig(upstream, {"budget": budget, "breaker": "off"} | policy)


@virtually
async def test_useless_retries_stop_when_the_tokens_are_spent_and_resume_after_the_window():
    route = rig(script(503))
    first, second = await route.request(), await route.request()
    assert (first.attempts, second.attempts, second.reason) == (4, 1, "budget")
    await asyncio.sleep(11)
    assert (await route.request()).attempts == 4


@virtually
async def test_a_retry_that_succeeds_gets_its_token_back_but_earns_none():
    route = rig(lambda sent: 503 if sent.attempt == 1 else 200)
    for _ in range(20):
        assert (await route.request()).reason is None
    assert route.tokens() == 3


@virtually
async def test_successes_earn_tokens_for_as_long_as_the_window():
    route = rig(script(200))
    await finished(await route.requests(10))
    assert route.tokens() == 8
    await asyncio.sleep(10)
    assert route.tokens() == 3


@virtually
async def test_a_retry_that_is_never_sent_gets_its_token_back():
    route = rig(script(503))
    request = route.request()
    await asyncio.sleep(0.05)
    assert route.tokens() == 2
    request.task.cancel()
    await request
    assert route.tokens() == 3


@virtually
async def test_a_retry_after_connect_needs_no_token():
    route = rig(script("connect"), budget={"floor": 0})
    assert (await route.request()).reason == "attempts_exhausted"


@virtually
async def test_a_retry_that_waits_out_a_pause_needs_no_token():
    limited = Say(429, headers={"retry-after": "1"})
    paused = rig(script(limited, 200), budget={"floor": 0}, pause="on")
    assert (await paused.request()).reason is None
    assert (await rig(script(limited, 200), budget={"floor": 0}).request()).reason == "budget"


@virtually
async def test_a_retry_that_the_breaker_will_hold_needs_no_token():
    route = rig(script(503, 200), budget={"floor": 0}, breaker={"failures": 1})
    assert (await route.request()).reason is None


@virtually
async def test_a_written_ratio_is_kept_where_auto_grows():
    async def failed_retries(ratio):
        random, failed, served = Random(1), [], []

        def upstream(sent):
            if random.random() < 0.5:
                served.append(sent)
                return 200
            failed.extend([sent] * (sent.attempt > 1))
            return 503

        route = rig(upstream, budget={"ratio": ratio, "floor": "1/s", "window": "60s"})
        requests = []
        for _ in range(2000):
            requests.append(route.request())
            await asyncio.sleep(random.expovariate(100))
        await finished(requests)
        return len(failed), len(served)

    failed, served = await failed_retries("5%")
    assert 60 < failed <= 0.05 * served + 60
    failed, served = await failed_retries("auto")
    assert failed > 0.2 * served + 60


def crash_at(when, spread, fault, random):
    """What was sent before then is lost, in a scattered order."""

    def upstream(sent):
        return Say(fault, when - sent.at + random.uniform(0, spread)) if sent.at < when else 200

    return upstream


@pytest.mark.parametrize("breaker", ["on", "off"])
@pytest.mark.parametrize("fault", ["reset", "stale", 502])
@pytest.mark.parametrize("spread", [0.001, 0.05, 0.5])
@virtually
async def test_the_retries_after_a_crash_need_no_tokens(spread, fault, breaker):
    route = Rig(crash_at(1, spread, fault, Random(1)), {"breaker": breaker})
    assert {each.reason for each in await finished(await route.requests(700, 0.001))} == {None}


@virtually
async def test_an_upstream_that_keeps_crashing_is_retried_within_the_budget():
    route = rig(lambda sent: Say("reset", 1 - sent.at % 1))
    requests = await finished(await route.requests(700))
    assert sum(each.attempts for each in requests) <= 2 * 700 + 3
