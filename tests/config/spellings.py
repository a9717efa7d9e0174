"""Values as people write them, for the loader and the JSON Schema to agree on."""

from math import inf

from retry_proxy.http.messages import Response
from retry_proxy.http.outcome import Failure, Fault
from retry_proxy.retry.policy import HedgeSettings

UPSTREAM = "http://127.0.0.1:8000"


def file_with(key, text):
    """A file of one route in which a dotted key has this YAML as its value."""
    first, _, rest = key.partition(".")
    *above, last = (rest if first in ("route", "upstream", "limits") else f"policy.{key}").split(
        "."
    )
    nested = "".join(f"{'  ' * depth}{name}:\n" for depth, name in enumerate(above, start=2))
    nested += f"{'  ' * (len(above) + 2)}{last}: {text or 'null'}\n"
    route = "routes:\n  - name: app\n"
    if first == "upstream":
        urls = "" if rest == "urls" else f"    urls: {UPSTREAM}\n"
        return f"{route}    upstream: app\nupstreams:\n  app:\n{urls}{nested}"
    route += "" if key == "route.upstream" else f"    upstream: {UPSTREAM}\n"
    return route + "limits:\n" * (first == "limits") + nested


def _retried(route, outcome):
    rule = route.policy.rules.classify(outcome)
    return rule is not None and rule.action != "cancel"


def _statuses(route):
    return [status for status in range(200, 600) if _retried(route, Response(status, []))]


def _backoff(route):
    return route.policy.rules.classify(Response(503, [])).backoff


