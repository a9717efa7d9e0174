"""Tests of named values, as routes and rules make them: of headers, and of a query's parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl

from retry_proxy.http.heads import HeaderLookup
from retry_proxy.http.messages import Request
from retry_proxy.net.listener import Address

SEARCH_TIME = 0.01  # seconds; a search holds up every other request
UNDECIDED = "undecided"  # in place of a key, when a pattern ran out of time

# Flags, comments, verbs and nested sets, which change what the text around them means.
_UNUSUAL = re.compile(r"\(\?[^:=!<P]|\(\*|\[:")
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|.", re.DOTALL)
_LITERALS = {"\\.": ".", "\\-": "-", "\\/": "/", ".": "\0"}  # NUL stands for all that is not one
_SEGMENT_START = re.compile(r"/(?=([\w.-]+/?)(?![?*{]))")
_HOST = re.compile(r"(\[[\w:.%-]*\]|[^\[\]:/?#@\\,;\s]*)(:[0-9]*)?")
_PORT = re.compile(r":[0-9]*\Z")


@dataclass(slots=True, unsafe_hash=True)
class Pattern:
    """A user's regular expression, in Python's syntax, whose searches have a time limit."""

    pattern: str
    _compiled: Any = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        """Raises ValueError, with a message that does not quote the pattern."""
        import regex  # only for a file that needs it

        try:
            self._compiled = regex.compile(self.pattern, cache_pattern=False)
        except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
            cause = re.sub(" '.*'", "", str(error))
            raise ValueError(f"this is not a regular expression: {cause}") from None

    def search(self, text: str) -> bool | None:
        """Whether it is found in the text; None if the time ran out."""
        try:
            return self._compiled.search(text, concurrent=False, timeout=SEARCH_TIME) is not None
        except TimeoutError:
            return None

    def segment_starts(self) -> list[str]:
        """Texts of which each follows a slash in any path that it is found in. It may miss some."""
        outside, depth = "", 0  # what is in no group
        for part in _PATTERN_PART.findall(self.pattern):
            depth += (part == "(") - (part == ")")
            outside += "\0" if depth else _LITERALS.get(part, "\0" if part[1:] else part)
        is_plain = "|" not in outside and not _UNUSUAL.search(self.pattern)
        return _SEGMENT_START.findall(outside) if is_plain else []


Wanted = str | Pattern  # the very value, "*" for any, or a pattern to search it for
ValueTests = tuple[tuple[str, Wanted], ...]  # a header's name is in lower case


def satisfies(value: str | None, wanted: Wanted) -> bool | None:
    if value is None:
        return False
    return wanted in ("*", value) if isinstance(wanted, str) else wanted.search(value)


def all_hold(tests: ValueTests, lookup: HeaderLookup) -> bool | None:
    """None if a pattern ran out of time."""
    for name, wanted in tests:
        if not (holds := satisfies(lookup(name), wanted)):
            return holds
    return True


@lru_cache(maxsize=1)  # several routes may ask about one request
def parameters(target: str) -> Mapping[str, str]:
    """The first value of each of the query's parameters, decoded. That of `?uploads` is empty."""
    pairs = parse_qsl(target.partition("?")[2], keep_blank_values=True)
    return dict(reversed(pairs))


@dataclass(frozen=True, slots=True)
class Match:
    """The conditions that a route, or an injected fault, puts on a request."""

    prefix: str = ""  # decoded, without its last slash
    path: str | None = None
    regex: Pattern | None = None
    hosts: tuple[str, ...] = ()
    methods: frozenset[str] = frozenset()
    headers: ValueTests = ()
    query: ValueTests = ()
    listener: Address | None = None  # None is the main one
    within: "Match | None" = None  # what must hold first
    stripped: int = 0  # how much of the path the regex is not shown
    only_prefix: bool = field(init=False)

    def __post_init__(self) -> None:
        others = self.path or self.regex or self.hosts or self.methods or self.headers
        object.__setattr__(self, "only_prefix", not (others or self.query or self.within))

    @property
    def reads_path(self) -> bool:
        return bool(
            self.prefix or self.path or self.regex or (self.within and self.within.reads_path)
        )

    def accepts(self, request: Request, path: str) -> bool:
        return self.mismatch(request, path) is None

    def mismatch(self, request: Request, path: str) -> str | None:
        """The first key that the request does not satisfy. `path` is the request's, decoded."""
        if request.listener != self.listener:
            return "listen"
        if self.within and (key := self.within.mismatch(request, path)):
            return key
        if self.prefix and not f"{path}/".startswith(f"{self.prefix}/"):
            return "prefix"
        if self.path is not None and path != self.path:
            return "path"
        if self.regex is not None and not (
            holds := self.regex.search(path[self.stripped :] or "/")
        ):
            return UNDECIDED if holds is None else "regex"
        # A whole URL as the target must never make this an open proxy for whatever it names.
        if (self.hosts or request.absolute) and not self.has_host(request.host.lower()):
            return "hosts"
        if self.methods and request.method not in self.methods:
            return "methods"
        if not (holds := all_hold(self.headers, request.header)):
            return UNDECIDED if holds is None else "headers"
        if self.query and not (holds := all_hold(self.query, parameters(request.target).get)):
            return UNDECIDED if holds is None else "query"
        return None

    def has_host(self, host: str) -> bool:
        if not (found := _HOST.fullmatch(host)):  # or `evil.test:1.good.test` is a `*.good.test`
            return "*" in self.hosts
        bare = found[1].rstrip(".")
        for pattern in self.hosts:
            given = host if _PORT.search(pattern) else bare
            if given.endswith(pattern[1:]) if pattern.startswith("*") else given == pattern:
                return True
        return False
