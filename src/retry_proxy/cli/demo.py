"""Send the same load to failing upstreams, direct and through the proxy, and compare.

There are three rounds: 503s at random, a restart under GETs and POSTs, and failures hidden in a
200. Afterwards everything keeps serving, for you to try with curl, until Ctrl-C.
"""

import argparse
import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from retry_proxy.cli import terminal
from retry_proxy.cli.flags import flag_type
from retry_proxy.cli.terminal import run_until_stopped
from retry_proxy.config.settings import Settings, parse_address, read_settings
from retry_proxy.net.listener import Address
from retry_proxy.service import Service
from retry_proxy.simulator import flaky, trial
from retry_proxy.simulator.comparison import duration, percent
from retry_proxy.simulator.flaky import Shop
from retry_proxy.simulator.model import Behaviour, Outage
from retry_proxy.simulator.trial import Request, Requests
from retry_proxy.telemetry.log import Log

ROUTES = Path(flaky.__file__).with_name("demo.yaml")
HOST = "127.0.0.1"
RATE = 100  # requests a second


class Round(NamedTuple):
    """One failing upstream, and what is sent to it."""

    story: str
    variable: str  # that gives its URL to the routes
    behaviour: Behaviour
    path: str
    methods: list[str]


ROUNDS = (
    Round(
        "The upstream answers 20% of requests with 503, and restarts for a second.",
        "DEMO_FLAKY_URL",
        Behaviour(error_share=0.2, outage=Outage("refuse", start=1.5, length=1)),
        "/",
        ["GET"] * 400,
    ),
    Round(
        "A shop restarts, and refuses connections for 1.5 s. Each POST places an order.",
        "DEMO_SHOP_URL",
        Behaviour(latency=0, outage=Outage("refuse", start=0.75, length=1.5)),
        "/orders",
        ["GET", "POST"] * 150,
    ),
    Round(
        "Its GraphQL API throttles 20% of queries, with status 200. A rule reads the bodies.",
        "DEMO_GRAPHQL_URL",
        Behaviour(error_share=0.2),
        "/graphql",
        ["POST"] * 200,
    ),
)
_ROWS: dict[str, Callable[[Requests], object]] = {
    "succeeded": lambda run: percent(trial.success(run)),
    "failed": lambda run: sum(not each.succeeded for each in run),
    "upstream requests each": lambda run: f"{trial.load(run):.2f}",
    "median time": lambda run: duration(trial.latency(run, 0.5)),
    "p99 time": lambda run: duration(trial.latency(run, 0.99)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--once", action="store_true", help="exit after showing the results")
    for flag, name in (("--listen", "listen"), ("--admin-listen", "admin_listen")):
        usual = Settings.model_fields[name].default
        text = f"as for run (default: {usual}, or any free port if that is taken)"
        parser.add_argument(flag, type=flag_type(parse_address), metavar="HOST:PORT", help=text)


def main(options: argparse.Namespace) -> int:
    run_until_stopped(_demo(options))
    return 0


async def _demo(options: argparse.Namespace) -> None:
    async with contextlib.AsyncExitStack() as stack:
        pairs = [(Shop(each.behaviour), Shop(each.behaviour)) for each in ROUNDS]
        for each, pair in zip(ROUNDS, pairs, strict=True):
            for one in pair:  # the first is reached direct, and the second through the proxy
                one.url = os.environ[each.variable] = f"http://{HOST}:{await one.start(HOST, 0)}"
                stack.push_async_callback(one.stop)
        flags = {"config": str(ROUTES), "shutdown_timeout": "0s"}
        for name in ("listen", "admin_listen"):
            flags[name] = str(getattr(options, name) or _usual_or_free(name))
        service = Service(read_settings(flags), Log("off", as_text=True))
        await service.start()
        stack.push_async_callback(service.stop, delay=0)
        proxy = f"http://{service.addresses[0]}"
        for each, pair in zip(ROUNDS, pairs, strict=True):
            await _play(each, *pair, proxy)
        print(f"The proxy's routes are in {ROUTES}", flush=True)
        if not options.once:
            _invite(pairs[0][1].url, proxy, f"http://{service.admin_addresses[0]}")
            await asyncio.Event().wait()


async def _play(this: Round, direct: Shop, proxied: Shop, proxy: str) -> None:
    sending = f"Sending it {len(this.methods)} requests direct, and as many through the proxy."
    print(this.story, sending, sep="\n", flush=True)
    runs = [[Request(n / RATE, method) for n, method in enumerate(this.methods)] for _ in range(2)]
    async with asyncio.TaskGroup() as group:
        group.create_task(direct.meet(runs[0], direct.url + this.path))
        group.create_task(proxied.meet(runs[1], proxy + this.path))
    rows = _ROWS | ({"orders placed twice": trial.posts_repeated} if this.path == "/orders" else {})
    cells = [[name, *(str(measure(run)) for run in runs)] for name, measure in rows.items()]
    heading, *lines = terminal.table([["", "direct", "through retry-proxy"], *cells])
    print("", terminal.paint(heading, "bold"), *lines, "", sep="\n", flush=True)


def _usual_or_free(name: str) -> Address:
    address = parse_address(Settings.model_fields[name].default)
    try:
        socket.create_server(address).close()
    except OSError:
        return Address(address.host, 0)
    return address


def _invite(upstream: str, proxy: str, admin: str) -> None:
    commands = [
        (f"curl -i {upstream}/", "# direct: one in five fails"),
        (f"curl -i {proxy}/", "# retried: see X-Retry-Attempts"),
        (f"curl -i -d x {proxy}/poison", "# a POST is never repeated: see X-Retry-Stopped"),
        (f"curl -s {admin}/metrics | grep successes", "# what the retries saved"),
    ]
    query = f"curl -i -H 'Content-Type: application/json' -d '{flaky.QUERY}' {proxy}/graphql"
    lines = (f"  {line}" for line in (*terminal.table(commands, left=2), query))
    print("\nBoth are still serving; Ctrl-C stops them. Try:", *lines, sep="\n", flush=True)
