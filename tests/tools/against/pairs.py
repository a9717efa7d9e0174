"""Pairs of traffic and change. An upstream is a function from an attempt to its fate."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

DROP, NEVER = 0, 30.0  # in place of a status, and of a delay


class Attempt(NamedTuple):
    """What an upstream may go by."""

    chance: Random  # of this attempt
    nature: float  # from 0 to 1, and the same for all attempts of one request
    time: float  # since the load began
    url: int


@dataclass
class Pair:
    name: str
    upstream: Callable[[Attempt], tuple[float, int]]  # the delay and the status
    old: dict  # keys of the policy, and `throttle`, `balance` and `fallback`
    new: dict
    rate: float = 12
    methods: tuple[str, ...] = ("GET",)
    headers: tuple[str, ...] = ()
    patience: float = 8
    urls: int = 1
    burst: int = 1  # requests that are sent together
    is_foreseeable: bool = True  # if not, "unknown" is right too


def takes(least, most, errors=0.0, status=503):
    return lambda it: (
        it.chance.uniform(least, most),
        status if it.chance.random() < errors else 200,
    )


def tail(share, delay):
    return lambda it: (delay if it.chance.random() < share else it.chance.uniform(0.02, 0.04), 200)


def heavy_requests(it):
    return 0.9 if it.nature < 0.08 else it.chance.uniform(0.02, 0.04), 200


def log_normal(it):
    return it.chance.lognormvariate(-2.3, 0.6), 200


def turns_slow(it):
    return it.chance.uniform(0.6, 0.7) if it.time > 20 else 0.03, 200


def first_is_sick(it):
    return 0.02, 503 if it.url == 0 and it.chance.random() < 0.4 else 200


def first_is_slow(it):
    return it.chance.uniform(0.02, 0.04) + 0.5 * (it.url == 0), 200


def brownouts(it):
    return 0.03, 503 if it.time % 10 > 8.5 else 200


def first_is_down(it):
    return 0.03, 503 if it.url == 0 else 200


def rule(status, **keys):
    return retry(rules=[{"when": {"statuses": [status]}, **keys}])


def attempt(time):
    return {"timeouts": {"attempt": time}}


def retry(**keys):
    return {"retry": keys}


FLAKY, HEALTHY = takes(0.02, 0.04, 0.2), takes(0.02, 0.04)
POSTS, KEY = ("POST",), ("Idempotency-Key: k",)
HASTY = retry(backoff="10ms") | {"breaker": "off"}
STATIC = {"fallback": {"status": 200, "body": "stale"}}

PAIRS = [
    Pair("timeout below all", takes(0.6, 0.8), attempt("1s"), attempt("500ms")),
    Pair("timeout just below", takes(0.72, 0.78), attempt("1s"), attempt("700ms")),
    Pair("timeout just above", takes(0.66, 0.7), attempt("1s"), attempt("780ms")),
    Pair("timeout far above", HEALTHY, {}, attempt("1s")),
    Pair("timeout cuts POSTs", log_normal, {}, attempt("200ms"), methods=POSTS),
    Pair("timeout raised", takes(0.3, 0.6), attempt("450ms"), attempt("2s"), methods=POSTS),
    Pair("timeout, turning slow", turns_slow, {}, attempt("400ms")),
    Pair("shorter timeout for hangs", tail(0.1, NEVER), attempt("1s"), attempt("300ms")),
    Pair("total cuts retries", takes(0.2, 0.3, 0.3), {}, {"timeouts": {"total": "400ms"}}),
    Pair("total to spare", FLAKY, {}, {"timeouts": {"total": "7s"}}),
    Pair("no retries, flaky", FLAKY, {}, retry(max_attempts=1)),
    Pair("no retries, healthy", HEALTHY, {}, retry(max_attempts=1)),
    Pair("no retries, POSTs", FLAKY, {}, retry(max_attempts=1), methods=POSTS),
    Pair("more attempts", takes(0.02, 0.04, 0.3), retry(max_attempts=2), retry(max_attempts=3)),
    Pair("status dropped", takes(0.02, 0.04, 0.15, 429), {}, retry(statuses=[502, 503])),
    Pair("unused status dropped", FLAKY, {}, retry(statuses=[503])),
    Pair("500 added", takes(0.02, 0.04, 0.15, 500), {}, retry(statuses=["5xx"])),
    Pair("resets dropped", takes(0.02, 0.04, 0.1, DROP), {}, retry(errors=["connect"])),
    Pair("PUT dropped", FLAKY, {}, retry(methods=["GET"]), methods=("GET", "PUT")),
    Pair("keys ignored", FLAKY, retry(idempotency_key="honor"), {}, methods=POSTS, headers=KEY),
    Pair("long backoff", takes(0.02, 0.04, 0.08), {}, retry(backoff="3s"), patience=2),
    Pair("tiny budget", FLAKY, {}, {"budget": {"ratio": "1%", "floor": "0/s"}}),
    Pair("smaller budget", takes(0.02, 0.04, 0.05), {}, {"budget": {"ratio": "10%"}}),
    Pair("eager breaker", FLAKY, {}, {"breaker": {"failures": 2, "hold": "0s"}}),
    Pair("eager hedge", takes(0.1, 0.14), {}, {"hedge": {"after": "20ms"}}),
    Pair("hedge for a tail", tail(0.04, 0.8), {}, {"hedge": {"after": "100ms"}}),
    Pair("concurrency too low", takes(0.3, 0.4), {}, {"throttle": {"concurrency": 3}}),
    Pair("concurrency to spare", takes(0.3, 0.4), {}, {"throttle": {"concurrency": 20}}),
    Pair("rate too low", HEALTHY, {}, {"throttle": {"rate": "8/s"}}),
    Pair("failover to a slow URL", first_is_slow, {}, {"balance": "failover"}, urls=2),
    Pair("round robin", first_is_sick, {}, {"balance": "round_robin"}, urls=2),
    Pair("fallback removed", FLAKY, retry(max_attempts=1) | STATIC, retry(max_attempts=1)),
    Pair("hasty in brownouts", brownouts, {}, HASTY),
    Pair("longer hold in brownouts", brownouts, {}, {"breaker": {"hold": "7s"}}),
    Pair("no hold in brownouts", brownouts, {}, {"breaker": {"hold": "0s"}}, rate=20),
    Pair("bursts, low rate", HEALTHY, {}, {"throttle": {"rate": "15/s"}}, burst=30),
    Pair("bursts, high rate", HEALTHY, {}, {"throttle": {"concurrency": 100}}, burst=30),
    Pair("breaker off, URL down", first_is_down, {}, {"breaker": "off"}, methods=POSTS, urls=2),
    Pair("retrying 404", takes(0.02, 0.04, 0.3, 404), {}, retry(statuses=[404, 503])),
    Pair("rule cancels 502", takes(0.02, 0.04, 0.1, 502), {}, rule(502, action="cancel")),
    Pair("rule hastens 502", takes(0.02, 0.04, 0.1, 502), {}, rule(502, action="retry_now")),
    Pair(
        "early fallback",
        log_normal,
        STATIC,
        {"fallback": {"body": "stale", "after": "150ms"}},
    ),
    Pair("slow-call breaker", takes(0.3, 0.4), {}, {"breaker": {"slow": "250ms"}}),
    Pair("ratio breaker to spare", FLAKY, {}, {"breaker": {"failure_ratio": "80%"}}),
]
# Each two look the same to the proxy, and end differently.
PAIRS += [
    Pair("cut tail, by chance", tail(0.08, 0.9), {}, attempt("300ms"), is_foreseeable=False),
    Pair("cut tail, by nature", heavy_requests, {}, attempt("300ms"), is_foreseeable=False),
    Pair("no timeout, slow", tail(0.1, 0.6), attempt("500ms"), {}, is_foreseeable=False),
    Pair("no timeout, hangs", tail(0.1, NEVER), attempt("500ms"), {}, is_foreseeable=False),
]
