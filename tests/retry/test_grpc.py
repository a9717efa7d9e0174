"""gRPC calls in the engine: what is retried, what counts as a failure, and what is sent."""

from random import Random

import pytest

from retry_proxy.http import grpc, heads
from retry_proxy.http.outcome import GrpcStatus
from tests.support.rig import HANG, Rig, Say, finished, script, virtually

READS = {"retry": {"methods": ["POST"]}}


class Calls(Rig):
    def message(self, method, target, headers):
        message = super().message(method, target, headers)
        message.is_grpc = True
        return message

    def request(self, method="POST", headers=None, **options):
        return super().request(method, headers, **options)


def ends(status, pushback=None, **headers):
    headers["grpc-status"] = str(GrpcStatus(status).number)
    return Say(200, headers=headers | ({} if pushback is None else {grpc.PUSHBACK: pushback}))


def sent(request, name):
    return [heads.first_value(each.lines, name) for each in request.sent]


OK, UNAVAILABLE = ends("ok"), ends("unavailable")


@pytest.mark.parametrize("status", GrpcStatus)
@virtually
async def test_by_default_one_status_is_retried_four_more_fail_and_the_rest_succeed(status):
    call = await Calls(script(ends(status)), READS).request()
    expected = (1, None)
    if status in ("unknown", "deadline_exceeded", "internal", "data_loss"):
        expected = (1, "not_transient")
    elif status == "unavailable":
        expected = (4, "attempts_exhausted")
    assert (len(call.sent), call.reason) == expected


@pytest.mark.parametrize("headers", [{}, {"grpc-status": "17"}, {"grpc-status": "ok"}])
@virtually
async def test_a_missing_or_unreadable_status_is_unknown(headers):
    policy = {"retry": {"methods": "POST", "grpc_statuses": "unknown"}}
    assert len((await Calls(script(Say(200, headers=headers), OK), policy).request()).sent) == 2


@virtually
async def test_a_call_is_not_repeatable_unless_the_policy_says_so():
    call = await Calls(script(UNAVAILABLE, OK)).request()
    assert (len(call.sent), call.reason) == (1, "not_idempotent")
    assert (await Calls(script("connect", OK)).request()).reason is None


@virtually
async def test_a_rule_takes_a_status_with_the_trailers_that_it_names():
    rule = {
        "when": {"grpc_statuses": "aborted", "headers": {"why": "busy"}},
        "safe_to_repeat": True,
    }
    rig = Calls(script(ends("aborted", why="busy"), ends("aborted")), {"retry": {"rules": [rule]}})
    call = await rig.request()
    assert (len(call.sent), call.reason) == (2, None)


@virtually
async def test_http_statuses_and_grpc_statuses_are_separate_lists():
    policy = {"retry": {"methods": "POST", "grpc_statuses": [], "statuses": [200, 503]}}
    call = await Calls(script(503, UNAVAILABLE, OK), policy).request()
    assert (len(call.sent), call.reason) == (2, None)


@virtually
async def test_the_headers_of_grpc_mean_nothing_in_other_requests():
    rig = Rig(script(Say(503, headers={grpc.PUSHBACK: "-1"}), UNAVAILABLE), READS)
    request = await rig.request("POST", {"grpc-timeout": "1m"})
    assert (request.reason, sent(request, "grpc-timeout")) == (None, ["1m", "1m"])
    assert sent(request, grpc.PREVIOUS_ATTEMPTS) == [None, None]


@pytest.mark.parametrize(
    "policy",
    [
        {},
        {"breaker": {"statuses": ["5xx"]}},
        {"breaker": "off"},
        {"breaker": {"failure_ratio": 0.2}},
    ],
)
@pytest.mark.parametrize("methods", [["POST"], []])
def test_unavailable_meets_the_breaker_and_the_budget_as_a_503_does(policy, methods):
    histories = []

    @virtually
    async def play(kind, bad, good):
        random = Random(1)
        rig = kind(
            lambda sent: bad if 2 < sent.at < 10 or random.random() < 0.1 else good,
            policy | {"retry": {"methods": methods}},
        )
        requests = await finished(await rig.requests(600, gap=0.02, method="POST"))
        histories.append(([(each.times, each.reason) for each in requests], rig.changes))

    play(Calls, UNAVAILABLE, OK)
    play(Rig, 503, 200)
    assert histories[0] == histories[1]


@pytest.mark.parametrize("status", ["resource_exhausted", "internal", "not_found"])
@virtually
async def test_a_quota_or_a_bug_does_not_trip_the_breaker(status):
    rig = Calls(script(ends(status)), {"retry": {"grpc_statuses": "resource_exhausted"}})
    await finished(await rig.requests(50, gap=0.02))
    assert (rig.changes, len(rig.sent)) == ([], 50)


@pytest.mark.parametrize(("pushback", "wait"), [("0", 0), ("20", 0.02), ("3000", 3)])
@virtually
async def test_a_pushback_takes_the_place_of_the_backoff(pushback, wait):
    call = await Calls(script(ends("unavailable", pushback), OK), READS).request()
    assert wait <= round(call.sent[1].at - call.sent[0].ended, 6) <= wait * 1.2 + 0.003


