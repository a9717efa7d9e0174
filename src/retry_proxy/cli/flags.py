"""What the flags of several commands share: values written as in the file, and gRPC."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from retry_proxy.config import units
from retry_proxy.config.problems import ConfigError
from retry_proxy.config.values import parse_grpc_status
from retry_proxy.http.outcome import GrpcStatus

T = TypeVar("T")

bad_flag = ConfigError.at


def flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argparse type that keeps the parser's own message."""

    def convert(text: str) -> T:
        try:
            return parse(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def per_second(text: str) -> float:
    """A rate above zero. On a command line, a bare number is a number a second."""
    if not (rate := units.rate(text if "/" in text else f"{text}/s")):
        raise ValueError("expected a rate above zero, such as 100/s or 600/m")
    return rate


def add_grpc_flags(parser: argparse.ArgumentParser, calls: str, status: str) -> None:
    parser.add_argument("--grpc", action="store_true", help=calls)
    parse, text = flag_type(parse_grpc_status), f"{status}, by name or number; implies --grpc"
    parser.add_argument("--grpc-status", type=parse, metavar="STATUS", help=text)


def grpc_error(options: argparse.Namespace) -> GrpcStatus | None:
    """With which calls are to fail. None for plain HTTP."""
    status: GrpcStatus | None = options.grpc_status
    return status or (GrpcStatus.UNAVAILABLE if options.grpc else None)
