"""The promises, under random policies and any mix of faults, hedges, holds and cancellations."""

import asyncio
from collections import Counter, defaultdict
from math import inf
from random import Random

import pytest

from retry_proxy.http.outcome import Reason
from tests.features.dedupe.proxies import TIMEOUT, PretendedStore, Proxy
from tests.support.rig import Rig, Say, finished, now, virtually

FAULTS = [503, 503, 429, 500, 408, "connect", "reset", "stale", "invalid", "hang"]
VOUCHED = 429
ADDRESSES = {"10.0.0.1": "a", "10.0.0.2": "b", "10.0.0.3": "c"}  # and whose weather each has


def random_settings(random):
    pick = random.choice
    policy = {
        "retry": {
            "max_attempts": pick([1, 2, 4, 9]),
            "idempotency_key": pick(["off", "honor"]),
            "errors": pick([["connect", "reset", "timeout"], ["connect", "reset", "invalid"]]),
            "backoff": {"base": pick(["0s", "20ms", "1s"])},
            "rules": pick(
                [
                    [],
                    [{"when": {"statuses": VOUCHED}, "safe_to_repeat": True}],
                    [{"when": {"errors": "reset"}, "action": "retry_now"}],
                ]
            ),
        },
        "timeouts": {"attempt": pick(["off", "300ms"]), "total": pick(["1s", "8s"])},
        "budget": pick(["on", "off", {"floor": "1/s"}]),
        "breaker": pick(["on", "off", {"failures": 2, "hold": pick(["0s", "500ms"])}]),
        "pause": pick(["off", "on", {"key": "Authorization"}]),
        "hedge": pick(["off", {"after": "30ms"}, {"after": "p50"}]),
    }
    fallback = pick([None, {"upstream": "http://z"}, {"body": "sorry"}])
    return {
        "policy": policy,
        "hosts": pick(["a", "a", "ab", "abc"]),
        "fallback": fallback and fallback | pick([{}, {"after": "400ms"}]),
        "balance": pick(["least_requests", "least_latency", "round_robin", "failover"]),
        "addresses": pick(["auto", "first"]),
        "probe_every": pick(["off", "off", "700ms"]),
        "throttle": pick(["off", "off", {"rate": "40/s"}, {"concurrency": 3}]),
        "probe_path": pick([None, None, "/health"]),
    }


class Weather:
    """Each host is well, flaky or down, and that changes every so often."""

    def __init__(self, random):
        self.random, self.until, self.calm = random, 0, False

    def sickness(self, host):
        if now() >= self.until:
            self.until = now() + self.random.uniform(0.2, 4)
            self.hosts = {
                each: (self.random.choice([0, 0.3, 1, 1]), self.random.sample(FAULTS, k=2))
                for each in "abcz"
            }
        return (0, []) if self.calm else self.hosts[ADDRESSES.get(host, host)]

    def reachable(self, host):
        share, faults = self.sickness(host)
        return share < 1 or "connect" not in faults

    def __call__(self, sent):
        pick = self.random.choice
        share, faults = self.sickness(sent.address or sent.host)
        what = pick(faults) if self.random.random() < share else 200
        headers = pick([{}, {}, {"retry-after": pick(["0.3", "20"])}, {"x-should-retry": "false"}])
        return Say(200, inf) if what == "hang" else Say(what, pick([0, 0.01, 0.1]), headers)


async def storm(seed):
    random = Random(seed)
    weather, settings = Weather(random), random_settings(random)
    route = Rig(weather, seed=seed, dns=random.choice([None, [*ADDRESSES]]), **settings)
    route.reachable = weather.reachable
    requests, loop = [], asyncio.get_running_loop()
    for number in range(250):
        if number == 150 and random.random() < 0.5:
            route.configure(**random_settings(random))
        route.dns = random.sample([*ADDRESSES], k=random.randint(1, 3))
        headers = {"authorization": random.choice("ab")}
        headers |= random.choice([{}, {}, {"idempotency-key": "k"}, {"if-match": '"1"'}])
        method, timeout = random.choice(["GET", "POST", "PUT"]), random.choice([inf, inf, 0.25])
        requests.append(request := route.request(method, headers, timeout))
        if random.random() < 0.2:
            loop.call_later(random.choice([0.01, 0.03, 0.1, random.random()]), request.task.cancel)
        await asyncio.sleep(random.choice([0, 0, 0.01, 0.1, 0.1, 0.1]) or 2 * (number % 90 == 0))
    return route, weather, await finished(requests)


def where_it_may_have_run(request):
    is_vouched = request.route.config.policy.rules.any_safe_to_repeat
    return [
        each.host
        for each in request.sent
        if each.say.what != "connect" and not (each.say.what == VOUCHED and is_vouched)
    ]


def is_refusal(say):
    return say.what == 429 or (say.what == 503 and "retry-after" in say.headers)


def check_nothing_unsafe_ran_twice(request):
    policy, may_have_run = request.route.config.policy, where_it_may_have_run(request)
    if request.method == "GET" or (request.method == "PUT" and "if-match" not in request.headers):
        return
    if "idempotency-key" in request.headers and policy.idempotency_key == "honor":
        assert len({host == "z" for host in may_have_run}) <= 1
    else:
        assert len(may_have_run) <= 1


