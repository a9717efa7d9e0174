"""What would happen to one request. No secret, and no text of a body, enters an explanation."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from retry_proxy.advice.timeline import (
    LastingFault,
    MakeRequest,
    Timeline,
    lasting_faults,
    spell_wait,
    timeline,
    with_stand_ins,
)
from retry_proxy.config import effective
from retry_proxy.config.combine import Config, origin, place
from retry_proxy.config.compiled import RouteConfig
from retry_proxy.config.effective import variables_at
from retry_proxy.config.problems import KeyPath, spell_key
from retry_proxy.config.values import HIDDEN, masked_target
from retry_proxy.features.fallback.settings import withheld
from retry_proxy.http import paths
from retry_proxy.http.content import request_reader
from retry_proxy.http.messages import Response
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.routing.table import compile_table

_ACTIONS = {
    "retry": "a transient fault",
    "retry_now": "a transient fault, retried at once the first time",
    "cancel": "a fault that is not retried",
    None: "a success",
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
        path = place(config.layers[index], ("retry", "idempotency_header"))
        self._key = (path and variables_at(config, *path)) or route.policy.idempotency_header
        self._destinations()
        self._repeatable()
        set_by_route = config.file.routes[index].request_headers.set
        value, words = withheld(route, request, set_by_route)
        self.facts.say("fallback", words, withheld=value)
        self.settings = list(self._settings())
        if sample and self._judge(sample):
            fault = LastingFault("the sample response", sample)
            self.timelines.append(timeline(route, make, fault))
        plain = with_stand_ins(route)
        for fault in lasting_faults(plain.policy, route.policy.rules, request.is_grpc):
            self.timelines.append(timeline(plain, make, fault))
        each = [timeline.worst_case_seconds for timeline in self.timelines]
        worst = None if None in each else max(filter(None, each), default=0.0)
        self.facts.say("worst case", spell_wait(worst), worst_case_seconds=worst)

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
                refuse(abort.message.capitalize(), 400, "unavailable", abort.reason)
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
        urls = []
        for position, url in enumerate(upstream.urls):
            path: KeyPath = ("routes", self._index, "upstream", position)
            if upstream.name:
                path = ("upstreams", upstream.name, "urls", position)
            variables = variables_at(config, *path, "url")
            sent = paths.under(f"/{HIDDEN}" if url.base and not variables else "", target)
            urls.append(f"{variables or url.origin}{':' * (url.scheme == 'unix')}{sent}")
        urls = [url for url, entry in zip(urls, upstream.entries, strict=True) if entry.weight]
        self.facts.say("goes to", *urls, urls=urls)

    def _repeatable(self) -> None:
        request, route = self._request, self._route
        method, policy = request.method, route.policy
        reader = request_reader(request, policy.peek)
        if request.body is None:
            reader.give_up("there is none; give one with --body")
        elif route.wire.forwards_expect and b"expect" in request.noted:
            reader.give_up("the route forwards its Expect header")
        reader.show(request.body.take() if request.body else b"", is_whole=True)
        repeatable = route.classifier.classify_request(request, content := reader.content)
        because = repeatable or ("conditional" if method in policy.methods else "unsafe")
        words = {
            "method": f"yes, {method} is in retry.methods",
            "body": "yes, its body matches retry.safe_when",
            "key": f"yes, it has the header {self._key}",
            "generated_key": f"yes, the proxy adds the header {self._key}",
            "conditional": f"no, repeating a conditional {method} could get a false 412",
            "unsafe": f"no, {method} is not in retry.methods, and no {self._key} is honored",
        }[because]
        notes = []
        for index, test in enumerate(() if repeatable else policy.safe_when):
            cause = test.mismatch(request, content) if content else reader.problem
            notes += [f"its body fails retry.safe_when[{index}]: {cause}"] if cause else []
        for index, rule in enumerate(() if repeatable else policy.rules.listed):
            notes += [f"but yes after what retry.rules[{index}] matches"] * rule.safe_to_repeat
        self.facts.say(
            "repeatable", words, *notes, safe_to_repeat=bool(repeatable), because=because
        )

    def _settings(self) -> Iterator[dict[str, str]]:
        """Each with where it came from. Rules and their like get a row each."""
        config, index = self._config, self._index
        entry, name = config.entries.get(index), variables_at(config, "routes", index, "name")
        hidden = (f"{entry.name}/", f"{name}/") if entry and entry.name and name else ("", "")
        for each in effective.settings_of(config, index):
            layer = origin(config.layers[index], each.key)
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

    def _judge(self, response: Response) -> bool:
        """Says which rule the sample response meets. Returns whether it is a fault."""
        config, route = self._config, self._route
        assert isinstance(response.body, bytes)
        classifier = route.grpc_classifier if self._request.is_grpc else route.classifier
        verdict = classifier.classify_outcome(response, time.time)
        reader = route.policy.reader(response)
        reader.show(response.body, is_whole=True)
        self.response = facts = Facts(f"Sample response, {response.grpc_status or response.status}")

        rules = place(config.layers[self._index], ("retry", "rules"))
        statuses = "grpc_statuses" if response.grpc_status else "statuses"
        action = verdict.rule.action if verdict else None
        words = f"no rule, and is {'' if action == 'retry' else 'not '}in retry.{statuses}"
        skipped, matched = [], None
        listed = () if response.grpc_status == "ok" else route.policy.rules.listed
        for index, rule in enumerate(listed):
            name = f"retry.rules[{index}] ({config.line((*rules, index)) if rules else 'built-in'})"
            if (mismatch := rule.mismatch(response, reader.content)) is None:
                matched, words = {"rule": index}, name
                break
            unread = reader.problem or None if mismatch in ("body", "json") else None
            skipped.append({"rule": index, "mismatch": mismatch, "unread": unread})
            facts.say(
                "skips", f"{name}: fails when.{mismatch}" + f", since {unread}" * bool(unread)
            )
        facts.fields.update(status=response.status, grpc_status=response.grpc_status)
        facts.say("matches", words, skipped=skipped, matched=matched)
        facts.say("counts as", _ACTIONS[action], action=action)
        return verdict is not None
