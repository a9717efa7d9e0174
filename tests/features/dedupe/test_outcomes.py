"""What a request with a key gets, by what became of the key's first use."""

import asyncio

import pytest

from tests.features.dedupe.proxies import PretendedStore, Proxy
from tests.support.rig import HANG, Say, finished, script, virtually

RAN, REPLAYED = (200, None, False), (200, None, True)
DUPLICATE, REUSED = (None, "duplicate", False), (None, "key_reused", False)
VOUCHED = {"retry": {"rules": [{"when": {"statuses": 429}, "safe_to_repeat": True}]}}


@pytest.fixture(params=["in the process", "in a store"])
def pair(request):
    """Makes two ways to one set of records: one proxy twice, or two proxies."""

    def make(upstream, policy=None, **settings):
        if request.param == "in the process":
            return (Proxy(upstream, None, policy, **settings),) * 2
        store = PretendedStore()
        return tuple(Proxy(upstream, store, policy, **settings) for _ in range(2))

    return make


@virtually
async def test_copies_wait_for_the_first_and_later_ones_get_its_response_at_once(pair):
    one, other = pair(script(Say(200, 20)))
    first, copies = one.post(), [other.post() for _ in range(5)]
    assert (await first).verdict == RAN
    for copy in [*await finished(copies), late := await other.post()]:
        assert (copy.verdict, copy.run, copy.success_via) == (REPLAYED, first.run, "dedupe")
        assert copy.sent == []
    assert max(copy.took for copy in copies) < 20.3
    assert late.took < 0.01


@virtually
async def test_requests_with_no_key_or_with_different_keys_all_run(pair):
    one, _ = pair(script(200))
    requests = await finished([one.post(key) for key in ("", "", "a", "b")])
    assert [each.verdict for each in requests] == [RAN] * 4


@virtually
async def test_a_copy_whose_deadline_comes_first_is_a_duplicate(pair):
    one, other = pair(script(Say(200, 5)))
    first, copy = one.post(), await other.post(timeout=1)
    assert (copy.verdict, copy.took) == (DUPLICATE, 1)
    assert (await first).verdict == RAN


@pytest.mark.parametrize(("status", "reason"), [(503, "not_idempotent"), (404, None)])
@virtually
async def test_any_whole_response_is_replayed_and_counts_as_it_did(pair, status, reason):
    one, other = pair(script(status, 200))
    assert (await one.post()).verdict == (status, reason, False)
    assert (await other.post()).verdict == (status, reason, True)


@pytest.mark.parametrize("fault", ["connect", 429])
@virtually
async def test_a_key_whose_request_never_ran_passes_to_exactly_one_copy(pair, fault):
    one, other = pair(script(*[fault] * 4, 200), VOUCHED)
    first, copies = one.post(), [other.post() for _ in range(3)]
    assert (await first).reason == "attempts_exhausted"
    assert sorted(each.verdict for each in await finished(copies)) == [RAN, REPLAYED, REPLAYED]


@virtually
async def test_a_copy_that_takes_the_key_over_keeps_its_own_deadline(pair):
    one, other = pair(script(*["connect"] * 4, HANG), {"timeouts": {"total": "3s"}})
    one.post()
    copy = await other.post()
    assert (len(copy.sent), copy.took) == (1, pytest.approx(3, abs=0.01))


@pytest.mark.parametrize("fallback", [None, {"status": 500}, {"upstream": "http://z"}])
@pytest.mark.parametrize("fault", ["reset", "stale", "invalid", HANG])
@virtually
async def test_after_a_lost_response_the_key_never_runs_again(pair, fault, fallback):
    one, other = pair(script(fault, 200), {"timeouts": {"total": "60s"}}, fallback=fallback)
    assert len((await one.post()).sent) == 1
    copy = await other.post()
    assert (copy.verdict, copy.fallback, copy.sent) == (DUPLICATE, None, [])


@virtually
async def test_a_fallback_upstreams_response_is_kept_and_a_static_one_is_not(pair):
    def only_z(sent):
        return 200 if sent.host == "z" else "connect"

    one, other = pair(only_z, fallback={"upstream": "http://z"})
    first, copy = await one.post(), await other.post()
    assert (copy.verdict, copy.fallback) == ((200, first.reason, True), "upstream")

    one, other = pair(script(*["connect"] * 4, 200), fallback={"status": 500})
    assert (await one.post()).fallback == "static"
    assert (await other.post()).verdict == RAN