def attempts_of(sent):
    """One that an address refuses goes on to another."""
    return {(each.request, each.attempt): each.host for each in sent}


def check_it_ended_within_its_bounds(request):
    policy = request.route.config.policy
    per_upstream = Counter(host == "z" for host in attempts_of(request.sent).values())
    assert max(per_upstream.values(), default=0) <= policy.max_attempts
    assert request.took <= policy.timeouts.total * (1 + request.moved) + 0.001
    assert request.took <= request.timeout + 0.001
    assert all(each.ended <= request.started + request.took + 0.001 for each in request.sent)


@pytest.mark.parametrize("seed", range(120))
@virtually
async def test_the_promises_hold(seed):
    route, weather, requests = await storm(seed)
    for request in requests:
        check_nothing_unsafe_ran_twice(request)
        check_it_ended_within_its_bounds(request)
        assert request.task.cancelled() or request.reason is None or request.reason in list(Reason)

    # Each attempt is counted once, and nothing that was granted is still held.
    attempts = sum(each.attempts for each in requests)
    assert route.ended.total() == len(attempts_of(route.sent)) == attempts
    assert not any(route.waiting.values())
    for health in {endpoint.health for each in requests for endpoint in each.route.endpoints}:
        assert (health.in_flight, health.watchers) == (0, {})
        for each in health.replicas.values():
            assert (each.in_flight, each.probes_out, each.slow_start.in_flight) == (0, 0, 0)

    # Every breaker closes again once its upstream is healthy.
    weather.calm = True
    await asyncio.sleep(21)
    after = await finished(await route.requests(30, gap=0.1))
    assert all(each.health.healthy for each in route.route.admission.endpoints)
    assert {each.reason for each in after[-5:]} == {None}


async def keyed_storm(seed, loses_data):
    """Copies of keyed POSTs at three proxies. Clients leave, proxies crash or lose their way to the
    store, and that lags, drops steps and crashes. Returns also when it lost its data."""
    random, store, losses = Random(seed), PretendedStore(), []
    pick, weather, settings = random.choice, Weather(random), random_settings(random)
    settings["policy"]["retry"]["idempotency_key"] = "off"
    store.delays = lambda: [pick([0.001] * 30 + [0.08, 0.5, 4, 20, inf]) for _ in range(2)]

    def start():
        proxy = Proxy(weather, store, seed=seed, **settings)
        proxy.reachable = weather.reachable
        return proxy

    proxies, requests, loop = [start() for _ in range(3)], [], asyncio.get_running_loop()
    for number in range(200):
        index, caller = random.randrange(3), pick("aaaaaab")
        key = str(number // 5 - pick([0, 0, 0, 1, 2, 9]))
        request = proxies[index].post(key, timeout=pick([inf, inf, 0.25]), authorization=caller)
        requests.append(request)
        if random.random() < 0.2:
            loop.call_later(pick([0.001, 0.002, 0.01, random.random()]), request.task.cancel)
        await asyncio.sleep(pick([0, 0, 0.001, 0.01, 0.1, 0.5]) + 7 * (number % 60 == 59))
        if (event := random.random()) < 0.04:
            await proxies[index].crash()
            proxies[index] = start()
        elif event < 0.06:
            proxies[index].link.is_cut = True
            loop.call_later(pick([1, 8]), setattr, proxies[index].link, "is_cut", False)
        elif event < 0.08:
            store.is_down = True
            loop.call_later(pick([0.05, 1]), setattr, store, "is_down", False)
            if loses_data:
                store.empty()
                losses.append(now())
    await finished(requests)
    await asyncio.sleep(100)
    for proxy in proxies:
        assert (proxy.claims.detached, proxy.claims.memory.used) == (set(), 0)
        assert not any(proxy.waiting.values())
        assert proxy.ended.total() == len(proxy.sent)
    return requests, losses


@pytest.mark.parametrize("seed", range(60))
@virtually
async def test_with_dedupe_a_key_runs_again_only_if_the_store_has_lost_its_data(seed):
    requests, losses = await keyed_storm(seed, loses_data=seed % 3 == 0)
    runs, by_run = defaultdict(list), {str(id(each)): each for each in requests}
    for request in requests:
        runs[request.tag] += [request] * sum(
            each.say.what != "connect" and not is_refusal(each.say) for each in request.sent
        )
        if request.took is not None:
            limit = request.route.config.policy.timeouts.total * (1 + request.moved)
            # It waits for the store to take its key, and then its outcome.
            assert request.took <= min(limit + TIMEOUT, request.timeout) + TIMEOUT + 0.001
        if request.replayed:
            first = by_run[request.run]
            assert (first.tag, request.sent) == (request.tag, [])
            assert first.headers["authorization"] == request.headers["authorization"]
            assert request.status in (None, *(each.say.what for each in first.sent))
    for ran in runs.values():
        since = min((each.started for each in ran), default=0)
        until = max((each.sent[-1].at for each in ran), default=0)
        assert len(ran) <= 1 + sum(since <= at <= until for at in losses)
    assert any(runs.values())
