"""Validate files, and warn of settings that are valid but risky.

  retry-proxy check retry-proxy.yaml
  retry-proxy check --strict --json config/*.yaml
  retry-proxy check new.yaml --against 127.0.0.1:7071

Exits 0 if the proxy would accept every file, and 2 with every problem if not. With --against, it
exits 1 if a route would do clearly worse on the traffic of that proxy's last minute.
To accept a warning or a note, end the line that it names with the comment  # check: allow
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from retry_proxy.advice import check
from retry_proxy.cli import BAD_INPUT, CallFailed, admin_client
from retry_proxy.cli.flags import bad_flag, flag_type
from retry_proxy.cli.terminal import die_on_interrupt, paint, table
from retry_proxy.config.combine import Config
from retry_proxy.config.effective import differences, flatten
from retry_proxy.config.load import load_file
from retry_proxy.config.problems import ConfigError, Problem, printable
from retry_proxy.config.settings import parse_address, validated
from retry_proxy.routing.table import compile_table
from retry_proxy.simulator.replay import FEWEST_REQUESTS, judge

SIMULATED_REQUESTS = 20_000  # shared among the routes that differ; one takes at most a quarter
_MATCHING = ("match", "listen", "use.")  # the keys that say which requests a route takes

Found = dict[str, list[Problem]]  # errors, warnings and notes
Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a YAML file")
    text = "exit 1 if there are warnings, or if --against cannot judge a route that has traffic"
    parser.add_argument("--strict", action="store_true", help=text)
    text = "simulate the changes on the traffic of the proxy with this admin listener"
    parser.add_argument("--against", type=flag_type(parse_address), metavar="HOST:PORT", help=text)
    text = "print the result as JSON; for several files, a list"
    parser.add_argument("--json", action="store_true", help=text)


def main(options: argparse.Namespace) -> int:
    reports: list[Report] = []
    for file in options.files:
        config, found = _check(file)
        listed = {
            kind: [each.fields(file) for each in problems] for kind, problems in found.items()
        }
        reports.append({"file": str(file), "valid": not found["errors"], **listed})
        if not options.json:
            _print(file, len(config.file.routes) if config else 0, found)
        if config and options.against:
            reports[-1]["against"] = list(_against(config, options))
    if options.json:
        print(json.dumps(reports if reports[1:] else reports[0], indent=2))
    if any(each["errors"] for each in reports):
        return BAD_INPUT
    verdicts = {it["verdict"] for each in reports for it in each.get("against", ()) if it["in_use"]}
    is_doubtful = "unknown" in verdicts or any(each["warnings"] for each in reports)
    return int("worse" in verdicts or (options.strict and is_doubtful))


def _against(config: Config, options: argparse.Namespace) -> Iterator[Report]:
    """One for each route of either side. Without --json, it is printed too."""
    try:
        status = admin_client.status(validated({"admin_listen": str(options.against)}), "?history")
    except CallFailed as error:
        raise bad_flag("--against", str(error)) from None
    die_on_interrupt()
    live = {route["name"]: route for route in status["routes"]}
    new = {route.name: flatten(config, index) for index, route in enumerate(config.file.routes)}
    changes = {it: differences(live[it]["settings"], new[it]) for it in new if it in live}
    busy = sum(bool(changes[name] and live[name]["requests"]) for name in changes)
    most = max(FEWEST_REQUESTS, SIMULATED_REQUESTS // (busy + 3))
    users = Counter(str(settings["upstream"]) for settings in new.values())
    same_matches = set()  # the routes above the first that has moved, or takes other requests
    for was, name in zip(live, new, strict=False):
        if was != name or any(key.startswith(_MATCHING) for key, _, _ in changes[name]):
            break
        same_matches.add(name)
    for name in new | live:
        if name not in changes:
            verdict, why, comparison = "unknown", "new route" if name in new else "removed", None
        elif changes[name]:
            is_shared = users[str(new[name]["upstream"])] > 1
            verdict, why, comparison = judge(live[name], new[name], most, is_shared)
        else:
            verdict, why, comparison = "unchanged", "", None
        if verdict in ("fine", "unchanged") and name not in same_matches:
            verdict, why = "unknown", "the routes above it may now take other requests"
        if not options.json:
            word = paint("WORSE", "red") if verdict == "worse" else verdict
            lines = ["{} {} -> {}".format(*each) for each in changes.get(name, ())]
            lines += [comparison.scenario.story, *table(comparison.table())] if comparison else []
            title = f"{paint(printable(name), 'bold')}  {word}" + printable(why and f": {why}")
            print(title, *map(printable, lines), sep="\n  ")
        report = {"route": name, "verdict": verdict, "why": why, "changes": changes.get(name, [])}
        report["in_use"] = name in live and bool(live[name]["requests"])
        yield report | (comparison.figures if comparison else {})


def _check(file: Path) -> tuple[Config | None, Found]:
    try:
        config = load_file(file)
        found = check.warnings_and_notes(config, compile_table(config))
    except ConfigError as error:
        return None, {"errors": error.problems, "warnings": [], "notes": []}
    notes = [each for each in found if isinstance(each.message, check.Note)]
    warnings = [each for each in found if not isinstance(each.message, check.Note)]
    return config, {"errors": [], "warnings": warnings, "notes": notes}


def _print(file: Path, routes: int, found: Found) -> None:
    if found["errors"]:
        print(ConfigError(found["errors"]), file=sys.stderr)
        return
    for warning in found["warnings"]:
        print(paint("warning:", "yellow", sys.stderr), warning, file=sys.stderr)
    for note in found["notes"]:
        print(paint("note:", "dim", sys.stderr), note, file=sys.stderr)
    counts = {"route": routes, "warning": len(found["warnings"]), "note": len(found["notes"])}
    words = [f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count]
    print(printable(f"{file}: valid, {', '.join(words)}"), flush=True)