@pytest.mark.parametrize(
    "change",
    [
        {"method": "PATCH"},
        {"target": "/?a"},
        {"authorization": "other"},
        {"cookie": "session=other"},
        {"x-auth-token": "other"},
    ],
)
@virtually
async def test_another_request_with_the_key_is_refused_while_it_runs_and_after(pair, change):
    one, other = pair(script(Say(200, 1)))
    first, during = one.post(), await other.post(**change)
    assert (during.verdict, during.took < 0.01) == (REUSED, True)
    await first
    assert (await other.post(**change)).verdict == REUSED


@virtually
async def test_each_tenant_has_keys_of_its_own(pair):
    one, other = pair(script(200), {"dedupe": {"key": "Tenant"}})
    a, b = await one.post(tenant="a"), await one.post(tenant="b")
    assert (a.verdict, b.verdict) == (RAN, RAN)
    assert (await other.post(tenant="b")).run == b.run


@virtually
async def test_a_key_is_remembered_for_the_ttl_after_its_request_has_ended(pair):
    one, other = pair(script(Say(200, 30)), {"dedupe": {"ttl": "1s"}})
    first = one.post()
    await asyncio.sleep(29)
    assert (await other.post()).run == (await first).run
    await asyncio.sleep(0.7)
    assert (await other.post()).verdict == REPLAYED
    await asyncio.sleep(0.4)
    assert (await other.post()).verdict == RAN


@virtually
async def test_the_attempt_goes_on_without_its_client_and_the_retry_finds_the_response(pair):
    one, other = pair(script(Say(200, 5)))
    first = one.post()
    await asyncio.sleep(1)
    first.task.cancel()
    await first
    assert len(one.claims.detached) == 1
    assert (await other.post()).verdict == REPLAYED
    await asyncio.sleep(0.01)
    assert (first.sent[0].ended >= 5, one.claims.detached) == (True, set())


@virtually
async def test_a_request_that_is_left_before_it_was_sent_is_dropped_and_frees_its_key(pair):
    one, other = pair(script(Say(200, 5)), throttle={"concurrency": 1})
    one.post("ahead")
    queued = one.post()
    await asyncio.sleep(1)
    queued.task.cancel()
    await queued
    assert (await other.post()).verdict == RAN
    assert queued.sent == []


@virtually
async def test_a_waiting_copy_gives_up_its_place_to_another_caller(pair):
    one, other = pair(script(Say(200, 5)))
    one.post()
    copies = [other.post() for _ in range(3)]
    await asyncio.sleep(1)
    assert other.make_room({"authorization": "b"})
    assert [each.reason for each in await finished(copies)] == [None, None, "overloaded"]


@virtually
async def test_a_full_file_drops_the_oldest_responses_and_then_refuses_keys_but_forgets_none():
    one = Proxy(script(Say(200, headers={"x-large": "x" * 2000})), policy={"dedupe": {"ttl": "1m"}})
    one.records.limit = 400_000
    first = [await one.post(str(number)) for number in range(200)]
    assert {each.verdict for each in first} == {RAN}
    again = [(await one.post(each.tag)).verdict for each in first]
    kept = again.count(REPLAYED)
    assert (20 < kept < 150, again) == (True, [DUPLICATE] * (200 - kept) + [REPLAYED] * kept)

    more = [await one.post(str(number)) for number in range(200, 1000)]
    assert (more[-1].reason, more[-1].sent) == ("store_unavailable", [])
    assert one.records.logged[-1] == "keys alone fill limits.dedupe_disk"
    again = [await one.post(each.tag) for each in first + more if each.sent]
    assert {each.verdict for each in again} == {DUPLICATE}

    await asyncio.sleep(200)
    assert [(await one.post(key)).verdict for key in ("0", "new", "new")] == [RAN, RAN, REPLAYED]
    assert one.records.logged[-1] is None


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
@virtually
async def test_a_read_with_a_key_is_left_alone(pair, method):
    one, other = pair(script(200))
    assert [(await each.post(method=method)).verdict for each in (one, other)] == [RAN, RAN]


