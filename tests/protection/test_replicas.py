"""The addresses of one name, in virtual time."""

import asyncio
import socket
import sys
from collections import Counter
from random import Random

import pytest

from tests.support.rig import HANG, Rig, Say, finished, now, script, virtually

A, B, C = THREE = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]


def many(count):
    return [f"10.0.{number // 250}.{number % 250 + 1}" for number in range(count)]


def with_a(sick, **settings):
    return Rig(lambda sent: sick if sent.address == A else 200, dns=THREE, **settings)


def shares(route, since=0):
    counts = Counter(each.address for each in route.sent if each.at >= since)
    return Counter({address: count / counts.total() for address, count in counts.items()})


def states(route):
    return {address: each.state for address, each in route.health().replicas.items()}


async def reasons(route, count, gap=0.01, **options):
    return {each.reason for each in await finished(await route.requests(count, gap, **options))}


@pytest.mark.parametrize("gap", [0, 0.002, 0.1])
@virtually
async def test_equals_get_equal_shares_from_the_first_request_on(gap):
    draw = Random(1).expovariate
    route = Rig(lambda _: Say(after=draw(50)), dns=THREE)
    assert await reasons(route, 900, gap) == {None}
    assert shares(route) == pytest.approx(dict.fromkeys(THREE, 1 / 3), abs=0.06)


@pytest.mark.parametrize(
    ("addresses", "url", "dns", "dialled"),
    [
        ("auto", "http://a", ["10.0.0.1", "100.64.0.1"], {"10.0.0.1", "100.64.0.1"}),
        ("auto", "http://a", ["10.0.0.1", "1.2.3.4"], {""}),
        ("each", "http://a", ["10.0.0.1", "1.2.3.4"], {"10.0.0.1", "1.2.3.4"}),
        ("first", "http://a", THREE, {""}),
        ("each", "http://localhost", THREE, {""}),
        ("each", "http://10.0.0.9", THREE, {""}),
    ],
)
@virtually
async def test_which_names_are_split_into_addresses(addresses, url, dns, dialled):
    route = Rig(script(200), dns=dns, urls=url, addresses=addresses)
    await reasons(route, 20)
    assert set(shares(route)) == dialled


@virtually
async def test_behind_an_http_proxy_the_name_is_not_looked_up():
    route = Rig(script(200), dns=THREE, addresses="each", proxy="http://proxy:3128")
    assert (await reasons(route, 1), route.lookups) == ({None}, [])


@virtually
async def test_a_name_is_looked_up_every_five_seconds_from_its_first_use_until_its_removal():
    route = Rig(script(200), dns=THREE)
    await asyncio.sleep(100)
    await route.request()
    await asyncio.sleep(12)
    route.configure(hosts="b")
    await asyncio.sleep(100)
    assert route.lookups == [100, 105, 110]


@pytest.mark.parametrize("count", [3, 1000])
@virtually
async def test_a_retry_goes_to_another_address(count):
    request = await Rig(script(503), dns=many(count)).request()
    assert len({each.address for each in request.sent}) == min(count, 4)
    assert request.sent[-1].address != request.sent[-2].address


@virtually
async def test_a_hedge_goes_to_another_address():
    route = with_a(HANG, policy={"hedge": {"after": "50ms"}})
    assert await reasons(route, 100, gap=0.1) == {None}
    assert shares(route)[A] > 0


@pytest.mark.parametrize("fault", [503, "reset", "stale"])
@virtually
async def test_a_post_that_may_have_run_goes_to_no_other_address(fault):
    request = await Rig(script(fault), dns=THREE).request("POST")
    assert (len(request.sent), request.reason) == (1, "not_idempotent")


@pytest.mark.parametrize("policy", [None, "none"])
@virtually
async def test_addresses_that_refuse_connections_cost_no_attempt(policy):
    route = Rig(lambda sent: 200 if sent.address == A else "connect", policy, dns=many(30))
    route.reachable = lambda address: address == A
    requests = await finished(await route.requests(50, gap=0.01, method="POST"))
    assert {(each.reason, each.attempts) for each in requests} == {(None, 1)}
    assert route.health().in_flight == 0


@pytest.mark.parametrize("policy", [None, {"breaker": "off"}])
@pytest.mark.parametrize("sick", [Say(503, 0), Say(429, 0), Say(404, 0), Say(after=0.4)])
@virtually
async def test_one_that_fails_fast_or_is_slow_gets_little_until_it_recovers(sick, policy):
    route = with_a(sick, policy=policy)
    await reasons(route, 1000)
    assert shares(route, since=1)[A] < 0.02
    route.upstream = script(200)
    await reasons(route, 1500)
    assert shares(route, since=20)[A] > 0.25


