"""What says how long `last_good` may serve a response, one a line: its Cache-Control, Age, Expires
and Date, and the request's Cache-Control.

A response never becomes allowed by growing older, nor by a request's directives. One with no-cache
never is, and the Age that goes out is a number.
"""

from retry_proxy.features.fallback.last_good import CachedResponse
from retry_proxy.http.messages import Request, Response
from tests.tools.fuzz.links import field_value

NAMES = (b"Cache-Control", b"Age", b"Expires", b"Date")
SEEDS = [
    b'max-age=60, stale-if-error="30"\n5\n\n\nstale-if-error=1',
    b"must-revalidate\n\nWed, 15 Nov 2023 08:50:00 GMT\nWed, 15 Nov 2023 08:49:00 GMT",
    b"S-MAXAGE=1e3,max-age=1,max-age=999\n-1",
    b"max-age=60, No-Cache",
]
WORDS = [b"max-age=", b"s-maxage=", b"stale-if-error=", b"no-cache", b"9" * 15, b",", b'"', b"nan"]


def check(data):
    *values, asked = [*map(field_value, data.split(b"\n")), *[b""] * 4][:5]
    response = Response(200, list(zip(NAMES, values, strict=True)), b"", 0)
    kept = CachedResponse(response, None, 0.0, b"", 0)
    plain, asking = Request("GET", "/", []), Request("GET", "/", [(NAMES[0], asked)])
    allowed = [kept.is_allowed(asking, now) for now in (0, 1, 60, 10**9)]
    assert allowed == sorted(allowed, reverse=True)
    assert kept.is_allowed(plain, 0) or not allowed[0]
    if b"no-cache" in [each.strip(b" \t") for each in values[0].lower().split(b",")]:
        assert not any(allowed)
    assert kept.replay(1).header("age").isdecimal()