# The key, how to read it from the compiled route, and what each spelling means.
GOOD = [
    (
        "timeouts.total",
        lambda route: route.policy.timeouts.total,
        {"1.5s": 1.5, "1m30s": 90, "1m 30s": 90, "250ms": 0.25, "250 MS": 0.25, ".5s": 0.5}
        | {
            "2h": 7200,
            "1d": 86400,
            "30 seconds": 30,
            '" 5s "': 5,
            "1_000ms": 1,
            "2 hrs": 7200,
            "~": 60,
        },
    ),
    (
        "timeouts.attempt",
        lambda route: route.policy.timeouts.attempt,
        {"off": inf, "false": inf, "No": inf, '"OFF"': inf, "1s": 1, "null": inf},
    ),
    ("breaker.hold", lambda route: route.policy.breaker.hold, {"0": 0, "0s": 0, '"0"': 0}),
    (
        "retry.max_attempts",
        lambda route: route.policy.max_attempts,
        {"1": 1, '"7"': 7, "100": 100, "3.0": 3, "1e+01": 10, "010": 10, "!!int 5": 5},
    ),
    (
        "retry.methods",
        lambda route: route.policy.methods,
        {"get": {"GET"}, "[Get, hEAD]": {"GET", "HEAD"}, "GET, put": {"GET", "PUT"}, "[]": set()},
    ),
    (
        "retry.statuses",
        _statuses,
        {"503": [503], "[429, 502-504]": [429, 502, 503, 504], "[]": [], "500 - 501": [500, 501]}
        | {"5XX": list(range(500, 600)), "429,500-501": [429, 500, 501]},
    ),
    (
        "retry.errors",
        lambda route: {fault for fault in Fault if _retried(route, Failure(fault))},
        {"Connect": {"connect"}, "reset, INVALID": {"reset", "invalid"}},
    ),
    (
        "retry.idempotency_key",
        lambda route: route.policy.idempotency_key,
        {"off": "off", "false": "off", "no": "off", "Honor": "honor", "GENERATE": "generate"},
    ),
    (
        "retry.nested",
        lambda route: route.policy.fail_fast_when_nested,
        {"fail-fast": True, "FAIL_FAST": True, "Retry": False},
    ),
    (
        "retry.max_replay",
        lambda route: route.policy.max_replay,
        {"0": 0, "512": 512, "64KiB": 65536, "10 MB": 10**7, "1Gi": 2**30, "1.5kib": 1536}
        | {"6.7108864e+07": 2**26},
    ),
    (
        "retry.backoff.jitter",
        lambda route: _backoff(route).jitter,
        {"0.2": 0.2, "20%": 0.2, "20 %": 0.2, "0": 0, "1": 1, "off": 0, "!!float 0.5": 0.5},
    ),
    (
        "retry.backoff",
        lambda route: [_backoff(route).longest(n) for n in (1, 2, 3, 20)],
        {
            "null": [0.2, 0.8, 3.2, 10],
            "1s": [1, 2, 4, 10],
            "{}": [0.2, 0.4, 0.8, 10],
            "{max: 100ms}": [0.1, 0.1, 0.1, 0.1],
            "{base: 30s}": [30, 30, 30, 30],
            "{kind: Constant, base: 1s}": [1, 1, 1, 1],
            "{kind: linear, base: 1s, max: 5s}": [1, 2, 3, 5],
            "{base: 1s, factor: 1.5}": [1, 1.5, 2.25, 10],
            "{delays: [5s, 30s]}": [5, 30, 30, 30],
            "{delays: 5s}": [5, 5, 5, 5],
        },
    ),
    (
        "retry.rules",
        lambda route: [rule.action for rule in route.policy.rules.listed],
        {
            "{when: {errors: reset}, action: Retry-Now}": ["retry_now"],
            "[{when: {statuses: 503}}, {when: {statuses: 5xx}, action: cancel}]": [
                "retry",
                "cancel",
            ],
        },
    ),
    ("budget.ratio", lambda route: route.policy.budget.ratio, {"0.2": 0.2, "200%": 2, "0": 0}),
    (
        "budget.floor",
        lambda route: route.policy.budget.floor,
        {"100/s": 100, "600/m": 10, "60 / MIN": 1, "5/10s": 0.5, "0": 0, "0/s": 0},
    ),
    *(
        (
            name,
            lambda route, name=name: getattr(route.policy, name) is not None,
            {"off": False, "false": False, "NO": False, "on": True, "True": True, "{}": True},
        )
        for name in ("budget", "breaker", "pause", "hedge")
    ),
    (
        "hedge.after",
        lambda route: route.policy.hedge,
        {"50ms": HedgeSettings(0.05, None), "P95": HedgeSettings(None, 0.95)},
    ),
    ("pause.key", lambda route: route.policy.pause.key, {"Authorization": ("authorization",)}),
    ("route.rewrite_urls", lambda route: route.wire.rewrite_urls, {"no": False, "ON": True}),
    (
        "route.request_headers.set",
        lambda route: b"".join(b"%b: %b\r\n" % each for each in route.upstream.forwarding.added),
        {"{A: no, B: 1.10, C: 010}": b"A: no\r\nB: 1.10\r\nC: 010\r\n", '{A: ""}': b"A: \r\n"},
    ),
    (
        "route.match.hosts",
        lambda route: route.match.hosts,
        {"API.example.com.": ("api.example.com",), "a, b:80": ("a", "b:80"), '"[::1]"': ("[::1]",)},
    ),
    (
        "route.upstream",
        lambda route: [(url.origin, url.base) for url in route.upstream.urls],
        {
            "localhost:8000": [("http://localhost:8000", "")],
            "http://a:1/v1,http://b:1/v1": [("http://a:1", "/v1"), ("http://b:1", "/v1")],
            "a:1, b:2": [("http://a:1", ""), ("http://b:2", "")],
            "http://a/x,y": [("http://a", "/x,y")],
            "HTTP://App:80/": [("http://app", "")],
            "[http://a/v1/, 'http://[::1]:81']": [("http://a", "/v1"), ("http://[::1]:81", "")],
            "unix:///run/a.sock:/v1": [("unix:/run/a.sock", "/v1")],
        },
    ),
    (
        "upstream.throttle.rate",
        lambda route: route.upstream.throttle and route.upstream.throttle.rate,
        {"600/m": 10, "off": None},
    ),
    (
        "upstream.urls",
        lambda route: [(each.url.host, each.name, each.weight) for each in route.upstream.entries],
        {
            "http://a http://b": [("a", "", 1), ("b", "", 1)],
            "{url: http://a}": [("a", "", 1)],
            "[http://a, {url: http://a, name: b, weight: '3'}]": [("a", "", 1), ("a", "b", 3)],
        },
    ),
    (
        "retry.grpc_statuses",
        lambda route: route.policy.rules.standard.grpc_statuses,
        {"null": {"unavailable"}, "[]": set(), "14": {"unavailable"}}
        | {"ABORTED, Data-Loss, 8": {"aborted", "data_loss", "resource_exhausted"}},
    ),
    ("retry.veto_headers", lambda route: route.policy.veto_headers, {"off": (), "none": ()}),
    (
        "route.match.prefix",
        lambda route: route.match.prefix,
        {"//a//b": "/a/b", "/%7Bid%7D": "/{id}"},
    ),
    (
        "retry.rules",
        lambda route: route.policy.rules.listed[0].body,
        {'{when: {statuses: 500, body: [" 500 ", a ]}}': (b" 500 ", b"a")},
    ),
    (
        "route.fallback",
        lambda route: [url.host for url in route.fallback.upstream.urls],
        {"http://b": ["b"], "[http://b, http://c]": ["b", "c"]},
    ),
    ("pause.scope", lambda route: route.policy.pause.by_url, {"URL": True, "route": False}),
    (
        "breaker.failure_ratio",
        lambda route: (ratios := route.policy.breaker.ratios) and ratios.failure_ratio,
        {"50%": 0.5, "0.25": 0.25, "1": 1, "off": None},
    ),
    ("breaker.statuses", lambda route: route.policy.breaker.statuses, {"500, 429": {429, 500}}),
    ("route.fallback.last_good.max_age", lambda route: route.fallback.max_age, {"10m": 600}),
    (
        "route.fallback",
        lambda route: route.fallback.request_json,
        {
            "{upstream: http://b, request_json: {a: 1, b: '1', c: [x]}}": {
                "a": 1,
                "b": "1",
                "c": ["x"],
            }
        },
    ),
    (
        "route.inject",
        lambda route: [
            (each.share, each.status or each.error or each.delay) for each, _ in route.inject
        ],
        {
            "{share: 20%, status: 503}": [(0.2, 503)],
            "[{share: 1, error: Reset}, {share: 0.5, delay: 2s}]": [(1, "reset"), (0.5, 2)],
        },
    ),
]
