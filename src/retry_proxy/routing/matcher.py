"""Finding the first route that matches a request, without trying them all.

A set of routes is an integer, with one bit for each route in the file's order. The request's path,
host, headers and query each look up the routes that they could satisfy, and only the routes in all
of those sets are tried. An index may offer too many routes, but never too few.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from time import thread_time

from retry_proxy.http.matching import UNDECIDED, Match, parameters
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Abort, Reason

LOOKUP_TIME = 0.1  # seconds, for all the searches of one request


class _Index:
    """Is given the keys of each route, of which a request needs one. With none, it needs none."""

    def __init__(self, keys_of_routes: Iterable[Collection[Hashable]]) -> None:
        self._always = 0
        self._by_key: dict[Hashable, int] = defaultdict(int)
        for position, keys in enumerate(keys_of_routes):
            self._always |= (not keys) << position
            for key in keys:
                self._by_key[key] |= 1 << position

    def routes_for(self, keys: Iterable[Hashable]) -> int:
        routes = self._always
        for key in keys:
            routes |= self._by_key.get(key, 0)
        return routes


class Matcher:
    def __init__(self, matches: Sequence[Match]) -> None:
        self._matches = matches
        self.first_takes_all = matches[0] == Match()
        self._listeners = _Index([match.listener] for match in matches)  # this one is exact

        paths = [match.path or match.prefix for match in matches]
        self._paths = _Index([path] if path else () for path in paths)
        self._longest_path = max(map(len, paths))

        # A regex is looked up by the rarest of the texts that it needs a segment to start with.
        starts = [match.regex.segment_starts() if match.regex else [] for match in matches]
        counts = Counter(start for each in starts for start in each)
        self._regexes = _Index(sorted(each, key=counts.__getitem__)[:1] for each in starts)
        self._sizes = sorted(set(map(len, counts)))

        hosts = [_keys_of_patterns(match.hosts) for match in matches]
        self._hosts = _Index(hosts) if any(hosts) else None
        self._longest_host = max((len(key) for keys in hosts for key in keys), default=0)

        # Every test must hold, so a route's first, second and so on each have an index.
        tests = [_keys_of_tests(match) for match in matches]
        self._tests = [
            _Index(keys[place : place + 1] for keys in tests)
            for place in range(max(map(len, tests)))
        ]
        self._header_names = {name.encode() for match in matches for name, _ in match.headers}
        self._parameter_names = {name for match in matches for name, _ in match.query}

    def find(self, request: Request, path: str) -> int | None:
        """The position of the first route that matches. `path` is the request's, decoded."""
        routes = self.candidates(request, path)
        if self._sizes:
            routes &= self.regexes_for(path)
        until = 0.0
        while routes:
            lowest = routes & -routes
            position = lowest.bit_length() - 1
            match = self._matches[position]
            if match.only_prefix and not request.absolute:
                return position
            if (key := match.mismatch(request, path)) is None:
                return position
            until = until or thread_time() + LOOKUP_TIME
            # A later route may allow what this one is there to forbid.
            if key == UNDECIDED or thread_time() > until:
                raise Abort(Reason.BAD_REQUEST, "a route's regex takes too long on this request")
            routes ^= lowest
        return None

    def candidates(self, request: Request, path: str) -> int:
        """The set of routes that are worth trying."""
        routes = self._paths.routes_for(self._keys_of_path(path))
        routes &= self._listeners.routes_for([request.listener])
        if self._hosts is not None:
            routes &= self._hosts.routes_for(self._keys_of_host(request.host))
        if self._tests:
            keys = list(self._keys_of_values(request))
            for index in self._tests:
                routes &= index.routes_for(keys)
        return routes

    def regexes_for(self, path: str) -> int:
        """The set of routes that have no regex, or one that could match."""
        segments, sizes = [f"{each}/" for each in path.split("/")], self._sizes
        # Each size is at least 1, so no more can fit than a segment is long.
        return self._regexes.routes_for(it[:size] for it in segments for size in sizes[: len(it)])

    def _keys_of_path(self, path: str) -> list[str]:
        """Itself, and what stands before each of its slashes."""
        keys, end = [path], 0
        while 0 < (end := path.find("/", end + 1)) <= self._longest_path:
            keys.append(path[:end])
        return keys

    def _keys_of_host(self, host: str) -> list[str]:
        """Its name, and what is left from each of its dots on."""
        name = _name_of(host.lower())
        keys, start = [name], max(0, len(name) - self._longest_host)
        while start := name.find(".", start) + 1:
            keys.append(name[start - 1 :])
        return keys

    def _keys_of_values(self, request: Request) -> Iterator[Hashable]:
        for name in self._header_names.intersection([name.lower() for name, _ in request.fields]):
            text = name.decode()
            yield text
            yield text, request.header(text)
        if self._parameter_names:
            given = parameters(request.target)
            for text in self._parameter_names.intersection(given):
                yield f"?{text}"
                yield f"?{text}", given[text]


def _keys_of_patterns(patterns: Iterable[str]) -> list[str]:
    """`*.example.com` has the key `.example.com`. Any host at all satisfies `*`."""
    names = [_name_of(pattern) for pattern in patterns]
    return [] if "*" in names else [name.removeprefix("*") for name in names]


def _name_of(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and (not port or port.isdigit()) else host).rstrip(".")


def _keys_of_tests(match: Match) -> list[Hashable]:
    of_query = [(f"?{name}", wanted) for name, wanted in match.query]  # no header has a ?
    return [_key_of_test(*test) for test in (*match.headers, *of_query)]


def _key_of_test(name: str, wanted: object) -> Hashable:
    """Only a plain value can be looked up. Any other test at least needs the header."""
    return (name, wanted) if isinstance(wanted, str) and wanted != "*" else name
