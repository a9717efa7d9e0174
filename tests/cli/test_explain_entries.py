"""`explain` on variables in nested values, and on the breaker's statuses."""

import json

import pytest

from retry_proxy.cli import main
from tests.cli.test_explain import explain, printed  # noqa: F401
from tests.config.spellings import file_with

# ruff: noqa: F811

ENTRY = """{url: "http://${SECRET}/hunter2", name: "${SECRET}", request_headers:
      {set: {A: hunter2, B: "${SECRET}"}, remove: ["${SECRET}"]}}"""


@pytest.mark.parametrize("flags", [(), ("--json",)])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("upstream.urls", '{url: "http://${SECRET}"}'),
        ("upstream.urls", '[http://a, {url: "http://${SECRET}"}]'),
        ("upstream.urls", ENTRY),
        ("upstream.urls", f"[http://a, {ENTRY}]"),
        (
            "route.fallback",
            '{upstream: http://b, request_json: {a: hunter2, b: ["${SECRET}"]}}',
        ),
        ("route.inject", '{share: 1, delay: 1s, match: {path: "/${SECRET}"}}'),
        ("route.inject", '[{share: 1, status: 503, headers: {A: hunter2, B: "${SECRET}"}}]'),
    ],
)
def test_a_variable_is_shown_by_its_name_alone(printed, monkeypatch, key, value, flags):
    monkeypatch.setenv("SECRET", "hunter2")
    text = printed(file_with(key, value), "GET", "/", *flags)
    assert "hunter2" not in text
    assert "${SECRET}" in text


def test_statuses_that_the_breaker_counts_have_a_timeline_of_their_own(explain):
    faults = explain(file_with("breaker", "{failures: 1, statuses: [429]}"))["faults"]
    assert {"429", "408, 502-504"} <= faults.keys()


@pytest.mark.parametrize("balance", ["least_requests", "least_latency", "round_robin", "failover"])
def test_any_balance_is_explained_without_the_urls_that_take_nothing(balance, tmp_path, capsys):
    urls = "[http://a, {url: 'http://b', weight: 0}, http://c]"
    upstreams = f"upstreams: {{u: {{balance: {balance}, urls: {urls}}}}}"
    (tmp_path / "file").write_text(f"{upstreams}\nroutes: [{{name: a, upstream: u}}]")
    assert main(["explain", str(tmp_path / "file"), "GET", "/", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["urls"] == ["http://a/", "http://c/"]
