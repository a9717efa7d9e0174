"""The scenarios: what one is made of, those that `simulate` offers, and what a run yields."""

import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from math import inf
from random import Random
from statistics import fmean
from typing import Literal

from retry_proxy.http import grpc, messages
from retry_proxy.http.outcome import GrpcStatus
from retry_proxy.simulator.model import Behaviour, Outage, Quota

NUMBER_HEADER = "x-trial-request"  # tells the upstream which of the trial's requests it has got
KEYED = "keyed"  # in place of a method: a POST with an idempotency key
# Every gRPC call is a POST, so a scenario's GETs and POSTs go to two services.
SERVICES = {"GET": "/lab.Reads", "POST": "/lab.Writes"}
CALM = 2.0  # seconds of health before a fault
DEFAULT = ("flaky", "restart", "brownout", "outage", "throttled", "lost-reply")

Kind = Literal["refuse", "error"]
_OUT = {"refuse": "refuses connections", "error": "answers only 503"}


@dataclass(frozen=True, slots=True)
class Load:
    """Open-loop: requests arrive at random at this mean rate, whatever became of the others."""

    count: int
    rate: float = inf
    start: float = 0.0
    posts: float = 0.0
    method: str = "GET"  # of the others

    def draw(self, random: Random) -> "Request":
        sent = self.start + random.random() * self.count / self.rate
        return Request(sent, "POST" if random.random() < self.posts else self.method)


@dataclass(slots=True)
class Request:
    """One client's request, and what became of it."""

    sent: float
    method: str
    succeeded: bool = False  # whether it got a whole, good response from the route's own upstream
    fell_back: bool = False
    took: float = 0.0
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # at an upstream: when, status
    number: int = 0
    refused: int = 0  # attempts that a replayed upstream gave no connection
    needs: float = 0.0  # the seconds that a replayed upstream takes over it

    def message(self, number: int, as_call: bool = False) -> messages.Request:
        fields = [(NUMBER_HEADER.encode(), b"%d" % number)]
        if as_call:
            target = f"{SERVICES[self.method]}/Call"
            call = messages.Request("POST", target, [grpc.CONTENT_TYPE, *fields], "")
            call.is_grpc = call.accepts_trailers = True
            return call
        if self.method == KEYED:
            return messages.Request("POST", "/", [*fields, (b"Idempotency-Key", b"1")], "")
        return messages.Request(self.method, "/", fields, "")


Requests = Sequence[Request]


@dataclass(frozen=True, slots=True)
class Scenario:
    """Failing upstreams, and the load that is sent to them."""

    name: str
    story: str
    upstreams: tuple[Behaviour, ...]
    loads: tuple[Load, ...]
    _: KW_ONLY
    are_replicas: bool = False  # whether the upstreams are the addresses of one URL
    patience: float = 6.0  # how long a client waits
    grpc_error: GrpcStatus | None = None  # if the requests are gRPC calls, what stands for a 5xx

    def over_grpc(self, error: GrpcStatus) -> "Scenario":
        words = {"503": error, "429": GrpcStatus.RESOURCE_EXHAUSTED, "POSTs": "writes"}
        story = self.story.replace("Retry-After: 1", "a pushback of 1 s")
        story = re.sub(rf"\b({'|'.join(words)})\b", lambda found: words[found[1]], story)
        return replace(self, story=f"speaks gRPC, and {story}", grpc_error=error)

    def requests(self, seed: int) -> list[Request]:
        random = Random(seed)
        requests = [load.draw(random) for load in self.loads for _ in range(load.count)]
        return sorted(requests, key=lambda request: request.sent)


def success(requests: Requests) -> float:
    return fmean(request.succeeded for request in requests)


def fallback(requests: Requests) -> float:
    return fmean(request.fell_back for request in requests)


def load(requests: Requests) -> float:
    """Upstream requests for each client request."""
    return fmean(len(request.arrivals) for request in requests) if requests else 0.0


def posts_repeated(requests: Requests) -> int:
    return sum(each.method == "POST" and len(each.arrivals) > 1 for each in requests)


def latency(requests: Requests, share: float) -> float:
    times = sorted(request.took for request in requests)
    return times[min(len(times) - 1, int(len(times) * share))] if times else 0.0


def steady(rate: float, length: float, posts: float = 0.0) -> tuple[Load]:
    return (Load(max(1, round(rate * length)), rate, posts=posts),)


def flaky(rate: float = 200, latency: float = 0.005, fault: float = 10) -> Scenario:
    upstream = Behaviour(latency, error_share=0.2)
    story = "answers 20% with 503"
    return Scenario("flaky", story, (upstream,), steady(rate, fault))


def _outage(
    name: str, kind: Kind, posts: float, *, latency: float, fault: float, rate: float = 200
) -> Scenario:
    upstream = Behaviour(latency, outage=Outage(kind, CALM, fault))
    story = f"{_OUT[kind]} for {fault:g} s" + "; half the requests are POSTs" * bool(posts)
    return Scenario(name, story, (upstream,), steady(rate, CALM + fault + 3, posts))


