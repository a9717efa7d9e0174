"""`retry-proxy explain` says what the proxy then does."""

import json

import pytest

from retry_proxy.cli import main
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.retry.loop import RetryLoop
from tests.config.spellings import file_with
from tests.support.process import ROOT, one_route
from tests.support.upstream import hang_up, reply

FULL = (ROOT / "config" / "full.yaml").read_text()
PLAIN = file_with("extends", "")


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(file, *arguments):
        (tmp_path / "a.yaml").write_text(file if isinstance(file, str) else json.dumps(file))
        assert main(["explain", "a.yaml", *arguments]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def explain(printed):
    def run(file, method="GET", url="/", *flags):
        report = json.loads(printed(file, method, url, "--json", *flags))
        return report | {"faults": {each["fault"]: each for each in report.get("faults", ())}}

    return run


def attempts(fault):
    return [(step["at"], step["kind"]) for step in fault["steps"] if step["event"] == "attempt"]


def test_the_route_is_named_with_why_earlier_ones_were_passed_over(explain):
    report = explain(FULL, "get", "http://db.internal/partner/items/a b", "-H", "X-Job: 1")
    assert [(each["name"], each["mismatch"]) for each in report["skipped"]] == [
        ("order-count", "path"),
        ("checkout", "path"),
        ("orders", "prefix"),
    ]
    assert FULL.splitlines()[report["route"]["line"] - 1].strip() == "- name: partner"
    assert report["urls"] == ["https://api.example.com/***/items/a%20b"]


@pytest.mark.parametrize(
    ("arguments", "status", "last_mismatches"),
    [
        (["/partner/items"], 404, ["headers", "listen"]),
        (["/partner/items", "-H", "Host: other"], 404, ["hosts", "listen"]),
        (["http://localhost/orders", "--absolute"], 404, ["prefix", "listen"]),
        (["/orders/%2e%2e/admin"], 400, []),
    ],
)
def test_a_request_with_no_route_is_explained_too(
    explain, printed, arguments, status, last_mismatches
):
    report = explain(FULL, "GET", *arguments)
    assert (report["route"], report["status"]) == (None, status)
    assert [each["mismatch"] for each in report["skipped"][-2:]] == last_mismatches
    assert f"the client gets {status}" in printed(FULL, "GET", *arguments)


def test_a_refused_request_is_given_its_own_cause(printed):
    file = one_route("http://app", match={"regex": "(a|aa)+$"})
    assert "The path has a . or .. segment: the client gets 400" in printed(file, "GET", "/a/../b")
    assert "A route's regex takes too long" in printed(file, "GET", f"/{'a' * 80}b")


def test_each_setting_says_where_it_came_from(explain):
    file = """\
    policies:
      default: {timeouts: {idle: 90 seconds}, breaker: {failures: 3}}
      bare: {extends: batch, breaker: off}
    routes:
      - name: app
        upstream: http://app
        policy: {extends: bare, retry: {methods: get}, breaker: {hold: 0}}
    """
    settings = {each["key"]: (each["value"], each["source"]) for each in explain(file)["settings"]}
    expected = {
        "retry.methods": ("[GET]", "a.yaml:7"),
        "retry.max_attempts": ("10", "built-in batch"),
        "timeouts.idle": ("1m30s", "a.yaml:2 (policy default)"),
        "breaker.hold": ("0s", "a.yaml:7"),
        "breaker.failures": ("10", "default"),
        "hedge": ("off", "default"),
        "upstream": ("http://app", "a.yaml:6"),
        "preserve_host": ("auto", "default"),
    }
    assert {key: settings[key] for key in expected} == expected


def test_the_default_policys_timelines_are_the_documented_ones(explain):
    report = explain(PLAIN)
    ends = {
        name: (f["attempts"], f["seconds"], f["reason"]) for name, f in report["faults"].items()
    }
    assert [at for at, _ in attempts(report["faults"]["502-504"])] == [0, 0.2, 1, 4.2]
    assert ends["reset"] == ends["408, 429"] == (4, 4.2, "attempts_exhausted")
    assert ends["timeout"] == (1, None, None)
    assert ends["invalid"] == ends["500-501, 505-599"] == (1, 0, "not_transient")
    assert ends["connect (refused)"] == (1, pytest.approx(5, abs=0.2), "breaker_open")
    assert ends["429 with Retry-After: 10"][1] >= 30
    assert report["worst_case_seconds"] is None


def test_the_manuals_timeline_is_what_is_printed(printed):
    shown = (ROOT / "docs" / "commands.md").read_text().split("```text\n")[1].split("```")[0]
    assert shown in printed(PLAIN, "GET", "/")


def test_a_clients_timeout_shortens_the_worst_case(explain):
    assert (
        explain(PLAIN, "GET", "/", "-H", "X-Request-Timeout-Ms: 500")["worst_case_seconds"] == 0.5
    )


def test_the_worst_case_allows_for_shorter_waits_that_fit_in_another_attempt(explain):
    reset = explain(file_with("timeouts.total", "3s"))["faults"]["reset"]
    assert (reset["seconds"], reset["reason"], reset["worst_case_seconds"]) == (1, "deadline", 3)


def test_a_fallback_is_shown_taking_over_and_counted_failing_too(explain):
    file = file_with("route.fallback", "{upstream: http://spare, after: 10s}")
    hung = explain(file)["faults"]["timeout"]
    assert attempts(hung) == [(0, "first"), (10, "fallback")]
    assert (hung["answer"], hung["worst_case_seconds"]) == ("fallback_upstream", None)
    assert explain(file, "POST")["faults"]["timeout"]["answer"] == "error"
    static = explain(file_with("route.fallback.body", "sorry"), "GET")["faults"]["reset"]
    assert static["answer"] == "fallback_static"


def test_the_verdict_names_the_rule_that_lets_an_unsafe_request_go_again(printed):
    file = file_with("extends", "llm")
    exception = "but yes after what retry.rules[0] matches"
    assert exception in printed(file, "POST", "/")
    assert "but yes" not in printed(file, "GET", "/")


def test_a_wait_is_the_longer_of_retry_after_and_the_backoff(explain):
    file = file_with("retry.backoff.delays", "[1s, 20s, 1s]")
    waits = explain(file)["faults"]["429 with Retry-After: 10"]["steps"][1::2]
    assert [round(each["seconds"]) for each in waits] == [12, 20, 12]


def test_a_hedge_is_shown(explain):
    hung = explain(file_with("hedge.after", "50ms"))["faults"]["timeout"]
    assert attempts(hung) == [(0, "first"), (0.05, "hedge")]


def test_rules_that_read_headers_get_timelines_of_their_own(explain):
    faults = explain(FULL, "GET", "/partner/items", "-H", "X-Job: 1")["faults"]
    assert faults["503 with the headers of rules[2]"]["reason"] == "not_transient"
    waits = faults["403 with the headers of rules[4], asking for 10s"]["steps"][1::2]
    assert min(step["seconds"] for step in waits) >= 10


def test_a_hold_of_a_year_is_not_sat_out(explain):
    file = one_route("http://app", {"timeouts": {"total": "365d"}, "breaker": {"hold": "365d"}})
    refused = explain(file)["faults"]["connect (refused)"]
    assert (refused["reason"], refused["worst_case_seconds"]) == (None, 365 * 86400)


def test_attempts_and_reasons_are_those_of_the_running_proxy(explain, upstream, proxy):
    busy, broken = upstream(reply(429)), upstream(hang_up())
    policies = {
        "plain": {},
        "honor": {"retry": {"idempotency_key": "honor"}},
        "generate": {"retry": {"idempotency_key": "generate"}},
        "vouched": {"retry": {"rules": {"when": {"statuses": 429}, "safe_to_repeat": True}}},
    }
    quick = {"retry": {"max_attempts": 2, "backoff": {"base": "1ms"}}, "breaker": "off"}
    faults = {"429": busy, "reset": broken}
    routes = [
        {"name": path, "match": {"path": path}, "upstream": app.url, "policy": name}
        for name in policies
        for fault, app in faults.items()
        for path in [f"/{name}/{fault}"]
    ]
    file = {"policies": {"default": quick, **policies}, "routes": routes}
    running, seen = proxy(file), set()
    key = ("Idempotency-Key", "1")
    for method, headers in [
        ("GET", []),
        ("GET", [("X-Retry-Attempt", "2")]),
        ("PUT", [("If-Match", '"1"')]),
        ("POST", []),
        ("POST", [key]),
        ("POST", [key, ("Connection", "idempotency-key")]),
    ]:
        for path in (route["name"] for route in routes):
            report = explain(file, method, path, *(f"-H{name}: {value}" for name, value in headers))
            wanted = path.rpartition("/")[2]
            told = next(each for name, each in report["faults"].items() if wanted in name)
            real = running.request(method, path, headers).verdict[1:]
            assert (told["attempts"], told["reason"]) == real, (method, path, headers)
            seen.add(report["because"])
    assert seen == {"method", "key", "generated_key", "conditional", "unsafe"}


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_secrets_are_masked(printed, monkeypatch, flags):
    monkeypatch.setenv("SECRET", "hunter2")
    file = """\
    upstreams:
      app:
        urls: [http://a/hunter2, "http://${SECRET}.test/hunter2", "unix:/a.sock:/hunter2"]
        probe_path: /health?key=hunter2
        request_headers: {set: {A: hunter2, B: "hunter2 ${SECRET}"}}
    routes:
      - {name: "${SECRET}-1", upstream: app, match: {path: /other}}
      - name: ${SECRET}
        match: {headers: {K: hunter2}, hosts: [localhost, "${SECRET}"], regex: "/|${SECRET}"}
        upstream: app
        request_headers: {remove: "A, ${SECRET}"}
        policy:
          retry:
            rules: {when: {statuses: 503, headers: {K: hunter2}}}
            veto_headers: ["${SECRET}"]
        fallback: {upstream: "${URL:-http://b/hunter2}", headers: {K: hunter2}, body: hunter2}
    """
    text = printed(file, "GET", "http://me:hunter2@localhost/x?k=hunter2", "-HK: hunter2", *flags)
    assert "hunter2" not in text
    for masked in ("http://a/***/x?***", "${SECRET}/x?***", "[localhost, ${SECRET}]", "{K: ***}"):
        assert masked in text


def test_text_from_the_file_cannot_drive_the_terminal(printed):
    text = printed(file_with("route.match.regex", '"/|\\e[2J]"'), "GET", "/")
    assert ("\x1b" in text, "\\x1b[2J" in text) == (False, True)


def test_a_layer_may_refuse_the_request(explain, monkeypatch):
    async def refuse(*_):
        raise Abort(Reason.DISABLED, "this route is closed", 503)

    monkeypatch.setattr(RetryLoop, "serve", refuse)
    faults = explain(PLAIN)["faults"].values()
    assert {(each["reason"], each["answer"]) for each in faults} == {("disabled", "error")}
