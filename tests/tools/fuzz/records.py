"""Dedupe's stored records. What is accepted survives being stored again, and its response reads
back, to an independent parser, as one response with the body that it holds.
"""

import http.client
import io
from types import SimpleNamespace

from retry_proxy.features.dedupe.records import decode_record, encode_record

_START = b'0123456789abcdef0123456789abcdef{"lifetime_ms":1000,"fingerprint":"f",'
_START += b'"request_body":{"size":0,"whole":true,"digest":"d"}'
_RESPONSE = (
    b',"response":{"status":200,"phrase":"OK","headers":[%b],"length":%b,"size":2,'
    b'"trailers":[["Sum","1"]],"responder":"","reason":%b,"from_fallback":false}}\nok'
)
SEEDS = [
    *(stage + _START + b"}\n" for stage in (b"R", b"F", b"U", b"D", b"?")),
    b"D" + _START + _RESPONSE % (b'["Content-Length","2"]', b"2", b"null"),
    b"D" + _START + _RESPONSE % (b'["A","\\u00e9"]', b"null", b'"budget"'),
    b"D" + _START + _RESPONSE % (b'["Content-Length","1"]', b"2", b"null"),
    b"D" + _START + _RESPONSE % (b'["A","a\\r\\nB: b"]', b"null", b"[]"),
]
WORDS = [b"\\r\\n", b"\\ud800", b"1e999", b"-1", b"null", b"{}", b'["Transfer-Encoding","2"],']


def check(data):
    try:
        record = decode_record(data)
    except ValueError:
        return
    assert decode_record(encode_record(record)) == record
    if (kept := record.response) is None or not kept.body or len(data) > 2000:
        return
    lines = [b"HTTP/1.1 200 " + kept.phrase, *(b"%b: %b" % field for field in kept.headers)]
    assert b"\r\n".join(lines).count(b"\n") == len(kept.headers)
    wire = io.BytesIO(b"\r\n".join([*lines, b"", kept.body]))
    if len(lines) < 100:  # the parser's own limit
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: wire))
        response.begin()
        assert response.length in (None, len(kept.body))
        assert response.read() == kept.body
