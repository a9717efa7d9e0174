"""Heads that follow each other on a connection, read by our parser and by a plain pattern.

The parser leaves the request line to llhttp, and remembers the version and Host of the head before.
Neither may show: a head gives what it would on a new connection, and what the pattern reads in it.
"""

import re

from retry_proxy.downstream.parser import HeadParser
from retry_proxy.http.framing import END_OF_HEAD, TOKEN, Malformed
from retry_proxy.http.heads import encode

_ODD_BYTES = [b"%c" % each for each in (*range(0x21), 0x7F, 0xFF)]
_WITH_A_GAP = (
    *(b"%bGET / HTTP/1.1\r\nHost: a", b"GET%b/ HTTP/1.1\r\nHost: a", b"GET /%bHTTP/1.1\r\nHost: a"),
    *(b"GET /a%bb HTTP/1.1\r\nHost: a", b"GET /?%bb HTTP/1.1\r\nHost: a"),
    *(b"GET %b/ HTTP/1.1\r\nHost: a", b"GET / %bHTTP/1.1\r\nHost: a", b"GET / HTTP/1.0%b"),
    b"GET / HTTP/1.1\r\nHost: a%bb",
)
_FIRST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
SEEDS = [
    *(_FIRST + each % odd for each in _WITH_A_GAP for odd in _ODD_BYTES),
    _FIRST + b"PUT /b HTTP/1.1\r\nHost: ab\r\n\r\nGET / HTTP/1.0\r\nHost: ab",
    _FIRST + b"GET / HTTP/1.1\r\nHost: a\r\nHost: b",
    b"GET / HTTP/1.1\r\nA: b\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: b\r\n\r\nGET / HTTP/1.1",
    b"GET / HTTP/1.0\r\n\r\nGET / HTTP/1.00\r\n\r\n",
    b"GET /\r\nHTTP/1.0",
    b"LIST  http://b/caf\xc3\xa9  HTTP/1.1\r\nhost:a\r\n\r\nGET / RTSP/1.0",
]
WORDS = [b" ", b"\t", b"\r", b"\n", b"\r\n", END_OF_HEAD, b"\r\nHost: b", b"HTTP/1.0", b"HTTP/2.0"]

_PLAIN = re.compile(rb"[\r\n]*(%b) +([!-~\x80-\xff]+) +HTTP/1\.([01])(?:\r\n|\Z)" % TOKEN)


def check(data):
    parser = HeadParser()
    for text in data.split(END_OF_HEAD):
        head = _read(parser, text)
        assert head == _read(HeadParser(), text)
        if head is None:
            return
        method, target, is_url, _, is_http10, *_ = head
        assert (plain := _PLAIN.match(text))
        assert (method.encode(), is_http10) == (plain[1], plain[3] == b"0")
        assert is_url or encode(target) == plain[2]


def _read(parser, text):
    parser.unparsed = text + END_OF_HEAD
    try:
        return parser.next_head(1 << 20)
    except Malformed:
        return None