@pytest.mark.parametrize("pushback", ["-1", "", "soon", "1.5", "2147483648", "9" * 5000])
@virtually
async def test_a_negative_or_unreadable_pushback_forbids_a_retry_at_any_url(pushback):
    call = await Calls(script(ends("unavailable", pushback), OK), READS, hosts="ab").request()
    assert (len(call.sent), call.reason) == (1, "told_not_to")


@virtually
async def test_a_pushback_does_not_make_a_status_transient():
    call = await Calls(script(ends("not_found", "1"), OK), READS).request()
    assert (len(call.sent), call.reason) == (1, None)


@virtually
async def test_a_pushback_past_the_deadline_ends_the_call_at_once():
    rig = Calls(script(ends("unavailable", "2000")), READS)
    call = await rig.request(headers={"grpc-timeout": "1S"})
    assert (call.took, call.reason) == (0.01, "retry_after")


@virtually
async def test_a_pushback_pauses_other_calls():
    rig = Calls(script(ends("unavailable", "2000"), OK), READS | {"pause": "on"})
    calls = await finished(await rig.requests(2, gap=0.5))
    assert [each.times[-1] >= 2 for each in calls] == [True, True]


@virtually
async def test_each_attempt_carries_the_time_left_and_the_count_of_those_before():
    rig = Calls(script(UNAVAILABLE, UNAVAILABLE, HANG), READS)
    call = await rig.request(headers={"grpc-timeout": "2S"})
    assert sent(call, "grpc-timeout") == ["2S", "1890m", "1680m"]
    assert sent(call, grpc.PREVIOUS_ATTEMPTS) == [None, "1", "2"]
    assert sent(call, "x-request-timeout-ms") == [None] * 3
    assert (call.took, call.reason) == (2, "deadline")


@pytest.mark.parametrize(
    ("given", "took"),
    [
        ("1H", 60),  # a stream may outlive `total`, which ends with its head
        ("1500001u", 1.5),
        ("0n", 0),
        ("123456789m", 60),
        ("5s", 60),
        (None, 60),
    ],
)
@virtually
async def test_a_timeout_only_shortens_total_and_is_never_shortened_by_it(given, took):
    rig = Calls(script(HANG), {"timeouts": {"total": "60s"}})
    call = await rig.request(headers={"grpc-timeout": given} if given else {})
    assert (sent(call, "grpc-timeout"), call.took) == ([given], took)


@pytest.mark.parametrize(
    ("left", "text"),
    [(0, b"1m"), (1.500001, b"1501m"), (120_000, b"120000S"), (99_999_999 * 3600, b"99999999H")],
)
def test_the_time_left_is_rounded_up_to_a_unit_that_fits(left, text):
    assert grpc.timeout_field(left) == (b"grpc-timeout", text)


@virtually
async def test_the_shorter_of_two_timeouts_counts():
    rig = Calls(script(HANG))
    calls = [rig.request(headers={"grpc-timeout": "2S"}, timeout=each) for each in (1, 3)]
    assert [each.took for each in await finished(calls)] == [1, 2]


@virtually
async def test_impatient_clients_do_not_trip_the_breaker():
    rig = Calls(script(Say(200, 1, OK.headers)))
    await finished(await rig.requests(50, gap=0.02, headers={"grpc-timeout": "10m"}))
    assert rig.changes == []


@pytest.mark.parametrize(
    ("nested", "given", "counts"),
    [
        ("fail_fast", "1", ["1"]),
        ("fail_fast", "0", ["0", "1"]),
        ("retry", "2", ["2", "3"]),
        ("retry", "9" * 400, ["9" * 400, "1"]),
    ],
)
@virtually
async def test_a_clients_own_retry_is_nested(nested, given, counts):
    rig = Calls(script(UNAVAILABLE, OK), {"retry": {"methods": "POST", "nested": nested}})
    call = await rig.request(headers={grpc.PREVIOUS_ATTEMPTS: given})
    assert sent(call, grpc.PREVIOUS_ATTEMPTS) == counts


@pytest.mark.parametrize(("policy", "hosts"), [(READS, "aaaaz"), ({}, "a")])
@virtually
async def test_a_call_that_may_have_run_goes_to_a_fallback_only_if_repeatable(policy, hosts):
    def upstream(sent):
        return OK if sent.host == "z" else UNAVAILABLE

    call = await Calls(upstream, policy, fallback={"upstream": "http://z"}).request()
    assert call.hosts == hosts


@virtually
async def test_an_injected_status_is_met_as_a_real_one():
    fault = {"share": 1, "status": 200, "headers": {"grpc-status": "14"}}
    call = await Calls(script(OK), READS, inject=[fault]).request()
    assert (call.attempts, call.sent, call.reason) == (4, [], "attempts_exhausted")


@pytest.mark.parametrize("seed", range(5))
@virtually
async def test_under_random_faults_every_call_ends_in_time_and_runs_at_most_once(seed):
    random = Random(seed)
    faults = ["connect", "reset", "stale", HANG, 503, UNAVAILABLE, ends("unavailable", "0")]
    rig = Calls(
        lambda _: random.choice([*faults, ends("internal"), *[OK] * 4]),
        {"timeouts": {"attempt": "1s"}},
        hosts="ab",
        fallback={"upstream": "http://z"},
    )
    for call in await finished(await rig.requests(200, 0.01, headers={"grpc-timeout": "3S"})):
        reached = [each.say for each in call.sent if each.say.what != "connect"]
        assert len(reached) <= 1
        assert call.took <= 3
        assert call.reason or reached == [OK]
