"""A stream with a preamble. The first byte picks its type and its pieces. However it is split, the
reader passes over the same events, and stops at the first that a plain reading finds to be output.
"""

import re
from codecs import BOM_UTF8

from retry_proxy.http.content import response_reader
from retry_proxy.http.messages import Response

LIMIT = 400
TYPES = (b"text/event-stream", b"application/x-ndjson")
SEEDS = [
    b"\x00: hi\n\ndata: ping\r\n\r\nevent: a\rdata: ping\rdata: 1\r\rdata: out\n\n",
    b"\x06" + BOM_UTF8 + b"data:ping\n\ndata\n\ndata: ping",
    b'\x01ping\n\n \r\nping 2\r\n{"error": 1}\nping',
    b"\x08" + b"data: ping\n\n" * 40,
]
WORDS = [b"data:", b"data: ping\n\n", b"ping", b"\r\n", b"\r", b"\n\n", b": ", BOM_UTF8]


def check(data):
    first, body = data[0] if data else 0, data[1:]
    kind, step = TYPES[first % 2], 1 + first // 2
    seen = _read(body, kind, step)
    assert seen == _read(body, kind, len(body) + 1)
    if len(body) <= LIMIT and BOM_UTF8 not in body[1:]:
        events = [*_events(body, kind), None]
        skipped = next(n for n, each in enumerate(events) if not (each or b"").startswith(b"ping"))
        assert seen == (skipped, events[skipped])


def _read(body, kind, step):
    reader = response_reader(Response(200, [(b"Content-Type", kind)]), LIMIT)
    reader.is_preamble = lambda event: event.data.startswith(b"ping")
    for end in range(0, len(body) + step, step):
        reader.show(body[:end], is_whole=end >= len(body))
    assert reader.done
    assert reader.content or reader.problem
    return reader.preamble, reader.content and reader.content.data


def _events(body, kind):
    if kind != b"text/event-stream":
        return filter(None, map(bytes.strip, body.split(b"\n")))
    blocks = re.sub(rb"\r\n?", b"\n", body.removeprefix(BOM_UTF8)).split(b"\n\n")
    return filter(None, (b"\n".join(re.findall(rb"(?m)^data(?:: ?(.*))?$", b)) for b in blocks))
