"""The fuzz targets on their seeds, without atheris, so that they keep up with the code."""

import re
from unittest.mock import Mock

import pytest

from retry_proxy.config import document
from retry_proxy.config.problems import ConfigError
from retry_proxy.downstream import http2, parser
from retry_proxy.features.control.api import ControlCalls
from retry_proxy.features.dedupe import fingerprint
from retry_proxy.features.fallback import last_good, layer
from retry_proxy.features.tracing import export
from retry_proxy.features.tracing import spans as propagation
from retry_proxy.http import content, grpc, heads, identity, links, matching, paths
from retry_proxy.retry import resume
from retry_proxy.retry.expression import Expression
from retry_proxy.routing import table as routing
from retry_proxy.store import topic as notices
from retry_proxy.upstream import dialing
from retry_proxy.upstream.http1 import Connection
from tests.tools.fuzz import loader, targets


def run_seeds(name):
    target = targets.load(name)
    for seed in target.SEEDS:
        target.check(seed)
    return len(target.SEEDS)


@pytest.mark.parametrize("name", targets.NAMES)
def test_a_target_holds_on_its_seeds(name):
    assert run_seeds(name)


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault"),
    [
        ("ranges", resume.Download, "continued_by", lambda *_: False),
        ("links", links.Rewriter, "url", lambda _, url: b"//other.test" + url),
        ("heads", heads, "first_value", lambda *_: None),
        ("request_lines", parser, "_REQUEST_LINE", re.compile(b"")),
        ("paths", paths, "has_dot_segment", lambda _: False),
        ("pipelines", parser, "split_request", lambda lines: (lines, {})),
        ("translation", http2, "_COOKIE", frozenset()),
        ("responses", Connection, "eof_received", lambda connection: connection._complete(b"")),
        ("notices", notices, "_UNREADABLE", KeyError),
        ("controls", ControlCalls, "_authorize", lambda *_: None),
        ("calls", grpc, "timeout_field", lambda _: (b"grpc-timeout", b"1m")),
        ("cookies", links, "_cookie_path", lambda path, _: path),
        ("destinations", links.Rewriter, "upstream_url", lambda _, url: b"//other.test" + url),
        ("callers", identity, "digest", b"".join),
        ("health", grpc, "_SERVING", b"\0\0\0\0\2\x08\2"),
        ("patterns", matching.Pattern, "segment_starts", lambda _: ["items"]),
        ("streams", content, "LONGEST_PREAMBLE", 1),
        ("tunnels", dialing, "_refusal", lambda _: Mock(written=True)),
        ("egress", routing, "proxy_bypass_environment", lambda *_: False),
        ("references", document, "_variable", lambda *_: ""),
        ("forms", fingerprint, "_BOUNDARY", re.compile("never")),
        ("freshness", last_good, "_directives", lambda _: {}),
        ("signatures", identity, "_SIGNED", re.compile(b"never")),
        ("hosts", matching.Match, "has_host", lambda _, host: host.endswith(".app.test")),
        ("members", layer, "_members", lambda _: []),
        ("expressions", Expression, "holds", lambda *_: False),
        ("traces", propagation, "parent_in", lambda _: None),
        ("variables", export, "_share", lambda _: 2),
    ],
)
def test_a_target_notices_a_planted_fault(monkeypatch, name, owner, attribute, fault):
    monkeypatch.setattr(owner, attribute, fault)
    with pytest.raises(AssertionError):
        run_seeds(name)


def test_the_loaders_seeds_get_as_far_as_a_table_but_for_the_broken_one(monkeypatch):
    refused = []
    monkeypatch.setattr(loader, "_is_fit_to_show", lambda _, data: refused.append(data))
    run_seeds("loader")
    assert refused == [loader.SEEDS[1]]


@pytest.mark.parametrize("path", ["/elsewhere.pem", "../elsewhere.pem", "${NONE:-/elsewhere.pem}"])
def test_the_loader_is_not_given_a_file_that_names_one_outside_its_folder(monkeypatch, path):
    loaded = []

    def table(data, *_):
        loaded.append(data)
        raise ConfigError([])

    monkeypatch.setattr(loader, "table", table)
    loader.check(f"upstreams: {{a: {{tls: {{ca_file: '{path}'}}}}}}".encode())
    assert loaded == []
