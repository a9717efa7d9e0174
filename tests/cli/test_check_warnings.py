"""What `check` warns of, and what it leaves alone."""

import pytest

from retry_proxy.advice import check as lint
from retry_proxy.config.problems import ConfigError
from retry_proxy.routing.table import compile_table
from tests.config.spellings import file_with
from tests.support.compiled import config


def warnings(file):
    loaded = config(file, {"TOKEN": "x"})
    return [
        (each.line, each.key, each.message)
        for each in lint.warnings_and_notes(loaded, compile_table(loaded))
    ]


def errors(file):
    try:
        assert warnings(file) == []
    except ConfigError as error:
        return [(each.line, each.key, each.message) for each in error.problems]
    return []


def routes(*keys):
    listed = (f"- {{name: r{n}, upstream: http://app, {each}}}\n" for n, each in enumerate(keys))
    return "routes:\n" + "".join(listed)


def rules(*listed):
    return f"policy: {{retry: {{rules: [{', '.join(listed)}]}}}}"


@pytest.mark.parametrize(
    ("keys", "key", "message"),
    [
        ("policy: {retry: {methods: POST}}", "policy.retry.methods", "any POST may run twice"),
        ("match: {prefix: /a}, policy: {retry: {methods: PATCH}}", "methods", "any PATCH"),
        ("policy: {timeouts: {total: 2s}}", "timeouts.total", "(2s) for only 3 of 4 attempts"),
        ("policy: {retry: {max_attempts: 50}}", "max_attempts", "only 15 of 50 attempts"),
        (
            "policy: {retry: {rules: [{when: {statuses: 429}, backoff: {delays: 2m}}]}}",
            "rules[0].backoff",
            "only 1 of 4 attempts",
        ),
        (
            "policy: {timeouts: {attempt: 60s, total: 60s}}",
            "timeouts.attempt",
            "not below total (1m)",
        ),
        ("policy: {retry: {max_attempts: 6, backoff: {jitter: 0}}}", "jitter", "with no jitter"),
        ("policy: {extends: batch, budget: off}", "policy.budget", "10 attempts with no budget"),
        ("request_headers: {set: {Authorization: Bearer x}}", "Authorization", "a secret"),
        ("request_headers: {set: {X-Api-Key: '${KEY:-x}'}}", "X-Api-Key", "a secret"),
        ("match: {headers: {X-Auth-Token: x}}", "X-Auth-Token", "a secret"),
        (rules("{when: {statuses: 503}, safe_to_repeat: true}"), "safe_to_repeat", "after 503"),
        (rules("{when: {statuses: 408}, safe_to_repeat: true}"), "safe_to_repeat", "after 408"),
        ("policy: {retry: {statuses: [503, 200]}}", "retry.statuses", "a 2xx is a success"),
        (
            rules("{when: {statuses: 5xx}, safe_to_repeat: true}"),
            "rules[0].safe_to_repeat",
            "502 or 503 or 504",
        ),
        (
            rules("{when: {grpc_statuses: [aborted, unavailable]}, safe_to_repeat: true}"),
            "rules[0].safe_to_repeat",
            "after unavailable the work",
        ),
        (rules("{when: {grpc_statuses: 8}, backoff: {delays: 2m}}"), "backoff", "only 1 of 4"),
        ("inject: [{share: 1%, status: 503}]", "inject", "made-up faults"),
        ("policy: {extends: none, hedge: on}", "policy.hedge", "raise max_attempts"),
    ],
)
def test_a_risky_setting_draws_one_warning(keys, key, message):
    ((line, place, text),) = warnings(routes(keys))
    assert (line, place.endswith(key)) == (2, True)
    assert message in text


