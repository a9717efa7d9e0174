"""What `check` and `explain` say of dedupe."""

import json

import pytest

from retry_proxy.cli import main

FILE = """\
policies:
  once:
    dedupe: {{ttl: 2h}}
    retry: {{idempotency_header: Request-Id, peek: 1MiB}}
routes:
  - name: app
    upstream: http://app
    policy: {{extends: once, {more}}}
"""


@pytest.fixture
def command(tmp_path, capsys):
    def run(name, *arguments, more=""):
        (file := tmp_path / "a.yaml").write_text(FILE.format(more=more))
        status = main([name, str(file), *arguments])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_a_strict_check_knows_that_dedupe_uses_the_header_and_peek(command):
    assert command("check", "--strict")[0] == 0


@pytest.mark.parametrize("mode", ["honor", "generate"])
def test_check_refuses_dedupe_beside_idempotency_key_even_if_it_is_inherited(command, mode):
    more = f"retry: {{idempotency_key: {mode}}}"
    status, text = command("check", more=more)
    assert status != 0
    assert "a.yaml:3" in text
    assert "could run twice; turn one of them off" in text
    assert command("check", more=f"{more}, dedupe: off")[0] == 0


@pytest.mark.parametrize(("prefix", "loads"), [("null", False), ("retry-proxy", True)])
def test_dedupe_in_a_store_needs_a_prefix(command, prefix, loads):
    more = f"}}\nstore: {{url: 'redis://store', prefix: {prefix}"
    status, text = command("check", more=more)
    assert (status == 0, "retry-proxy keeps existing records" not in text) == (loads, loads)
    assert command("check", more=f"dedupe: off{more}")[0] == 0


def test_explain_shows_dedupes_settings_and_that_it_makes_nothing_repeatable(command):
    report = json.loads(command("explain", "POST", "/", "-H", "Request-Id: 1", "--json")[1])
    assert {each["key"]: each["value"] for each in report["settings"]}["dedupe.ttl"] == "2h"
    assert not report["safe_to_repeat"]