@virtually
async def test_when_all_are_down_requests_are_held_and_probes_are_shared():
    route = Rig(script("connect"), dns=many(30))
    route.reachable = lambda _: False
    requests = await route.requests(10, gap=0.3, method="POST")
    assert (route.state(), len(route.probes) < 70) == ("holding", True)
    route.dns, route.upstream = ["10.9.9.9"], script(200)
    assert {(each.reason, each.sent[-1].address) for each in await finished(requests)} == {
        (None, "10.9.9.9")
    }


@virtually
async def test_the_url_is_open_only_when_every_address_is():
    route = with_a(503)
    await reasons(route, 4000)
    assert (states(route), route.state()) == ({A: "open", B: "closed", C: "closed"}, "closed")
    route.upstream = script(503)
    await reasons(route, 1000)
    assert (route.state(), (await route.request()).reason) == ("open", "breaker_open")


@virtually
async def test_health_and_pools_outlast_look_ups_and_reloads_and_a_lost_address_is_drained():
    route = with_a("connect")
    route.reachable = lambda address: address != A
    await reasons(route, 30)
    route.dns = [A, B, "10.0.0.4"]
    route.configure({"retry": {"max_attempts": 2}})
    await asyncio.sleep(6)
    assert states(route) == {A: "open", B: "closed", "10.0.0.4": "closed"}
    assert [each.address for each in route.transports if not each.is_closed] == route.dns
    assert Counter(each.address for each in route.transports)[B] == 1


@virtually
async def test_a_request_from_before_a_reload_follows_the_name():
    route = Rig(lambda sent: Say(503, 6) if sent.address == A else 200, dns=[A])
    (request,) = await route.requests(1, gap=1)
    route.configure({"retry": {"max_attempts": 2}})
    route.dns = [B]
    assert [each.address for each in (await request).sent] == [A, B]


@virtually
async def test_a_forced_breaker_covers_addresses_that_come_later():
    route = with_a(200)
    await route.request()
    route.health().force(type(route.state()).OPEN)
    route.dns = many(4)
    await asyncio.sleep(6)
    assert [*states(route).values()] == ["open"] * 4


@pytest.mark.parametrize(("error", "kept"), [(socket.EAI_AGAIN, THREE), (socket.EAI_NONAME, [""])])
@virtually
async def test_addresses_outlast_a_failing_resolver_but_not_the_end_of_their_name(error, kept):
    route = with_a(200)
    await route.request()
    route.dns = socket.gaierror(error, "no")
    await asyncio.sleep(34)
    assert [*states(route)] == THREE
    await asyncio.sleep(2)
    assert [*states(route)] == kept


@virtually
async def test_only_the_family_that_connects_is_used():
    route = Rig(script(200), dns=["fd00::1", "fd00::2", A, B])
    await route.request()
    assert [*states(route)] == [""]
    name = route.names("a", 80)
    name.connected(is_ipv6=True)
    name.failed(["fd00::1"])
    assert [*states(route)] == ["fd00::1", "fd00::2"]
    name.failed(["fd00::2"])
    name.connected(is_ipv6=False)
    assert [*states(route)] == [A, B]


@pytest.mark.parametrize("timeout", [1, 1000])
@pytest.mark.parametrize("gap", [0.001, 0.01])
@virtually
async def test_an_address_that_hangs_gets_no_more_than_probes(gap, timeout):
    route = with_a(HANG)
    await route.requests(int(15 / gap), gap, timeout=timeout)
    assert sum(each.address == A and each.at > 10 for each in route.sent) <= 5


@virtually
async def test_with_failover_the_second_url_takes_over_from_one_that_hangs():
    route = Rig(lambda sent: HANG if sent.host == "a" else 200, hosts="ab", balance="failover")
    await route.requests(150, gap=0.1)
    assert Counter(each.host for each in route.sent if each.at > 5.55) == {"a": 1, "b": 93}
    assert route.health().trouble() == "5 requests had no response in 5 s"


@virtually
async def test_a_late_answer_ends_a_hang_and_shows_that_its_class_is_slow():
    route = Rig(script(Say(after=20)), hosts="ab", balance="failover")
    await reasons(route, 10, gap=1)
    assert [state for _, state in route.changes] == ["holding", "closed"]
    began = now()
    await reasons(route, 30, gap=1)
    assert {each.host for each in route.sent if each.at >= began} == {"a"}


