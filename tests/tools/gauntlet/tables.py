"""The gauntlet's two tables. `results` holds the requests of each (scenario name, contender)."""

from dataclasses import replace

from tests.simulator.world import success
from tests.tools.gauntlet.replicas import BestPeer
from tests.tools.gauntlet.trials import TITLES
from tests.tools.peers.proxies import OURS, PEERS
from tests.tools.peers.report import table

CLOSE_ENOUGH = 2.0  # points of success


def figures(scenarios, contenders, results):
    peers = [each for each in contenders if each in PEERS]
    scenarios = [_with_bounds(s, [results[s.name, each] for each in peers]) for s in scenarios]
    rows = []
    for scenario in scenarios:
        for number, target in enumerate(scenario.targets):
            cells = (_cell(target, results[scenario.name, each]) for each in contenders)
            wanted = str(target).replace("<=", "≤").replace(">=", "≥")
            rows.append(["" if number else scenario.name, wanted, *cells])
    misses = [[len(s.missed(results[s.name, each])) for s in scenarios] for each in contenders]
    targets = sum(len(scenario.targets) for scenario in scenarios)
    rows.append(["**Targets met**", f"of {targets}", *(str(targets - sum(m)) for m in misses)])
    rows.append(
        ["**Scenarios passed**", f"of {len(scenarios)}", *(str(m.count(0)) for m in misses)]
    )
    return table(["Scenario", "Target", *(TITLES[each] for each in contenders)], rows, left=2)


def agreement(scenarios, results, simulations):
    rows = []
    for scenario in scenarios:
        real, virtual = success(results[scenario.name, OURS]), success(simulations[scenario.name])
        apart = 100 * abs(real - virtual)
        shown = _marked(f"{apart:.1f}", apart <= CLOSE_ENOUGH)
        rows.append([scenario.name, f"{virtual:.1%}", f"{real:.1%}", shown])
    heading = ["Scenario", "Simulated", "Real sockets", f"Points apart (≤ {CLOSE_ENOUGH:g})"]
    return table(heading, rows)


def _with_bounds(scenario, peers_requests):
    """A target that the best peer sets is left out if none ran."""
    targets = (
        replace(each, most=min(map(each.measure, peers_requests)))
        if isinstance(each, BestPeer)
        else each
        for each in scenario.targets
        if peers_requests or not isinstance(each, BestPeer)
    )
    return replace(scenario, targets=tuple(targets))


def _cell(target, requests):
    figure = target.measure(requests)
    return _marked(target.show(figure), target.is_met(figure))


def _marked(text, met):
    return f"{text} {'✓' if met else '✗'}"
