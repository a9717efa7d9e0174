"""YAML to plain mappings, lists and strings that remember their lines.

The tree is built from the parser's events rather than by a loader. That lets limits bite before
any work is done, and keeps every scalar as typed: `no`, `1.10` and `010` mean what their key says.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from retry_proxy.config.problems import ConfigError, KeyPath, Problem

DEEPEST = 50
MOST_WRITTEN = 150_000  # more than 1 MiB of routes has, and few enough to read in half a second
MOST_ALIASED = 100_000
CHARACTERS_A_NODE = 256  # a long text weighs as much as several nodes
BLANK = object()  # the value of a key with nothing after it, not even `null`

FILE = "file:"  # begins the name of a variable that stands for a file's text
Variables = Callable[[str], str | None]

_NO_BREAK_SPACE = re.compile("(?:^ *|[:-])\N{NO-BREAK SPACE}".encode())
_TOO_DEEP = f"this is nested more than {DEEPEST} deep; flatten it"
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TYPES = ("str", "int", "float", "bool", "map", "seq")
_TAGS = frozenset({None, "!"} | {f"tag:yaml.org,2002:{name}" for name in _TYPES})

_NAME = rf"{FILE}(?!-)[^{{}}:\0]+|[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{(?:({_NAME})(?::-([^{{}}]*))?\}})?")
_BARE = re.compile(r"(?<![\w$])\$\(?[A-Z][A-Z0-9_]*\b")
_BARE_WORD = re.compile(r"(?<!\S)\$[a-z_]+$")


class Map(dict[str, Any]):
    """A mapping, with the line of each key."""

    lines: dict[str, int]


class Seq(list[Any]):
    """A list, with the line of each item."""

    lines: dict[int, int]


class Quoted(str):
    """A value in quotes, which is text even where `5` or `true` would not be."""


class Block(Quoted):
    """Text after `|` or `>`, whose last line break is seldom meant."""


class Expanded(str):
    """A value that was written with `${`."""

    written: str
    names: list[str]  # the variables that gave it any text


class Document:
    """Raises ConfigError if the text is no usable YAML; lesser faults collect in `problems`."""

    def __init__(self, source: str, data: bytes, variables: Variables) -> None:
        self.source = source
        self.data = data
        self.problems: list[Problem] = []
        self.unexpanded: set[KeyPath] = set()
        self.root: Any = None
        self._variables = variables
        self._anchors: dict[str, tuple[Any, int]] = {}  # each value, and the nodes that it weighs
        self._written = self._aliased = self._weight = 0
        self._events: Iterator[Any] = yaml.parse(data, Loader=yaml.CBaseLoader)
        try:
            self._read()
        except yaml.reader.ReaderError as error:
            message = f"this is not UTF-8 text ({error.reason}); save the file as UTF-8"
            raise self._fatal(data.count(b"\n", 0, error.position) + 1, message) from None
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, data.splitlines()) from None

    def problem(self, path: KeyPath, message: str) -> Problem:
        """Place a message at `path`, or at as much of it as the file spells out."""
        _, found, line = self.find(path)
        return Problem(self.source, line, path[:found], message)

    def find(self, path: KeyPath) -> tuple[Any, int, int | None]:
        """The deepest value along a path, how many steps down it is, and its line."""
        value, line = self.root, None
        for depth, step in enumerate(path):
            if step == 0 and isinstance(value, Map):
                continue  # one mapping, written in place of a list
            if step not in getattr(value, "lines", ()):
                return value, depth, line
            value, line = value[step], value.lines[step]
        return value, len(path), line

    def _read(self) -> None:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value, line = self._node(next(self._events), ())
                if value is not None and self.root is not None:
                    raise self._fatal(line, "a second document starts here; remove the ---")
                self.root = self.root if value is None else value

    def _node(self, event: Any, path: KeyPath, is_key: bool = False) -> tuple[Any, int]:
        """The value that starts with this event, and its line."""
        line, before = event.start_mark.line + 1, self._weight
        self._written += 1
        if self._written > MOST_WRITTEN:
            message = f"the file has more than {MOST_WRITTEN:,} keys and values; use fewer"
            raise self._fatal(line, message)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor, line, len(path)), line
        if event.tag not in _TAGS:
            raise self._fatal(line, "YAML tags are not supported; quote a value that starts with !")
        self._weight += 1 + len(getattr(event, "value", "")) // CHARACTERS_A_NODE
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if is_key else self._scalar(event, path, line)
        elif len(path) >= DEEPEST:
            raise self._fatal(line, _TOO_DEEP)
        else:
            is_map = isinstance(event, yaml.MappingStartEvent)
            value = self._map(path, line) if is_map else self._seq(path)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._weight - before
        return value, line

    def _alias(self, anchor: Any, line: int, depth: int) -> Any:
        if anchor not in self._anchors:
            message = "this alias names no anchor that ends above it; quote a value starting with *"
            raise self._fatal(line, message)
        value, weight = self._anchors[anchor]
        self._weight += weight
        self._aliased += weight
        if self._aliased > MOST_ALIASED:
            message = f"aliases expand to more than {MOST_ALIASED:,} nodes; use fewer"
            raise self._fatal(line, message)
        if depth + _height(value) > DEEPEST:
            raise self._fatal(line, _TOO_DEEP)
        return value

    def _scalar(self, event: Any, path: KeyPath, line: int) -> object:
        if event.implicit[0] and event.value in _NULLS:
            return BLANK if path and not event.value else None
        kind = Block if event.style in ("|", ">") else Quoted if event.style else str
        try:
            if "$" in event.value and {"body", "json", "request_json"}.isdisjoint(path):
                require_braces(event.value, is_header="set" in path[-2:])
            return expand(kind(event.value), self._variable)
        except ValueError as error:
            self.problems.append(Problem(self.source, line, path, str(error)))
            self.unexpanded.add(path)
            return str(event.value)

    def _variable(self, name: str) -> str | None:
        value = self._variables(name)
        self._written += len(value or "") // CHARACTERS_A_NODE
        if self._written > MOST_WRITTEN:
            raise ValueError("variables and files add too much text; use fewer, or shorter ones")
        return value

    def _seq(self, path: KeyPath) -> Seq:
        items = Seq()
        items.lines = {}
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            value, line = self._node(event, (*path, len(items)))
            items.lines[len(items)] = line
            items.append(value)
        return items

    def _map(self, path: KeyPath, line: int) -> Map:
        pairs = Map()
        pairs.lines = {}
        merged: list[Any] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, key_line = self._node(event, (*path, ""), is_key=True)
            if not isinstance(key, str):
                raise self._fatal(key_line, "a key must be text; quote a value that starts with {")
            value, _ = self._node(next(self._events), (*path, key))
            if key == "<<":
                merged += value if isinstance(value, Seq) else [value]
            elif key in pairs:
                message = f"this key is repeated from line {pairs.lines[key]}; remove one"
                self.problems.append(Problem(self.source, key_line, (*path, key), message))
            else:
                pairs[key], pairs.lines[key] = value, key_line
        for other in merged:
            if not isinstance(other, Map):
                raise self._fatal(line, "<< merges mappings only; give it the alias of one")
            for name, value in other.items():
                pairs.setdefault(name, value)
                pairs.lines.setdefault(name, other.lines[name])
        return pairs

    def _syntax_error(self, error: yaml.MarkedYAMLError, lines: list[bytes]) -> ConfigError:
        # The line itself is not shown: it may hold a secret.
        index = error.problem_mark.line if error.problem_mark else 0
        if "nesting depth" in str(error.problem):  # the parser reads ahead of us
            return self._fatal(index + 1, _TOO_DEEP)
        text = b"".join(lines[index : index + 1])
        if b"\t" in text[: len(text) - len(text.lstrip())]:
            suggestion = "indent with spaces, not tabs"
        elif "quoted scalar" in str(error.context) and b"\\" in text:
            suggestion = "put a value with a backslash in single quotes"
        elif "alias" in str(error.context):
            suggestion = 'quote a value that starts with *: "*.example.com"'
        elif text.startswith(b"```"):
            suggestion = "remove the ``` lines that came with it from Markdown"
        elif odd := [at for at, line in enumerate(lines) if _NO_BREAK_SPACE.search(line)]:
            suggestion = f"line {odd[0] + 1} has a no-break space; replace each with a plain one"
        elif b"${" in text:
            suggestion = 'inside { } or [ ], quote a variable: "${NAME}"'
        else:
            suggestion = "check the indentation, brackets and quotes"
            if error.context_mark and error.context_mark.line != index:
                suggestion += f" from line {error.context_mark.line + 1} on"
        return self._fatal(index + 1, f"not valid YAML: {error.problem}; {suggestion}")

    def _fatal(self, line: int, message: str) -> ConfigError:
        return ConfigError.at(self.source, message, line)


def _height(value: Any) -> int:
    parts = value.values() if isinstance(value, Map) else value
    return 1 + max(map(_height, parts), default=0) if isinstance(value, Map | Seq) else 0


def expand(text: str, variables: Variables) -> str:
    """`${VAR}` and `${VAR:-default}`, after parsing, so they stay text. Raises ValueError."""
    if "${" not in text:
        return text
    expanded = Expanded(_REFERENCE.sub(lambda found: _variable(found, variables), text))
    expanded.written = text
    expanded.names = [name for name, _ in _REFERENCE.findall(text) if name and variables(name)]
    return expanded


def is_left_to_variables(value: str) -> bool:
    """Whether a value names a variable, and gives none a default."""
    references = _REFERENCE.findall(value.written) if isinstance(value, Expanded) else []
    return any(name for name, _ in references) and not any(default for _, default in references)


def require_braces(written: str, is_header: bool) -> None:
    """Raises ValueError for a shell's `$NAME`, and in a header for nginx's `$name` too."""
    rest = _REFERENCE.sub("", written)
    if _BARE.search(rest) or (is_header and _BARE_WORD.search(rest)):
        raise ValueError(
            "for a variable, write ${NAME}, with braces; for this very text, put it in a variable"
        )


def _variable(reference: re.Match[str], variables: Variables) -> str:
    name, default = reference.groups()
    if reference[0] == "$${":
        return "${"
    if name is None:
        raise ValueError("write ${NAME} or ${NAME:-default}; for a literal ${, write $${")
    value = variables(name)
    if default is not None and not value:
        return default
    if value is None and name.startswith(FILE):
        cause = f"the file {name.removeprefix(FILE)} is missing or empty"
        raise ValueError(f"{cause}; a relative path starts at this file's folder")
    if value is None:
        raise ValueError(f"the variable {name} is not set; set it, or write ${{{name}:-default}}")
    return value
