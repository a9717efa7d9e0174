"""Problems that show only when a file is read as a whole.

A part that can never act is an error. A risky setting is a warning, which fails a strict check, or
a note, which does not.
"""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from math import inf
from typing import Any
from urllib.parse import urlencode

from retry_proxy.config.combine import Config, Layer, origin
from retry_proxy.config.compiled import RouteConfig, compile_rules
from retry_proxy.config.document import is_left_to_variables
from retry_proxy.config.policy_schema import RetrySection, SafeWhenSection, WhenSection
from retry_proxy.config.problems import ConfigError, KeyPath, Problem
from retry_proxy.config.schema import MatchSection
from retry_proxy.config.section import Section, as_key, listed
from retry_proxy.config.units import spell_duration
from retry_proxy.config.upstream_schema import RequestHeadersSection, StoreSection, TlsSection
from retry_proxy.http import heads
from retry_proxy.http.content import Content
from retry_proxy.http.identity import is_credential
from retry_proxy.http.matching import Match, Pattern, ValueTests, Wanted, satisfies
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import GRPC_FAILURES, Fault, GrpcStatus
from retry_proxy.retry.policy import Policy, Rule
from retry_proxy.routing.matcher import Matcher
from retry_proxy.routing.table import RouteTable

# A server that had begun the work can send these, and so can a gateway that has lost its server.
UNCERTAIN = GRPC_FAILURES | {408, 502, 503, 504, GrpcStatus.UNAVAILABLE, GrpcStatus.CANCELLED}

_UNRELATED = (b'{"_": 0}', b'[{"_": 0}]')
_PATTERN = re.compile(r"\*|\A\^|\.\+|\\[dw.]|\(.*\|.*\)")
_BODY_PATTERN = re.compile(r"\.[*+]|\A\^|\\[dw.]")
_OR_ALLOW = "or end the line with # check: allow"
_SECRET = 'a secret is written in the file; take it from a variable: "${NAME}"'

Finding = tuple[KeyPath, str]

MANY_ATTEMPTS = 6

Risk = tuple[list[KeyPath], str]  # the keys of the policy that share the blame

_ALLOWED = re.compile(r"#\s*check:\s*allow\b")
Faults = set[int | GrpcStatus | Fault]


class Fatal(str):
    """The message of an error."""


class Note(str):
    """The message of a note. One that is neither is a warning's."""


def in_sections(config: Config) -> Iterator[Finding]:
    for home, file in config.sources.items():
        for path, section in _sections(file, *home):
            for key, message in _findings(section, config.written(path)):
                yield (*path, *key), message


