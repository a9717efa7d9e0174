"""Chooses where an attempt goes: which URL, which of its replicas, and which connection."""

from collections.abc import Callable, Iterable
from itertools import islice
from math import inf
from typing import Generic, Literal, TypeVar

from retry_proxy.http.outcome import BreakerOpen
from retry_proxy.http.transport import ConnectionHealth
from retry_proxy.protection.breaker import State
from retry_proxy.protection.context import RequestContext
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.health import FEW, Replica, quicker
from retry_proxy.protection.latency import two_of, untried
from retry_proxy.protection.permit import Permit

# While another replica is healthy there is no hurry: a probe waits this long for a request that can
# be repeated, and for the response to the probe before it.
PROBE_OVERDUE = 10.0

Balance = Literal["least_requests", "least_latency", "round_robin", "failover"]

# If every server is sick or overloaded, new connections only add to the load. So in each PERIOD a
# pool may open no more for this than it has, plus FLOOR.
PERIOD = 10.0
FLOOR = 10

C = TypeVar("C")


class LoadBalancer:
    """Chooses a URL that the gates would admit, and then one of its replicas."""

    def __init__(self, listed: tuple[Endpoint, ...], balance: Balance) -> None:
        self.listed, self.balance = listed, balance
        self.endpoints = tuple(each for each in listed if each.weight)
        # Each choice moves a URL's next turn back by the inverse of its weight.
        self._due = dict.fromkeys(self.endpoints, 0.0)
        self._latest_due = 0.0

    def healthy_for(self, state: RequestContext) -> list[Endpoint]:
        vetoed = state.vetoed_by
        return [each for each in self.endpoints if each.health.healthy and each not in vetoed]

    def all_open(self) -> bool:
        return all(each.health.state is State.OPEN for each in self.endpoints)

    def refusal(self, now: float) -> BreakerOpen:
        """What a request is told when every breaker is open."""
        healths = [each.health for each in self.endpoints]
        sick = [
            each for health in healths if not health.forced for each in islice(health.sick, FEW)
        ]
        breakers = [each.breaker for each in sick if each.breaker]
        next_probe = min((breaker.probe_due for breaker in breakers), default=now)
        unreachable = bool(breakers) and all(breaker.unreachable for breaker in breakers)
        return BreakerOpen(next_probe - now, unreachable, healths[0].trouble())

    def choose(self, permit: Permit, now: float) -> bool:
        """Grant the permit a replica, if one is healthy."""
        state, preferred = permit.state, permit.preferred
        healthy = self.healthy_for(state)
        if not healthy:
            return False
        if self.grant_probe(permit, now):
            return True
        endpoint = preferred if preferred and preferred in healthy else self.pick(healthy, state)
        replica = endpoint.health.pick(state.sent_to)
        if now >= replica.latency.hung_at and _takes_out(replica, healthy, now):
            return False
        permit.grant(endpoint, replica)
        return True

    def pick(self, endpoints: list[Endpoint], state: RequestContext) -> Endpoint:
        endpoints = untried(endpoints, state.tried)
        if self.balance == "failover" or len(self.endpoints) == 1:
            return endpoints[0]
        if self.balance == "least_latency" and all(each.health.healthy for each in endpoints):
            pair = two_of(endpoints, state.clock.draw)
            replicas = [each.health.pick(state.sent_to) for each in pair]
            return pair[replicas.index(quicker(*replicas))]
        due, by_load = self._due, self.balance == "least_requests"
        for each in endpoints:  # one that was passed over has saved up no turns
            due[each] = max(due[each], self._latest_due)
        best = min(endpoints, key=lambda each: (by_load * each.health.in_flight, due[each]))
        if not state.attempts_here:  # or a sick URL would get every first attempt
            self._latest_due = min(due[each] for each in endpoints)
            due[best] += 1 / best.weight
        return best

    def grant_probe(self, permit: Permit, now: float) -> bool:
        """Send a first attempt to a replica that is not healthy, if it is time to try that."""
        for endpoint in () if permit.state.attempts_here else self.endpoints:
            health = endpoint.health
            is_wanted = health.sick and endpoint not in permit.paused
            for replica, breaker in health.wanting_probes() if is_wanted else ():
                harmless = permit.state.repeatable and not replica.probes_out
                if now >= breaker.probe_due + (0 if harmless else PROBE_OVERDUE):
                    breaker.probing(now, len(health.sick), unhurried=True)
                    permit.grant(endpoint, replica, probe=True)
                    return True
        return False


def _takes_out(hung: Replica, healthy: list[Endpoint], now: float) -> bool:
    """Only if another can take over. When all are silent, the requests may be slow by nature."""
    others = (each for endpoint in healthy for each in endpoint.health.healthy[:FEW])
    return any(each.latency.is_answering(now) for each in others) and hung.take_out()


class Outliers(Generic[C]):
    """Steers one pool's requests away from its failing connections.

    One address may hide several servers, as a Kubernetes Service does, and then a connection is
    the only handle on one. A sick server answers fastest, so its connection is always free: left
    alone, it would get most of the requests, and their retries too.
    """

    def __init__(self, retire: Callable[[C], None]) -> None:
        self.health: dict[C, ConnectionHealth] = {}  # the pool enters each open connection here
        self._retire = retire
        self._paid_until = -inf  # each new connection costs its share of PERIOD

    def choose(self, free: Iterable[C], avoid: ConnectionHealth | None, now: float) -> C | None:
        """The first that is not failing, or None for a new one, or else the least bad.

        A retry names the connection to `avoid`, which is where it failed.
        """
        health, failing = self.health, []
        for each in free:
            if not health[each].failures and health[each] is not avoid:
                return each
            failing.append(each)
        if not failing:
            return None
        failing.sort(key=lambda each: (health[each].keeps_failing(), health[each] is avoid))
        best, worst = failing[0], failing[-1]
        will_do = avoid is None and not health[best].keeps_failing()
        if will_do or not self._may_dial(now):
            return best
        if health[worst].keeps_failing():
            self._retire(worst)
        return None

    def _may_dial(self, now: float) -> bool:
        paid_until = max(self._paid_until, now) + PERIOD / (FLOOR + len(self.health))
        if paid_until > now + PERIOD:
            return False
        self._paid_until = paid_until
        return True
