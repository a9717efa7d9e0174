"""Run one route of a file through outages, with the real engine in virtual time.

  retry-proxy simulate retry-proxy.yaml
  retry-proxy simulate retry-proxy.yaml --scenario restart --fault 4s
  retry-proxy simulate new.yaml --compare old.yaml --html report.html

The route runs beside no proxy and plain retries, or beside the second file. Nothing is dialled.
Load is upstream requests for each client request. The exit status is 0 whatever the figures.
"""

import argparse
import inspect
import json
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from retry_proxy.cli.flags import add_grpc_flags, bad_flag, flag_type, grpc_error, per_second
from retry_proxy.cli.terminal import die_on_interrupt, paint, table
from retry_proxy.config import units
from retry_proxy.config.compiled import RouteConfig
from retry_proxy.config.load import load_file
from retry_proxy.config.problems import clip, printable, suggest
from retry_proxy.retry.policy import Policy
from retry_proxy.routing.table import compile_table
from retry_proxy.simulator.chart import page, poster
from retry_proxy.simulator.comparison import STEPS, Comparison, Routes, verdict
from retry_proxy.simulator.run import unprotected
from retry_proxy.simulator.trial import DEFAULT, SCENARIOS, Scenario

# Virtual time is free, but requests, attempts and the probes that go by the clock are not.
LONGEST_FLAG = 3600.0
LONGEST_LOAD = 2 * LONGEST_FLAG
MOST_REQUESTS = 200_000
MOST_ATTEMPTS = 2_000_000

_KNOBS = ("rate", "latency", "fault")

Knobs = dict[str, float]  # those that were given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the policy file")
    add("--route", metavar="NAME", help="the route to run (default: the first)")
    add("--compare", type=Path, metavar="FILE", help="run beside this file's route of that name")
    length = _within_an_hour(units.positive_duration)
    text = f"run this one in place of {', '.join(DEFAULT)}; may be repeated"
    add("--scenario", type=flag_type(_name), action="append", metavar="NAME", help=text)
    add("--rate", type=flag_type(per_second), metavar="RATE", help="its request rate, such as 50/s")
    text = "how long its upstream takes to answer"
    add("--latency", type=_within_an_hour(units.duration), metavar="DURATION", help=text)
    add("--fault", type=length, metavar="DURATION", help="how long its fault lasts")
    add("--patience", type=length, metavar="DURATION", help="how long a client waits")
    add_grpc_flags(
        parser, "send gRPC calls", "what the upstream fails them with (default: unavailable)"
    )
    parser.epilog = textwrap.fill(
        f"scenarios: {', '.join(SCENARIOS)}", subsequent_indent="  ", break_on_hyphens=False
    )
    add("--seed", type=int, default=1, metavar="N", help="for every random draw (default: 1)")
    add("--json", action="store_true", help="print the figures and series as JSON")
    add("--html", type=Path, metavar="FILE", help="also write one page of charts")
    add("--svg", type=Path, metavar="FILE", help="also write one scenario's charts as an image")


def main(options: argparse.Namespace) -> int:
    read = {file for file in (options.file, options.compare) if file}
    route, contenders = _contenders(options, read)
    _refuse_overwrites(read, {"--html": options.html, "--svg": options.svg})
    proxies = [proxy for proxy in contenders.values() if proxy]
    scenarios = _chosen(options, [proxy.policy for proxy in proxies])
    if options.svg and len(scenarios) > 1:
        raise bad_flag("--svg", "an image shows one scenario; choose it with --scenario")
    die_on_interrupt()
    comparisons = [Comparison(each, contenders, options.seed) for each in scenarios]

    subject = printable(f"{options.file}, route {route}, seed {options.seed}")
    if options.html:
        _write("--html", options.html, page(subject, comparisons))
    if options.svg:
        _write("--svg", options.svg, poster(comparisons[0]))
    if options.json:
        about = {"file": str(options.file), "route": route, "seed": options.seed}
        print(json.dumps(about | {"scenarios": [_as_json(each) for each in comparisons]}))
    else:
        print(f"Simulation of {subject}")
        for comparison in comparisons:
            print(f"\n{paint(comparison.scenario.name, 'bold')}: {comparison.story()}")
            heading, *rows = table(comparison.table())
            print(f"{comparison.clients()}\n", paint(heading, "dim"), *rows, sep="\n  ")
        print(f"\n{paint('Verdict:', 'bold')}", *verdict(comparisons), sep="\n  ")
    return 0