def _sections(value: object, *path: str | int) -> Iterator[tuple[KeyPath, Section]]:
    """Every section that the file spells out, with its place."""
    parts: Iterable[tuple[str | int, object]] = ()
    if isinstance(value, Section):
        yield path, value
        parts = ((as_key(name), getattr(value, name)) for name in value.model_fields_set)
    elif isinstance(value, dict | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
    for step, part in parts:
        yield from _sections(part, *path, step)


def _findings(section: Section, written: Any) -> Iterator[Finding]:
    match section:
        case TlsSection(verify=False):
            message = "anybody on the way can pose as this server; trust its CA with ca_file"
            yield ("verify",), message
        case StoreSection(password=str(password)) if password:
            key = "password" if written.get("password") else "url"
            if not all(map(is_left_to_variables, listed(written[key]))):
                yield (key,), _SECRET
        case RequestHeadersSection():
            yield from _secrets("set", section.set, written)
        case MatchSection():
            yield from _secrets("headers", section.headers, written)
            yield from _seeming_patterns("headers", section.headers)
            yield from _seeming_patterns("query", section.query)
        case WhenSection():
            yield from _seeming_patterns("headers", section.headers)
            if any(map(_BODY_PATTERN.search, section.body)):
                message = "this is searched for as it stands, not as a pattern; list each text"
                yield ("body",), Fatal(f"{message}, {_OR_ALLOW}")
        case SafeWhenSection(graphql=None, json=test) if test:
            if any(map(test.holds, map(Content, _UNRELATED))):
                message = (
                    "this is true of a body or a batch without the fields that it names, so a "
                    "write may run twice; list what is safe, as in method=='search'"
                )
                yield ("json",), message
        case RetrySection():
            yield from _in_retry(section)


def _in_retry(retry: RetrySection) -> Iterator[Finding]:
    if any(statuses.start < 300 for statuses in retry.statuses):
        message = (
            "a 2xx is a success, and would be retried; remove it, or pick out the responses "
            "that mean otherwise with a rule"
        )
        yield ("statuses",), message
    for index, (rule, left) in enumerate(left_to_rules(compile_rules(retry)[:-1])):
        if not left:
            message = "this rule never matches: earlier ones take all its faults; move it up"
            yield ("rules", index), Fatal(message)
        is_bare = rule.safe_to_repeat and not (rule.refusal or rule.headers or rule.tests_body)
        if is_bare and (after := " or ".join(sorted(map(str, UNCERTAIN & left)))):
            message = (
                f"after {after} the work may have been done, so a POST may run twice; leave "
                "them out, or add when.refusal, or when.headers that only a refusal has"
            )
            yield ("rules", index, "safe_to_repeat"), message


def _secrets(key: str, headers: Mapping[str, Wanted], written: Any) -> Iterator[Finding]:
    for name, value in headers.items():
        is_secret = is_credential(name) and isinstance(value, str) and value not in ("", "*")
        if is_secret and not is_left_to_variables(
            {k.strip(): v for k, v in written[key].items()}[name]
        ):
            yield (key, name), _SECRET


def _seeming_patterns(key: str, tests: Mapping[str, Wanted]) -> Iterator[Finding]:
    for name, value in tests.items():
        is_literal = isinstance(value, str) and value != "*" and name.lower() != "accept"
        if is_literal and _PATTERN.search(str(value)):
            message = "this looks like a pattern, but matches only itself; write {regex: ...}"
            yield (key, name), Fatal(f"{message}, {_OR_ALLOW}")


def in_policies(config: Config, routes: Sequence[RouteConfig]) -> Iterator[Finding]:
    seen = set()
    for route, stack, merged in zip(routes, config.layers, config.policies, strict=True):
        policy, risks = route.policy, list(_methods(route))
        # When a Retry-After rests only its own URL, each of the others is tried with no wait.
        others = len(route.upstream.entries) - 1 if policy.pause and policy.pause.by_url else 0
        if (id(policy), others) not in seen:
            seen.add((id(policy), others))
            risks += [*_settings(policy), *_attempts(policy, merged.retry, others)]
        yield from ((_blame(stack, keys), message) for keys, message in risks)


def _blame(stack: list[Layer], keys: list[KeyPath]) -> KeyPath:
    """Where the file last sets any of these keys; if it sets none, the route's policy."""
    layers = ((origin(stack, key), key) for key in keys)
    found = [(layer, key) for layer, key in layers if layer and layer.path]
    layer, key = max(found, key=lambda each: stack.index(each[0]), default=(stack[-1], ()))
    return (*(layer.path or ()), *key)


def _methods(route: RouteConfig) -> Iterator[Risk]:
    match, methods = route.match, route.policy.methods
    by_header = any(not isinstance(wanted, str) for _, wanted in match.headers)
    # With these, the operator has picked the very operations that are safe.
    if not (match.path or match.regex or match.query or by_header):
        for method in sorted({"POST", "PATCH"} & methods & (match.methods or methods)):
            message = (
                f"any {method} may run twice; use idempotency_key or safe_when, or give the "
                "requests that only read a route with match.path or match.regex"
            )
            yield [("retry", "methods")], message


def _settings(policy: Policy) -> Iterator[Risk]:
    times = policy.timeouts
    if times.total <= times.attempt < inf and not times.is_total_soft:
        total = spell_duration(times.total)
        message = f"the attempt timeout is not below total ({total}), so it never acts; lower it"
        yield [("timeouts", "attempt"), ("timeouts", "total")], message
    if policy.hedge and policy.max_attempts == 1:
        message = "a hedge is a second attempt, so none is made; raise max_attempts, or drop hedge"
        yield [("hedge",), ("retry", "max_attempts")], message


def _attempts(policy: Policy, retry: RetrySection, others: int) -> Iterator[Risk]:
    total = policy.timeouts.total
    for index, rule in enumerate((*policy.rules.listed, policy.rules.standard)):
        # The default `grpc_statuses` are no sign that the route has any calls to retry.
        for_calls = rule.grpc_statuses and (
            index < len(retry.rules) or retry.grpc_statuses != (GrpcStatus.UNAVAILABLE,)
        )
        if rule.action == "cancel" or not (rule.statuses or rule.errors or for_calls):
            continue
        attempts, backoff = (_key_of(retry, index, key) for key in ("max_attempts", "backoff"))
        fitting = _attempts_within(rule, total) + (others if rule.statuses else 0)
        if fitting < rule.max_attempts:
            message = (
                f"the waits leave room in total ({spell_duration(total)}) for only {fitting} of "
                f"{rule.max_attempts} attempts; lower max_attempts or backoff, or raise total"
            )
            yield [attempts, ("timeouts", "total"), backoff], message
        if rule.max_attempts >= MANY_ATTEMPTS and not rule.backoff.jitter:
            message = (
                f"{rule.max_attempts} attempts with no jitter bring clients back in waves; "
                "set jitter: 50%"
            )
            yield [(*backoff, "jitter")], message
        if rule.max_attempts >= MANY_ATTEMPTS and policy.budget is None:
            message = (
                f"{rule.max_attempts} attempts with no budget multiply the load of an outage; "
                "set budget: on"
            )
            yield [("budget",), attempts], message


def _key_of(retry: RetrySection, rule: int, key: str) -> KeyPath:
    """A rule's own key if it has one, or else the policy's."""
    is_own = rule < len(retry.rules) and retry.rules[rule].given(key)
    return ("retry", "rules", rule, key) if is_own else ("retry", key)


def _attempts_within(rule: Rule, total: float) -> int:
    """At best: every fault is instant, and jitter shortens every wait all it can."""
    attempts, waits, waited = 1 + (rule.action == "retry_now"), 1, 0.0
    while (
        attempts < rule.max_attempts and (waited := waited + rule.backoff.delay(waits, 1)) < total
    ):
        attempts, waits = attempts + 1, waits + 1
    return attempts


def warnings_and_notes(config: Config, table: RouteTable) -> list[Problem]:
    """Without those that `# check: allow` accepts. Raises ConfigError if a part can never act."""
    found = [*_unused(config), *in_sections(config), *_hidden_routes(config, table)]
    found += in_policies(config, table.routes)
    for index, route in enumerate(table.routes):
        found += ((("routes", index, *key), message) for key, message in _in_route(route))
    problems: dict[Problem, None] = {}
    lines = cache(_lines)
    for path, message in found:
        document, path = config.locate(path)
        problem = document.problem(path, message)
        if not (problem.line and _ALLOWED.search(lines(document.data)[problem.line - 1])):
            problems[problem] = None
    ordered = sorted(problems, key=Problem.order)
    if errors := [each for each in ordered if isinstance(each.message, Fatal)]:
        raise ConfigError(errors)
    return ordered


def _lines(data: bytes) -> list[str]:
    """As YAML counts them: it reads UTF-16 too, and U+2028 and its like end a line."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8", "replace").splitlines()


def _hidden_routes(config: Config, table: RouteTable) -> Iterator[Finding]:
    matches = [route.match for route in table.routes]
    for index, earlier in shadowed(matches):
        # Between two files, it is their entries that the user can change.
        path: KeyPath = ("routes", index)
        other: KeyPath = ("routes", earlier)
        advice = "move this above it"
        if config.entries.get(index) is not config.entries.get(earlier):
            path, other = config.entry_of(index), config.entry_of(earlier)
            advice = "give each its own listen or match"
        cause = f"the one at {config.line(other)} comes first; {advice}"
        if matches[earlier].hosts or not matches[index].hosts:
            yield path, Fatal(f"this route never matches: {cause}")
        else:
            yield path, f"only HTTP_PROXY clients reach this route: {cause}"


def _in_route(route: RouteConfig) -> Iterator[Finding]:
    match, fallback, total = route.match, route.fallback, route.policy.timeouts.total
    if fallback and fallback.max_age and match.methods and "GET" not in match.methods:
        message = "only responses to GETs are kept, and this route takes none; remove this"
        yield ("fallback", "last_good"), Fatal(message)
    if fallback and total < fallback.after < inf:
        message = f"total ({spell_duration(total)}) ends first; lower this, or raise total"
        yield ("fallback", "after"), Fatal(message)
    outer, inner = f"{(match.within or match).prefix}/", f"{match.path or match.prefix}/"
    if match.within and not (outer.startswith(inner) or inner.startswith(outer)):
        message = "a used route's path lies outside this, so it never matches; add strip_prefix"
        yield ("entry", "match", "prefix"), message
    if route.policy.breaker is None and any(each.probe_every for each in route.upstreams()):
        yield (), "its upstream's probe_every acts through the breaker, which is off; turn that on"
    if any(host.partition(":")[0] == "*" for host in match.hosts):
        message = (
            "whatever host an HTTP_PROXY client asks for, its request goes to this route's "
            "upstream, credentials and all; list the hosts, or leave hosts out"
        )
        yield ("match", "hosts"), Note(message)
    if route.inject:
        message = "real requests meet these made-up faults; remove this after the rehearsal"
        yield ("inject",), message


def _unused(config: Config) -> Iterator[Finding]:
    home, file = next(iter(config.sources.items()))
    used = {layer.path for stack in config.layers for layer in stack}
    used |= {(*home, "upstreams", name) for each in config.file.routes for name in each.named}
    for kind in ("policies", "upstreams"):
        for name in getattr(file, kind):
            if (*home, kind, name) not in used:
                yield (kind, name), "no route uses this; name it in one, or remove it"


def shadowed(matches: Sequence[Match]) -> Iterator[tuple[int, int]]:
    """The position of each such route, and of the first that takes all its requests."""
    matcher, reachable = Matcher(matches), 0  # a set of routes, as the matcher has them
    by_regex: dict[Pattern | None, int] = defaultdict(int)
    for index, match in enumerate(matches):
        rivals = reachable & matcher.candidates(_example(match), match.path or match.prefix)
        # Another regex can be known to take all its requests only if it has a single path.
        for_path = matcher.regexes_for(match.path) if match.path else by_regex[None]
        rivals &= for_path | by_regex[match.regex]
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
