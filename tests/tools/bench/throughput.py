"""CPU per request: retry-proxy beside its peers, and beside itself."""

from statistics import median

from tests.tools.bench import paced, wrk
from tests.tools.bench.figures import Goal, Result, ratio, spread
from tests.tools.bench.rig import KIB, MIB, header_routes, origin, prefix_routes, route, running
from tests.tools.bench.wrk import Traffic
from tests.tools.peers.proxies import BASELINE, OURS, TITLES

TIMES, RISE = "{:.2f} times", "{:+.1%}"
FULL_FEATURED = ("caddy", "traefik", "envoy")


def get(rig):
    """Small GETs: 1 KiB responses"""
    rounds = _beside_peers(rig, Traffic())
    goals = _small_request_goals("GETs", rounds)
    if OURS in rounds:
        resident = max(each.resident for each in rounds[OURS])
        goals.append(Goal("GETs: resident memory", resident, "{:.1f} MiB", most=55))
    return _result(rounds, goals)


def post(rig):
    """POSTs of 1 KiB, with 1 KiB responses"""
    rounds = _beside_peers(rig, Traffic(method="POST", body_size=KIB))
    return _result(rounds, _small_request_goals("POSTs", rounds))


def large(rig):
    """1 MiB responses"""
    rounds = _beside_peers(rig, Traffic(("/files/large",), response_size=MIB))
    return _result(rounds, _against_the_best("1 MiB responses", rounds, most=1))


def tls(rig):
    """Small GETs to a verified TLS upstream, over kept connections"""
    rounds = _beside_peers(rig, Traffic(), secure=True)
    return _result(rounds, _against_the_best("TLS upstream", rounds, most=0.8))


def faults(rig):
    """Small GETs, 1,000 a second for every proxy, with 20% of attempts answered 503"""

    # At full load, a proxy that waits before it retries would be offered less than the others.
    def measure(server, seconds=rig.seconds):
        # A proxy that retried nothing would fail 20%, and four attempts fail 0.16%.
        return paced.measure(server, "/flaky", paced.RATE, seconds, may_fail=0.1)

    with (
        origin() as upstream,
        running({name: rig.proxy(name, upstream.url) for name in rig.proxies}) as servers,
    ):
        for server in servers.values():
            measure(server, seconds=1)
        rounds = rig.take_turns(servers, measure)
    result = _result(rounds, _against_the_best("20% of attempts fail", rounds, most=0.7))
    result.heading.append("Succeeded")
    for row, each in zip(result.rows, rounds.values(), strict=True):
        row.append(f"{median(one.succeeded for one in each):.2%}")
    return result


def admission(rig):
    """The cost of admission, with the breaker closed and nobody waiting"""
    policies = {"budget and breaker off": {"budget": "off", "breaker": "off"}, "default": "default"}
    with origin() as upstream:
        contenders = {
            name: (rig.ours([route(upstream.url, policy=policy)]), Traffic())
            for name, policy in policies.items()
        }
        rounds = _compare(rig, contenders)
    without, default = map(_cpu, rounds.values())
    goal = Goal("Admission: CPU per request", ratio(default, without) - 1, RISE, most=0.1)
    return _result(rounds, [goal], "Policy")


def routes(rig):
    """Prefix routes, with requests spread evenly over them"""
    with origin() as upstream:
        contenders = {}
        for count in (20, 200, 2000):
            table, paths = prefix_routes(count, upstream.url)
            contenders[f"{count:,}"] = rig.ours(table), Traffic(tuple(paths))
        rounds = _compare(rig, contenders)
    rises = {name: ratio(_cpu(rounds[name]), _cpu(rounds["20"])) - 1 for name in ("200", "2,000")}
    goals = [
        Goal(f"From 20 to {name} routes: CPU per request", rise, RISE, most=0.2)
        for name, rise in rises.items()
    ]
    return _result(rounds, goals, "Routes")


def hosts(rig):
    """Routes that match by host, or by another header, with requests spread evenly over them"""
    rounds, goals = {}, []
    for header in ("Host", "X-Tenant"):
        with origin() as upstream:
            contenders = {}
            for count in (20, 2000):
                table, lines = header_routes(count, upstream.url, header)
                contenders[f"{count:,} by {header}"] = rig.ours(table), Traffic(tuple(lines))
            rounds |= (pair := _compare(rig, contenders))
        few, many = map(_cpu, pair.values())
        name = f"2,000 routes by {header}: CPU per request against 20"
        goals.append(Goal(name, ratio(many, few), TIMES, most=1.5))
    return _result(rounds, goals, "Routes")


def _beside_peers(rig, traffic, secure=False):
    with origin() as upstream:
        target = (upstream.tls_url, upstream.ca_file) if secure else (upstream.url,)
        return _compare(rig, {name: (rig.proxy(name, *target), traffic) for name in rig.proxies})


def _compare(rig, contenders):
    """Each contender is a proxy that is yet to be started, and its traffic."""
    with running({name: proxy for name, (proxy, _) in contenders.items()}) as servers:
        loads = {name: (servers[name], traffic) for name, (_, traffic) in contenders.items()}
        for load in loads.values():
            wrk.warm_up(*load)
        return rig.take_turns(loads, lambda load: wrk.measure(*load, rig.seconds))


def against(what, cpu, limits):
    """A goal for each peer in `limits` that took part. `cpu` has each proxy's rounds."""
    return [
        Goal(f"{what}: CPU against {TITLES[name]}'s", ratio(cpu[OURS], cpu[name]), TIMES, most=most)
        for name, most in limits.items()
        if {OURS, name} <= cpu.keys()
    ]


def _against_the_best(what, rounds, most):
    rivals = [name for name in FULL_FEATURED if name in rounds]
    if OURS not in rounds or not rivals:
        return []
    worst = max(ratio(_cpu(rounds[OURS]), _cpu(rounds[name])) for name in rivals)
    names = ", ".join(TITLES[name] for name in rivals)
    return [Goal(f"{what}: CPU against the best of {names}", worst, TIMES, most=most)]


def _small_request_goals(what, rounds):
    cpu = {name: _cpu(each) for name, each in rounds.items()}
    goals = against(what, cpu, {"caddy": 0.4, "traefik": 0.5, "envoy": 0.65, "nginx": 3})
    if BASELINE in cpu:
        name = f"{what}: CPU against the baseline's"
        goals.append(Goal(name, ratio(cpu[OURS], cpu[BASELINE]), "{:.3f} times", most=1.05))
    return goals


def _cpu(rounds):
    return [each.cpu for each in rounds]


def _result(rounds, goals=(), subject="Proxy"):
    rows = [
        [
            TITLES.get(name, name),
            spread(_cpu(each), 1),
            spread(one.rate for one in each),
            f"{max(one.resident for one in each):.1f}",
        ]
        for name, each in rounds.items()
    ]
    heading = [subject, "CPU per request, µs", "Requests/s", "Resident, MiB"]
    return Result(heading, rows, list(goals))