@pytest.mark.parametrize("fallback", [None, {"status": 500}])
@pytest.mark.parametrize("total", ["auto", "10s", "off"])
@virtually
async def test_the_clients_deadline_ends_its_wait_but_not_the_attempt(pair, total, fallback):
    policy = {"timeouts": {"total": total}}
    one, other = pair(script("connect", Say(200, 3)), policy, fallback=fallback)
    first = await one.post(timeout=1)
    assert (first.reason, first.took) == ("deadline", 1)
    assert (await other.post()).verdict == REPLAYED
    assert [b"x-request-timeout-ms" in each.lines.lower() for each in first.sent] == [0, 0]


@virtually
async def test_a_written_total_still_ends_an_attempt_that_has_outlasted_its_client(pair):
    one, other = pair(script(HANG), {"timeouts": {"total": "10s"}})
    first = await one.post(timeout=1)
    await asyncio.sleep(20)
    assert (first.sent[0].ended, (await other.post()).verdict) == (pytest.approx(10), DUPLICATE)


@virtually
async def test_nothing_is_sent_after_the_clients_deadline_and_the_key_is_then_free(pair):
    one, other = pair(script(Say(200, 5)), throttle={"concurrency": 1})
    one.post("ahead")
    queued = await one.post(timeout=1)
    assert ((await other.post()).verdict, queued.sent) == (RAN, [])


@virtually
async def test_records_outlive_a_reload():
    one = Proxy(script(200))
    await one.post()
    one.configure({})
    one.configure({"dedupe": {"ttl": "1h"}}, hosts="b")
    assert (await one.post()).verdict == REPLAYED


@pytest.mark.parametrize("fault", [{"status": 503}, {"status": 404}, {"error": "reset"}])
@virtually
async def test_an_injected_fault_leaves_the_key_free(pair, fault):
    rehearsal = [{"share": "100%", "match": {"headers": {"X-Chaos": "*"}}} | fault]
    one, other = pair(script(200), inject=rehearsal)
    assert (await one.post(**{"x-chaos": "1"})).sent == []
    assert (await other.post()).verdict == RAN


@virtually
async def test_a_copy_that_takes_the_key_over_gets_the_fallbacks_time_anew(pair):
    upstream = script(Say("connect", 2), Say(200, 0.5))
    one, other = pair(upstream, fallback={"after": "1s", "status": 500})
    first, copy = one.post(), await other.post()
    assert (first.fallback, copy.verdict) == ("static", RAN)


@pytest.mark.parametrize(("method", "verdict"), [("PUT", RAN), ("POST", DUPLICATE)])
@virtually
async def test_after_a_static_fallback_only_a_repeatable_request_runs_again(pair, method, verdict):
    once = {"retry": {"max_attempts": 1}}
    one, other = pair(script(503, 200), once, fallback={"status": 500})
    assert (await one.post(method=method)).fallback == "static"
    assert (await other.post(method=method)).verdict == verdict


@pytest.mark.parametrize("refusal", [401, 429, Say(503, headers={"Retry-After": "1"})])
@virtually
async def test_a_refusal_leaves_the_key_free(pair, refusal):
    one, other = pair(script(refusal, 200))
    assert len((await one.post()).sent) == 1
    assert [(await other.post()).verdict for _ in range(2)] == [RAN, REPLAYED]


@virtually
async def test_a_refusal_after_an_attempt_that_may_have_run_does_not(pair):
    one, other = pair(script("reset", 401, 200))
    assert len((await one.post(method="PUT")).sent) == 2
    assert (await other.post(method="PUT")).sent == []


@pytest.mark.parametrize("total", ["auto", "off"])
@virtually
async def test_a_long_call_whose_client_has_left_still_answers_its_copy(pair, total):
    one, other = pair(script(Say(200, 200)), {"timeouts": {"total": total}})
    first = one.post()
    await asyncio.sleep(30)
    first.task.cancel()
    assert (await other.post()).verdict == REPLAYED


@virtually
async def test_a_hung_call_whose_client_has_left_ends_after_an_hour_and_never_runs_again():
    one = Proxy(script(HANG, 200))
    first = one.post()
    await asyncio.sleep(30)
    first.task.cancel()
    copy = await one.post()
    assert (copy.verdict, copy.sent, one.claims.detached) == (DUPLICATE, [], set())
    assert first.sent[0].ended == pytest.approx(3630)
