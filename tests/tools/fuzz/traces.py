"""What tracing reads of a request, one a line: traceparent, the target and Host.

A parent that we accept, the SDK reads the same way; one of version 00 that it accepts, so do we.
What goes into a span is short and ASCII, and holds nothing of the query.
"""

import re

from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from retry_proxy.features.tracing import spans as attributes
from retry_proxy.features.tracing import spans as propagation
from retry_proxy.http.identity import LONGEST_PATH
from retry_proxy.http.messages import Request
from retry_proxy.net.url import parse_url

_IDS = b"4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7"
SEEDS = [
    b"00-%b-01\n/hooks/T0123456789abcdefghijk;id=1/caf\xc3\xa9\xff?a\napp:8000" % _IDS,
    b"cc-%b-03-later\n*\n[::1]" % _IDS,
    b"00-%b-00-more\nuser:password@app:443\na b" % _IDS,
    b"00-%b-%b-01\n/%b" % (b"0" * 32, b"1" * 16, b"\xff/" * 400),
]
WORDS = [b"00-", b"ff-", b"-01", b"0" * 16, b"A", b"\t", b"/", b";", b"#", b"[", b":99999"]

SECRET = "hunter2"
_URL = parse_url("http://app/v1")


def check(data):
    parent, target, host = [*re.sub(rb"[\0\r]", b"", data).split(b"\n"), b"", b""][:3]
    target = f"{target.decode(errors='surrogateescape')}?{SECRET}"
    request = Request("GET", target, [(b"traceparent", parent.strip(b" \t")), (b"host", host)])
    _parent(request)
    for about in (attributes.of_server(request), attributes.of_client(_URL, target)):
        for value in map(str, about.values()):
            assert re.fullmatch(r"[!-~]*", value)
            assert len(value) <= 12 * LONGEST_PATH + 100  # a character is up to 4 %XX
            assert SECRET not in value or SECRET.encode() in data


def _parent(request):
    header = request.header("traceparent")
    ours = propagation.parent_in(header.encode(errors="surrogateescape"))
    context = TraceContextTextMapPropagator().extract({"traceparent": header})
    theirs = get_current_span(context).get_span_context()
    if ours is not None or header.startswith("00-"):
        assert ours == (
            (theirs.trace_id, theirs.span_id, theirs.trace_flags) if theirs.is_valid else None
        )
    if ours is not None:
        assert propagation.parent_in(attributes.header(*ours).split()[1]) == ours