@pytest.mark.parametrize(
    "keys",
    [
        *(f"policy: {name}" for name in ("default", "interactive", "batch", "llm", "none")),
        "match: {path: /search}, policy: {retry: {methods: POST}}",
        "match: {regex: /_search$}, policy: {retry: {methods: POST}}",
        "match: {methods: GET}, policy: {retry: {methods: [GET, POST]}}",
        "policy: {timeouts: {total: 2.2s, attempt: 2s}}",
        "policy: {retry: {max_attempts: 5, backoff: {jitter: 0}}, budget: off}",
        "policy: {retry: {max_attempts: 100, statuses: [], errors: []}}",
        "request_headers: {set: {Authorization: 'Bearer ${TOKEN}', Cookie: 'a=${B:-}'}}",
        "request_headers: {set: {Accept: text/html, X-Author: a}}",
        "match: {headers: {Authorization: '*'}}",
        "match: {path: '/v1/models:predict/%7Bid%7D'}",
        "fallback: {body: x, after: 59s}",
        "policy: {extends: interactive, hedge: on}",
        rules("{when: {statuses: 202}}"),
        rules("{when: {statuses: 502, headers: {X-Refused: '*'}}, safe_to_repeat: true}"),
        "policy: {timeouts: {attempt: 2m}}",
        "policy: {timeouts: {total: off, attempt: 2m}}, fallback: {body: x, after: 5m}",
        rules("{when: {statuses: 503, refusal: true}, safe_to_repeat: true}"),
        rules("{when: {statuses: 502-504}}", "{when: {statuses: 5xx}, safe_to_repeat: true}"),
    ],
)
def test_a_sound_setting_draws_none(keys):
    assert warnings(routes(keys)) == []


@pytest.mark.parametrize(
    ("first", "second", "hidden"),
    [
        ("", "prefix: /a", True),
        ("prefix: /a", "prefix: /a/b, methods: GET", True),
        ("prefix: /a/", "path: /a", True),
        ("regex: b$", "path: /a/b", True),
        ("hosts: '*.test'", "hosts: [a.test, 'b.test:81']", True),
        ("headers: {K: '*'}", "headers: {k: v}", True),
        ("prefix: /a", "prefix: /ab", False),
        ("prefix: /a/b", "prefix: /a", False),
        ("path: /a", "prefix: /a", False),
        ("methods: GET", "methods: [GET, PUT]", False),
        ("hosts: a.test", "", False),
    ],
)
def test_a_route_behind_one_that_takes_all_its_requests_is_pointed_out(first, second, hidden):
    message = "this route never matches: the one at line 2 comes first; move this above it"
    found = errors(routes(f"match: {{{first}}}", f"match: {{{second}}}"))
    assert found == [(3, "routes[1]", message)] * hidden


@pytest.mark.parametrize(
    ("conditions", "hidden"),
    [
        (["statuses: 5xx", "statuses: 503"], True),
        (["statuses: 502", "statuses: 503, errors: reset", "statuses: 502-503"], True),
        (["statuses: 503, headers: {A: '*'}", "statuses: 503, headers: {a: b, c: d}"], True),
        (["statuses: 503, errors: reset, headers: {A: b}", "errors: reset"], True),
        (["statuses: 503", "statuses: 5xx"], False),
        (["statuses: 503", "statuses: 503, errors: reset"], False),
        (["statuses: 503, headers: {A: b}", "statuses: 503, headers: {A: '*'}"], False),
    ],
)
def test_a_rule_behind_those_that_take_all_its_faults_is_pointed_out(conditions, hidden):
    found = errors(routes(rules(*(f"{{when: {{{each}}}}}" for each in conditions))))
    last = f"routes[0].policy.retry.rules[{len(conditions) - 1}]"
    assert [(key, "never matches" in text) for _, key, text in found] == [(last, True)] * hidden


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("fallback: {body: x, after: 61s}", "total (1m) ends first"),
        ("match: {methods: PUT}, fallback: {last_good: {max_age: 1m}}", "takes none"),
        (rules("{when: {grpc_statuses: [8, 10]}}", "{when: {grpc_statuses: 10}}"), "never matches"),
    ],
)
def test_what_can_never_act_is_an_error_unless_its_line_allows_it(keys, message):
    ((_, _, text),) = errors(routes(keys))
    assert message in text
    assert errors(routes(keys).rstrip() + "  # check: allow") == []


