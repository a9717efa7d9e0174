"""What is wrong with the input: where, why, and what to write instead."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

KeyPath = tuple[str | int, ...]

MOST_SHOWN = 100
LONGEST_QUOTE = 60

Extra = Literal["fleet", "http2", "otel"]

PACKAGES: dict[Extra, str] = {"fleet": "redis", "http2": "ngh2", "otel": "opentelemetry.proto"}


@dataclass(frozen=True, slots=True)
class Problem:
    """One mistake in the input, and where it is."""

    source: str  # a file, a flag or a variable
    line: int | None
    path: KeyPath
    message: str

    @property
    def key(self) -> str:
        return spell_key(self.path)

    def fields(self, main: object) -> dict[str, object]:
        """For JSON. The file is named only if it is not the main one."""
        file = {} if self.source == str(main) else {"file": self.source}
        return {**file, "line": self.line, "key": self.key, "message": self.message}

    def order(self) -> int:
        return self.line or 0

    def __str__(self) -> str:
        place = self.source if self.line is None else f"{self.source}:{self.line}"
        return printable(": ".join(part for part in (place, self.key, self.message) if part))


class ConfigError(Exception):
    """Every problem that was found, in the order of their lines."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=Problem.order)
        lines = [str(problem) for problem in self.problems[:MOST_SHOWN]]
        if len(self.problems) > MOST_SHOWN:
            lines.append(f"... and {len(self.problems) - MOST_SHOWN} more")
        super().__init__("\n".join(lines))

    @classmethod
    def at(cls, source: str, message: str, line: int | None = None) -> "ConfigError":
        """One problem, with a flag or with a file as a whole."""
        return cls([Problem(source, line, (), message)])


def spell_key(path: KeyPath) -> str:
    return "".join(map(_step, ("", *path), path)).removeprefix(".")


def _step(parent: str | int, step: str | int) -> str:
    """A mistyped `name: value` arrives as one key, and its value may be a secret."""
    if isinstance(step, int):
        return f"[{step}]"
    separator = "[:= ]" if parent in ("set", "headers") else "[:=]"
    return "." + clip(re.sub(f"({separator}).+", r"\1...", step, flags=re.DOTALL))


def printable(text: str) -> str:
    """Spell out control characters and invisible spaces, so that they show and do nothing."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def clip(text: str) -> str:
    return text if len(text) <= LONGEST_QUOTE else f"{text[:LONGEST_QUOTE]}..."


def closest(word: str, known: Iterable[str], likeness: float = 0.7) -> str | None:
    import difflib  # only for a mistake

    lowered = {name.lower(): name for name in known}
    close = difflib.get_close_matches(clip(word).lower(), lowered, n=1, cutoff=likeness)
    return lowered[close[0]] if close else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A suggestion for a word that is none of the known ones."""
    names = list(known)[:MOST_SHOWN]
    if name := closest(word, names):
        return f"did you mean {name}?"
    return f"use one of {', '.join(names)}" if names else "none is defined"


def unreadable(path: Path) -> str | None:
    """Why OpenSSL cannot read this. On a pipe, it would wait for ever."""
    try:
        if path.exists() and not path.is_file():
            return "is not a file"
        path.open("rb").close()
    except OSError as error:
        return f"cannot be read: {str(error.strerror).lower()}"
    return None


def require(extra: Extra) -> None:
    """Raises ValueError if a feature's optional library is not installed. Imports nothing."""
    if not (find_spec(PACKAGES[extra].partition(".")[0]) and find_spec(PACKAGES[extra])):
        raise ValueError(
            f"this needs the {extra} extra; in the project's folder, run: pip install '.[{extra}]'"
        )
