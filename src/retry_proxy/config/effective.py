"""The settings that apply to a route, by the file's own keys, and which of them have changed.

No secret is shown: the types of value mask what may be one, and the name of a variable stands for
its text.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

from retry_proxy.config.combine import Config, merges, place
from retry_proxy.config.document import Expanded
from retry_proxy.config.problems import KeyPath, spell_key
from retry_proxy.config.section import Public, Section, as_key

UNSET = "unset"
_SWITCHED_ON = "off", UNSET  # of a section, whose own keys then show the change

Change = tuple[str, str, str]  # a key, with its old and its new value


@dataclass(frozen=True, slots=True)
class Setting:
    """A key whose value is inherited as a whole."""

    key: KeyPath
    value: object = field(repr=False)
    dumped: Any = field(repr=False)  # as the file would write it, with variables' text still in it
    path: KeyPath | None  # where the file would give it; None if it is built in

    def shown(self, config: Config, hides_numbers: bool = False) -> Any:
        return _masked(self.dumped, self.path and config.written(self.path), hides_numbers)


def flatten(config: Config, index: int) -> dict[str, Any]:
    """For JSON: a route's policy, its own keys, and those of the upstreams that it names."""
    return {spell_key(each.key): each.shown(config) for each in settings_of(config, index)}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """Between two results of `flatten`."""
    pairs = ((key, old.get(key, UNSET), new.get(key, UNSET)) for key in {**new, **old})
    return [(key, spell(a), spell(b)) for key, a, b in pairs if a != b and (a, b) != _SWITCHED_ON]


def changes(old: Config, new: Config) -> Iterator[tuple[str | None, Change]]:
    """Each with its route, if it is one route's. A changed secret looks the same on both sides."""

    def between(*both: Iterable[Setting]) -> Iterator[Change]:
        before, after = ({each.key: each for each in settings} for settings in both)
        for key in after | before:
            a, b = before.get(key), after.get(key)
            if not (a and b and a.value == b.value):
                was, now = a.shown(old) if a else UNSET, b.shown(new) if b else UNSET
                if (was, now) != _SWITCHED_ON:
                    yield spell_key(key), spell(was), spell(now)

    yield from ((None, change) for change in between(_shared(old), _shared(new)))
    places = {route.name: index for index, route in enumerate(old.file.routes)}
    alike: dict[tuple[int, int], bool] = {}  # many routes may share a large policy
    for index, route in enumerate(new.file.routes):
        if (was := places.get(route.name)) is None:
            continue
        a, b = old.policies[was], new.policies[index]
        alike[id(a), id(b)] = alike.get((id(a), id(b))) or a == b
        before = old.file.routes[was], old.entries.get(was)
        if not alike[id(a), id(b)] or before != (route, new.entries.get(index)):
            yield from ((route.name, each) for each in between(_own(old, was), _own(new, index)))


def digest(config: Config) -> str:
    """Names what the files say. Secrets are left out, or guesses could be tested against it."""
    files = config.sources.items()
    dumps = [_masked(file.model_dump(exclude_unset=True), config.written(at)) for at, file in files]
    return hashlib.sha256(json.dumps(dumps).encode()).hexdigest()[:12]


def settings_of(config: Config, index: int) -> Iterator[Setting]:
    yield from _own(config, index)
    for name in config.file.routes[index].named:
        yield from _settings(config.file.upstreams[name], ("upstreams", name))


def variables_at(config: Config, *path: str | int) -> str:
    """Stands in for a value that variables gave any text to; empty for any other."""
    return _variables(config.written(path))


def spell(value: Any) -> str:
    """On one line, in YAML's flow style."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {spell(item)}' for key, item in value.items())}}}"
    return f"[{', '.join(map(spell, value))}]" if isinstance(value, list) else str(value)


def _own(config: Config, index: int) -> Iterator[Setting]:
    for each in _settings(config.policies[index]):
        yield replace(each, path=place(config.layers[index], each.key))
    if entry := config.entries.get(index):
        for each in _settings(entry, ("use",), config.entry_of(index)):
            if each.key[1] in entry.given("match", "strip_prefix"):
                yield each
    yield from _settings(config.file.routes[index], (), ("routes", index))


def _shared(config: Config) -> Iterator[Setting]:
    """What is no one route's, such as which routes there are."""
    file, names = config.file, [route.name for route in config.file.routes]
    yield Setting(("routes",), names, names, None)
    for name, upstream in file.upstreams.items():
        yield from _settings(upstream, ("upstreams", name))
    yield from _settings(file.limits, ("limits",))
    yield from _settings(file.store, ("store",)) if file.store else ()


def _settings(section: Section, above: KeyPath = (), at: KeyPath = ()) -> Iterator[Setting]:
    """`at` is the section's place in the file, if that is not `above`."""
    for name, value in section:
        key, path = (*above, as_key(name)), (*(at or above), as_key(name))
        if name in ("extends", "policy", "name"):
            continue
        if merges(value):
            yield from _settings(value, key, path)
        elif value is not None or type(section).model_fields[name].default is not None:
            is_given = name in section.model_fields_set  # then its parts' defaults are left out
            dump = section.model_dump(include={name}, exclude_unset=is_given)[as_key(name)]
            dump = value.model_dump(exclude_unset=True) if isinstance(value, Section) else dump
            yield Setting(key, value, dump, path)


def _variables(written: Any) -> str:
    if isinstance(written, list | dict):
        parts = written.values() if isinstance(written, dict) else written
        return " ".join(filter(None, map(_variables, parts)))
    names = written.names if isinstance(written, Expanded) else []
    return " ".join(f"${{{name}}}" for name in names)


def _masked(dumped: Any, written: Any, hides_numbers: bool = False) -> Any:
    """With the names of variables in place of their text. A short form stands for all its parts."""
    if isinstance(dumped, dict):
        below = written if isinstance(written, dict) else dict.fromkeys(dumped, written)
        return {key: _masked(item, below.get(key), hides_numbers) for key, item in dumped.items()}
    if isinstance(dumped, tuple):
        items = chain(written, repeat(None)) if isinstance(written, list) else repeat(written)
        return [_masked(*each, hides_numbers) for each in zip(dumped, items, strict=False)]
    dumped = Public("off") if dumped is None else dumped
    is_shown = isinstance(dumped, Public) and not hides_numbers
    return dumped if is_shown else _variables(written) or dumped
