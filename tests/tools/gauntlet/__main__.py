"""Put retry-proxy and its peers through the same faults, over real sockets, and print Markdown.

Method. Each trial has a process of its own, which holds the sick upstream and the clients, and
starts a fresh proxy between them on loopback. The load is open-loop, and for one seed every
contender gets the same requests at the same moments. A request succeeds if a whole 200 arrives
before its client gives up. Load counts the clients' requests that reach the upstream; health checks
are not counted, which favours the peers.

retry-proxy runs the file that each scenario names. Each peer runs one configuration throughout,
from tests/tools/peers/templates/gauntlet: four attempts of 1 s each, no POST repeated once sent,
and whichever of its waits, health checks and breakers passed most scenarios. Scripts, plug-ins,
caches and caps on connections are left out.

In the group `replicas`, the upstream is one name for several loopback addresses. retry-proxy has
only its URL, and learns the addresses through libnss-wrapper. HAProxy and Envoy ask a DNS server of
the trial's, and run the configurations in templates/replicas.

With --grpc, the requests are gRPC calls, a 503 is `unavailable`, and the peers do not run. What
were GETs take a route of their own, with `methods: [POST]`.

A second table sets retry-proxy's share of successes beside the simulator's, for the same seed.

  python -m tests.tools.gauntlet --jobs 3
  python -m tests.tools.gauntlet --scenario harms --proxy none retry-proxy
  python -m tests.tools.gauntlet --scenario replicas
  python -m tests.tools.gauntlet --grpc --scenario flaky restart brownout outage
"""

import argparse
import sys

from tests.simulator.scenarios import FAULTS, HARMS, MIXED
from tests.tools.gauntlet import tables, trials
from tests.tools.gauntlet.pool import process_pool
from tests.tools.gauntlet.replicas import REPLICAS
from tests.tools.gauntlet.trials import SCENARIOS
from tests.tools.peers.proxies import OURS
from tests.tools.peers.report import positive, run_command, setting

GROUPS = {"faults": FAULTS, "harms": HARMS, "mixed": MIXED, "replicas": REPLICAS}
TOO_LATE = 0.1  # beyond this, health checks time out for no fault of the upstream's


def main():
    parser = _parser()
    options = parser.parse_args()
    makers = [make for name in options.scenario for make in GROUPS.get(name) or [SCENARIOS[name]]]
    scenarios = [trials.named(make().name, options.grpc) for make in dict.fromkeys(makers)]
    has_replicas = any(make in REPLICAS for make in makers)
    able = trials.FOR_REPLICAS if has_replicas else trials.CONTENDERS
    if options.grpc:  # the peers' configurations are for HTTP/1 only
        if has_replicas:
            parser.error("--grpc: the scenarios with replicas are for HTTP/1 only")
        able = trials.DIRECT, OURS
    contenders = list(dict.fromkeys(options.proxy or able))
    if not set(contenders) <= set(able):
        parser.error(f"--proxy: only these can take part in this run: {', '.join(able)}")
    print(setting([each for each in contenders if each != trials.DIRECT] or [OURS]))
    print(f"Seed {options.seed}; trials run {options.jobs} at a time.", flush=True)

    results = _run_all(scenarios, contenders, options.seed, options.jobs)
    print(f"\n{tables.figures(scenarios, contenders, results)}")
    disturbed = [
        f"{name} with {contender} ({late:.2f} s)"
        for (name, contender), requests in results.items()
        if (late := trials.lateness(SCENARIOS[name](), options.seed, requests)) > TOO_LATE
    ]
    if disturbed:
        print(f"\nThe load ran late; repeat these on a quieter machine: {', '.join(disturbed)}.")
    if OURS in contenders and not has_replicas:
        simulations = {each.name: trials.simulated(each, options.seed) for each in scenarios}
        print("\nSuccess through retry-proxy, of all requests that could succeed:")
        print(f"\n{tables.agreement(scenarios, results, simulations)}")


def _run_all(scenarios, contenders, seed, jobs):
    work = [(s.name, bool(s.grpc_error), each, seed) for s in scenarios for each in contenders]
    results = {}
    with process_pool(jobs) as pool:
        for key, requests in pool.imap_unordered(trials.by_name, work):
            results[key] = requests
            print(f"[{len(results)}/{len(work)}] {': '.join(key)}", file=sys.stderr)
    return results


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.tools.gauntlet",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--scenario",
        nargs="+",
        choices=[*GROUPS, *SCENARIOS],
        default=["faults"],
        metavar="NAME",
        help="a group (the first is the default) or a scenario: %(choices)s",
    )
    parser.add_argument(
        "--proxy",
        nargs="+",
        choices=trials.CONTENDERS,
        metavar="NAME",
        help="any of: %(choices)s (default: all)",
    )
    parser.add_argument("--grpc", action="store_true", help="send gRPC calls")
    parser.add_argument("--seed", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "--jobs", type=positive, default=3, metavar="N", help="trials at once (default: 3)"
    )
    return parser


if __name__ == "__main__":
    run_command(main)
