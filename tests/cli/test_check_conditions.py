"""What `check` says of conditions on bodies, headers and queries."""

import subprocess
import sys

import pytest

from retry_proxy.advice import check as lint
from retry_proxy.config.problems import ConfigError
from retry_proxy.http.matching import Match
from retry_proxy.routing.table import compile_table
from tests.support.compiled import config

ROUTE = "routes:\n  - name: app\n    upstream: http://app\n    {}\n"


def retry(keys):
    return ROUTE.format(f"policy:\n      retry:\n        {keys}")


def rule(when, *others):
    return retry(f"rules: [{{when: {{statuses: 200, {when}}}}}, {', '.join(others)}]")


def warnings(file):
    loaded = config(file)
    return [each.message for each in lint.warnings_and_notes(loaded, compile_table(loaded))]


@pytest.mark.parametrize(
    ("file", "key", "message"),
    [
        (rule("json: 'code==429'"), "when.json", "(at character 7); write text in single quotes"),
        (rule("json: 'a[?'"), "when.json", "not a JMESPath expression"),
        (rule("json: ''"), "when.json", "not a JMESPath expression"),
        (rule("json: 'a || hunter2(b)'"), "when.json", "a function that JMESPath lacks"),
        (rule("json: 'a[?contains(b)]'"), "when.json", "contains() takes 2 arguments, not 1"),
        (rule("json: 'a[::0]'"), "when.json", "step cannot be 0"),
        (rule(f"json: '{'(' * 2000}a{')' * 2000}'"), "when.json", "not a JMESPath expression"),
        (rule(f"json: 'a{'|a' * 2000}'"), "when.json", "nested too deeply"),
        (rule("body: [a, '']"), "when.body[1]", "this is empty"),
        (rule("errors: reset, body: a"), "when", "an error has no body"),
        (rule("headers: {A: {regex: 'hunter2('}}"), "headers.A", "not a regular expression"),
        (rule("headers: {A: {regexp: a}}"), "headers.A", "or {regex: ...}"),
        (retry("rules: {when: {json: a}}"), "when", "add statuses, such as [200]"),
        (retry("rules: {when: {errors: reset}, wait_json: {path: a}}"), "rules[0]", "add statuses"),
        (retry("safe_when: [{}]"), "safe_when[0]", "this tests nothing"),
        (retry("safe_when: [{graphql: mutation}]"), "graphql", "use one of query"),
        (retry("safe_when: [{json: 'hunter2 b'}]"), "json", "not a JMESPath expression"),
        (rule("""json: 'error.code=="hunter2"'"""), "when.json", "a field's name"),
        (retry("peek: 2MiB"), "peek", "up to 1MiB"),
        (retry("peek: 0"), "peek", "above zero"),
        (retry("idempotency_header: Content-Length"), "header", "the proxy manages"),
        (retry("methods: [CONNECT]"), "methods[0]", "refuses CONNECT"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_bad_condition_is_an_error_with_its_line_that_does_not_quote_it(file, key, message):
    with pytest.raises(ConfigError) as error:
        config(file)
    [problem] = error.value.problems
    assert (problem.line, problem.key[-len(key) :]) == (6, key)
    assert message in problem.message
    assert "hunter2" not in problem.message


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (retry("""safe_when: {json: "method!='send'"}"""), "a write may run twice"),
        (retry("""safe_when: {json: "![?method=='send']"}"""), "a write may run twice"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_condition_that_misleads_is_warned_of(file, message):
    [found] = warnings(file)
    assert message in found


@pytest.mark.parametrize(
    "file",
    [
        rule("", "{when: {statuses: 200, json: a}}"),
        rule("json: a", "{when: {statuses: 200, json: a}}"),
        rule("headers: {A: {regex: b}}", "{when: {statuses: 200, headers: {A: abc}}}"),
    ],
)
def test_a_condition_behind_a_wider_one_is_an_error(file):
    with pytest.raises(ConfigError, match="never matches"):
        warnings(file)


@pytest.mark.parametrize(
    "file",
    [
        rule("""json: "'busy'==code || failed==@.total || ok==`false`" """),
        rule("json: a", "{when: {statuses: 200, json: b}}", "{when: {statuses: 200}}"),
        rule("headers: {A: {regex: b}}", "{when: {statuses: 200, headers: {A: '*'}}}"),
        retry("""safe_when: {json: "contains(['get', 'list'], method)"}"""),
        ROUTE.format("match: {query: {select: '*'}}\n    policy: {retry: {methods: POST}}"),
        ROUTE.format("match: {headers: {Op: {regex: Get}}}\n    policy: {retry: {methods: POST}}"),
        retry("methods: [LIST, MKWORKSPACE, ORDERPATCH]"),
        retry("rules: {when: {statuses: 502, body: refused}, safe_to_repeat: true}"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_sound_condition_is_left_alone(file):
    assert warnings(file) == []


@pytest.mark.parametrize(
    ("file", "noted"),
    [
        (ROUTE.format("match: {hosts: ['*:80']}"), True),
        (ROUTE.format("match: {hosts: ['*']}  # check: allow"), False),
        (ROUTE.format("match: {hosts: '*.test', headers: {A: '*', Accept: '*/*'}}"), False),
        (rule("headers: {A: {regex: X.*}, B: a.b+c}"), False),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_route_for_any_host_is_a_note_and_no_warning(file, noted):
    assert list(map(type, warnings(file))) == [lint.Note] * noted


@pytest.mark.parametrize(
    "file",
    [
        rule("headers: {A: X*}"),
        rule("body: ['<Code>.*Error']"),
        ROUTE.format("match: {headers: {A: ^Get}}"),
        ROUTE.format("match: {query: {a: '(b|c)'}}"),
    ],
)
def test_a_value_that_is_written_as_a_pattern_is_an_error_unless_its_line_allows_it(file):
    with pytest.raises(ConfigError, match="pattern"):
        warnings(file)
    assert warnings(file.rstrip() + "  # check: allow") == []


@pytest.mark.parametrize("key", ["hosts", "headers", "query"])
def test_routes_that_are_told_apart_are_not_compared_in_pairs(key, monkeypatch):
    values = ((f"h{n}",) if key == "hosts" else (("a", str(n)),) for n in range(2000))
    matches, compared = [Match(**{key: each}) for each in values], []
    monkeypatch.setattr(lint, "_covers", lambda *_: compared.append(1) or True)
    assert (list(lint.shadowed([*matches, matches[7]])), compared) == ([(2000, 7)], [1])


@pytest.mark.parametrize(
    ("file", "imported"),
    [
        (rule("body: a"), []),
        (rule("json: a"), ["jmespath"]),
        (retry("safe_when: {graphql: query}"), []),
        (rule("headers: {A: {regex: b}}"), ["regex"]),
    ],
    ids=["body", "json", "graphql", "regex"],
)
def test_a_library_is_imported_only_for_a_file_that_needs_it(file, imported):
    program = (
        "import sys; from retry_proxy.cli import main; main(['check', '/dev/stdin']); "
        "lazy = {'jmespath', 'graphql', 'regex', 'brotli', 'backports.zstd'}; "
        "print(sorted(sys.modules.keys() & lazy))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input=file, capture_output=True, text=True
    )
    assert done.stdout == f"/dev/stdin: valid, 1 route\n{imported}\n"


def test_a_route_with_one_path_is_compared_only_with_regexes_that_could_match_it(monkeypatch):
    routes = [{"regex": f"^/tenant{n}/[a-z]+$"} for n in range(500)] + [{"path": "/tenant7/a"}]
    file = [{"name": f"r{n}", "match": it, "upstream": "a:1"} for n, it in enumerate(routes)]
    matches = [route.match for route in compile_table(config({"routes": file})).routes]
    compared, covers = [], lint._covers
    monkeypatch.setattr(lint, "_covers", lambda *pair: compared.append(1) or covers(*pair))
    assert (list(lint.shadowed(matches)), compared) == ([(500, 7)], [1])


@pytest.mark.parametrize(("breaker", "count"), [("off", 1), ("on", 0)])
def test_probes_that_no_breaker_would_hear_of_get_a_warning(breaker, count):
    file = {
        "upstreams": {"app": {"urls": "a:1", "probe_every": "5s"}},
        "routes": [{"name": "a", "upstream": "app", "policy": {"breaker": breaker}}],
    }
    assert ["probe_every" in each for each in warnings(file)] == [True] * count
