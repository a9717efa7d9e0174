"""An override, or a reload to fewer attempts, reaches the requests that are under way."""

import asyncio

import pytest

from tests.support.rig import Rig, Say, finished, script, virtually

NO_RETRIES = {"retries": "off"}
OPEN, CLOSED = {"breaker": "open"}, {"breaker": "closed"}
PATIENT = {"retry": {"backoff": {"delays": "20s"}}}
WAITS = {
    "backoff": (503, PATIENT, {}),
    "hold": ("connect", {"breaker": {"hold": "1m"}}, {}),
    "throttle": (503, None, {"throttle": {"rate": "2/m"}}),
}


def override(route, overrides):
    route.override(**overrides)


async def waiting_to_retry(cause):
    fault, policy, settings = WAITS[cause]
    route = Rig(script(fault), policy, **settings)
    route.reachable = lambda _: False
    request = route.request()
    await asyncio.sleep(1)
    assert +route.waiting == {cause: 1}
    return route, request


@pytest.mark.parametrize("cause", WAITS)
@pytest.mark.parametrize(
    ("overrides", "reason"), [(NO_RETRIES, "disabled"), (OPEN, "breaker_open")]
)
@virtually
async def test_a_waiting_retry_ends_at_once_and_gives_back_its_token(cause, overrides, reason):
    route, request = await waiting_to_retry(cause)
    override(route, overrides)
    await request
    assert (request.reason, request.attempts, request.took) == (reason, 1, 1)
    assert request.status == (None if cause == "hold" else 503)
    assert (route.tokens(), +route.waiting) == (100, {})


@pytest.mark.parametrize("cause", WAITS)
@virtually
async def test_a_reload_to_none_stops_it_too(cause):
    route, request = await waiting_to_retry(cause)
    route.configure("none")
    await request
    assert (request.reason, request.attempts, request.took) == ("attempts_exhausted", 1, 1)


@virtually
async def test_an_attempt_in_flight_ends_as_it_will_and_has_no_retry_or_hedge():
    route = Rig(script(Say(503, after=2)), {"hedge": {"after": "1s"}})
    request = route.request()
    await asyncio.sleep(0.5)
    override(route, NO_RETRIES)
    await request
    assert (request.reason, request.attempts, request.took) == ("disabled", 1, 2)


@virtually
async def test_with_retries_off_a_first_attempt_is_still_held_and_a_fallback_still_serves():
    route = Rig(script("connect", 200), fallback={"upstream": "http://z"})
    override(route, NO_RETRIES)
    assert (await route.request()).hosts == "az"
    assert (await route.request()).success_via == "hold"


@pytest.mark.parametrize("policy", [None, "none"])
@virtually
async def test_forced_open_sends_nothing_but_to_the_fallback_and_survives_a_reload(policy):
    settings = {"fallback": {"upstream": "http://z"}, "probe_path": "/up"}
    route = Rig(script(200), policy, **settings)
    override(route, OPEN)
    route.configure(policy, hosts="ab", **settings)
    requests = await finished(await route.requests(20, gap=1))
    assert {(each.hosts, each.reason) for each in requests} == {("z", "breaker_open")}
    assert route.probes == []
    override(route, {})
    assert (await route.request()).reason is None


@virtually
async def test_forced_closed_lets_the_held_go_and_nothing_trips_it():
    route, request = await waiting_to_retry("hold")
    route.upstream = script(200, 503)
    override(route, CLOSED)
    assert (await request).reason is None
    requests = await finished(await route.requests(30, gap=0.01, method="POST"))
    assert ({each.attempts for each in requests}, route.state()) == ({1}, "closed")
    override(route, {})
    assert route.state() == "holding"


@virtually
async def test_forced_open_reaches_a_request_whose_url_a_reload_has_replaced():
    route = Rig(script(Say(503, after=2)))
    request = route.request()
    await asyncio.sleep(1)
    route.configure(hosts="b")
    override(route, OPEN)
    assert ((await request).reason, request.attempts) == ("breaker_open", 1)


@virtually
async def test_an_attempt_timeout_can_be_lifted_and_comes_back():
    route = Rig(script(Say(200, after=2)), {"timeouts": {"attempt": "1s"}, "breaker": "off"})
    route.override(attempt_timeout="off")
    assert (await route.request()).status == 200
    route.override()
    assert (await route.request()).reason == "attempts_exhausted"


@virtually
async def test_a_lifted_timeout_cures_the_requests_that_are_held():
    route = Rig(script(Say(200, after=0.7)), {"timeouts": {"attempt": "500ms"}})
    requests = await route.requests(45, gap=1 / 15)
    assert route.state() == "holding"
    route.override(attempt_timeout="off")
    assert {each.reason for each in await finished(requests)} == {None}


@pytest.mark.parametrize(("value", "ends"), [("3", [2, 2.5, 2.5, 4]), ("off", [2, 2.5, 2.5, 2.5])])
@virtually
async def test_a_new_concurrency_reaches_those_who_wait(value, ends):
    route = Rig(script(Say(200, after=2)), throttle={"concurrency": 1})
    requests = await route.requests(4)
    await asyncio.sleep(0.5)
    route.override(concurrency=value)
    assert sorted(each.took for each in await finished(requests)) == ends


@pytest.mark.parametrize("scope", ["route", "url"])
@pytest.mark.parametrize("reload", [False, True])
@virtually
async def test_a_lifted_pause_lets_those_go_who_waited_for_it(scope, reload):
    route = Rig(script(Say(429, headers={"retry-after": "50"}), 200), {"pause": {"scope": scope}})
    first, second = await route.requests(2, gap=1)
    if reload:
        route.configure()
    route.route.admission.live.lift_pauses()
    assert [each.times[-1] for each in await finished([first, second])] == [2, 2]
