"""`explain` with a request's body and a sample response, and what it says of a fallback."""

import gzip
import json
import time

import pytest

from retry_proxy.cli import main
from tests.support.process import cli
from tests.support.upstream import reply

FILE = """\
routes:
  - name: app
    upstream: {url}
    policy:
      retry:
        backoff: {{base: 1ms}}
        safe_when: [{{json: "method=='get'"}}, {{graphql: query}}]
        rules:
          - {{when: {{statuses: 429, body: quota}}, action: cancel}}
          - when: {{statuses: 200, json: "error=='busy'"}}
            max_attempts: 2
            wait_json: {{path: until, format: unix}}
          - {{when: {{statuses: 400, headers: {{Type: {{regex: ^Thrott}}}}}}, safe_to_repeat: true}}
"""
RULES = FILE.format(url="http://app")
QUERY, MUTATION, BUSY = '{"query": "{a}"}', '{"query": "mutation {a}"}', '{"error": "busy"}'


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*flags, file=RULES, url="/"):
        (tmp_path / "a.yaml").write_text(file)
        assert main(["explain", "a.yaml", "POST", url, *flags]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else " ".join(text.split())

    return run


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-d", QUERY], "repeatable yes, its body matches"),
        (["-d", MUTATION], "safe_when[1]: it does not select one operation that is a query"),
        ([], "there is none; give one with --body"),
        (["-d", "{"], "safe_when[0]: json is not true of it"),
        (["-d", QUERY + " " * 70_000], "it is larger than retry.peek"),
        (["-d", QUERY, "-HContent-Type: image/png"], "its Content-Type is not JSON"),
    ],
    ids=range(6),
)
def test_it_says_what_the_requests_body_matches_or_why_not(explain, flags, said):
    assert said in explain(*flags)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (
            ["--response-body", BUSY],
            "skips retry.rules[0] (line 9): fails when.statuses "
            "matches retry.rules[1] (line 10) "
            "counts as a transient fault",
        ),
        (["--response-body", "<p>"], "(line 10): fails when.json"),
        (["--response-body", "{}"], "no rule, and is not in retry.statuses counts as a success"),
        (["--response", "429"], "no rule, and is in retry.statuses"),
        (["--response", "429", "--response-body", "no quota"], "a fault that is not retried"),
        (["--response", "400", "--response-header", "Type: Other"], "fails when.headers"),
    ],
    ids=range(6),
)
def test_it_says_which_rule_a_sample_response_matches_and_why(explain, flags, said):
    assert said in explain(*flags)


def test_a_sample_may_be_a_compressed_file_and_name_a_moment(explain, tmp_path):
    body = json.dumps({"error": "busy", "until": time.time() + 40})
    (tmp_path / "busy.gz").write_bytes(gzip.compress(body.encode()))
    sample = ["--response-body", "@busy.gz", "--response-header", "Content-Encoding: gzip"]
    report = explain("--json", "-d", QUERY, *sample)
    assert 10 < report["faults"][0]["steps"][1]["seconds"] <= 50
    assert [each["kind"] for each in report["faults"][0]["steps"]] == [
        *("first", "backoff", "retry")
    ]


def test_a_rule_that_no_made_up_response_could_match_still_gets_a_timeline(explain):
    faults = {each["fault"]: each["attempts"] for each in explain("--json", "-d", QUERY)["faults"]}
    assert faults["429 with the body of rules[0]"] == 1
    assert faults["200 with the body of rules[1], asking for 10s"] == 2
    assert faults["400 with the headers of rules[2]"] == 4


def test_a_body_that_is_too_large_to_keep_is_shown_going_once(explain):
    file = RULES.replace("backoff: {base: 1ms}", "max_replay: 5")
    report = explain("--json", "-d", QUERY, "--response", "503", file=file)
    assert report["faults"][0]["reason"] == "not_replayable"