def _contenders(options: argparse.Namespace, read: set[Path]) -> tuple[str, Routes]:
    """The certificates and keys that the files name are added to `read`."""
    routes = compile_table(load_file(options.file, read.add)).routes
    own = routes[0] if options.route is None else _route(routes, options.route, options.file)
    if options.route is None and routes[1:]:
        print(f"This is the first of {len(routes)} routes; --route names another.", file=sys.stderr)
    if options.compare is None:
        return own.name, {"no proxy": None, "plain retries": unprotected(own), "retry-proxy": own}
    if options.compare == options.file:
        raise bad_flag("--compare", "this is the same file; name another")
    others = compile_table(load_file(options.compare, read.add)).routes
    # Two files of one route each can only mean those routes, whatever they are called.
    alone = options.route is None and len(routes) == len(others) == 1
    other = others[0] if alone else _route(others, own.name, options.compare)
    files = (options.compare, options.file)
    labels = [
        printable(str(each) if files[0].name == files[1].name else each.name) for each in files
    ]
    return own.name, dict(zip(labels, (other, own), strict=True))


def _route(routes: Sequence[RouteConfig], name: str, file: Path) -> RouteConfig:
    if name not in (named := {route.name: route for route in routes}):
        raise bad_flag("--route", f"{file} has no route {clip(name)}; {suggest(name, named)}")
    return named[name]


def _as_json(comparison: Comparison) -> dict[str, Any]:
    scenario, series = comparison.scenario, comparison.series
    return {
        "name": scenario.name,
        "story": comparison.story(),
        "requests": comparison.requests,
        "patience": scenario.patience,
        "step": comparison.span / STEPS,
        "runs": [
            {"name": name, **figures, "series": series[name]}
            for name, figures in comparison.figures.items()
        ],
    }


def _refuse_overwrites(read: set[Path], outputs: dict[str, Path | None]) -> None:
    taken = {os.path.realpath(file) for file in read}
    for flag, file in outputs.items():
        if file is not None:
            existing = filter(os.path.exists, taken)
            is_linked = os.path.exists(file) and any(map(file.samefile, existing))
            if is_linked or os.path.realpath(file) in taken:
                raise bad_flag(flag, "this would overwrite an input or output; name another file")
            taken.add(os.path.realpath(file))


def _write(flag: str, file: Path, text: str) -> None:
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        message = f"cannot write {file}: {error.strerror}; check the path and its permissions"
        raise bad_flag(flag, message) from None


def _chosen(options: argparse.Namespace, policies: Sequence[Policy]) -> list[Scenario]:
    """Raises ConfigError."""
    knobs = {name: value for name in _KNOBS if (value := getattr(options, name)) is not None}
    if knobs and not options.scenario:
        raise bad_flag(f"--{next(iter(knobs))}", "this sizes a scenario; add --scenario NAME")
    scenarios = [_make(name, knobs) for name in dict.fromkeys(options.scenario or DEFAULT)]
    if knobs:
        _refuse_excess(scenarios, policies, knobs)
    if (status := grpc_error(options)) is not None:
        scenarios = [each.over_grpc(status) for each in scenarios]
    return [replace(each, patience=options.patience or each.patience) for each in scenarios]


def _make(name: str, knobs: Knobs) -> Scenario:
    known = inspect.signature(SCENARIOS[name]).parameters
    for knob in knobs:
        if knob not in known:
            flags = " and ".join(f"--{each}" for each in _KNOBS if each in known)
            raise bad_flag(f"--{knob}", f"{name} has no {knob} to set; it takes {flags}")
    return SCENARIOS[name](**knobs)


def _refuse_excess(scenarios: list[Scenario], policies: Sequence[Policy], knobs: Knobs) -> None:
    loads = [load for scenario in scenarios for load in scenario.loads]
    limits = [rule.max_attempts for policy in policies for rule in policy.rules.listed]
    attempts = max(limits + [policy.max_attempts for policy in policies])
    most = min(MOST_REQUESTS, MOST_ATTEMPTS // attempts)
    flags = ", ".join(f"--{name}" for name in knobs)
    if sum(load.count for load in loads) > most:
        message = f"that makes over {most:,} requests; lower the rate, or shorten the fault"
        raise bad_flag(flags, message)
    if max(load.start + load.count / load.rate for load in loads) > LONGEST_LOAD:
        raise bad_flag(flags, "the load would last over 2h; shorten the fault, or raise the rate")


def _name(text: str) -> str:
    name = text.lower().replace("_", "-").replace(" ", "-")
    if name not in SCENARIOS:
        raise ValueError(f"no such scenario; {suggest(name, SCENARIOS)}")
    return name


def _within_an_hour(parse: Callable[[str], float]) -> Callable[[str], float]:
    def bounded(text: str) -> float:
        if (seconds := parse(text)) > LONGEST_FLAG:
            raise ValueError("this is too long to simulate; use at most 1h")
        return seconds

    return flag_type(bounded)
