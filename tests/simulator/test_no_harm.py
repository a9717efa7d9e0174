"""The fifth promise: what would have succeeded with no proxy succeeds with it.

Each world has several callers and paths at different rates. Some of them always fail, are slow,
or are limited. In other worlds, chance decides who fails. Each runs in virtual time with and
without the proxy.
"""

from collections import Counter
from dataclasses import replace
from importlib.resources import files
from itertools import product
from math import sqrt
from random import Random

import pytest
import yaml

from retry_proxy.simulator.model import Outage, Quota
from tests.simulator.scenarios.targets import Scenario
from tests.simulator.world import Behaviour, Load, simulate, success
from tests.support import compiled

POLICIES = list(yaml.safe_load((files("retry_proxy.config") / "presets.yaml").read_text()))
WORLDS = 8
LONGEST = 400  # requests in one stream
CLIENT_WAITS = 6.0


def trouble(random, may_limit):
    latency = random.choice([0.002, 0.05, 0.5])
    troubles = [
        Behaviour(latency, error_share=1, error_status=random.choice([429, 502, 503, 504])),
        Behaviour(latency, error_share=1),
        Behaviour(latency, reset_share=1),
        Behaviour(random.choice([1, 2])),
        Behaviour(1000),
    ]
    return random.choice(troubles + may_limit * [Behaviour(latency, quota=Quota(2))] * 2)


def world(seed, policy):
    random = Random(seed)
    callers = [f"caller {name}" for name in "abcdef"[: random.randint(1, 6)]]
    paths = [f"/{name}" for name in "uvwxyz"[: random.randint(2, 6)]]
    special = {name: trouble(random, may_limit=True) for name in callers[1:] if coin(random)}
    # A pause stops all of a caller's paths: see "What the protection costs" in the manual.
    special |= {
        name: trouble(random, policy not in ("batch", "llm")) for name in paths[1:] if coin(random)
    }
    pairs, loads = list(product(callers, paths)), []
    for caller, path in [pairs[0], *random.choices(pairs[1:], k=random.randint(1, 7))]:
        is_well = caller not in special and path not in special
        rate = random.choice([0.2, 1, 5] if is_well else [2, 20, 50, 500])
        count = max(1, min(LONGEST, round(rate * random.uniform(8, 45))))
        start, posts = random.choice([0, 0, 3, 7]), random.choice([0, 0, 0.5, 1])
        loads.append(Load(count, rate, start, posts, callers=[caller], path=path))
    upstream = Behaviour(random.choice([0.005, 0.1, 1]), special=special)
    return Scenario("world", "", (upstream,), tuple(loads), (), policy, patience=CLIENT_WAITS)


def coin(random):
    return random.random() < 0.5


def failures(requests):
    return Counter((each.caller, each.path) for each in requests if not each.succeeded)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(WORLDS))
def test_no_healthy_class_does_worse_than_with_no_proxy(seed, policy):
    seed = seed * len(POLICIES) + POLICIES.index(policy)
    scenario = world(seed, policy)
    route = compiled.table(scenario.file(["http://app"])).routes[0]
    direct, proxied = (failures(simulate(scenario, each, seed)) for each in (None, route))
    special = scenario.upstreams[0].special
    is_limited = {name for name, behaviour in special.items() if behaviour.quota}
    harmed = {
        which: count
        for which, count in proxied.items()
        if which not in direct and not is_limited & set(which)
    }
    assert harmed == {}


def several_servers(random, well):
    sick = random.choice(
        [
            Behaviour(0.001, error_share=1, error_status=random.choice([500, 502, 503])),
            Behaviour(0.001, error_share=1, error_waits=(1,)),
            replace(well, error_share=0.5),
            replace(well, reset_share=1),
            replace(well, outage=Outage("error", 5, 1000)),
            replace(well, outage=Outage("refuse", 0, 1000)),
        ]
    )
    return replace(well, others=(sick, *[well] * random.randint(0, 3)))


def random_hints(random, well):
    return replace(
        well,
        error_share=random.choice([0.02, 0.1, 0.3]),
        error_status=random.choice([429, 503]),
        error_waits=random.choice([(1,), (None, 1), (1, 2)]),
    )


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(WORLDS))
@pytest.mark.parametrize("chance", [several_servers, random_hints])
def test_where_chance_decides_no_method_fails_more_than_with_no_proxy(chance, seed, policy):
    seed = seed * len(POLICIES) + POLICIES.index(policy)
    random = Random(seed)
    upstream = chance(random, Behaviour(random.choice([0.005, 0.1, 1])))
    callers = [f"caller {name}" for name in "abc"[: random.randint(1, 3)]]
    traffic = Load(LONGEST, random.choice([1, 10, 40]), posts=random.random(), callers=callers)
    scenario = Scenario("world", "", (upstream,), (traffic,), (), policy, patience=CLIENT_WAITS)
    route = compiled.table(scenario.file(["http://app"])).routes[0]
    direct, proxied = (
        Counter(each.method for each in simulate(scenario, config, seed) if not each.succeeded)
        for config in (None, route)
    )
    for method, count in proxied.items():
        # The two runs draw different luck: allow three standard deviations of their difference.
        assert count - direct[method] <= 3 * sqrt(count + direct[method]), (upstream, traffic)


FAILING = Behaviour(error_share=1)
BAD_ID = Load(1500, 50, path="/orders/1", doomed=True)
BAD_PATHS = [f"/{letter * 3}" for letter in "abcdefghijkl"]
# Each needs one of the breaker's finer rules. The share in the comment succeeds without that rule.
CLOSE_CALLS = {
    # The grace period after closing: 84%.
    "a good id among bad ones": (
        Behaviour(special={"/orders/1": FAILING}),
        (replace(BAD_ID, count=2000, rate=100), Load(60, 3, posts=0.5, path="/orders/2")),
    ),
    # `makes_exception`: 3%.
    "a good id once the breaker is open": (
        Behaviour(special={"/orders/1": FAILING}),
        (BAD_ID, Load(40, 2, start=10, path="/orders/2")),
    ),
    # `forget_oldest`: 13%.
    "a caller recovers while another goes on failing": (
        Behaviour(special={"sick": FAILING, "well": Behaviour(outage=Outage("error", 0, 10))}),
        (
            Load(2500, 50, callers=["sick"], doomed=True),
            Load(20, 2, callers=["well"], doomed=True),
            Load(30, 1, start=12, callers=["well"]),
        ),
    ),
    # `proven`: 91%.
    "a rare request that has worked, while a dozen other paths fail": (
        Behaviour(special=dict.fromkeys(BAD_PATHS, FAILING)),
        (
            *(Load(80, 4, start=3, path=path, doomed=True) for path in BAD_PATHS),
            Load(6, 2, path="/good"),
            Load(5, 0.5, start=12, posts=0.5, path="/good"),
        ),
    ),
    # `begin_trial`: 67%.
    "a burst of POSTs of a new class during a brownout": (
        Behaviour(0.02, outage=Outage("error", 0, 4)),
        (Load(200, 50), Load(100, start=2, posts=1, path="/new")),
    ),
}


@pytest.mark.parametrize("name", CLOSE_CALLS)
def test_the_breaker_tells_what_is_failing_from_what_only_looks_like_it(name):
    upstream, loads = CLOSE_CALLS[name]
    scenario = Scenario("world", "", (upstream,), loads, ())
    route = compiled.table(scenario.file(["http://app"])).routes[0]
    assert success([each for seed in range(2) for each in simulate(scenario, route, seed)]) > 0.99
