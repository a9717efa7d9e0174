"""Problems that show only when a file is read as a whole.

A part that can never act is an error. A risky setting is a warning, which fails a strict check, or
a note, which does not.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from math import inf

from retry_proxy.advice.check_policy import in_policies
from retry_proxy.advice.check_sections import Fatal, Finding, in_sections
from retry_proxy.advice.shadowing import shadowed
from retry_proxy.config.combine import Config
from retry_proxy.config.compiled import RouteConfig
from retry_proxy.config.problems import ConfigError, KeyPath, Problem
from retry_proxy.config.units import spell_duration
from retry_proxy.routing.table import RouteTable

_ALLOWED = re.compile(rb"#\s*check:\s*allow\b")


def warnings(config: Config, table: RouteTable) -> list[Problem]:
    """Raises ConfigError if part of the file can never act."""
    found = [*_unused(config), *in_sections(config), *_hidden_routes(config, table)]
    found += in_policies(config, table.routes)
    for index, route in enumerate(table.routes):
        found += ((("routes", index, *key), message) for key, message in _in_route(route))
    problems = _as_problems(config, found)
    if errors := [each for each in problems if isinstance(each.message, Fatal)]:
        raise ConfigError(errors)
    return problems


def notes(config: Config) -> list[Problem]:
    message = (
        "whatever host an HTTP_PROXY client asks for, its request goes to this route's "
        "upstream, credentials and all; list the hosts, or leave hosts out"
    )
    findings = (
        (("routes", index, "match", "hosts"), message)
        for index, route in enumerate(config.file.routes)
        if any(host.partition(":")[0] == "*" for host in route.match.hosts)
    )
    return _as_problems(config, findings)


def _as_problems(config: Config, findings: Iterable[Finding]) -> list[Problem]:
    """In the order of the file, without those whose line says `# check: allow`."""
    problems: dict[Problem, None] = {}
    lines = cache(bytes.splitlines)
    for path, message in findings:
        document, path = config.locate(path)
        problem = document.problem(path, message)
        if not (problem.line and _ALLOWED.search(lines(document.data)[problem.line - 1])):
            problems[problem] = None
    return sorted(problems, key=Problem.order)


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
    if route.inject:
        yield (
            ("inject",),
            "real requests meet these made-up faults; remove this after the rehearsal",
        )


def _unused(config: Config) -> Iterator[Finding]:
    home, file = next(iter(config.sources.items()))
    used = {layer.path for stack in config.layers for layer in stack}
    used |= {(*home, "upstreams", name) for each in config.file.routes for name in each.named}
    for kind in ("policies", "upstreams"):
        for name in getattr(file, kind):
            if (*home, kind, name) not in used:
                yield (kind, name), "no route uses this; name it in one, or remove it"