@virtually
async def test_when_all_are_silent_none_is_taken_out():
    route = Rig(script(Say(after=70)), dns=THREE)
    assert (await reasons(route, 300, gap=0.1), route.changes) == ({None}, [])


@virtually
async def test_with_probe_every_two_failed_probes_take_an_address_out_before_any_request():
    route = Rig(script(200), dns=THREE, probe_path="/ready", probe_every="5s")
    await asyncio.sleep(1)
    route.reachable = lambda address: address != A
    await asyncio.sleep(8)
    assert states(route)[A] == "closed"
    await asyncio.sleep(2)
    await reasons(route, 30)
    assert set(shares(route)) == {B, C}
    route.reachable = lambda _: True
    await asyncio.sleep(1.1)
    assert states(route)[A] == "closed"
    route.configure(probe_path="/ready")
    probes = len(route.probes)
    await asyncio.sleep(60)
    assert len(route.probes) == probes


async def lines_run(count, upstream):
    route, lines = Rig(upstream, dns=many(count)), Counter()
    await reasons(route, 3000, gap=0.001)
    before = sys.gettrace()
    sys.settrace(trace := lambda _, event, __: lines.update([event]) or trace)
    try:
        await reasons(route, 100)
    finally:
        sys.settrace(before)
    return lines["line"]


@pytest.mark.parametrize("first", [200, 503])
@virtually
async def test_a_request_does_the_same_work_among_a_thousand_addresses(first):
    def upstream(sent):
        return first if sent.attempt == 1 and now() > 3 and len(sent.request.rig.sent) % 4 else 200

    assert await lines_run(1000, upstream) < 1.1 * await lines_run(3, upstream)


def busy(route, sent):
    """How many other attempts its replica is working on."""
    return sum(it.address == sent.address and it.ended is None for it in route.sent) - 1


@pytest.mark.parametrize("status", [404, 429, 500])
@virtually
async def test_one_that_fails_at_once_does_not_beat_those_that_take_seconds(status):
    route = Rig(lambda sent: Say(status, 0.002) if sent.address == A else Say(200, 2), dns=THREE)
    await reasons(route, 1200, 0.05, method="POST")
    assert shares(route)[A] < 0.1


@virtually
async def test_a_new_one_is_not_flooded_before_its_first_response():
    def upstream(sent):
        return Say(503) if now() > 20 and busy(route, sent) >= 40 else Say(200, 10)

    route = Rig(upstream, dns=THREE)
    await route.requests(600, 1 / 8, method="POST")
    route.dns = [B, C, "10.0.0.4"]
    assert await reasons(route, 240, 1 / 8, method="POST") == {None}


@pytest.mark.parametrize("seed", range(10))
@virtually
async def test_none_is_taken_out_while_all_are_slow_by_nature(seed):
    route = Rig(script(Say(200, 60)), dns=THREE, seed=seed)
    assert await reasons(route, 29, 2, method="POST") == {None}
    assert route.changes == []


@virtually
async def test_a_stall_is_not_held_against_one_that_has_since_served_alone():
    stalled = set()
    route = Rig(lambda sent: HANG if sent.address in stalled else 200, dns=[A, B])
    await route.request()
    await asyncio.sleep(4.5)  # the name is about to be looked up again
    stalled.add(A)
    waiting = await route.requests(20, 0)
    await asyncio.sleep(0.1)
    stalled.clear()
    route.dns = [A]
    await asyncio.sleep(0.5)
    for each in waiting:
        each.task.cancel()
    await reasons(route, 300, 0.1)
    route.dns = [A, B]
    await asyncio.sleep(6)
    assert await reasons(route, 600, 0.1, method="POST") == {None}
    assert route.changes == []


@virtually
async def test_an_attempt_that_moves_to_another_address_gives_back_all_that_it_held():
    down = {A, B}
    route = Rig(lambda sent: "connect" if sent.address in down else 200, dns=[A, B])
    route.reachable = lambda address: address not in down
    held = await route.requests(20, 0.05)
    down.discard(B)
    route.configure({"breaker": "off"})
    await finished(held)
    replicas = route.health().replicas.values()
    assert {(it.in_flight, it.slow_start.in_flight, it.probes_out) for it in replicas} == {
        (0, 0, 0)
    }
