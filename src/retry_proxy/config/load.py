"""From a file to checked sections, or to every problem in it at once, each with a suggestion."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from retry_proxy.config import units
from retry_proxy.config.combine import Config, combine, presets
from retry_proxy.config.document import BLANK, FILE, Document, Map
from retry_proxy.config.policy_schema import PolicySection, RetrySection
from retry_proxy.config.problems import (
    MOST_SHOWN,
    ConfigError,
    KeyPath,
    Problem,
    closest,
    spell_key,
    suggest,
)
from retry_proxy.config.references import USE_NONE, Names, Note
from retry_proxy.config.schema import FileSection
from retry_proxy.config.section import OFF, ON_OR_OFF, Section, as_key
from retry_proxy.config.settings import PREFIX, Settings, flag_of

LARGEST = 1024 * 1024
EXAMPLE = "routes: [{name: app, upstream: http://127.0.0.1:8000}]"

# What other products call our keys, in lower case and without separators.
_OTHER_NAMES = {
    **dict.fromkeys(("retries", "maxretries", "numretries", "retrycount"), "max_attempts"),
    **dict.fromkeys(("attempts", "tries", "maxretryattempts"), "max_attempts"),
    **dict.fromkeys(("url", "target", "backend", "proxypass"), "upstream"),
    "circuitbreaker": "breaker",
}
# Among all the keys of the file, a looser likeness would be chance.
_VERY_LIKE = 0.85


def load_file(path: Path, note: Note = lambda _: None, is_used: bool = False) -> Config:
    """Raises ConfigError."""
    note(path)
    variable = cache(partial(_variable, path.parent, note))
    source = str(path).removeprefix(f"{Path(__file__).parent}/")  # a recipe goes by a short name
    return load_document(Document(source, _read(path), variable), path.parent, note, is_used)


def _variable(folder: Path, note: Note, name: str) -> str | None:
    """The text of `${NAME}` or `${file:PATH}`. Raises ValueError, which never quotes that text."""
    if not name.startswith(FILE):
        return os.environ.get(name)
    note(path := folder / name.removeprefix(FILE).strip())
    try:
        # An empty file is one that is being rewritten, or a secret that is not there yet.
        text = _read(path).decode("utf-8-sig") if os.path.isfile(path) else ""
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ConfigError as error:
        raise ValueError(str(error)) from None
    return text.removesuffix("\n").removesuffix("\r") or None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        message = f"cannot read the file: {error.strerror}; check the path and its permissions"
        raise ConfigError.at(str(path), message) from None
    if len(data) > LARGEST:
        raise ConfigError.at(str(path), "the file is larger than 1 MiB; is it the right one?")
    return data


def load_document(
    document: Document, folder: Path, note: Note = lambda _: None, is_used: bool = False
) -> Config:
    root = document.root
    if not isinstance(root, Map):
        cause = "the file is empty" if root is None else "the file is not a mapping of keys"
        raise ConfigError.at(document.source, f"{cause}; the least that works is  {EXAMPLE}")
    upstreams = _mapping(root.get("upstreams"))
    policies = _mapping(root.get("policies"))
    names = Names(upstreams, policies | presets(), folder, note, is_used)
    problems = [*document.problems, *_cycles(document, policies)]
    keys = {key: value for key, value in root.items() if not key.startswith("x-")}  # for anchors
    try:
        file = FileSection.model_validate(keys, context=names)
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False)
        raise ConfigError([*problems, *_explained(document, details)]) from None
    for name in file.given("store", "limits") if is_used else ():
        message = "this is for the whole process; move it to the file that uses this one"
        problems.append(document.problem((name,), message))
    if problems:
        raise ConfigError(problems)
    return combine(file, document, cache(partial(load_file, note=note, is_used=True)))


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _cycles(document: Document, policies: dict[str, Any]) -> Iterator[Problem]:
    parents = {name: _mapping(policy).get("extends") for name, policy in policies.items()}
    extends = {name: parent.strip() for name, parent in parents.items() if isinstance(parent, str)}
    # A policy that has a built-in one's name, and extends that name, means the built-in one.
    graph = {a: [b] for a, b in extends.items() if a != b or a not in presets()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        chain = " -> ".join(cycle)
        message = f"these policies extend one another in a cycle: {chain}; remove one extends"
        yield document.problem(("policies", cycle[0], "extends"), message)


def _explained(document: Document, details: list[ErrorDetails]) -> Iterator[Problem]:
    for count, detail in enumerate(details):
        path = tuple(step for step in detail["loc"] if step != "[key]")
        written = document.find(path)[0]
        items = [(*path, at) for at in range(len(written))] if isinstance(written, list) else []
        if detail["type"] == "missing":
            problem = document.problem(path[:-1], f"the key {path[-1]} is missing; add it")
        elif detail["type"] == "extra_forbidden":
            # Looking for the likely key is slow, and only so many problems are shown.
            suggestion = unknown_key(path) if count < MOST_SHOWN else "remove it"
            problem = document.problem(path, f"unknown key; {suggestion}")
        elif written is BLANK:
            wanted = choices(path[: document.find(path)[1]])
            problem = document.problem(path, f"this is blank; remove it, or write {wanted}")
        elif detail["type"] == "value_error":
            problem = document.problem(path, str(detail["ctx"]["error"]))
        elif detail["type"] in ("string_type", "string_unicode"):
            problem = document.problem(path, "expected text here; put it in quotes")
        elif detail["type"] == "model_type":
            problem = document.problem(path, not_a_section(path, written))
        else:
            problem = document.problem(path, "expected a mapping (key: value) here")
        if document.unexpanded.isdisjoint([problem.path, *items]):
            yield problem


def load_flags(flags: Mapping[str, str | None], note: Note = lambda _: None) -> Config:
    """The configuration that `--use`, `--upstream` and `--policy` stand for. Raises ConfigError."""
    route = {name: f"${{{name}}}" for name, value in flags.items() if value is not None}
    route = route if "use" in route else route | {"name": "default"}
    document = _Flags("", json.dumps({"routes": [route]}).encode(), flags.get)
    return load_document(document, Path(), note)


class _Flags(Document):
    """Blames the setting, since nobody wrote this file."""

    def problem(self, path: KeyPath, message: str) -> Problem:
        name = str(path[2]) if path[2:] else "use"
        source = f"{flag_of(name)} (or {PREFIX}{name.upper()})"
        return Problem(source, None, (), message.replace(f'"${{{name}}}"', "of this name"))


_ITEMS: dict[Any, str] = {dict: ".NAME", tuple: "[N]"}


def unknown_key(path: KeyPath) -> str:
    word = str(path[-1])
    if not word.isprintable():
        return "it holds an invisible character; type the line again with plain spaces"
    if ":" in word:
        return "put a space after the colon"
    anywhere = _keys_below(FileSection)
    setting = closest(word, Settings.model_fields, _VERY_LIKE)
    if setting and (setting not in anywhere or path == ("listen",)):
        return (
            f"this is set on the command line, not in the file: retry-proxy run {flag_of(setting)}"
        )
    *outer, (_, section) = _sections_along(path[:-1])
    ours = _OTHER_NAMES.get(word.lower().replace("_", "").replace("-", ""))
    name = ours or word
    if name not in (below := _keys_below(section)):
        nearby = closest(word, _fields(section)) or closest(name, below, _VERY_LIKE)
        name = nearby or closest(name, anywhere, _VERY_LIKE) or ""
    aside = " (it counts the first attempt too)" if name == ours == "max_attempts" else ""
    if found := below.get(name):
        return f"did you mean {found}?{aside}"
    for place, enclosing in reversed(outer):
        if found := _keys_below(enclosing).get(name):
            return f"it belongs at {spell_key((*place, ''))}{found}{aside}"
    return suggest(word, _fields(section))


def not_a_section(path: KeyPath, written: Any) -> str:
    is_off = isinstance(written, str) and written.strip().lower() in units.NO
    if is_off and _section_at(path) in (PolicySection, RetrySection):
        return f"this cannot be off; {USE_NONE}"
    return f"expected {choices(path)}"


def choices(path: KeyPath) -> str:
    """What the key at this path takes."""
    section, holder = _section_at(path), _section_at(path[:-1])
    field = _fields(holder).get(str(path[-1]))
    if section is holder:
        is_list = field and isinstance(field.default, list)
        return "a list" if is_list else "a value"
    markers = field.metadata if field else []
    switch = "on, off or " if ON_OR_OFF in markers else "off or " if OFF in markers else ""
    first, *others = _fields(section)
    rest = f"; its other keys are {', '.join(others)}" if others else ""
    return f"{switch}a mapping, such as {{{first}: ...}}{rest}"


def _fields(section: type[Section]) -> dict[str, FieldInfo]:
    return {as_key(name): field for name, field in section.model_fields.items()}


@cache
def _keys_below(section: type[Section]) -> dict[str, str]:
    """Each key in or below a section, and the shortest dotted path to it."""
    paths = list(_fields(section))
    for name, field in section.model_fields.items():
        if inner := _section_in(field.annotation):
            item = _ITEMS.get(get_origin(field.annotation), "")
            paths += [f"{name}{item}.{path}" for path in _keys_below(inner).values()]
    shortest: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: path.count(".")):
        shortest.setdefault(path.rpartition(".")[2], path)
    return shortest


def _section_at(path: KeyPath) -> type[Section]:
    return _sections_along(path)[-1][1]


def _sections_along(path: KeyPath) -> list[tuple[KeyPath, type[Section]]]:
    """The file, and each section that the path leads into, with its place."""
    found: list[tuple[KeyPath, type[Section]]] = [((), FileSection)]
    while (end := len(found[-1][0])) < len(path):
        field = found[-1][1].model_fields.get(str(path[end]))
        if field is None or (inner := _section_in(field.annotation)) is None:
            break
        found.append((path[: end + 1 + (get_origin(field.annotation) in _ITEMS)], inner))
    return found


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
