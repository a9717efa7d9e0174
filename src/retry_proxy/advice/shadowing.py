"""Routes and rules that earlier ones leave nothing for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from retry_proxy.http import heads
from retry_proxy.http.matching import Match, Pattern, ValueTests, satisfies
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Fault, GrpcStatus
from retry_proxy.retry.policy import Rule
from retry_proxy.routing.matcher import Matcher

Faults = set[int | GrpcStatus | Fault]


def shadowed(matches: Sequence[Match]) -> Iterator[tuple[int, int]]:
    """The position of each such route, and of the first that takes all its requests."""
    matcher, reachable = Matcher(matches), 0  # a set of routes, as the matcher has them
    by_regex: dict[Pattern | None, int] = defaultdict(int)
    for index, match in enumerate(matches):
        rivals = reachable & matcher.candidates(_example(match), match.path or match.prefix)
        if match.path is None:  # then no other regex is known to take all its requests
            rivals &= by_regex[None] | by_regex[match.regex]
        by_regex[match.regex] |= 1 << index
        while rivals and not _covers(matches[first := (rivals & -rivals).bit_length() - 1], match):
            rivals &= rivals - 1
        if rivals:
            yield index, first
        else:
            reachable |= 1 << index


def _example(match: Match) -> Request:
    """A route that takes all the requests of another is among the candidates for this one."""
    fields = [(name.encode(), heads.encode(str(wanted))) for name, wanted in match.headers]
    query = urlencode(match.query, errors="surrogateescape")
    request = Request("GET", f"/?{query}", fields, match.hosts[0] if match.hosts else "")
    request.listener = match.listener
    return request


def _covers(wide: Match, narrow: Match) -> bool:
    """True only if certain: two different regexes are taken to match different paths.

    The caller has seen to it that `wide`'s prefix lies above `narrow`'s.
    """
    if (wide.within, wide.stripped) != (narrow.within, narrow.stripped) and (
        wide.within or wide.regex
    ):
        return False
    if wide.path is not None and wide.path != narrow.path:
        return False
    if wide.regex not in (None, narrow.regex) and not (
        wide.regex and narrow.path and wide.regex.search(narrow.path[wide.stripped :])
    ):
        return False
    if wide.hosts and not (narrow.hosts and all(map(wide.has_host, narrow.hosts))):
        return False
    if wide.methods and not (narrow.methods and narrow.methods <= wide.methods):
        return False
    return _follow_from(wide.headers, narrow.headers) and _follow_from(wide.query, narrow.query)


def _follow_from(wide: ValueTests, narrow: ValueTests) -> bool:
    """Whether all that passes the narrow tests is certain to pass the wide ones."""
    known = dict(narrow)
    for name, wanted in wide:
        if (given := known.get(name)) is None:
            return False
        is_one_value = isinstance(given, str) and given != "*"
        if wanted not in ("*", given) and not (is_one_value and satisfies(str(given), wanted)):
            return False
    return True


def left_to_rules(rules: Sequence[Rule]) -> Iterator[tuple[Rule, Faults]]:
    """Each rule, with those of its statuses and errors that can still reach it."""
    taken: dict[tuple[ValueTests, object], Faults] = {((), None): set()}
    for rule in rules:
        of_body = (rule.body, rule.json) if rule.tests_body else None
        before = (
            faults
            for (headers, body), faults in taken.items()
            if body in (None, of_body) and _follow_from(headers, rule.headers)
        )
        own: Faults = {*rule.statuses, *rule.grpc_statuses, *rule.errors}
        yield rule, own.difference(*before)
        if not rule.refusal:
            taken.setdefault((rule.headers, of_body), set()).update(own - rule.errors)
        taken[(), None].update(rule.errors)  # an error has no headers to test
