"""JSON, parsed no further than it is asked about. Only a route that reads JSON imports this.

A rule mostly wants one small member of a large object. To check the syntax of the others takes
a seventh of the time that it would to build their values.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec


class JsonObject(Mapping[str, Any]):
    """A body's outermost object. A member that cannot be parsed raises as `parse` does."""

    def __init__(self, texts: dict[str, msgspec.Raw], decode: Callable[[Any], Any]) -> None:
        self._texts, self._decode = texts, decode
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._decode(self._texts[name])
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


def parse(data: bytes, strict: bool) -> Any:
    """Raises ValueError or RecursionError; if `strict`, also where parsers might disagree."""
    try:
        if not strict:
            return JsonObject(_members(data), _decode)
        data.decode()  # msgspec does not check that the text which it skips is UTF-8
        pairs = [(name.text, text) for name, text in _members_with_repeats(data).items()]
        return JsonObject(_without_repeats(pairs), _decode_strictly)
    except msgspec.DecodeError:  # it may be JSON, but no object
        return _decode_strictly(data) if strict else _decode(data)


class _Name:
    """Equal only to itself, so that a dict keeps members that repeat a name."""

    def __init__(self, text: str) -> None:
        self.text = text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on which of two members counts, and Go's ignores the case of their names."""
    if len(pairs) > 1 and len({name.casefold() for name, _ in pairs}) < len(pairs):
        raise ValueError
    return dict(pairs)


def _decode(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # Python also takes NaN, and half of a surrogate pair
        return json.loads(str(text, "utf-8"))


def _decode_strictly(text: bytes) -> Any:
    return _STRICT.decode(str(text, "utf-8"))


_STRICT = json.JSONDecoder(parse_constant=int, object_pairs_hook=_without_repeats)  # refuses NaN
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_members_with_repeats = msgspec.json.Decoder(
    dict[_Name, msgspec.Raw], dec_hook=lambda _, text: _Name(text)
).decode
