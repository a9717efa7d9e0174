"""Run an upstream that fails on purpose, to try a policy on.

  retry-proxy flaky --error-share 30%
  retry-proxy flaky --error-share 0 --outage 3s --outage-every 20s
  retry-proxy flaky --grpc-status resource_exhausted

It answers any method and path, and /poison always with an error. With --grpc it answers any call
with one message that is valid as any type, and a method named Poison always with an error.
"""

import argparse
import asyncio
from functools import partial
from math import ceil, inf
from random import Random

from retry_proxy.cli.flags import add_grpc_flags, bad_flag, flag_type, grpc_error, per_second
from retry_proxy.cli.terminal import run_until_stopped
from retry_proxy.config import units
from retry_proxy.config.problems import require
from retry_proxy.config.settings import explained, parse_address
from retry_proxy.net.listener import Address
from retry_proxy.simulator.flaky import FlakyUpstream
from retry_proxy.simulator.model import Behaviour, Model, Outage, Quota

LARGEST_BODY = 1024**3

_share, _duration = flag_type(units.share), flag_type(units.duration)
_status = flag_type(partial(units.integer, least=400, most=599))
_FLAGS = (
    ("--listen", flag_type(parse_address), "127.0.0.1:8000", "HOST:PORT", "where to listen"),
    ("--error-share", _share, "20%", "SHARE", "requests that get the error status"),
    ("--error-status", _status, "503", "STATUS", "that status"),
    ("--delay", _duration, "5ms", "DURATION", "how long a response takes, give or take a fifth"),
    ("--reset-share", _share, "0", "SHARE", "requests read and then dropped unanswered"),
    ("--cut-share", _share, "0", "SHARE", "bodies that break off halfway"),
    ("--body-size", flag_type(units.size), "64B", "SIZE", "the size of a good response"),
    ("--outage", flag_type(units.positive_duration), None, "DURATION", "the length of an outage"),
    ("--outage-after", _duration, None, "DURATION", "when it begins; if absent, after 10s"),
    ("--outage-every", _duration, None, "DURATION", "how often it comes; if absent, once"),
    ("--quota", flag_type(per_second), None, "RATE", "beyond this, 429 with Retry-After"),
    ("--seed", int, None, "N", "makes the faults repeatable"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, parse, default, metavar, text in _FLAGS:
        text += " (default: %(default)s)" if default else ""
        parser.add_argument(flag, type=parse, default=default, metavar=metavar, help=text)
    text = "refuse connections (the default), answer only errors, or never answer"
    parser.add_argument("--outage-kind", choices=("refuse", "error", "hang"), help=text)
    add_grpc_flags(parser, "serve gRPC calls", "the error status of calls (default: unavailable)")


def main(options: argparse.Namespace) -> int:
    run_until_stopped(_serve(options))
    return 0


def server(options: argparse.Namespace) -> FlakyUpstream:
    if (status := grpc_error(options)) is None:
        return FlakyUpstream(_model(options))
    if options.error_status != Behaviour().error_status:
        raise bad_flag("--error-status", "a call fails with a gRPC status; use --grpc-status")
    try:
        require("http2")
    except ValueError as error:
        raise bad_flag("--grpc", str(error)) from None
    return FlakyUpstream(_model(options), status)


def _model(options: argparse.Namespace) -> Model:
    """Raises ConfigError."""
    if options.cut_share and not options.body_size:
        raise bad_flag("--cut-share", "an empty body cannot break off; raise --body-size")
    if options.body_size > LARGEST_BODY:
        raise bad_flag("--body-size", "this is kept in memory; use at most 1GiB")
    behaviour = Behaviour(
        latency=options.delay,
        error_share=options.error_share,
        error_status=options.error_status,
        reset_share=options.reset_share,
        cut_share=options.cut_share,
        body_size=options.body_size,
        outage=_outage(options),
        quota=options.quota and _quota(options.quota),
    )
    return Model(behaviour, Random(options.seed))


def _quota(rate: float) -> Quota:
    """A bucket that holds one second's worth. Retry-After is the time that one token takes."""
    return Quota(rate, burst=max(1, round(rate)), retry_after=ceil(round(1 / rate, 9)))


def _outage(options: argparse.Namespace) -> Outage | None:
    length, after, every = options.outage, options.outage_after, options.outage_every
    if length is None:
        if (after, every, options.outage_kind) != (None, None, None):
            raise bad_flag("--outage", "the other --outage flags need this; add it: --outage 3s")
        return None
    if every is not None and every <= length:
        raise bad_flag("--outage-every", "this leaves no time between outages; make it longer")
    start = 10.0 if after is None else after
    return Outage(options.outage_kind or "refuse", start, length, every or inf)


async def _serve(options: argparse.Namespace) -> None:
    upstream, address = server(options), options.listen
    try:
        with explained(address, "--listen"):
            port = await upstream.start(*address)
        kind = "gRPC upstream" if grpc_error(options) else "upstream"
        print(f"flaky {kind} listening on http://{Address(address.host, port)}", flush=True)
        await asyncio.Event().wait()
    finally:
        await upstream.stop()
