"""Colour, tables and Ctrl-C. Output that is not to a terminal is plain text."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Coroutine, Sequence
from typing import Any, Literal, TextIO

import uvloop

Style = Literal["bold", "dim", "red", "yellow"]

_CODES = {"bold": 1, "dim": 2, "red": 31, "yellow": 33}


def paint(text: str, style: Style, stream: TextIO | None = None) -> str:
    if not (stream or sys.stdout).isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m"


def table(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Lines of aligned columns: the first `left` of them to the left, the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "   ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def run_until_stopped(work: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C and SIGTERM cancel the work, so that its clean-up runs."""

    async def main() -> None:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(main())


def die_on_interrupt() -> None:
    """For work with nothing to clean up, whose tasks would each complain of being abandoned."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
