"""The file, from bytes to a table of routes. Only ConfigError comes out, with printable text, real
line numbers and no variable's value. What is accepted has finite waits and well-formed headers.

Nothing outside a scratch folder is read: an input that names a file elsewhere is passed over, and
the system's certificate store is replaced by the folder's.
"""

import functools
import math
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import trustme

from retry_proxy.config.document import Document
from retry_proxy.config.problems import ConfigError
from retry_proxy.http.heads import to_lines
from tests.support.compiled import table

SECRET = "hunter2"
ENVIRONMENT = {"TOKEN": SECRET, "PORT": "81", "EMPTY": "", "LINES": "a\r\nb"}

SEEDS = [
    b"routes: [{name: app, upstream: 'http://127.0.0.1:${PORT}', policy: llm}]",
    b'{"routes": {"name": "a", "upstream": ["http://a", "unix:/a"], "limits": 1}}',
    b"""\
upstreams:
  a:
    urls: [https://a/v1]
    probe_path: /up
    probe_every: 5s
    addresses: each
    balance: least_latency
    tls: {ca_file: ca.pem, cert_file: own.pem, server_name: b}
    pool: {idle: 1s}
    throttle: {rate: 5/s, burst: 2, concurrency: off}
    request_headers: {set: {A: "${TOKEN}"}, remove: B}
routes: {name: a, upstream: a}
limits: {header_size: 2KiB}
""",
    b"""\
policies:
  default: &p {timeouts: {total: 1m}, budget: {ratio: 10%}}
  b: {<<: *p, extends: batch, hedge: {after: p95}, pause: {key: A}, breaker: off}
routes:
- name: a
  upstream: http://a
  policy:
    extends: b
    retry:
      statuses: [5xx]
      backoff: {base: 1s, factor: 100, jitter: 0}
      rules:
      - {when: {errors: reset}, action: retry_now}
      - {when: {statuses: 429, headers: {A: "*"}}, backoff: {delays: [1s]}}
      - {when: {statuses: 403}, wait_header: {name: A, format: unix}}
""",
    b"""\
routes:
- name: a
  match: {prefix: /a, regex: "^/a(b|c){2}", hosts: "*.a", methods: get, headers: {A: b}}
  upstream: ${UP:-http://a}
  strip_prefix: yes
  forwarded_headers: append
  fallback: {upstream: "http://b", after: 1s, status: 200, headers: {A: b}, body: "\\u00e9"}
""",
    b"""\
store: {url: "rediss://me@[::1]:1/2", password: "${TOKEN}", prefix: a, tls: {ca_file: ca.pem}}
upstreams:
  a:
    urls: [{url: "http://a", name: a, weight: 2}]
    protocol: http2
    throttle: {rate: 5/s, shared: true}
routes:
- name: a
  match: {query: {a: b}}
  upstream: a
  inject: [{share: 20%, status: 503}, {share: 5%, error: reset, delay: 2s}]
  fallback: {upstream: "http://b", withhold: key, request_json: {a: [1e3, true, "1"]}}
  policy:
    dedupe: {ttl: 1h, key: A}
    pause: {shared: true, json: model}
    retry:
      grpc_statuses: [unavailable]
      preamble: type == 'ping'
      safe_when: [{graphql: query}, {json: "a == 'b'"}]
      rules: [{when: {statuses: 200, json: "errors[0]"}, wait_json: {path: wait}}]
""",
]
WORDS = [
    *(b"${TOKEN}", b'"${TOKEN}"', b"${EMPTY}", b"${LINES}", b"<<: ", b"&p ", b"*p", b"null"),
    *(b"off", b"{}", b"[]", b"---\n", b"!!str ", b"? ", b"\\0", b"\\ud800", b"\xef\xbb\xbf"),
    *(b"extends: ", b"default", b"key_file: ", b"max_attempts: ", b"kind: linear", b"max: "),
    *(b"use: stripe", b"use: ", b"listen: 7072"),
]


def check(data):
    folder = Path(_scratch().name)
    store = {"SSL_CERT_FILE": str(folder / "ca.pem"), "SSL_CERT_DIR": str(folder)}
    try:
        if _leaves_the_folder(Document("test.yaml", data, ENVIRONMENT.get).root):
            return
        with mock.patch.dict(os.environ, store):
            routes = table(data, ENVIRONMENT, folder).routes
    except ConfigError as error:
        _is_fit_to_show(error, data)
        return
    assert len({route.name for route in routes}) == len(routes) > 0
    for route in routes:
        assert 0 < route.policy.timeouts.total < math.inf
        for upstream in route.upstreams():
            assert re.fullmatch(
                rb"(\r\n[!-9;-~]+: [^\r\n\0]*)*", to_lines(upstream.forwarding.added)
            )


def _is_fit_to_show(error, data):
    assert error.problems
    assert all(line.isprintable() for line in str(error).split("\n"))
    assert SECRET not in str(error) or SECRET.encode() in data, error
    # YAML also breaks lines at NEL, LS and PS, whose bytes are not ASCII.
    breaks = len(re.findall(rb"[\r\n\x28\x29\x80-\xff]", data))
    assert all(1 <= (each.line or 1) <= breaks + 2 for each in error.problems), error


def _leaves_the_folder(node, key=""):
    if isinstance(node, dict):
        return any(_leaves_the_folder(value, name) for name, value in node.items())
    if isinstance(node, list):
        return any(_leaves_the_folder(item, key) for item in node)
    return (key == "use" or key.endswith("_file")) and bool(re.search(r"[/~]|\.\.", str(node)))


@functools.cache
def _scratch():
    scratch, authority = tempfile.TemporaryDirectory(), trustme.CA()
    authority.cert_pem.write_to_path(Path(scratch.name, "ca.pem"))
    own = authority.issue_cert("a").private_key_and_cert_chain_pem
    own.write_to_path(Path(scratch.name, "own.pem"))
    return scratch
