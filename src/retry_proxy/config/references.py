"""The types of value that name something: a route, a policy, an upstream, a URL or a file."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import PlainValidator, ValidationInfo

from retry_proxy.config import units
from retry_proxy.config.problems import clip, suggest, unreadable
from retry_proxy.config.section import ValueType, listed, text
from retry_proxy.config.values import HIDDEN, TOKEN, UNMATCHED
from retry_proxy.net.url import Url, parse_url

T = TypeVar("T")

Note = Callable[[Path], object]  # is told of each file before that is read

LONGEST_NAME = 100
USE_NONE = "for one attempt and nothing more, use the policy none"

_HOST_AND_PORT = r"(?:[\w.-]+|\[[0-9a-f:.]+\]):[0-9]+(?![^/,; ])"
_NEXT_URL = re.compile(rf"[,;\s]\s*(?=https?://|unix:|{_HOST_AND_PORT})", re.I)


@dataclass(slots=True)
class Names:
    """What the file defines, so that references are checked along with everything else."""

    upstreams: Collection[str]
    policies: Collection[str]
    folder: Path
    note: Note
    is_used: bool  # whether another file has `use` for this one
    routes: set[str] = field(default_factory=set)


def _name(value: str) -> str:
    if not value or not value.isprintable() or len(value) > LONGEST_NAME:
        raise ValueError(f"a name is 1 to {LONGEST_NAME} characters, none of them invisible")
    return str(value)


def _entry_name(value: str) -> str:
    if _name(value).isdecimal():
        raise ValueError("a number would look like the label of an unnamed URL; add a letter")
    return str(value)


def _route_name(value: Any, info: ValidationInfo[Names]) -> str:
    name = _name(text(value))
    if name == UNMATCHED:
        raise ValueError("this name is kept for requests that match no route; choose another")
    if name in info.context.routes:
        raise ValueError("an earlier route has this name; give each its own")
    info.context.routes.add(name)
    return name


def _policy_name(value: Any, info: ValidationInfo[Names]) -> str:
    name, known = text(value), info.context.policies
    if name not in known:
        suggestion = USE_NONE if name.lower() in units.NO else suggest(name, known)
        raise ValueError(f"there is no policy {_quoted(value)}; {suggestion}")
    return name


def split_urls(value: Any) -> Any:
    """Several may stand in one text, as a variable or a flag must give them."""
    return _NEXT_URL.split(value.strip()) if isinstance(value, str) else value


def _url(value: str) -> Url:
    """A host and a port alone are plain HTTP, unless the port is one that is known for TLS."""
    if _NEXT_URL.search(value):
        raise ValueError("this holds several URLs; make each an item of the list")
    bare = re.match(_HOST_AND_PORT, value, re.I)
    return parse_url(f"http://{value}" if bare and not bare[0].endswith("443") else value)


def distinct_urls(urls: tuple[T, ...]) -> tuple[T, ...]:
    if not urls:
        raise ValueError("the list is empty; give at least one URL")
    if len(set(urls)) < len(urls):
        raise ValueError("a URL is listed twice; remove one")
    return urls


def _upstream(value: Any, info: ValidationInfo[Names]) -> str | tuple[Url, ...]:
    if any(isinstance(item, dict) for item in listed(value)):
        raise ValueError("expected a name, a URL or a list of URLs; settings go under upstreams")
    if isinstance(value, str):
        name, known = text(value), info.context.upstreams
        if name in known:
            return name
        if known and TOKEN.fullmatch(name):
            raise ValueError(f"there is no upstream {_quoted(value)}; {suggest(name, known)}")
    return distinct_urls(tuple(_url(text(item)) for item in listed(split_urls(value))))


def _file(value: Any, info: ValidationInfo[Names]) -> Path:
    path = info.context.folder / text(value)
    info.context.note(path)
    if cause := unreadable(path):
        raise ValueError(f"it {cause}; give the path of a PEM file, relative to this file's folder")
    return path


def recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).parent.glob("recipes/*.yaml"))}


def _used(value: Any, info: ValidationInfo[Names]) -> Path:
    if info.context.is_used:
        raise ValueError("a file that is used cannot use another; move this to the main file")
    if "/" in (name := text(value)) or "." in name:
        info.context.note(path := info.context.folder / name)
        if not os.path.isfile(path):
            raise ValueError("there is no such file; check the path, or give a recipe's bare name")
        return path
    if name not in (known := recipes()):
        raise ValueError(f"there is no recipe {_quoted(value)}; {suggest(name, known)}")
    return known[name]


def _quoted(value: str) -> str:
    return f'"{clip(getattr(value, "written", value))}"'


def _show_url(url: Url) -> str:
    """A base path may hold a token."""
    return f"{url.origin}{':' * (url.scheme == 'unix')}/{HIDDEN}" if url.base else url.origin


def _show_upstream(choice: str | tuple[Url, ...]) -> str:
    return choice if isinstance(choice, str) else ", ".join(map(_show_url, choice))


Name = Annotated[str, ValueType("name", _name)]
EntryName = Annotated[str, ValueType("name", _entry_name)]
RouteName = Annotated[str, PlainValidator(_route_name), ValueType("name")]
PolicyName = Annotated[str, PlainValidator(_policy_name), ValueType("name")]
File = Annotated[Path, PlainValidator(_file), ValueType("file")]
Used = Annotated[
    Path, PlainValidator(_used), ValueType("recipe or file", show=lambda path: path.stem)
]
OneUrl = Annotated[Url, ValueType("URL", _url, _show_url)]
UpstreamChoice = Annotated[
    str | tuple[Url, ...],
    PlainValidator(_upstream),
    ValueType("name, URL or list of URLs", show=_show_upstream),
]
