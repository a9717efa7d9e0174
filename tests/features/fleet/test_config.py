"""The `store` section, and what depends on it."""

import json
import subprocess
import sys

import pytest

from retry_proxy.advice import check as lint
from retry_proxy.config.problems import ConfigError
from retry_proxy.store.client import StoreUrl
from tests.support import compiled
from tests.support.process import cli

ROUTES = {"routes": [{"name": "app", "upstream": "http://127.0.0.1:1"}]}


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("redis://valkey", StoreUrl("redis", "valkey", 6379)),
        ("REDISS://pod%2D1@[::1]:7000/3", StoreUrl("rediss", "::1", 7000, 3, "pod-1")),
        ("unix:///run/valkey.sock", StoreUrl("unix", "/run/valkey.sock")),
    ],
)
def test_a_url_is_read(text, url):
    assert compiled.table(ROUTES | {"store": {"url": text, "password": "p"}}).store.url == url


@pytest.mark.parametrize(
    ("store", "message"),
    [
        ({"url": "redis://:hunter2@valkey", "password": "x"}, "remove one of the two"),
        ({"url": "redis://me:hunter2/x@valkey"}, "no valid host and port"),
        ({"url": "unix://:hunter2@/run/s"}, "write redis://"),
        ({"url": "redis://valkey?password=hunter2"}, "takes no options"),
        ({"url": "redis://hunter2@valkey"}, "needs a password"),
        ({"url": "redis://valkey:hunter2"}, "no valid host and port"),
        ({"url": "valkey:6379"}, "write redis://"),
        ({"url": "http://valkey"}, "not the URL of a store"),
        ({"url": "redis://valkey/hunter2"}, "not the URL of a store"),
        ({"url": "redis://valkey/1", "cluster": True}, "a cluster has no"),
        ({"url": []}, "give one URL"),
        ({"url": ["redis://a", "redis://b"]}, "give one URL"),
        ({"url": ["redis://a", "rediss://b"], "cluster": True}, "differ only in address"),
        ({"url": ["redis://:hunter2@a", "redis://:x@b"], "cluster": True}, "remove one of"),
        ({"url": ["redis://a", "redis://b:hunter2"], "cluster": True}, "no valid host"),
        ({"url": "unix:///s", "cluster": True}, "a cluster has no"),
        ({"url": "redis://valkey", "tls": {"verify": False}}, "not rediss"),
        ({"url": "redis://valkey", "prefix": "{slot}"}, "a prefix is"),
        ({"url": "redis://valkey", "timeout": "1h"}, "keep it to 60s"),
        ({"password": "hunter2"}, "url is missing"),
    ],
)
def test_a_bad_store_is_refused_without_repeating_a_secret(store, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        compiled.table(ROUTES | {"store": store})
    assert "hunter2" not in str(refusal.value)


def test_sharing_without_a_store_is_refused_where_it_is_written():
    file = {
        "upstreams": {"app": {"urls": "http://app", "throttle": {"rate": "1/s", "shared": True}}},
        "policies": {"default": {"pause": {"shared": True}}},
        "routes": [{"name": name, "upstream": "app"} for name in "ab"],
    }
    with pytest.raises(ConfigError, match="no store") as refusal:
        compiled.table(file)
    keys = [each.key for each in refusal.value.problems]
    assert keys == ["upstreams.app.throttle.shared", "policies.default.pause.shared"]


@pytest.mark.parametrize(
    ("store", "keys"),
    [
        ({"password": "${WORD}"}, []),
        ({"password": "hunter2"}, ["store.password"]),
        ({"tls": {"verify": False}}, ["store.tls.verify"]),
    ],
)
def test_check_warns_of_a_store_that_is_exposed(store, keys):
    config = compiled.config(ROUTES | {"store": {"url": "rediss://s"} | store}, {"WORD": "x"})
    assert [
        each.key for each in lint.warnings_and_notes(config, compiled.compile_table(config))
    ] == keys


@pytest.mark.parametrize("command", [["check"], ["run", "--listen", "127.0.0.1:0", "--config"]])
def test_without_the_extra_a_store_fails_with_the_install_command(command, tmp_path):
    (file := tmp_path / "f.yaml").write_text(json.dumps(ROUTES | {"store": {"url": "unix:/none"}}))
    result = cli(*command, file, prelude="import sys; sys.modules['redis'] = None")
    assert result.returncode == 2
    assert result.stderr.endswith("run: pip install '.[fleet]'\n")


def test_a_proxy_without_a_store_does_not_import_redis():
    program = "import sys, retry_proxy.service; sys.exit('redis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_the_store_has_a_tls_context_of_its_own_which_a_reload_keeps():
    file = {"routes": [{"name": "app", "upstream": "https://app"}], "store": {"url": "rediss://s"}}
    table = compiled.table(file)
    assert table.store.tls.context is not table.routes[0].upstream.pool.tls.context
    assert table.store == compiled.table(file).store
