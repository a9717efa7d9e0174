"""What a change of settings would have done to a route's last minute, as `/status?history` has it.

Each attempt meets the fate of a real one at about the same time. That leaves two things open: when
an attempt that was cut off would have been answered, and whether a slow request is slow again when
it is repeated. So a change is fine only if it is fine at worst, and worse only if it is at best.
"""

import json
import re
from bisect import bisect_right
from functools import reduce
from itertools import groupby
from math import ceil, inf, sqrt
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from retry_proxy.config import units
from retry_proxy.config.compiled import RouteConfig
from retry_proxy.config.document import Document
from retry_proxy.config.effective import differences
from retry_proxy.config.load import load_document
from retry_proxy.config.problems import ConfigError
from retry_proxy.http.outcome import Fault
from retry_proxy.routing.table import compile_table
from retry_proxy.simulator.comparison import Comparison, duration, percent
from retry_proxy.simulator.model import Behaviour, Reply
from retry_proxy.simulator.trial import KEYED, Load, Request, Scenario
from retry_proxy.telemetry.recorder import METHOD, REASON, REPEATABLE_BY, STATUS
from retry_proxy.telemetry.timings import HISTORY, STEP, Batch, count, quantiles

FEWEST_REQUESTS = 100
PERIOD = 20  # so many attempts stand for a stretch of time, unless an outage begins or ends
GOLDEN = 0.618033988749895  # its multiples cover 0 to 1 more evenly than chance does

_SIMULATED = re.compile(
    r"retry\.(max_attempts|methods|idempotency_key|statuses|errors|backoff|rules)|fallback\.after"
    r"|timeouts\.(attempt|total)|(budget|breaker|hedge|throttle|balance)\b.*"
)
_READS = re.compile(r"(headers|body|json|refusal|grpc_statuses|wait_header): ")  # in a rule
_STAND_INS = {"body": "GET", "key": KEYED}  # where it is not the method that makes it repeatable

Json = dict[str, Any]
Verdict = tuple[str, str, Comparison | None]  # fine, worse or unknown; why; and the figures


def judge(live: Json, settings: Json, most: int, shares_upstream: bool) -> Verdict:
    """`live` is the route's part of `/status`. About `most` of its requests are simulated."""
    ended, attempts = ([Batch(*each) for each in live[name]] for name in ("requests", "attempts"))
    urls = [each["url"] for each in live["urls"] if not each["fallback"]]
    attempts = [batch for batch in attempts if batch.key[0] in urls]
    if count(ended) < FEWEST_REQUESTS or not attempts:
        return "unknown", f"too little traffic, {count(ended)} requests in the last minute", None
    rate = count(ended) / (ended[0].began + STEP - ended[-1].began)
    story = "{:,.1f}/s, p50 {}, p99 {}".format(rate, *map(duration, quantiles(ended, (0.5, 0.99))))
    old, new = map(_own_keys, (live["settings"], settings))
    share = min(1, most / count(ended))
    if "throttle.shared" in old | new:  # a queue depends on the full rate, so take a shorter time
        since, share = ended[0].began - max(STEP, most / rate), 1
        ended = [batch for batch in ended if batch.began >= since]
    try:
        routes = {"now": _rebuilt(old, old, share), "new": _rebuilt(new, old, share)}
    except ConfigError:
        return "unknown", "a rule or the fallback has text that is kept secret", None
    sent = sorted(
        (batch.began + offset - took, _STAND_INS.get(key[REPEATABLE_BY], key[METHOD]))
        for batch in ended
        for key, offset, took in _sample(batch, share)
    )
    loads = tuple(Load(1, start=moment - sent[0][0], method=method) for moment, method in sent)
    longest = max(ended, key=lambda batch: batch.times[-1])  # a client shows its limit by leaving
    patience = longest.times[-1] + (0 if longest.key[REASON] == "client_left" else HISTORY)

    def run(at_best: bool) -> Comparison:
        own = ([each for each in attempts if each.key[0] == url] or attempts for url in urls)
        upstreams = tuple(_replayed(each, sent[0][0], most, at_best) for each in own)
        return Comparison(Scenario("", story, upstreams, loads, patience=patience), routes, 1)

    if (best := run(at_best=True)).is_worse:
        return "worse", best.changes[0], best
    # Other routes or proxies load a throttle too. A breaker goes by runs of faults at one address,
    # which a thin sample of the traffic does not have, nor a mix of several addresses.
    is_thin = share < 1 and rate * share < PERIOD and count(attempts, lambda key: key[2] != "ok")
    blind = ("throttle",) * (shares_upstream or new.get("throttle.shared") == "true")
    blind += ("breaker",) * bool(is_thin or any(each["addresses"][1:] for each in live["urls"]))
    if unseen := [
        key
        for key, *values in differences(old, new)
        if key.startswith(blind) or not _SIMULATED.fullmatch(key) or _READS.search(str(values))
    ]:
        return "unknown", f"the simulator cannot follow {', '.join(unseen)}", None
    real = count(ended, lambda key: key[STATUS] < 400 and not key[REASON]) / count(ended)
    if abs(best.figures["now"]["success"] - real) > 0.03 + 1 / sqrt(len(loads)):
        return "unknown", f"in fact {percent(real)} succeed; try again after a steady minute", best
    if (worst := run(at_best=False)).is_worse:
        return "unknown", "worse, as shown, if slow or cut-off requests are slow for good", worst
    return "fine", ", ".join(best.changes), best


