"""Scenarios with targets, and the targets that several of them share."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from functools import wraps
from math import inf
from typing import Any

from retry_proxy.simulator import trial
from retry_proxy.simulator.trial import CALM, SERVICES, Requests, load
from retry_proxy.simulator.trial import latency as latency_at
from tests.simulator.world import Load, success

PERCENT, TIMES, COUNT, SECONDS = "{:.1%}", "{:.2f}", "{:.0f}", "{:.3f} s"


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    measure: Callable[[Requests], float]
    unit: str  # a format for the figure
    least: float = -inf
    most: float = inf

    def is_met(self, figure: float) -> bool:
        return self.least - 1e-9 <= figure <= self.most + 1e-9

    def show(self, figure: float) -> str:
        return self.unit.format(figure)

    def __str__(self) -> str:
        bound = (
            f"<= {self.show(self.most)}" if self.least == -inf else f">= {self.show(self.least)}"
        )
        return f"{self.name} {bound}"


@dataclass(frozen=True, slots=True)
class Scenario(trial.Scenario):
    """With what the proxy must achieve in it, and under which settings."""

    targets: tuple[Target, ...]
    policy: dict[str, Any] = field(default_factory=dict)  # over the defaults, written as in a file
    throttle: dict[str, Any] | None = None  # the upstream's, written as in a file

    def file(self, urls: Sequence[str]) -> dict[str, Any]:
        """The policy file that the targets are set for."""
        route = {"name": "app", "upstream": "app", "policy": self.policy}
        routes = [route]
        if self.grpc_error is not None:
            retry = {"methods": ["POST"], "grpc_statuses": ["unavailable", "resource_exhausted"]}
            policy = self.policy | {"retry": self.policy.get("retry", {}) | retry}
            reads = {"name": "reads", "match": {"prefix": SERVICES["GET"]}, "policy": policy}
            routes.insert(0, route | reads)
        return {
            "upstreams": {"app": {"urls": list(urls), "throttle": self.throttle or "off"}},
            "routes": routes,
        }

    def missed(self, requests: Requests) -> list[str]:
        figures = ((target, target.measure(requests)) for target in self.targets)
        return [f"{each}: {each.show(value)}" for each, value in figures if not each.is_met(value)]


def targets_of(make, policy=None):
    """Joins one of `simulate`'s scenarios to a function from its arguments to its targets."""

    def decorate(targets):
        @wraps(make)
        def with_targets(**given):
            arguments = inspect.signature(make).bind(**given)
            arguments.apply_defaults()
            plain, wanted = make(**given), targets(**arguments.arguments)
            loads = tuple(Load(*astuple(each)) for each in plain.loads)
            parts = plain.name, plain.story, plain.upstreams, loads
            return Scenario(*parts, wanted, policy or {}, patience=plain.patience)

        return with_targets

    return decorate


def sent_between(requests: Requests, start: float, end: float = inf) -> Requests:
    return [request for request in requests if start <= request.sent < end]


def succeed(share: float, start: float = 0.0, end: float = inf, who: str = "success") -> Target:
    return Target(who, lambda all: success(sent_between(all, start, end)), PERCENT, least=share)


def load_at_most(most: float, start: float = 0.0, end: float = inf, who: str = "load") -> Target:
    return Target(who, lambda all: load(sent_between(all, start, end)), TIMES, most=most)


NO_POST_TWICE = Target("POSTs repeated", trial.posts_repeated, COUNT, most=0)


def fails_quickly(end: float) -> Target:
    """In an outage that lasts from CALM to `end`, once the breaker has had time to open."""

    def time_to_fail(requests: Requests) -> float:
        late = sent_between(requests, CALM + 6, end)
        return latency_at([each for each in late if not each.succeeded], 0.99)

    return Target("p99 to fail, from 6 s in", time_to_fail, SECONDS, most=0.02)
