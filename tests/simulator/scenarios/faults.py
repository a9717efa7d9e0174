"""Nine ways in which upstreams fail, and what a good proxy achieves in each."""

from retry_proxy.simulator import trial as scenarios
from retry_proxy.simulator.trial import CALM, Requests
from retry_proxy.simulator.trial import latency as latency_at
from tests.simulator.scenarios.targets import (
    COUNT,
    NO_POST_TWICE,
    PERCENT,
    SECONDS,
    Target,
    fails_quickly,
    load_at_most,
    succeed,
    targets_of,
)
from tests.simulator.world import success

TUNED = {"timeouts": {"attempt": "1s"}, "pause": "on"}


@targets_of(scenarios.flaky, TUNED)
def flaky(**_):
    return succeed(0.995), load_at_most(1.35)


@targets_of(scenarios.restart, TUNED)
def restart(fault, **_):
    return succeed(0.995, CALM, CALM + fault, "success of those hit"), NO_POST_TWICE


@targets_of(scenarios.brownout, TUNED)
def brownout(fault, **_):
    return succeed(0.995, CALM, CALM + fault, "success of those hit"), load_at_most(
        1.3, CALM, CALM + fault, "load of those hit"
    )


@targets_of(scenarios.outage, TUNED)
def outage(fault, **_):
    end = CALM + fault

    def time_to_recover(requests: Requests) -> float:
        return max((each.sent - end for each in requests if not each.succeeded), default=0.0)

    return (
        load_at_most(0.1, CALM, CALM + fault, "load of those hit"),
        fails_quickly(end),
        Target("served again after", lambda all: max(0, time_to_recover(all)), SECONDS, most=1.5),
    )


@targets_of(scenarios.throttled, TUNED)
def throttled(rate, fault, **_):
    def refusals(requests: Requests) -> float:
        return sum(status == 429 for each in requests for _, status in each.arrivals)

    return succeed(0.995), Target(
        "429s drawn", refusals, COUNT, most=max(1, round(rate * fault)) / 6
    )


@targets_of(scenarios.metastable, TUNED)
def metastable(fault, **_):
    return (succeed(0.99, CALM + fault + 5, who="success from 5 s after"),)


@targets_of(scenarios.tail, TUNED | {"hedge": {"after": "p95"}})
def tail(**_):
    p99 = Target("p99", lambda all: latency_at(all, 0.99), SECONDS, most=0.06)
    return succeed(1), p99, load_at_most(1.1)


@targets_of(scenarios.lost_reply, TUNED)
def lost_reply(**_):
    def gets(requests: Requests) -> float:
        return success([each for each in requests if each.method == "GET"])

    return Target("success of GETs", gets, PERCENT, least=0.995), NO_POST_TWICE


@targets_of(scenarios.cut_download, TUNED)
def cut_download(**_):
    return (succeed(0.99, who="whole"),)
