"""Wall time of whole commands on one core, the start of the interpreter included."""

import subprocess
import time
from statistics import median

from tests.support.launch import COMMAND
from tests.support.process import ROOT
from tests.tools.bench.figures import Goal, Result, ratio, require, spread
from tests.tools.bench.rig import MIB, origin
from tests.tools.peers.proxies import BASELINE, OURS, TITLES, scratch
from tests.tools.peers.server import pinned

MINIMAL = ROOT / "config" / "minimal.yaml"
SECONDS = "{:.2f} s"

_LAUGHS = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
# The text, and a word of the message that shows it was refused for the right reason.
BAD_FILES = {
    "oversized (8 MiB)": ("# padding\n" * (8 * MIB // 10), "MiB"),
    "nested 100,000 deep": ("routes: " + "[" * 100_000 + "]" * 100_000, "nest"),
    "1 MiB of tiny values": ("routes: [" + "a," * 500_000 + "]", "keys and values"),
    "alias bomb (9¹² nodes)": ("a0: &a0 x\n" + "".join(_LAUGHS), "aliases"),
}


def start(rig):
    """From starting the process until it accepts a connection"""
    with origin() as upstream:

        def seconds(name):
            with rig.proxy(name, upstream.url) as server:
                return server.seconds_to_listen

        rounds = rig.take_turns({name: name for name in rig.proxies}, seconds)
    rows = [[TITLES[name], spread(each, 3)] for name, each in rounds.items()]
    goals = []
    if OURS in rounds:
        goals.append(Goal("Start to listening", median(rounds[OURS]), SECONDS, most=1))
    if BASELINE in rounds:
        times = ratio(rounds[OURS], rounds[BASELINE])
        goals.append(Goal("Start against the baseline's", times, "{:.2f} times", most=0.7))
    return Result(["Proxy", "Seconds"], rows, goals)


def refuse(rig):
    """`retry-proxy check` refusing a file that is too much, beside accepting a small one"""
    with scratch() as folder:
        checks = {"valid": (MINIMAL, 0, "")}
        for number, (name, (text, word)) in enumerate(BAD_FILES.items()):
            (file := folder / f"{number}.yaml").write_text(text)
            checks[name] = file, 2, word
        rounds = rig.take_turns(checks, lambda check: _seconds(rig, "check", *check))
    slowest = max(median(rounds[name]) for name in BAD_FILES)
    rows = [[name, spread(each, 2)] for name, each in rounds.items()]
    return Result(["File", "Seconds"], rows, [Goal("Refusing a file", slowest, SECONDS, most=1)])


def simulate(rig):
    """`retry-proxy simulate config/minimal.yaml`: the whole gauntlet in virtual time, run once"""
    seconds = _seconds(rig, "simulate", MINIMAL, 0, "")
    goal = Goal("Simulating the gauntlet", seconds, SECONDS, most=15)
    return Result(["Command", "Seconds"], [["simulate", f"{seconds:.2f}"]], [goal])


def _seconds(rig, name, file, status, word):
    command, began = pinned([*COMMAND, name, str(file)], rig.core), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    seconds = time.perf_counter() - began
    require(
        done.returncode == status and word in done.stderr,
        f"{name} {file.name} exited with status {done.returncode}: {done.stderr[-1500:]}",
    )
    return seconds
