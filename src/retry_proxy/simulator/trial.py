"""What a scenario is made of, and what a run of one yields."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from math import inf
from random import Random
from statistics import fmean

from retry_proxy.http import grpc, messages
from retry_proxy.http.outcome import GrpcStatus
from retry_proxy.simulator.model import Behaviour

NUMBER_HEADER = "x-trial-request"  # tells the upstream which of the trial's requests it has got
KEYED = "keyed"  # in place of a method: a POST with an idempotency key
# Every gRPC call is a POST, so a scenario's GETs and POSTs go to two services.
SERVICES = {"GET": "/lab.Reads", "POST": "/lab.Writes"}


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
