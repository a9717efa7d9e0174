"""`use`, `listen` and `${file:}`, as the commands that read a file see them."""

import json

import pytest

from retry_proxy.advice import check
from retry_proxy.cli import main
from retry_proxy.config.load import load_file
from retry_proxy.config.problems import ConfigError
from retry_proxy.config.references import recipes
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Abort
from retry_proxy.routing.table import compile_table
from tests.support.process import ROOT

BILLING = """\
policies:
  default: {retry: {max_attempts: 7}}
  llm: {timeouts: {connect: 9s}}
upstreams:
  api: {urls: "http://billing", protocol: http1, request_headers: {remove: [Cookie]}}
routes:
  - {name: pay, match: {path: /pay, methods: [POST]}, upstream: api, policy: llm}
  - {name: item, match: {regex: "^/items/[0-9]+$"}, upstream: api}
  - {name: old, match: {prefix: /v1}, strip_prefix: true, upstream: "http://old"}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "billing.yaml").write_text(BILLING)

    def compiled(text, **files):
        for name, content in {"main": text, **files}.items():
            (tmp_path / f"{name}.yaml").write_text(content)
        config = load_file(tmp_path.joinpath("main.yaml").relative_to(tmp_path))
        table = compile_table(config)
        check.warnings_and_notes(config, table)
        return table

    return compiled


def routed(table, method, target):
    try:
        return table.routes[table.find(Request(method, target))].name
    except Abort as abort:
        return abort.reason


def test_a_used_file_and_the_main_one_keep_their_own_policies(load):
    table = load("""
policies: {default: {retry: {max_attempts: 2}}, llm: {timeouts: {connect: 1s}}}
routes: [{use: ./billing.yaml}, {name: rest, upstream: "http://app", policy: llm}]
""")
    pay, item, _, rest = (route.policy for route in table.routes)
    assert (pay.max_attempts, pay.timeouts.connect) == (7, 9)
    assert item.max_attempts == 7
    assert (rest.max_attempts, rest.timeouts.connect) == (2, 1)


@pytest.mark.parametrize(
    ("policy", "attempts", "total"),
    [("{timeouts: {total: 3s}}", 7, 3), ("brief", 7, 4), ("default", 2, 5)],
)
def test_the_entrys_policy_is_laid_over_each_route(load, policy, attempts, total):
    table = load(f"""
policies:
  default: {{retry: {{max_attempts: 2}}, timeouts: {{total: 5s}}}}
  brief: {{timeouts: {{total: 4s}}}}
routes: [{{use: billing.yaml, policy: {policy}}}]
""")
    found = {(route.policy.max_attempts, route.policy.timeouts.total) for route in table.routes}
    assert found == {(attempts, total)}
    assert table.routes[0].policy.timeouts.connect == 9


def test_urls_replace_the_used_ones_and_keep_their_settings(load):
    table = load("routes: [{use: billing.yaml, upstream: 'http://other'}]")
    assert {url.host for route in table.routes for url in route.upstream.urls} == {"other"}
    assert table.routes[0].upstream.pool.protocol == "http1"
    assert not table.routes[0].upstream.passes(b"cookie")


def test_a_named_upstream_replaces_the_used_ones_whole(load):
    table = load(
        "upstreams: {api: {urls: 'http://own'}}\nroutes: {use: billing.yaml, upstream: api}"
    )
    assert {(each.upstream.name, each.upstream.pool.protocol) for each in table.routes} == {
        ("api", "auto")
    }


def test_the_entrys_match_and_strip_prefix_apply_first(load):
    table = load("""
routes:
  - {use: billing.yaml, name: eu, match: {prefix: /eu}, strip_prefix: true}
  - {use: billing.yaml, match: {methods: [GET]}}
  - {name: rest, upstream: "http://app"}