def test_a_route_for_a_host_behind_a_catch_all_is_left_to_proxy_clients():
    ((_, _, message),) = warnings(routes("", "match: {hosts: app}"))
    assert message.startswith("only HTTP_PROXY clients reach this route")


def test_only_what_no_route_reaches_is_unused():
    file = """\
    policies:
      default: {}
      parent: {}
      child: {extends: parent}
      idle: {}
    upstreams:
      main: {urls: http://a}
      spare: {urls: http://b}
      idle: {urls: http://c}
    routes: [{name: a, upstream: main, policy: child, fallback: {upstream: spare}}]
    """
    assert [each[:2] for each in warnings(file)] == [(5, "policies.idle"), (9, "upstreams.idle")]


def test_a_shared_policy_is_warned_of_once_where_it_is_written():
    file = "policies:\n  default:\n    retry: {methods: POST}\n"
    file += routes("match: {prefix: /a}", "policy: batch")
    assert [each[:2] for each in warnings(file)] == [(3, "policies.default.retry.methods")]


def test_a_comment_on_its_line_accepts_a_warning():
    file = file_with("upstream.tls.verify", "false").replace("http:", "https:")
    assert [each[:2] for each in warnings(file)] == [(8, "upstreams.app.tls.verify")]
    assert warnings(file.replace("false", "false  # check: allow")) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\x85", "\u2028", "\u2029"], ids=ascii)
def test_the_comment_is_found_in_any_text_that_yaml_reads(encoding, line_break):
    route = "{name: a, upstream: 'http://a', policy: {retry: {methods: [POST]}}}"
    file = f"\ufeff# one{line_break}# two{line_break}routes: [{route}]"
    assert [line for line, _, _ in warnings(file.encode(encoding))] == [3]
    assert warnings(f"{file}  # check: allow".encode(encoding)) == []


@pytest.mark.parametrize("urls", ["[http://a, %s]", "%s"])
def test_a_secret_in_an_entrys_headers_draws_a_warning(urls):
    entry = urls % "{url: http://b, request_headers: {set: {Authorization: '%s'}}}"
    file = file_with("upstream.urls", entry)
    ((_, key, message),) = warnings(file % "Bearer x")
    assert key.endswith("request_headers.set.Authorization")
    assert "a secret" in message
    assert warnings(file % "Bearer ${TOKEN}") == []


def test_the_match_of_an_injected_fault_is_checked_as_a_routes_is():
    fault = "{share: 1, delay: 1s, match: {headers: {X-Token: x}}}"
    found = warnings(file_with("route.inject", f"# check: allow\n      - {fault}"))
    assert sorted(key.partition("match.")[2] for _, key, _ in found) == ["headers.X-Token"]


def test_attempts_that_go_at_once_to_other_entries_need_no_room():
    file = """routes:
    - name: app
      upstream: [http://a, http://b]
      policy: {retry: {errors: []}, timeouts: {total: 2s}, pause: {scope: %s}}
    """
    assert (len(warnings(file % "route")), len(warnings(file % "url"))) == (1, 0)


@pytest.mark.parametrize(
    ("store", "keys"),
    [
        ("url: 'redis://:${TOKEN}@a'", []),
        ("url: 'redis://a', password: '${TOKEN}'", []),
        ("url: 'redis://:x@a'", ["store.url"]),
        ("url: 'redis://a', password: x", ["store.password"]),
    ],
)
def test_a_stores_password_belongs_in_a_variable(store, keys):
    assert [key for _, key, _ in warnings(f"store: {{{store}}}\n" + routes(""))] == keys
