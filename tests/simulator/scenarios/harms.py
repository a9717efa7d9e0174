"""Situations in which a breaker or a budget could do harm. The policy is the default one."""

from math import inf

from retry_proxy.simulator import trial as scenarios
from retry_proxy.simulator.model import Outage
from retry_proxy.simulator.trial import Requests
from tests.simulator.scenarios.targets import (
    PERCENT,
    Scenario,
    Target,
    load_at_most,
    succeed,
    targets_of,
)
from tests.simulator.world import Behaviour, Load, steady


def _poison(name: str, story: str, latency: float, loads: tuple[Load, ...]) -> Scenario:
    targets = (succeed(0.999, who="success of the others"),)
    return Scenario(
        name, f"always says 503 on one path: {story}", (Behaviour(latency),), loads, targets
    )


def poison_few(rate: float = 200, latency: float = 0.005, fault: float = 10) -> Scenario:
    return _poison("poison-few", "10% of requests", latency, steady(rate, fault, poison=0.1))


def poison_most(rate: float = 200, latency: float = 0.005, fault: float = 15) -> Scenario:
    return _poison("poison-most", "90% of requests", latency, steady(rate, fault, poison=0.9))


def poison_bursts(rate: float = 1, latency: float = 0.005, fault: float = 40) -> Scenario:
    bursts = (Load(20, start=start, poison=1) for start in range(1, int(fault), 4))
    posts = (Load(1, rate, start=turn / rate, posts=1) for turn in range(round(rate * fault)))
    loads = (*posts, *bursts)
    return _poison("poison-bursts", "bursts of 20 among sparse POSTs", latency, loads)


def slow_brownout(rate: float = 100, latency: float = 2.5, fault: float = 3.5) -> Scenario:
    upstream = Behaviour(latency, outage=Outage("error", 12, fault))
    story = f"takes {latency:g} s, and answers only 503 for {fault:g} s"
    loads = steady(rate, 12 + fault + 10)
    return Scenario("slow-brownout", story, (upstream,), loads, (succeed(0.99),), patience=30)


def flapping(rate: float = 200, latency: float = 0.05, fault: float = 1) -> Scenario:
    upstream = Behaviour(latency, outage=Outage("refuse", fault, fault, every=2 * fault))
    story = f"refuses connections for {fault:g} s in every {2 * fault:g}"
    return Scenario("flapping", story, (upstream,), steady(rate, 10 * fault), (succeed(0.99),))


def flapping_errors(rate: float = 200, latency: float = 0.05, fault: float = 1) -> Scenario:
    upstream = Behaviour(latency, outage=Outage("error", fault, fault, every=2 * fault))
    story = f"answers only 503 for {fault:g} s in every {2 * fault:g}"
    loads = steady(rate, 10 * fault)
    return Scenario("flapping-errors", story, (upstream,), loads, (succeed(0.99),))


def _twins(name: str, story: str, bad: Behaviour, loads: tuple[Load], share: float) -> Scenario:
    upstreams = (bad, Behaviour(bad.latency))
    return Scenario(name, f"is two URLs, and one {story}", upstreams, loads, (succeed(share),))


def twin_refusing(rate: float = 200, latency: float = 0.005, fault: float = 10) -> Scenario:
    bad = Behaviour(latency, outage=Outage("refuse", 0, inf))
    return _twins("twin-refusing", "refuses connections", bad, steady(rate, fault, 0.5), 0.99)


def twin_failing(rate: float = 200, latency: float = 0.005, fault: float = 10) -> Scenario:
    bad = Behaviour(latency, error_share=1)
    return _twins("twin-failing", "always says 503", bad, steady(rate, fault, 0.5), 0.95)


def coin_toss(rate: float = 200, latency: float = 0.005, fault: float = 15) -> Scenario:
    upstream, targets = Behaviour(latency, error_share=0.5), (succeed(0.85), load_at_most(2))
    return Scenario("coin-toss", "answers half with 503", (upstream,), steady(rate, fault), targets)


@targets_of(scenarios.lone_restart)
def lone_restart(**_):
    return (succeed(1),)


@targets_of(scenarios.lone_blip)
def lone_blip(**_):
    return (succeed(1),)


@targets_of(scenarios.burst_after_idle)
def burst_after_idle(fault, **_):
    return (succeed(1, fault + 20, who="success of the burst"),)


@targets_of(scenarios.twin_hung)
def twin_hung(**_):
    return (succeed(0.99),)


@targets_of(scenarios.overload)
def overload(**_):
    return succeed(1 / 1.5), load_at_most(1.35)


@targets_of(scenarios.quota_job, {"pause": "on"})
def quota_job(**_):
    return (succeed(1),)


@targets_of(scenarios.lasting_excess, {"pause": "on"})
def lasting_excess(rate, fault, **_):
    def used(requests: Requests) -> float:
        arrivals = (arrival for each in requests for arrival in each.arrivals)
        return sum(when < fault and code == 200 for when, code in arrivals) / (rate / 1.5 * fault)

    return (Target("quota used", used, PERCENT, 0.95),)
