"""Soak real proxy processes, and audit the result against a ledger.

Five proxies, with a durable store or SQLite, serve HTTP/1, HTTP/2 and gRPC while everything
restarts. run.py has the method.

The seed fixes the random choices, but not the timing. Linux only.
"""

import argparse
import functools
import random
import tempfile
from pathlib import Path

from tests.support.process import find_program
from tests.tools.peers.report import positive, run_command
from tests.tools.soak.run import soak

MOST_SHOWN = 40


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.tools.soak",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--requests", type=positive, default=1_000_000, help="at least; default: %(default)s")
    add("--limit", type=positive, default=1800, help="seconds for --requests; default: %(default)s")
    add("--seed", type=int, default=random.randrange(10**6), help="default: random")
    options = parser.parse_args()
    if not find_program("valkey-server"):
        parser.error("valkey-server is not installed; .ci/tools installs it")
    return options


def main():
    options = parse_options()
    tell = functools.partial(print, flush=True)
    tell(f"soaking with seed {options.seed}")
    with tempfile.TemporaryDirectory() as folder:
        report = soak(options.requests, options.limit, options.seed, Path(folder), tell)
    for name, figure in report.figures.items():
        print(f"{name}: {figure}")
    for problem in report.problems[:MOST_SHOWN]:
        print(f"PROBLEM {problem}")
    print(f"problems: {len(report.problems)}" if report.problems else "the ledger balances")
    return 1 if report.problems else 0


if __name__ == "__main__":
    run_command(main)