def test_a_samples_attempts_and_reason_are_those_of_the_running_proxy(explain, upstream, proxy):
    app = upstream()
    running = proxy(FILE.format(url=app.url))
    for status, text in [(200, BUSY), (429, "quota"), (429, "")]:
        app.script = [reply(status, text.encode())]
        for body in (QUERY, MUTATION):
            sample = ["--response", str(status), "--response-body", text]
            told = explain("--json", "-d", body, *sample)["faults"][0]
            real = running.request("POST", body=body.encode()).verdict
            assert (status, told["attempts"], told["reason"]) == real


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_no_text_of_a_body_or_a_variable_is_shown(explain, monkeypatch, flags):
    monkeypatch.setenv("SECRET", "hunter2")
    file = RULES.replace("quota", '"${SECRET}"').replace("'get'", "'${SECRET}'")
    file = file.replace("^Thrott", "hunter2") + "        idempotency_header: ${SECRET}\n"
    body = '{"error": "busy", "query": "hunter2", "until": "hunter2"}'
    assert "hunter2" not in str(explain("-d", body, "--response-body", body, *flags, file=file))


def test_a_missing_file_is_a_clear_error():
    result = cli("explain", "a.yaml", "POST", "/", "--body", "@absent.json")
    assert result.returncode == 2
    assert "--body: cannot read the file: No such file or directory" in result.stderr


@pytest.mark.parametrize(
    ("keys", "withheld"),
    [
        ("pass: key", "X-Goog-Api-Key, X-Tenant, ?api_key"),
        ("withhold: [accept, KEY]", "X-Goog-Api-Key, Accept, X-Tenant, ?api_key, ?key"),
        ("keep_credentials: true", "nothing"),
    ],
)
def test_it_names_what_is_withheld_from_a_fallback(explain, keys, withheld):
    file = (
        "routes: {name: a, upstream: http://a, request_headers: {set: {X-Tenant: hunter2}}, "
        f"fallback: {{upstream: http://b, {keys}}}}}"
    )
    headers = ["-HX-Goog-Api-Key: hunter2", "-HAccept: a", "-HOther: b"]
    text = explain(*headers, file=file, url="/?api_key=hunter2&key=1&page=2")
    assert f"fallback withheld from it: {withheld} worst case" in text
    assert "hunter2" not in text


def test_it_names_the_parameter_that_keeps_a_request_from_a_fallback(explain):
    file = "routes: {name: a, upstream: http://a, fallback: {upstream: http://b}}"
    text = explain(file=file, url="/bot123456:hunter2AAHk3x9/cart;jsessionid=hunter2?sig=hunter2")
    assert "fallback cannot serve: the parameter 'jsessionid' may be a credential" in text
    assert "goes to http://a/REDACTED/cart?" in text
    assert "the client gets the fallback" not in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("keys", "serves"),
    [
        ("fallback: {status: 200}", False),
        ("fallback: {status: 200}, match: {methods: POST}", True),
        ("fallback: {status: 500}", True),
    ],
)
def test_it_says_when_a_static_fallback_would_hide_a_write(explain, keys, serves):
    text = explain("-d", "x", file=f"routes: {{name: a, upstream: http://a, {keys}}}")
    assert ("the client gets the static fallback" in text) == serves


@pytest.mark.parametrize(("asked", "lowered"), [(0, 1), (2, 2), (99, None)])
def test_it_follows_the_clients_limit_on_attempts(explain, asked, lowered):
    flags = "-d", QUERY, "-H", f"X-Retry-Max-Attempts: {asked}"
    report = explain(*flags, "--json")
    assert max(fault["attempts"] for fault in report["faults"]) == (lowered or 4)


def test_a_sample_stream_is_judged_past_its_preamble(explain):
    file = RULES.replace("backoff: {base: 1ms}", "preamble: ping")
    events = f'data: {{"ping": 1}}\n\ndata: {BUSY}\n\n'
    sample = "--response-body", events, "--response-header", "Content-Type: text/event-stream"
    said = explain("--response", "200", *sample, file=file)
    assert "matches retry.rules[1]" in said
