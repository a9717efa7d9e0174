"""What would happen to one request. No secret, and no text of a body, enters an explanation."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from retry_proxy.advice.faults import (
    LastingFault,
    lasting_faults,
    spell,
    treatments,
    with_stand_ins,
)
from retry_proxy.advice.shadowing import left_to_rules
from retry_proxy.advice.timeline import MakeRequest, Timeline, spell_wait, timeline
from retry_proxy.config import effective, inherit
from retry_proxy.config.combine import Config
from retry_proxy.config.compiled import RouteConfig
from retry_proxy.config.effective import variables_at
from retry_proxy.config.problems import KeyPath, spell_key
from retry_proxy.config.units import spell_duration
from retry_proxy.config.values import HIDDEN, masked_target
from retry_proxy.features.dedupe.layer import key_of
from retry_proxy.features.fallback import explain as fallback
from retry_proxy.http import paths
from retry_proxy.http.content import NOT_JSON, Reader, media_type, request_reader
from retry_proxy.http.messages import Response
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.protection.live import attempts_wanted
from retry_proxy.routing.table import compile_table

_NOT_JSON = "it is not JSON, or is nested too deeply"
_ACTIONS = {
    "retry": "a transient fault",
    "retry_now": "a transient fault, retried at once the first time",
    "cancel": "a fault that is not retried",
    None: "a success",
}
_IGNORED_KEY = {
    "retry.idempotency_key": "retry.idempotency_key is off; honor would make it count",
    "request_headers": "request_headers removes or replaces it",
    "connection": "the request's Connection header names it, so it is not passed on",
}


@dataclass(slots=True)
class Facts:
    """One part of an explanation. Each fact is stated once, for people and for `--json` alike."""

    title: str
    rows: list[tuple[str, str]] = field(default_factory=list)
    fields: dict[str, object] = field(default_factory=dict)

    def say(self, label: str, *lines: str, **fields: object) -> None:
        """Empty lines are left out, and so is a label that has no line."""
        if shown := [line for line in lines if line]:
            self.rows += zip_longest([label], shown, fillvalue="")
        self.fields |= fields


class Explanation:
    """All that `explain` has to say. Without a route it has only `facts`. Raises ConfigError."""

    def __init__(
        self, config: Config, make: MakeRequest, sample: Response | None, port: str
    ) -> None:
        """`port` is that of the request's URL, which chooses the listener."""
        self._config = config
        self._request = request = make()
        target = masked_target(request.target)
        self.facts = Facts(f"{request.method} {target}{', a gRPC call' * request.is_grpc}")
        self.facts.fields.update(method=request.method, target=target, grpc=request.is_grpc)
        self.response: Facts | None = None
        self.settings: list[dict[str, str]] = []
        self.timelines: list[Timeline] = []
        if (found := self._find_route(port)) is None:
            return
        self._index, self._route = index, route = found
        path = inherit.place(config.layers[index], ("retry", "idempotency_header"))
        self._key = (path and variables_at(config, *path)) or route.policy.idempotency_header
        reader = self._read(request.body.take() if request.body else b"")
        self._destinations()
        is_safe_by_body = self._repeatable(reader) == "body"
        self._grpc_statuses()
        self._body(reader)
        self._features(is_safe_by_body)
        self.settings = list(self._settings())
        if sample and self._judge(sample):
            fault = LastingFault("the sample response", sample)
            self.timelines.append(timeline(route, make, fault))
        plain = with_stand_ins(route)
        for fault in lasting_faults(plain.policy, route.policy.rules, request.is_grpc):
            self.timelines.append(timeline(plain, make, fault))
        self._limits()

    def _find_route(self, port: str) -> tuple[int, RouteConfig] | None:
        config, request, say = self._config, self._request, self.facts.say

        def named(index: int) -> dict[str, object]:
            name = variables_at(config, "routes", index, "name") or config.file.routes[index].name
            place = config.problem(("routes", index), "")
            file = {"file": place.source} if index in config.entries else {}
            return {"name": name, **file, "line": place.line}

        def title(index: int) -> str:
            return f"{named(index)['name']} ({config.line(('routes', index))})"

        def refuse(cause: str, status: int, call_status: str, reason: Reason) -> None:
            words = f"{cause}: the client gets {call_status if request.is_grpc else status}"
            say("route", f"{words}, {reason}.", route=None, status=status, reason=reason)

        table, path = compile_table(config), paths.decoded_path(request.target)
        request.listener = next((each for each in table.listeners if str(each.port) == port), None)
        try:
            index = table.find(request)
        except Abort as abort:
            if abort.reason is Reason.BAD_REQUEST:
                say("skips", skipped=[])
                refuse("The path has a . or .. segment", 400, "unavailable", abort.reason)
                return None
            index = None
        skipped = [
            named(position) | {"mismatch": route.match.mismatch(request, path)}
            for position, route in enumerate(table.routes[:index])
        ]
        words = (
            title(position)
            + (": is on another port" if key == "listen" else f": fails match.{key}")
            for position, key in enumerate(each["mismatch"] for each in skipped)
        )
        say("skips", *words, skipped=skipped)
        if index is None:
            refuse("No route matches", 404, "unimplemented", Reason.NO_ROUTE)
            return None
        say("route", title(index), route=named(index))
        return index, table.routes[index]

    def _destinations(self) -> None:
        config, upstream = self._config, self._route.upstream
        target = masked_target(paths.strip_prefix(self._request.target, self._route.stripped))
        urls, entries = [], []
        for position, url in enumerate(upstream.urls):
            path: KeyPath = ("routes", self._index, "upstream", position)
            name, weight, headers = None, None, []
            if upstream.name:
                path = ("upstreams", upstream.name, "urls", position)
                entry = config.file.upstreams[upstream.name].urls[position]
                name = variables_at(config, *path, "name") or entry.name
                headers = list(entry.request_headers.set)
                if entry.given("weight"):
                    weight = variables_at(config, *path, "weight") or entry.weight
            variables = variables_at(config, *path, "url")
            sent = paths.under(f"/{HIDDEN}" if url.base and not variables else "", target)
            urls.append(f"{variables or url.origin}{':' * (url.scheme == 'unix')}{sent}")
            entries.append({"name": name, "weight": weight, "headers": headers})
            notes = [
                f"{key} {value}" for key, value in (("name", name), ("weight", weight)) if value
            ]
            notes += [f"its own {header}" for header in headers]
            self.facts.say("goes to", urls[-1] + f" ({', '.join(notes)})" * bool(notes))
        self.facts.fields.update(urls=urls, entries=entries)

    def _read(self, body: bytes) -> Reader:
        reader = request_reader(self._request, self._route.policy.peek)
        if not body:
            reader.give_up("there is none; give one with --body")
        elif self._route.wire.forwards_expect and b"expect" in self._request.noted:
            reader.give_up("the route forwards its Expect header")
        reader.show(body, is_whole=True)
        return reader

    def _repeatable(self, reader: Reader) -> str:
        """Returns why it is, or is not."""
        request, route, say = self._request, self._route, self.facts.say
        method, policy = request.method, route.policy
        repeatable = route.classifier.classify_request(request, reader.content)
        because = repeatable or ("conditional" if method in policy.methods else "unsafe")
        words = {
            "method": f"yes, {method} is in retry.methods",
            "body": "yes, by its body",
            "key": f"yes, it has the header {self._key}",
            "generated_key": f"yes, the proxy adds the header {self._key}",
            "conditional": f"no, repeating a conditional {method} could get a false 412",
            "unsafe": f"no, {method} is not in retry.methods, and no {self._key} counts",
        }[because]
        say("repeatable", words, safe_to_repeat=bool(repeatable), because=because)
        name, cause = policy.idempotency_header.lower(), None
        if request.header(name) and not (repeatable or route.dedupe):
            cause = "connection" if name.encode() in request.hop_by_hop else "request_headers"
            cause = "retry.idempotency_key" if policy.idempotency_key == "off" else cause
            say("", f"its {self._key} is ignored: {_IGNORED_KEY[cause]}")
        exceptions = []
        for index, (rule, left) in enumerate(left_to_rules(policy.rules.listed)):
            of_calls = sorted(rule.grpc_statuses & left) if request.is_grpc else []
            statuses = spell([*of_calls, *(rule.statuses & left)])
            if rule.safe_to_repeat and statuses and not repeatable:
                tests = {"headers": bool(rule.headers), "body": rule.tests_body}
                exceptions.append(
                    {"rule": index, "statuses": statuses, **tests, "refusal": rule.refusal}
                )
                if parts := " and ".join(filter(tests.get, tests)):
                    statuses += f" with the rule's {parts}"
                statuses += ", if it is a refusal" * rule.refusal
                say("", f"but yes after {statuses}: retry.rules[{index}] has safe_to_repeat")
        self.facts.fields.update(key_header=self._key, key_ignored_by=cause, safe_after=exceptions)
        return because

    def _grpc_statuses(self) -> None:
        if not self._request.is_grpc:
            return self.facts.say("statuses", grpc_statuses=None)
        transient: list[str] = []
        lasting: list[str] = []
        for rule, alike in treatments(self._route.policy, {}, of_call=True):
            (lasting if rule.action == "cancel" else transient).extend(map(str, alike))
        return self.facts.say(
            "statuses",
            f"retried, if it is repeatable: {', '.join(transient) or 'none'}",
            f"never retried: {', '.join(lasting) or 'none'}",
            "any other is a success, unless a rule matches its trailers",
            grpc_statuses={"transient": transient, "lasting": lasting},
        )

    def _body(self, reader: Reader) -> None:
        request, policy, classifier = self._request, self._route.policy, self._route.classifier
        if not (policy.reads_requests and classifier.needs_body(request)):
            return self.facts.say("body", body=None)
        content, unread = reader.content, reader.problem or None
        if content and content.json() is NOT_JSON and media_type(request) != "application/graphql":
            unread = f"{_NOT_JSON}, or repeats a name"
        causes = [each.mismatch(request, content) for each in policy.safe_when] if content else []
        matched = causes.index(None) if None in causes else None
        lines = [f"fails retry.safe_when[{n}]: {cause}" for n, cause in enumerate(causes[:matched])]
        lines += [f"matches retry.safe_when[{matched}]"] * (matched is not None)
        narrows = classifier.pause_value(content) is not None if policy.pause_json else None
        lines += [f"has {'a' if narrows else 'no'} value for pause.json"] * (narrows is not None)
        body = {"unread": unread, "skipped": causes[:matched], "safe_when": matched}
        lines = [f"matches nothing, since {unread}"] if unread else lines
        return self.facts.say("body", *lines, body=body | {"narrows_pause": narrows})

    def _features(self, is_safe_by_body: bool) -> None:
        request, route, say = self._request, self._route, self.facts.say
        injected = [index for index, each in enumerate(route.inject) if each.applies_to(request)]
        named = ", ".join(f"inject[{index}]" for index in injected)
        words = named and f"made-up faults, which the timelines leave out: {named}"
        say("injects", words, injected=injected)
        dedupe, words = None, ""
        if route.dedupe:
            applies = bool(key_of(request, route.policy.idempotency_header.lower()))
            dedupe = {"applies": applies, "ttl_seconds": route.dedupe.ttl}
            words = f"no, only a write with the header {self._key} is run once"
            if applies:
                ttl = spell_duration(route.dedupe.ttl)
                words = (
                    f"yes, for {ttl} a copy with the same {self._key} gets the first one's response"
                )
        say("dedupe", words, dedupe=dedupe)
        set_by_route = self._config.file.routes[self._index].request_headers.set
        for label, key, (value, words) in (
            ("fallback", "withheld", fallback.withheld(route, request, set_by_route)),
            ("last good", "last_good", fallback.last_good(route, request)),
            ("static", "static", fallback.static(route, request, is_safe_by_body)),
        ):
            say(label, words, **{key: value})

    def _settings(self) -> Iterator[dict[str, str]]:
        """Each with where it came from. Rules and their like get a row each."""
        config, index = self._config, self._index
        entry, name = config.entries.get(index), variables_at(config, "routes", index, "name")
        hidden = (f"{entry.name}/", f"{name}/") if entry and entry.name and name else ("", "")
        for each in effective.settings_of(config, index):
            layer = inherit.origin(config.layers[index], each.key)
            value = each.shown(config, hides_numbers=True)
            is_split = each.key[-1] in ("rules", "safe_when", "inject") and value != []
            for item, shown in enumerate(value if is_split else [value]):
                path, source = each.path and each.path + (item,) * is_split, "default"
                if path and config.written(path) is not None:
                    source = "{0.source}:{0.line}".format(config.problem(path, ""))
                if layer and layer.name:
                    source = f"{source} (policy {layer.name})" if path else f"built-in {layer.name}"
                key = spell_key(each.key + (item,) * is_split).replace(*hidden)
                yield {
                    "key": key,
                    "value": effective.spell(shown).replace(*hidden),
                    "source": source,
                }

    def _limits(self) -> None:
        wanted = attempts_wanted(self._request)
        lowered = wanted if wanted < self._route.policy.max_attempts else None
        words = f"at most {lowered}, as its X-Retry-Max-Attempts asks" if lowered else ""
        self.facts.say("attempts", words, client_max_attempts=lowered)
        each = [timeline.worst_case_seconds for timeline in self.timelines]
        worst = None if None in each else max(filter(None, each), default=0.0)
        self.facts.say("worst case", spell_wait(worst), worst_case_seconds=worst)

    def _judge(self, response: Response) -> bool:
        """Says which rule the sample response meets. Returns whether it is a fault."""
        config, route = self._config, self._route
        assert isinstance(response.body, bytes)
        verdict = route.classifier_for(self._request).classify_outcome(response, time.time)
        reader = route.policy.reader(response)
        reader.show(response.body, is_whole=True)
        self.response = facts = Facts(f"Sample response, {response.grpc_status or response.status}")
        held = reader.preamble
        words = f"{held} event{'s' * (held > 1)} of retry.preamble, and judges the next"
        facts.say("holds back", words * bool(held), preamble=held)
        rules = inherit.place(config.layers[self._index], ("retry", "rules"))
        statuses = "grpc_statuses" if response.grpc_status else "statuses"
        action = verdict.rule.action if verdict else None
        words = f"no rule, and is {'' if action == 'retry' else 'not '}in retry.{statuses}"
        skipped, matched = [], None
        for index, rule in enumerate(
            () if response.grpc_status == "ok" else route.policy.rules.listed
        ):
            line = config.problem((*rules, index), "").line if rules else None
            name = f"retry.rules[{index}] ({config.line((*rules, index)) if rules else 'built-in'})"
            tests = [key for key in (statuses, "headers", "body", "json") if getattr(rule, key)]
            mismatch = rule.mismatch(response, reader.content)
            unread = reader.problem or None if mismatch in ("body", "json") else None
            if mismatch == "json" and reader.content and reader.content.json() is NOT_JSON:
                unread = _NOT_JSON
            tried = {
                "rule": index,
                "line": line,
                "tests": tests,
                "mismatch": mismatch,
                "unread": unread,
            }
            if mismatch is None:
                matched, words = tried, f"{name}: meets when.{', when.'.join(tests)}"
                break
            skipped.append(tried)
            facts.say(
                "skips", f"{name}: fails when.{mismatch}" + f", since {unread}" * bool(unread)
            )
        facts.fields.update(status=response.status, grpc_status=response.grpc_status)
        facts.say("matches", words, skipped=skipped, matched=matched)
        facts.say("counts as", _ACTIONS[action], action=action)
        vetoed, asked = (verdict.vetoed, verdict.retry_after) if verdict else (False, None)
        facts.say("forbids", "a retry, by a header" * vetoed, vetoed=vetoed)
        wait = round(asked, 3) if isinstance(asked, float) else None
        facts.say("asks to wait", spell_duration(wait) if wait else "", retry_after=wait)
        return verdict is not None
