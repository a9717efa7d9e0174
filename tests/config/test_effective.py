"""A route's settings as `/status` and the log show them, and the hash that names a file."""

import json

import pytest

from retry_proxy.config.effective import changes, differences, digest, flatten
from tests.support.compiled import config

SECRETS = """
store: {url: "redis://u:SECRET@cache"}
upstreams:
  app:
    urls: [http://a/SECRET, "http://${V}.test", {url: "http://b/${V}", weight: 2}]
    proxy: http://u:SECRET@gateway:3128
    probe_path: /up?key=SECRET
    request_headers: {set: {A: SECRET, B: "x ${V}"}}
routes:
  - name: a
    match: {prefix: /hook/SECRET, regex: "^/hook/SECRET$", hosts: "x, ${V}", query: {k: SECRET}}
    upstream: app
    policy: {retry: {rules: {when: {statuses: 503, headers: {K: SECRET}, body: "${V}"}}}}
    fallback: {upstream: "http://c/SECRET", request_json: {k: SECRET}, body: SECRET}
  - {use: stripe, match: {hosts: "${V}"}, upstream: "http://${V}/SECRET"}
"""


def with_secret(secret):
    return config(SECRETS.replace("SECRET", f"k9Xq2Lm8Zr4Tb7Wc1Yd5{secret}"), {"V": secret})


def one(policy, env=None, **more):
    return config(
        {"routes": [{"name": "a", "upstream": "http://a", "policy": policy}], **more}, env
    )


def test_nothing_that_is_shown_depends_on_a_secret_but_a_reload_says_that_it_changed():
    old, new = with_secret("123456"), with_secret("654321")
    for index in range(len(old.file.routes)):
        assert json.dumps(flatten(old, index)) == json.dumps(flatten(new, index))
    assert digest(old) == digest(new)
    found = {key: (before, after) for _, (key, before, after) in changes(old, new)}
    assert {"store.password", "upstreams.app.request_headers.set", "use.match.hosts"} <= {*found}
    assert all(before == after for before, after in found.values())


def test_a_number_or_a_choice_from_a_variable_is_shown():
    policy = {"timeouts": {"attempt": "${T}"}, "retry": {"nested": "${N}", "backoff": "${T}"}}
    old, new = one(policy, {"T": "1s", "N": "retry"}), one(policy, {"T": "0.5s", "N": "retry"})
    assert flatten(old, 0)["retry.nested"] == "retry"
    assert differences(flatten(old, 0), flatten(new, 0)) == [
        ("retry.backoff", "{base: 1s}", "{base: 500ms}"),
        ("timeouts.attempt", "1s", "500ms"),
    ]
    assert digest(old) != digest(new)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (one({"retry": {"max_attempts": 4}}), []),
        (one({"timeouts": {"attempt": "1s"}}), [("a", ("timeouts.attempt", "off", "1s"))]),
        (one({}, limits={"in_flight": 5}), [(None, ("limits.in_flight", "10000", "5"))]),
        (config("routes: [{name: b, upstream: http://a}]"), [(None, ("routes", "[a]", "[b]"))]),
    ],
)
def test_changes_are_those_of_values_in_force(new, expected):
    assert list(changes(one({}), new)) == expected