def _own_keys(settings: Json) -> Json:
    """Those of the route's own upstream go without its name."""
    prefix = f"upstreams.{settings.get('upstream')}."
    return {key.removeprefix(prefix): value for key, value in settings.items()}


def _rebuilt(settings: Json, live: Json, share: float) -> RouteConfig:
    """A route with the settings that the simulator can follow, for a share of the traffic."""
    route: Json = {"name": "it", "upstream": "it", "policy": {}}
    entries = (it if isinstance(it, dict) else {} for it in live.get("urls", [{}]))  # as measured
    urls = [{"url": f"http://{n}.test", "weight": it.get("weight")} for n, it in enumerate(entries)]
    upstream = {"urls": urls}
    homes = {"fallback": route, "throttle": upstream, "balance": upstream}
    for key, value in settings.items():
        *above, name = steps = key.split(".")
        if key == "budget.floor":
            value = f"{units.rate(value) * share:f}/s"
        elif key == "fallback.upstream":
            value = "http://fallback"
        if steps[0] == "fallback" or (_SIMULATED.fullmatch(key) and name != "shared"):
            section = homes.get(steps[0], route["policy"])
            reduce(lambda it, step: it.setdefault(step, {}), above, section)[name] = value
    text = json.dumps({"upstreams": {"it": upstream}, "routes": [route]}).encode()
    return compile_table(load_document(Document("", text, lambda _: None), Path())).routes[0]


def _sample(batch: Batch, share: float) -> list[tuple[Any, float, float]]:
    """A share of what the batch counts, each with its key, its moment in the batch and its time."""
    draw = Random(str(batch.key) + str(batch.began)).random
    first, times = draw(), batch.times
    places = ((n + first) / share / batch.size for n in range(ceil(batch.size * share - first)))
    return [(batch.key, draw() * STEP, times[int(place * len(times))]) for place in places]


def _replayed(attempts: list[Batch], start: float, most: int, at_best: bool) -> Behaviour:
    """An upstream that does as one URL did, period by period."""
    starts, share = [-inf], min(1, 4 * most / count(attempts))
    periods: list[list[Reply]] = [[]]
    for began, batches in groupby(reversed(attempts), lambda batch: batch.began):
        replies = [
            _reply(key, took, at_best) for it in batches for key, _, took in _sample(it, share)
        ]
        good = [
            fmean(it.status == 200 for it in each) for each in (periods[-1], replies) if each[4:]
        ]
        if (replies and len(periods[-1]) >= PERIOD) or (good and max(good) - min(good) > 0.5):
            starts.append(began - start)
            periods.append([])
        periods[-1] += replies
    for period in periods:  # so that one draw means much the same in each
        period.sort(key=lambda it: (it.status, it.ending, it.delay))

    def replay(request: Request, now: float) -> Reply:
        """A request makes the same draws under both settings, so chance makes no difference."""
        number, earlier = request.number, len(request.arrivals) + request.refused
        draw = Random(number * 100 + earlier).random() if earlier else number * GOLDEN % 1
        period = periods[bisect_right(starts, now) - 1]
        reply = period[int(draw * len(period))]
        if at_best or reply.status != 200 or reply.delay == inf:
            return reply
        request.needs = max(request.needs, reply.delay)
        return reply._replace(delay=request.needs)

    return Behaviour(replay=replay)


def _reply(key: Any, took: float, at_best: bool) -> Reply:
    _, _, result, status = key
    if result in ("timeout", "cancelled"):
        return Reply(took + 0.01 if at_best else inf)
    if result not in ("ok", "status"):
        return Reply(took, 0, Fault(result))
    # A fault that only a body or a gRPC status shows is taken for a 503.
    return Reply(took, status if status >= 400 else 200 if result == "ok" else 503)
