"""The command line. Each command is a file here, imported only when it is the one asked for."""

import argparse
import errno
import gc
import importlib
import io
import os
import re
import signal
import sys
from collections.abc import Sequence

from retry_proxy import __version__
from retry_proxy.config.problems import ConfigError

BAD_INPUT = 2
YOUNG_OBJECTS = 10_000  # at Python's 700, imports or requests in flight keep the collector busy

_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)

COMMANDS = {
    "run": "serve, from a YAML file or for one upstream URL",
    "status": "show how a running proxy's routes are doing",
    "control": "override a running proxy's retries, breakers and limits, or lift a pause",
    "demo": "send load to a flaky upstream, with and without the proxy",
    "flaky": "run the demo's upstream alone, with the faults of your choice",
    "check": "validate a file, and warn of risky policies",
    "explain": "show what would happen to one request, fault by fault",
    "simulate": "run a file through outages in virtual time",
    "recipes": "list the ready-made files for common services, or print one",
    "schema": "print the JSON Schema of the file, for editors",
}


class CallFailed(Exception):
    """A running proxy cannot be reached, or refuses. The message is for the user."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if os.getpid() == 1:  # Linux drops a signal to process 1 unless it has a handler
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    gc.set_threshold(YOUNG_OBJECTS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(arguments)
    except (ConfigError, CallFailed) as error:
        print(error, file=sys.stderr)
        return BAD_INPUT if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in _UNWRITABLE or error.filename:
            raise
        _discard_output()
        print(f"cannot write the output: {error.strerror}; send it elsewhere", file=sys.stderr)
        return BAD_INPUT


def _run(arguments: Sequence[str]) -> int:
    try:
        options = _parse(arguments)
        status: int = options.command(options)
        return status
    finally:
        sys.stdout.flush()


def _discard_output() -> None:
    """Or Python would complain once more when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="retry-proxy",
        description="A reverse proxy that retries what is safe to retry, and says why it stopped.",
        epilog="Try: retry-proxy demo. Each command has its own --help.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"retry-proxy {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if name in arguments[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            command.set_defaults(command=module.main)
            module.add_arguments(command)
    options, extra = parser.parse_known_args(arguments)
    if extra:
        commands.choices.get(arguments[0], parser).error(_unknown(extra[0], arguments[0]))
    return options


def _unknown(argument: str, command: str) -> str:
    """Unlike argparse, this repeats no values: an unquoted header or URL may hold a secret."""
    flag = re.match(r"--?[A-Za-z][\w-]*", argument)
    if flag is None:
        return "there is an argument too many; give it its flag, or quote a value with spaces"
    see = f"retry-proxy {command} --help" if command in COMMANDS else "retry-proxy --help"
    return f"there is no flag {flag[0]} here; see {see}"
