"""`last_good` over time, and across reloads."""

import asyncio

import pytest

from tests.support.rig import Rig, Say, script, virtually

ONCE = {"retry": {"max_attempts": 1}, "identity_ignores": "x-number"}  # the rig's own header
KEEP = {"last_good": {"max_age": "10s"}}


def rig(*steps):
    route = Rig(script(*steps), ONCE, fallback=KEEP)
    route.route.quotas.responses.limit = 100_000
    return route


@pytest.mark.parametrize(("takes", "served"), [(1, "last_good"), (11, None)])
@virtually
async def test_its_age_counts_when_it_is_served(takes, served):
    route = rig(200, Say(503, after=takes))
    await route.request()
    assert (await route.request()).fallback == served


@virtually
async def test_a_write_during_the_failing_get_drops_it():
    route = rig(200, Say(503, after=2), 204)
    await route.request()
    get, _ = route.request(), route.request("DELETE")
    assert (await get).fallback is None


@pytest.mark.parametrize(
    ("change", "served"),
    [
        ({}, "last_good"),
        ({"hosts": "b"}, None),
        ({"request_headers": {"set": {"Authorization": "other"}}}, None),
        ({"policy": ONCE | {"identity_ignores": ["X-Number", "X-Tenant"]}}, None),
    ],
)
@virtually
async def test_it_survives_a_reload_that_changes_neither_callers_nor_upstream(change, served):
    route = rig(200, 503)
    await route.request(headers={"x-tenant": "alice"})
    route.configure(**{"policy": ONCE, "fallback": KEEP} | change)
    assert (await route.request(headers={"x-tenant": "alice"})).fallback == served


@virtually
async def test_turning_it_off_frees_its_memory_whatever_is_in_flight():
    route = rig(200, Say(after=2))
    memory = route.route.quotas.responses
    await route.request()
    late = route.request(target="/late")
    await asyncio.sleep(1)
    assert memory.used
    route.configure()
    await late
    assert memory.used == 0


@virtually
async def test_an_injected_200_is_not_kept():
    route = rig(503)
    route.configure(ONCE, fallback=KEEP, inject=[{"share": "100%", "status": 200}])
    await route.request()
    route.configure(ONCE, fallback=KEEP)
    assert (await route.request()).fallback is None


@pytest.mark.parametrize(("method", "is_kept"), [("PUT", False), ("GET", True)])
@virtually
async def test_a_write_that_the_fallback_upstream_serves_drops_it(method, is_kept):
    route = Rig(script(200, 503, 200, 503), ONCE, fallback=KEEP | {"upstream": "http://z"})
    route.route.quotas.responses.limit = 100_000
    await route.request()
    assert (await route.request(method)).fallback == "upstream"
    assert ((await route.request()).fallback == "last_good") == is_kept


DATES = {"Date": "Mon, 05 Jan 2026 09:30:00 GMT", "Expires": "Mon, 05 Jan 2026 09:30:04 GMT"}


@pytest.mark.parametrize(
    ("control", "others", "lasts"),
    [
        ("max-age=1", {}, 10),
        ("max-age=60, stale-if-error=60", {}, 10),
        ("max-age=60, No-Cache", {}, 0),
        ('no-cache="X-Secret"', {}, 0),
        ("must-revalidate", {}, 0),
        ("max-age=3, must-revalidate", {}, 3),
        ('max-age="3", proxy-revalidate, stale-if-error=60', {}, 3),
        ("max-age=soon, must-revalidate", DATES, 0),
        ("max-age=60, s-maxage=2", {}, 2),
        ("s-maxage=8", {"Age": "5"}, 3),
        ("must-revalidate", DATES, 4),
        ("must-revalidate", DATES | {"Expires": "0"}, 0),
        ("stale-if-error=0", {}, 0),
        ("max-age=2, stale-if-error=0", {}, 2),
        ("max-age=2, stale-if-error=3", {}, 5),
    ],
)
@virtually
async def test_it_serves_for_as_long_as_its_origin_allows(control, others, lasts):
    route = rig(Say(200, headers={"Cache-Control": control} | others), 503)
    route.configure(ONCE | {"breaker": "off"}, fallback=KEEP)
    await route.request()
    gets = await route.requests(12, gap=1)
    assert [(await each).fallback for each in gets] == ["last_good"] * lasts + [None] * (12 - lasts)


@pytest.mark.parametrize(("seconds", "served"), [(1, None), (5, "last_good")])
@virtually
async def test_a_request_may_limit_how_stale_it_is(seconds, served):
    route, headers = rig(200, Say(503, after=2)), {"Cache-Control": f"stale-if-error={seconds}"}
    await route.request(headers=headers)
    assert (await route.request(headers=headers)).fallback == served
