"""What is risky or has no effect in a section as it is written, whichever routes it ends up in."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from retry_proxy.advice.shadowing import left_to_rules
from retry_proxy.config.combine import Config
from retry_proxy.config.compile_policy import compile_rules
from retry_proxy.config.document import is_left_to_variables
from retry_proxy.config.policy_schema import RetrySection, SafeWhenSection, WhenSection
from retry_proxy.config.problems import KeyPath
from retry_proxy.config.schema import MatchSection
from retry_proxy.config.section import Section, as_key, listed
from retry_proxy.config.upstream_schema import RequestHeadersSection, StoreSection, TlsSection
from retry_proxy.http.content import Content
from retry_proxy.http.identity import is_credential
from retry_proxy.http.matching import Wanted
from retry_proxy.http.outcome import GRPC_FAILURES, GrpcStatus

# A server that had begun the work can send these, and so can a gateway that has lost its server.
UNCERTAIN = GRPC_FAILURES | {408, 502, 503, 504, GrpcStatus.UNAVAILABLE, GrpcStatus.CANCELLED}

_UNRELATED = (b'{"_": 0}', b'[{"_": 0}]')
_PATTERN = re.compile(r"\*|\A\^|\.\+|\\[dw.]|\(.*\|.*\)")
_BODY_PATTERN = re.compile(r"\.[*+]|\A\^|\\[dw.]")
_OR_ALLOW = "or end the line with # check: allow"
_SECRET = 'a secret is written in the file; take it from a variable: "${NAME}"'

Finding = tuple[KeyPath, str]


class Fatal(str):
    """The message of an error. Any other is a warning's."""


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
            yield (
                ("verify",),
                "anybody on the way can pose as this server; trust its CA with ca_file",
            )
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
