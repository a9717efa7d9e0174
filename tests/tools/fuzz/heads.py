"""Header lines that either parser takes, read by our patterns and by llhttp's callbacks.

Lines are passed on as they came, so the two must agree on every field.
"""

import contextlib
import re

from httptools import HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from retry_proxy.downstream import parser as requests
from retry_proxy.http import framing, heads
from retry_proxy.http.http2 import session
from retry_proxy.http.messages import NEVER_FORWARDED
from retry_proxy.upstream import parser as responses

SEEDS = [
    b"Host: a\r\nAccept:*/*\r\nX-Host: \t b \r\nhost-x: c",
    b"HOST: a\r\nTE: trailers\r\nte: gzip\r\nEmpty:\r\nConnection: empty, close",
    b"Host: a\r\nContent-Length: 003 \r\nA: \x01\xff\r\nB: Host: b",
    b"Host: a\r\nTransfer-Encoding: chunked\r\nUpgrade: tcp\r\nConnection: upgrade",
    b"Host: a\r\nAuthorization: Bearer ntlm\r\nauthorization:\tNegotiate a\r\nExpect: b",
    b"A : b\n c\0\r\nContent-Length: 2, 2\r\nLocation: /a\r\nX-Retry-Attempts: 9",
]
WORDS = [
    *(b"\r\n", b"\n", b"\r", b"\r\n ", b"\t", b" ", b":", b",", b"\0", b"\x0b", b"\r\nHost: b"),
    *(
        b"\r\nContent-Length: 3",
        b"\r\nTransfer-Encoding: chunked",
        b"\r\nConnection: a",
        b"\r\nTE:",
    ),
]
NAMES = frozenset({b"host", b"te", b"a", b"transfer-encoding"})
_BINDS = re.compile(rb"(?i)(ntlm|negotiate)\b")
KEPT = frozenset({b"content-length", b"accept"})


def check(data):
    request, response = requests.HeadParser(), responses.HeadParser(1 << 20)
    request.unparsed = b"PUT / HTTP/1.1\r\n%b\r\n\r\n" % data
    with contextlib.suppress(framing.Malformed):
        *_, host, _, lines, passing, noted, length = request.next_head(1 << 20)
        agreed = _agreed(HttpRequestParser, b"PUT / HTTP/1.1", lines)
        assert passing == heads.remove(lines, NEVER_FORWARDED)
        hosts = [value.rstrip() for name, value in agreed if name == b"host"]
        assert hosts == [heads.encode(host)]
        schemes = [value for name, value in agreed if name == b"authorization"]
        assert (b"authorization" in noted) == any(map(_BINDS.match, schemes))
        fields = dict(agreed)
        declared = int(fields.get(b"content-length", 0))
        assert length == (None if b"transfer-encoding" in fields else declared)
    with contextlib.suppress(framing.Malformed):
        found = response.next_head(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % data)
        fields = dict(_agreed(HttpResponseParser, b"HTTP/1.1 200 OK", found.lines))
        assert fields.keys() & responses.NOT_RELAYED <= {b"content-length"}
        assert found.length == (int(n) if (n := fields.get(b"content-length")) else None)


class Fields(list):
    def on_header(self, name, value):
        self.append((name, value))


def _agreed(parser, start, lines):
    """The fields, with their names in lower case."""
    lines, fields = framing.masked(lines), Fields()
    with contextlib.suppress(HttpParserUpgrade):
        parser(fields).feed_data(start + lines + b"\r\n\r\n")
    assert heads.to_fields(lines) == fields
    others = heads.without(fields, NAMES)
    assert heads.to_fields(heads.remove(lines, NAMES)) == others
    bare = [(name, value.rstrip(b" \t")) for name, value in fields]
    assert session._to_fields(lines) == heads.without(
        bare, {b"te", b"keep-alive", b"proxy-connection"}
    )
    lowered = [(name.lower(), value) for name, value in fields]
    passing, noted = heads.splitter(NAMES, *KEPT)(lines)
    assert passing == heads.remove(lines, NAMES)
    for name in NAMES | KEPT:
        values = [value for each, value in lowered if each == name]
        assert noted.get(name) == (b", ".join(values) if values else None)
        first = values[0].rstrip(b" \t").decode(errors="surrogateescape") if values else None
        assert heads.first_value(lines, name.decode()) == first
    return lowered