def throttled(rate: float = 200, latency: float = 0.005, fault: float = 1.2) -> Scenario:
    allowed, loads = max(1, round(rate * 0.4)), steady(rate, fault)
    upstream = Behaviour(latency, quota=Quota(allowed))
    story = f"allows {allowed} a second, then 429 with Retry-After: 1; {loads[0].count} are sent"
    return Scenario("throttled", story, (upstream,), loads)


def metastable(rate: float = 200, latency: float = 0.005, fault: float = 3) -> Scenario:
    upstream = Behaviour(latency, outage=Outage("stall", CALM, fault), capacity=rate * 1.6)
    story = (
        f"is a queue serving {rate * 1.6:g}/s, abandoned requests too; it stalls for {fault:g} s"
    )
    return Scenario("metastable", story, (upstream,), steady(rate, CALM + fault + 10))


def tail(rate: float = 200, latency: float = 0.005, fault: float = 10) -> Scenario:
    upstream = Behaviour(latency, slow_share=0.02)
    story = "takes 500 ms on 2% of requests"
    return Scenario("tail", story, (upstream,), steady(rate, fault))


def lost_reply(rate: float = 200, latency: float = 0.005, fault: float = 8) -> Scenario:
    upstream = Behaviour(latency, reset_share=0.05)
    story = "carries out 5%, then drops the connection; half the requests are POSTs"
    return Scenario("lost-reply", story, (upstream,), steady(rate, fault, posts=0.5))


def cut_download(rate: float = 200, latency: float = 0.005, fault: float = 8) -> Scenario:
    upstream = Behaviour(latency, cut_share=0.2, body_size=256 * 1024)
    story = "breaks off 20% of its 256 KiB bodies halfway"
    return Scenario("cut-download", story, (upstream,), steady(rate, fault))


def _lone(name: str, kind: Kind, latency: float = 0.005, fault: float = 2) -> Scenario:
    upstream = Behaviour(latency, outage=Outage(kind, 0, fault))
    return Scenario(name, f"{_OUT[kind]} for {fault:g} s; one request", (upstream,), (Load(1),))


def burst_after_idle(rate: float = 50, latency: float = 0.05, fault: float = 8) -> Scenario:
    upstream = Behaviour(latency, outage=Outage("error", 0, fault))
    loads = (*steady(rate, fault), Load(50, start=fault + 20))
    story = "is down until the breaker opens, recovers unseen, then gets 50 at once"
    return Scenario("burst-after-idle", story, (upstream,), loads)


def twin_hung(rate: float = 200, latency: float = 0.005, fault: float = 10) -> Scenario:
    upstreams = Behaviour(latency, outage=Outage("hang", 0, inf)), Behaviour(latency)
    story = "is two URLs, and one never answers"
    return Scenario("twin-hung", story, upstreams, steady(rate, fault, posts=0.5))


def sick_replica(rate: float = 200, latency: float = 0.005, fault: float = 10) -> Scenario:
    upstreams = Behaviour(0, outage=Outage("error", CALM, fault)), *[Behaviour(latency)] * 2
    story = f"is three replicas behind one name, and one answers only 503 for {fault:g} s"
    loads = steady(rate, CALM + fault + 3, posts=0.5)
    return Scenario("sick-replica", story, upstreams, loads, are_replicas=True)


def overload(rate: float = 200, latency: float = 0.005, fault: float = 15) -> Scenario:
    upstream = Behaviour(latency, quota=Quota(rate / 1.5, burst=10, status=503, retry_after=None))
    story = "gets 1.5 times its capacity, and sheds the excess with 503"
    return Scenario("overload", story, (upstream,), steady(rate, fault))


def quota_job(rate: float = 100, latency: float = 0.005) -> Scenario:
    upstream, count = Behaviour(latency, quota=Quota(rate, burst=10)), max(1, round(rate * 5))
    story = f"is a token bucket of {rate:g}/s, burst 10; {count} are sent at once"
    return Scenario("quota-job", story, (upstream,), (Load(count),), patience=60)


def lasting_excess(rate: float = 150, latency: float = 0.005, fault: float = 20) -> Scenario:
    upstream = Behaviour(latency, quota=Quota(rate / 1.5, burst=10))
    story = f"is a token bucket of {rate / 1.5:g}/s, burst 10; {rate:g}/s come for {fault:g} s"
    return Scenario("lasting-excess", story, (upstream,), steady(rate, fault))


restart = partial(_outage, "restart", "refuse", 0.5, latency=0.1, fault=2)
brownout = partial(_outage, "brownout", "error", 0, latency=0.1, fault=2)
outage = partial(_outage, "outage", "error", 0, latency=0.005, fault=15)
lone_restart = partial(_lone, "lone-restart", "refuse")
lone_blip = partial(_lone, "lone-blip", "error")

_OFFERED: tuple[Callable[..., Scenario], ...] = (
    *(flaky, restart, brownout, outage, throttled, metastable, tail, lost_reply, cut_download),
    *(lone_restart, lone_blip, burst_after_idle, twin_hung, overload, quota_job, lasting_excess),
    sick_replica,
)
SCENARIOS = {make().name: make for make in _OFFERED}
