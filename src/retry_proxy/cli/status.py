"""Show how a running proxy's routes are doing.

  retry-proxy status
  retry-proxy status --watch

The figures cover the last 10 s: of requests for a route, and of attempts for each of its URLs.
Retries are for each first attempt. The exit status is 1 if the proxy cannot be reached.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from retry_proxy.cli import CallFailed, admin_client
from retry_proxy.cli.terminal import paint, table
from retry_proxy.config.problems import printable
from retry_proxy.config.settings import Settings
from retry_proxy.simulator.comparison import duration, percent

WATCH_EVERY = 1.0

_HEADINGS = ("route", "rate", "success", "retries", "p50", "p99", "in flight", "oldest", "waiting")
_FORMS = ("{:,.1f}/s".format, percent, "{:.2f}".format, duration, duration)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="draw it again every second")
    admin_client.add_address(parser)


def main(options: argparse.Namespace) -> int:
    settings = admin_client.settings_from(options)
    while options.watch:
        clear = "\x1b[H\x1b[2J" if sys.stdout.isatty() else ""
        try:
            print(f"{clear}{_draw(settings)}\n", flush=True)
        except CallFailed as error:
            print(f"{clear}{error}\n", flush=True)  # the proxy may be restarting
        time.sleep(WATCH_EVERY)
    print(_draw(settings))
    return 0


def describe_overrides(overrides: dict[str, Any]) -> str:
    each = (f"{name} {it['value']} until {it['until']}" for name, it in overrides.items())
    return printable(", ".join(each))


def _draw(settings: Settings) -> str:
    status = admin_client.status(settings)
    rows = iter(table([_HEADINGS, *(row for route in status["routes"] for row in _rows(route))]))
    lines = [paint(next(rows), "bold")]
    for route in status["routes"]:
        lines += islice(rows, 1 + len(route["urls"]))
        lines += (paint(f"  {printable(each)}", "yellow") for each in _remarks(route))
    if store := status.get("store"):
        lines.append(_describe_store(store))
    if not status["ready"]:
        lines.append("The proxy is shutting down.")
    if not status["last_reload_successful"]:
        lines.append("The last reload failed, so an older file is being served.")
    return "\n".join(lines)


def _describe_store(store: dict[str, Any]) -> str:
    if store["up"]:
        return f"The store is up; proxies in the fleet: {store['members']:,}."
    return printable(f"The store is down: {store['error'] or 'it has not replied yet'}")


def _rows(route: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for name, it in ((route["name"], route), *((f"  {url['url']}", url) for url in route["urls"])):
        pairs = zip(_FORMS, it["latest"].values(), strict=False)
        figures = ("-" if value is None else show(value) for show, value in pairs)
        oldest = duration(age) if (age := it.get("oldest_in_flight_seconds")) else ""
        waiting = _counts(it.get("waiting", {}))
        yield printable(name), *figures, f"{it['in_flight']:,}", oldest, waiting


def _remarks(route: dict[str, Any]) -> Iterator[str]:
    if route["overrides"]:
        yield f"override: {describe_overrides(route['overrides'])}"
    if route.get("injects_faults"):
        yield "inject is on: some faults are made up"
    if reasons := _counts(route["recent"]["reasons"]):
        yield f"failed in the last minute: {reasons}"
    if route["paused_until"]:
        yield f"paused until {route['paused_until']} (keys: {route['paused_keys']:,})"
    for url in route["urls"]:
        if url["breaker"] not in ("closed", "off"):
            yield f"{url['url']}: {url['breaker']} since {url['since']}: {url['error']}"
        elif out := [it for it in url["addresses"] if it["breaker"] not in ("closed", "off")]:
            share = f"{len(out)} of {len(url['addresses'])} addresses are out"
            yield f"{url['url']}: {share}; {out[0]['address']}: {out[0]['error']}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
