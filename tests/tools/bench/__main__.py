"""Measure retry-proxy's speed and memory, beside its peers where that applies, and print Markdown.

Method. The proxy under test has one core to itself; the load and an nginx origin share another.
retry-proxy runs its default policy with metrics and logs on. The peers are set up for the same job
in tests/tools/peers/templates/bench. Full load is wrk on 64 connections. Contenders take short
turns, so that noise falls on all alike; a figure is the median of the rounds, with their range.
CPU time and resident memory come from /proc, for the whole process tree. A case that got other
responses than expected gives an error in place of figures. Run it on a quiet machine.

Ratios move between runs by more than a run's rounds suggest. With --runs, everything is repeated
with new processes, and each target gets the median and the range of the runs.

  python -m tests.tools.bench --runs 3
  python -m tests.tools.bench get --proxy retry-proxy caddy --rounds 3
  python -m tests.tools.bench get post --proxy retry-proxy --baseline ../older-checkout
"""

import argparse
import itertools
import os
import subprocess
from pathlib import Path

from retry_proxy.net import descriptors
from tests.tools.bench import (
    addresses,
    commands,
    counts,
    delays,
    features,
    fleet,
    http2,
    large_fleet,
    memory,
    records,
    streams,
    throughput,
    tracing,
    worst,
)
from tests.tools.bench.figures import goals_table, require
from tests.tools.bench.rig import Rig
from tests.tools.peers.proxies import BASELINE, OURS, PEERS
from tests.tools.peers.report import positive, run_command, setting
from tests.tools.peers.server import MeasurementError

COMPARISONS = (
    *(throughput.get, throughput.post, throughput.large, throughput.tls, throughput.faults),
    *(http2.grpc, streams.events, delays.latency, delays.newcomers, commands.start),
)
OURS_ALONE = (
    counts.instructions,
    addresses.addresses,
    *(throughput.admission, throughput.routes, throughput.hosts, delays.stall, delays.scrape),
    *features.CASES,
    streams.preamble,
    *(memory.connections, memory.download, memory.upload, memory.streams, memory.held),
    *(fleet.quota, fleet.outage, fleet.pause, fleet.leases, fleet.dedupe, fleet.sharing),
    *records.CASES,
    *(large_fleet.scale, tracing.tracing),
    *(http2.http2_get, http2.http2_worst),
    *(worst.worst, commands.refuse, commands.simulate),
)
CASES = {case.__name__: case for case in (*COMPARISONS, *OURS_ALONE)}


def main():
    options = _parser().parse_args()
    cases = [CASES[name] for name in dict.fromkeys(options.names or CASES)]
    proxies = tuple(dict.fromkeys(options.proxy))
    compared = proxies if set(cases) & set(COMPARISONS) else [OURS]
    print(setting(dict.fromkeys([*compared, "nginx", "wrk"])))
    print(f"Median (range) of {options.rounds} rounds of {options.seconds} s.")
    descriptors.set_limit()
    if options.baseline:
        proxies = tuple(dict.fromkeys((OURS, BASELINE, *proxies)))
    rig = Rig(proxies, options.rounds, options.seconds, _share_out_cores(), options.baseline)

    goals, failed = [], []
    for run, case in itertools.product(range(1, options.runs + 1), cases):
        title = f"{case.__name__}, run {run}" if options.runs > 1 else case.__name__
        print(f"\n### {title}\n\n{case.__doc__}.\n", flush=True)
        try:
            result = case(rig)
        # The test clients that the cases borrow report with assertions.
        except (MeasurementError, OSError, AssertionError, subprocess.TimeoutExpired) as error:
            print(f"Not measured: {error}", flush=True)
            failed.append(title)
        else:
            print(result, flush=True)
            goals += result.goals
    if goals:
        print(f"\n### Targets\n\n{goals_table(goals)}", flush=True)
    require(not failed, f"Not measured: {'; '.join(failed)}")


def _share_out_cores():
    """Keep this process and its children to one core, and return another for the proxy."""
    cores = sorted(os.sched_getaffinity(0))
    require(len(cores) >= 2, "the benchmarks need two cores: one for the proxy, one for the load")
    os.sched_setaffinity(0, {cores[0]})
    return cores[-1]


def _case_name(name):
    if name not in CASES:
        raise argparse.ArgumentTypeError(f"no case is named {name!r}; try {', '.join(CASES)}")
    return name


def _checkout(text):
    folder = Path(text).resolve()
    # Otherwise Python would quietly import this checkout, and compare it with itself.
    if not (folder / "src" / "retry_proxy" / "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} has no src/retry_proxy")
    return folder


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.tools.bench",
        description=__doc__,
        epilog="\n".join(["cases:", *(f"  {n:12} {case.__doc__}" for n, case in CASES.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", type=_case_name, metavar="NAME", help="default: all")
    compared = ", ".join(case.__name__ for case in COMPARISONS)
    parser.add_argument(
        "--proxy",
        nargs="+",
        choices=(OURS, *PEERS),
        default=(OURS, *PEERS),
        metavar="NAME",
        help=f"who takes part in {compared}: any of %(choices)s (default: all); "
        "envoy is among them if it is on PATH",
    )
    parser.add_argument(
        "--baseline",
        type=_checkout,
        metavar="DIR",
        help="another checkout of retry-proxy, which takes part too, with this one's libraries; "
        "get, post, start and the cases that count instructions then give its figures too",
    )
    parser.add_argument(
        "--rounds", type=positive, default=5, metavar="N", help="for cases with turns (default: 5)"
    )
    parser.add_argument(
        "--seconds", type=positive, default=2, metavar="N", help="of load in a turn (default: 2)"
    )
    parser.add_argument(
        "--runs", type=positive, default=1, metavar="N", help="of every case (default: 1)"
    )
    return parser


if __name__ == "__main__":
    run_command(main)
