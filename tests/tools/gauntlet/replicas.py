"""What happens to the replicas behind one name, and what a good proxy achieves in each case."""

from dataclasses import dataclass, field, replace
from math import inf

from retry_proxy.simulator.model import Behaviour, Outage
from retry_proxy.simulator.trial import latency
from tests.simulator import world
from tests.simulator.scenarios import targets
from tests.simulator.scenarios.targets import (
    COUNT,
    NO_POST_TWICE,
    PERCENT,
    SECONDS,
    TIMES,
    Target,
    sent_between,
)

RATE = 100
CALM = 3.0  # seconds before anything happens
HEALTHY = Behaviour(latency=0.02)
FAILING = Behaviour(latency=0, error_share=1)


@dataclass(frozen=True)
class Replica:
    """Times are seconds into the trial."""

    listed: tuple = (-inf, inf)  # from when to when the name has its address
    stops: float = inf  # it finishes what it has accepted, and refuses connections
    sickness: Behaviour | None = None
    sickens: float = CALM


@dataclass
class Request(world.Request):
    visits: list = field(default_factory=list)  # of each attempt: when, and which replica


class Load(world.Load):
    def draw(self, random):
        plain = super().draw(random)
        return Request(plain.sent, plain.method)


@dataclass(frozen=True, slots=True)
class Scenario(targets.Scenario):
    replicas: tuple = ()
    one_address: bool = False  # if so, each connection to it goes to a replica drawn at random

    def file(self, urls):
        (url,) = urls
        return {"routes": [{"name": "app", "upstream": url}]}


@dataclass(frozen=True, slots=True)
class BestPeer(Target):
    """Its bound is the lowest figure of any peer in the same run."""


def _scenario(name, story, replicas, seconds, wanted, posts=0.5, **keys):
    upstreams = tuple(
        replace(HEALTHY, outage=Outage("refuse", each.stops, inf)) if each.stops < inf else HEALTHY
        for each in replicas
    )
    loads = (Load(round(RATE * seconds), RATE, posts=posts),)
    return Scenario(name, story, upstreams, loads, wanted, replicas=tuple(replicas), **keys)


def _one_of_three(sickness, sickens=CALM):
    """The sick one has the first address."""
    return [Replica(sickness=sickness, sickens=sickens), Replica(), Replica()]


def _failures(who, *methods):
    def count(requests):
        return sum(not each.succeeded for each in requests if each.method in methods)

    return Target(f"{who} failed", count, COUNT, most=0)


def _visited(requests, since):
    return [replica for each in requests for when, replica in each.visits if when >= since]


NONE_FAILS, NO_GET_FAILS = _failures("requests", "GET", "POST"), _failures("GETs", "GET")


def rolling_restart(every=4.0, late=5.0, calm=CALM, settle=6.0):
    turns = [calm + every * number for number in range(3)]
    old = [Replica((-inf, turn + late), stops=turn) for turn in turns]
    new = [Replica((turn + late, inf)) for turn in turns]
    story = f"replaces a replica every {every:g} s, and the name's answers are {late:g} s late"
    wanted = NONE_FAILS, NO_POST_TWICE
    return _scenario("rolling-restart", story, old + new, turns[-1] + late + settle, wanted)


def replica_failing(fault=15.0):
    def share(requests):
        visited = _visited(requests, CALM + 1)
        return visited.count(0) / max(1, len(visited))

    wanted = NO_GET_FAILS, Target("its share of attempts, from 1 s in", share, PERCENT, most=0.02)
    story = "has a replica that answers 503 at once"
    return _scenario("replica-failing", story, _one_of_three(FAILING), CALM + fault, wanted)


def replica_slow(healthy=10.0, fault=30.0):
    def p99(requests):
        return latency(sent_between(requests, healthy), 0.99)

    def ratio(requests):
        return p99(requests) / latency(sent_between(requests, 0, healthy), 0.99)

    replicas = _one_of_three(replace(HEALTHY, latency=20 * HEALTHY.latency), healthy)
    wanted = Target("p99 over healthy p99", ratio, TIMES, most=2), BestPeer("p99", p99, SECONDS)
    story = "has a replica that becomes twenty times slower"
    return _scenario("replica-slow", story, replicas, healthy + fault, wanted)


def replica_hung(fault=25.0):
    def rate(requests):
        return _visited(requests, CALM + 10).count(0) / (fault - 10)

    wanted = (
        Target("its attempts a second, from 10 s in", rate, TIMES, most=1),  # a breaker's probes
        targets.succeed(0.99, CALM),
    )
    replicas = _one_of_three(replace(HEALTHY, latency=inf))
    story = "has a replica that accepts requests and never responds"
    return _scenario("replica-hung", story, replicas, CALM + fault, wanted)


def one_address(fault=20.0):
    def posts_failed(requests):
        posts = [each for each in sent_between(requests, CALM) if each.method == "POST"]
        return 1 - world.success(posts)

    wanted = NO_GET_FAILS, Target("POSTs failed", posts_failed, PERCENT, most=0.05)
    story = "hides three replicas behind one address, and one answers 503"
    replicas = _one_of_three(FAILING)
    return _scenario("one-address", story, replicas, CALM + fault, wanted, one_address=True)


def scaling(most=30, lasts=14.0):
    def longest_wait(requests):
        first = dict.fromkeys(range(3, most), inf)
        for when, replica in (visit for each in requests for visit in each.visits):
            if replica in first:
                first[replica] = min(first[replica], when)
        return max(first.values()) - CALM

    end = CALM + lasts
    replicas = [Replica()] * 3 + [Replica((CALM, end), stops=end)] * (most - 3)
    wanted = Target("all have traffic after", longest_wait, SECONDS, most=10), NONE_FAILS
    story = f"grows from 3 replicas to {most}; later the new ones all stop at once"
    return _scenario("scaling", story, replicas, end + 8, wanted)


REPLICAS = (rolling_restart, replica_failing, replica_slow, replica_hung, one_address, scaling)