""")
    asked = {
        ("POST", "/eu/pay"): "eu-pay",
        ("GET", "/eu/items/1"): "eu-item",
        ("PUT", "/eu/v1/x"): "eu-old",
        ("GET", "/eu/pay"): "rest",
        ("GET", "/europe/items/1"): "rest",
        ("GET", "/items/1"): "item",
        ("PUT", "/items/1"): "rest",
        ("POST", "/pay"): "rest",
        ("GET", "/eu/v1/../../x"): "bad_request",
    }
    assert {each: routed(table, *each) for each in asked} == asked
    assert [route.stripped for route in table.routes[:3]] == ["/eu", "/eu", "/eu/v1"]


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_gives_the_same_routes_when_it_is_used_as_when_it_is_run(load, name):
    def described(table):
        return [(each.name, each.match, each.upstream.urls, each.wire) for each in table.routes]

    alone = load_file(ROOT / "config" / "recipes" / f"{name}.yaml")
    used = load(f"policies: {{default: {{retry: {{max_attempts: 1}}}}}}\nroutes: [{{use: {name}}}]")
    assert described(used) == described(compile_table(alone))
    assert all(each.policy.max_attempts > 1 or each.name == "health" for each in used.routes)


@pytest.mark.parametrize(
    ("routes", "used", "message"),
    [
        ("{use: strip}", "", 'main.yaml:1: routes[0].use: there is no recipe "strip"; did you m'),
        ("{use: ./no.yaml}", "", "main.yaml:1: routes[0].use: there is no such file"),
        ("{use: }", "", "main.yaml:1: routes[0].use: this is blank"),
        ("{use: [s3, github]}", "", "routes[0].use: expected one value here"),
        ("{use: s3, lisen: 1}", "", "routes[0].lisen: unknown key; did you mean listen?"),
        ("{use: main.yaml}", "", "routes[0].use: a file that is used cannot use another"),
        ("{use: stripe},\n{use: openai}", "", "main.yaml:2: routes[1]: this route never matches"),
        ("{use: stripe, listen: 1},\n{use: stripe, listen: 2}", "", "main.yaml:2: routes[1]: a r"),
        ("{use: s3, listen: 0}", "", "main.yaml:1: routes[0].listen: no client could know"),
        ("{use: s3, listen: 1},\n{use: stripe, listen: '*:1'}", "", "2: routes[1].listen: an earl"),
        ("{use: stripe, listen: 1, upstream: 'localhost:1'}", "", "routes[0].upstream: this is t"),
        ("{use: used.yaml}", "routes:\n  - name: a\n    upstream: 1:2:3", "used.yaml:3: routes[0]"),
        ("{use: used.yaml, listen: 1}", "routes: {name: a, upstream: 'a:1', listen: 2}", "apart"),
        ("{use: used.yaml}", "routes: {name: a, upstream: 'a:1'}\nlimits: {}", "used.yaml:2: lim"),
        (
            "{use: s3},\n{use: used.yaml, listen: 1}",
            "routes:\n  - {name: a, upstream: 'a:1'}\n  - {name: b, upstream: 'a:1'}",
            "used.yaml:3: routes[1]: this route never matches: the one at line 2 of used.yaml",
        ),
        (
            "{use: s3},\n{name: a, listen: 1, upstream: 'a:1', policy: {pause: {shared: true}}}",
            "",
            "main.yaml:2: routes[1].policy.pause.shared: there is no store",
        ),
        (
            "{use: s3},\n{use: stripe, listen: 1, policy: {pause: {shared: true}}}",
            "",
            "main.yaml:2: routes[1].policy.pause.shared: there is no store",
        ),
    ],
)
def test_a_problem_names_the_file_line_and_key_that_it_is_in(load, routes, used, message):
    with pytest.raises(ConfigError) as refused:
        load(f"routes: [{routes}]", used=used)
    assert message in str(refused.value)


def test_a_warning_in_a_used_file_names_it_and_can_be_allowed_there(load, capsys):
    route = "routes: {name: a, upstream: 'a:1', inject: {share: 1%, status: 503}}"
    for comment, files in (("", ["used.yaml"]), ("  # check: allow", [])):
        load("routes: {use: used.yaml}", used=route + comment)
        assert main(["check", "--json", "main.yaml"]) == 0
        assert [each["file"] for each in json.loads(capsys.readouterr().out)["warnings"]] == files


def test_explain_and_simulate_see_through_use_and_show_no_secret(load, capsys, tmp_path):
    (tmp_path / "url").write_text("https://SECRET.example/SECRET\n")
    (tmp_path / "key").write_text("SECRET\n")
    load("""routes:
  - {use: stripe, listen: 7072}
  - use: openai
    listen: 7073
    upstream: ${file:url}
    policy: {timeouts: {total: 2m}}
    request_headers: {set: {Authorization: "Bearer ${file:key}"}}
