"""By default the proxy cuts no call that works, and still makes room when an upstream hangs."""

import asyncio

import pytest

from retry_proxy.http import heads
from tests.support.rig import HANG, Rig, Say, finished, script, virtually

REPORT = Say(after=70)


@pytest.mark.parametrize("policy", [None, "none", {"timeouts": {"total": "off"}}])
@pytest.mark.parametrize("method", ["GET", "POST"])
@virtually
async def test_a_report_that_takes_70_seconds_arrives(policy, method):
    request = await Rig(script(REPORT), policy).request(method)
    assert (request.status, request.reason, request.took) == (200, None, 70)


@virtually
async def test_a_clients_long_deadline_is_kept_and_passed_on():
    rig = Rig(script(REPORT, HANG))
    served, hung = [await rig.request(timeout=300) for _ in range(2)]
    assert (served.status, hung.reason, hung.took) == (200, "deadline", 300)
    assert heads.first_value(served.sent[0].lines, "x-request-timeout-ms") == "300000"


@virtually
async def test_a_written_total_is_a_hard_limit():
    request = await Rig(script(REPORT), {"timeouts": {"total": "60s"}}).request(timeout=300)
    assert (request.reason, request.took) == ("deadline", 60)


@pytest.mark.parametrize(("total", "reason"), [("auto", "deadline"), ("off", None)])
@virtually
async def test_no_retry_starts_after_a_minute_unless_total_is_off(total, reason):
    request = await Rig(script(Say(503, 70), 200), {"timeouts": {"total": total}}).request()
    assert (request.reason, request.attempts) == (reason, 1 if reason else 2)


@pytest.mark.parametrize("fallback", [{"upstream": "http://z"}, {"body": "sorry"}])
@virtually
async def test_only_a_fallback_that_can_take_over_cuts_a_call_after_a_minute(fallback):
    rig = Rig(lambda sent: 200 if sent.host == "z" else REPORT, fallback=fallback)
    read, write = await finished([rig.request(), rig.request("POST")])
    assert (read.fallback is not None, round(read.took)) == (True, 60)
    assert (write.fallback, write.status, write.took) == (None, 200, 70)


@virtually
async def test_the_oldest_attempt_that_has_hung_for_a_minute_makes_room():
    rig = Rig(script(HANG))
    oldest, older, young = await rig.requests(3, gap=20)
    await asyncio.sleep(21)
    assert [rig.make_room() for _ in range(3)] == [True, True, False]
    assert [each.reason for each in await finished([oldest, older])] == ["deadline"] * 2
    assert (young.reason, rig.ended["first", "timeout"]) == ("unfinished", 2)


@pytest.mark.parametrize("total", ["off", "1h"])
@virtually
async def test_an_attempt_that_the_file_gives_more_time_keeps_it(total):
    rig = Rig(script(HANG), {"timeouts": {"total": total}})
    await rig.requests(1, gap=600)
    assert not rig.make_room()
