"""The error codes and the pause. test_comparison.py has the SDK."""

import json

from anthropic._error_classes import ERROR_CLASSES

from tests.support.upstream import reply

FINAL = {
    *("contract_spend_limit_reached", "enforced_spend_limit_reached"),
    *("workspace_created_incomplete", "registration_pending"),
}


def test_each_of_the_sdks_refusals_is_repeated_but_for_the_final_ones(upstream, quick_recipe):
    codes = {code: status for status, code in ERROR_CLASSES if code and status in (429, 503, 529)}
    assert codes.keys() > FINAL
    api = upstream()
    running = quick_recipe("anthropic", ANTHROPIC_URL=api.url)
    for code, status in codes.items():
        body = json.dumps({"error": {"details": {"error_code": code}}}).encode()
        api.requests.clear()
        api.script = [reply(status, body, {"Retry-After": "0"}), reply()]
        running.request("POST", "/v1/messages", body=b"{}")
        assert len(api.requests) == (1 if code in FINAL else 2), code


def test_a_limit_pauses_only_that_keys_messages_to_that_model(upstream, recipe):
    api = upstream(reply(429, headers={"Retry-After": "3000"}), reply())
    running = recipe("anthropic", ANTHROPIC_URL=api.url)

    def ask(key, model, path="/v1/messages"):
        return running.request("POST", path, {"X-Api-Key": key}, b'{"model": "%b"}' % model).verdict

    assert ask("one", b"large") == (429, 1, "retry_after")
    assert ask("one", b"large")[1:] == (0, "retry_after")
    assert ask("one", b"small") == ask("other", b"large") == (200, 1, None)
    assert ask("one", b"large", "/v1/messages/count_tokens") == (200, 1, None)