""")
    assert main(["explain", "main.yaml", "POST", "http://localhost:7073/v1/chat", "--json"]) == 0
    output = capsys.readouterr().out
    found = json.loads(output)
    sources = {each["key"]: each["source"] for each in found["settings"]}
    assert (found["route"]["name"], found["route"]["file"]) == ("openai", "recipes/openai.yaml")
    assert sources["timeouts.total"] == "main.yaml:6"
    assert sources["retry.statuses"].startswith("recipes/openai.yaml:")
    assert "secret" not in output.lower()
    assert main(["simulate", "main.yaml", "--route", "stripe", "--scenario", "flaky"]) == 0


def test_explain_goes_by_the_urls_port_and_masks_an_entrys_name(load, capsys, monkeypatch):
    monkeypatch.setenv("NAME", "SECRET")
    load('routes: {use: s3, listen: 7074, name: "${NAME}"}')
    host = "Host: s3.us-east-1.amazonaws.com"
    assert main(["explain", "main.yaml", "GET", "http://localhost:7074/k", "-H", host]) == 0
    output = capsys.readouterr().out
    assert "upstreams.${NAME}/s3.urls" in output
    assert "SECRET" not in output


@pytest.mark.parametrize(("strips", "status"), [("false", 1), ("true", 0)])
def test_check_warns_of_a_used_route_outside_the_entrys_prefix(load, capsys, strips, status):
    load(f"routes: {{use: web-app, match: {{prefix: /shop}}, strip_prefix: {strips}}}")
    assert main(["check", "--strict", "main.yaml"]) == status
    assert ("add strip_prefix" in capsys.readouterr().err) == bool(status)


def test_recipes_lists_each_one_and_prints_a_file_that_works(load, capsys):
    assert main(["recipes"]) == 0
    listed = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in listed] == list(recipes())
    assert all(line.endswith(".") or "https://" in line for line in listed)
    assert main(["recipes", "stripe"]) == 0
    assert load(capsys.readouterr().out).routes[0].name == "stripe"


HEADER = "routes: {name: a, upstream: 'a:1', request_headers: {set: {X-Key: 'k ${file:%s}'}}}"


@pytest.mark.parametrize("saved", [b"s3cret", b"s3cret\n", b"s3cret\r\n", b"\xef\xbb\xbfs3cret\n"])
def test_a_files_text_is_taken_without_its_last_line_break(load, tmp_path, saved):
    (tmp_path / "my key").write_bytes(saved)
    assert list(load(HEADER % "my key").routes[0].upstream.forwarding.added) == [
        (b"X-Key", b"k s3cret")
    ]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (None, "the file key is missing or empty"),
        (b"\n", "the file key is missing or empty"),
        ("s3cret".encode("utf-16"), "is not UTF-8 text"),
        (b"s3cret\r\nX-Other: 1", "main.yaml:1: routes.request_headers.set.X-Key"),
        (b"s3cret" * 200_000, "larger than 1 MiB"),
    ],
    ids=["missing", "empty", "utf-16", "two lines", "huge"],
)
def test_a_file_that_cannot_be_used_is_named_and_never_quoted(load, tmp_path, saved, cause):
    if saved is not None:
        (tmp_path / "key").write_bytes(saved)
    with pytest.raises(ConfigError) as refused:
        load(HEADER % "key")
    assert cause in str(refused.value).replace("[0]", "")
    assert "s3cret" not in str(refused.value)


def test_a_used_files_paths_start_at_its_own_folder(load, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team" / "key").write_text("${NOT_EXPANDED}")
    (tmp_path / "team" / "a.yaml").write_text(HEADER % "key")
    (added,) = load("routes: {use: team/a.yaml}").routes[0].upstream.forwarding.added
    assert added == (b"X-Key", b"k ${NOT_EXPANDED}")


def test_files_cannot_add_text_without_limit(load, tmp_path):
    (tmp_path / "key").write_text("x" * 1_000_000)
    with pytest.raises(ConfigError, match=r"too much text|more than 150,000"):
        load(HEADER % ("key}${file:" * 5000 + "key"))


@pytest.mark.parametrize(
    ("edits", "added"), [("{}", []), ("{set: {cookie: a}}", [(b"cookie", b"a")])]
)
def test_a_named_upstream_still_gets_none_of_the_clients_cookies(load, edits, added):
    stripe, own = load(
        f"upstreams: {{mine: {{urls: 'http://own', request_headers: {edits}}}}}\n"
        "routes: [{use: stripe, upstream: mine, listen: 1}, {name: own, upstream: mine}]"
    ).routes
    assert not stripe.upstream.passes(b"cookie")
    assert stripe.upstream.forwarding.added == added
    assert own.upstream.passes(b"cookie") == (not added)
