"""Header fields, and the values that they hold.

A message keeps its fields as *lines*: the bytes that arrived, with a CRLF before each field. Most
pass through without being looked at. Lines have been checked on their way in, so a CR in them
always starts a field.
"""

import re
from collections.abc import Callable, Iterable
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import lru_cache

Field = tuple[bytes, bytes]
Split = tuple[bytes, dict[bytes, bytes]]  # the lines that pass, and the values that were noted
HeaderLookup = Callable[[str], str | None]  # gives a header's first value, by its lower-case name

# RFC 9110, 7.6.1. Transfer-Encoding is hop-by-hop too, but goes with the framing.
HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"upgrade",
    }
)
# Connection may not name these: without its framing, a body would be read as the next message.
FRAMING = frozenset({b"content-length", b"transfer-encoding"})
NO_NAMES: frozenset[bytes] = frozenset()

_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]{0,30})?|\.[0-9]{1,30}")
_split = re.compile(rb"\r\n([^:]*+):[ \t]*+([^\r]*+)").findall


def to_lines(fields: Iterable[Field]) -> bytes:
    return b"\r\n".join([b"", *map(b": ".join, fields)])


def to_fields(lines: bytes) -> list[Field]:
    return _split(lines)


def first_value(lines: bytes, name: str) -> str | None:
    """By the field's lower-case name."""
    start = f"\n{name}:".encode()
    if (at := lines.lower().find(start)) < 0:
        return None
    end = lines.find(b"\r", at)
    value = lines[at + len(start) : end if end > 0 else None]
    return value.strip(b" \t").decode("utf-8", "surrogateescape")


@lru_cache(maxsize=256)  # it is slow to make, and many routes need the same
def splitter(dropped: frozenset[bytes], *kept: bytes) -> Callable[[bytes], Split]:
    """Reads the fields of these lower-case names in one pass, and takes the `dropped` ones out.

    A kept name may end in a lookahead, to be read only if its value is of interest.
    """
    names = _any_of([*map(re.escape, dropped), *kept])
    # The dot is the LF: `re` is quicker to search for one byte than for two.
    find_all = re.compile(rb"(?s)(\r.(%b):[ \t]*+([^\r]*+))" % names).findall

    def split(lines: bytes) -> Split:
        passing, noted = lines, {}
        for line, name, value in find_all(lines):
            if (name := name.lower()) in noted:  # to take repeats out singly would be quadratic
                return remove(lines, dropped), _as_lists(find_all(lines))
            noted[name] = value
            if name in dropped:
                before, _, after = passing.partition(line)
                passing = before + after
        return passing, noted

    return split


def _as_lists(found: Iterable[tuple[bytes, bytes, bytes]]) -> dict[bytes, bytes]:
    lists: dict[bytes, list[bytes]] = {}
    for _, name, value in found:
        lists.setdefault(name.lower(), []).append(value)
    return {name: b", ".join(each) for name, each in lists.items()}


def _any_of(patterns: Iterable[bytes]) -> bytes:
    """By their first letters: `re` dismisses a branch at a glance if that starts with a literal."""
    rests: dict[bytes, list[bytes]] = {}
    for each in sorted(patterns):
        first, rest = (each[:1], each[1:]) if each[:1].isalpha() else (b"", each)
        for letter in {first, first.upper()}:
            rests.setdefault(letter, []).append(rest)
    return b"|".join(b"%b(?i:%b)" % (first, b"|".join(rests[first])) for first in sorted(rests))


def remove(lines: bytes, names: frozenset[bytes]) -> bytes:
    """As a `splitter` would, for names that are not known in advance."""
    each = lines.split(b"\r\n")
    return b"\r\n".join([line for line in each if line.partition(b":")[0].lower() not in names])


def without(fields: Iterable[Field], names: frozenset[bytes]) -> list[Field]:
    return [field for field in fields if field[0].lower() not in names]


def items(value: bytes) -> list[bytes]:
    """The members of a value that is a list."""
    return [item for each in value.split(b",") if (item := each.strip(b" \t"))]


def values(lines: bytes, name: bytes) -> list[bytes]:
    """Of all the fields of this lower-case name, which no peer may choose."""
    return [each.strip(b" \t") for each in _finder(name)(lines)]


@lru_cache(maxsize=256)
def _finder(name: bytes) -> Callable[[bytes], list[bytes]]:
    return re.compile(rb"\n(?i:%b):([^\r]*)" % re.escape(name)).findall


def listed(lines: bytes, name: bytes) -> frozenset[bytes]:
    """The members of all those values, in lower case."""
    return frozenset(items(b",".join(_finder(name)(lines)).lower()))


def named_by(connection: bytes) -> frozenset[bytes]:
    """The options and further hop-by-hop fields that a Connection header lists."""
    return frozenset(items(connection.lower())) - FRAMING


def encode(text: str) -> bytes:
    """Back to the bytes that arrived, whether or not they were UTF-8."""
    return text.encode("utf-8", "surrogateescape")


def number(text: str | None) -> float | None:
    """A plain decimal; signs, exponents, `inf` and `nan` are junk."""
    return float(text) if text and _NUMBER.fullmatch(text) else None


def http_date(text: str | None) -> float | None:
    try:
        moment = parsedate_to_datetime(text or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
