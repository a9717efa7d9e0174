"""Retry-After and its kin, one header a line. A wait is absent or positive and finite; it never
grows as time passes; junk in one header does not hide another; a date survives being rewritten.
"""

import math
import re
from email.utils import formatdate
from types import SimpleNamespace

from retry_proxy.http import heads
from retry_proxy.http.forwarding import hops_left
from retry_proxy.http.messages import Request
from retry_proxy.retry import retry_after
from retry_proxy.retry.classifier import Classifier
from tests.support import compiled
from tests.tools.fuzz.links import field_value

NAMES = ("retry-after", "retry-after-ms", "x-reset", "x-retry-attempt", "amz-sdk-request")
NAMES += ("ratelimit", "date", "age", "x-request-timeout-ms", "max-forwards")
NOW = 1_700_000_000.0
YEAR_9999 = 253_370_764_800

SEEDS = [
    b"120",
    b"1\n250.5\n1700000060\n2\nattempt=3; max=5",
    b"Wed, 15 Nov 2023 08:49:37 GMT\nnan",
    b"Wednesday, 15-Nov-23 08:49:37 +0130\n\n.5",
    b"Wed Nov 15 08:49:37 2023\n-1\n1e9\n1",
    b'\n\n\n\n\n"a;r=0\\"";r=0;t=5, b;r=1;t=9\nTue, 14 Nov 2023 22:13:20 GMT\n3\n250\n7',
]
WORDS = [b"GMT", b"EST", b"-0000", b"+9999", b"Feb", b"99999999999", b"attempt=", b"inf", b"23:59"]

_CLASSIFIER = Classifier(compiled.policy(), adds_condition=False, passes=lambda _: True)


def check(data):
    headers = dict(zip(NAMES, data.decode(errors="surrogateescape").split("\n"), strict=False))
    for form in ("unix", "seconds"):
        extra = retry_after.WaitHeader("x-reset", form)
        wait = retry_after.least_wait(headers.get, extra, NOW)
        assert wait is None or 0 < wait < math.inf
        assert (retry_after.least_wait(headers.get, extra, NOW + 60) or 0) <= (wait or 0)
        assert (retry_after.least_wait(headers.get, None, NOW) or 0) <= (wait or 0)

    for text in headers.values():
        if (number := heads.number(text)) is not None:
            assert set(text) <= set("0123456789.")
            assert number == float(text)
        moment = heads.http_date(text)
        if moment is not None and 0 <= moment < YEAR_9999:
            assert heads.http_date(formatdate(moment, usegmt=True)) == moment

    fields = [(name.encode(), field_value(heads.encode(text))) for name, text in headers.items()]
    request = Request("TRACE", "/", fields)
    assert _CLASSIFIER.client_timeout(request) > 0
    assert (hops := hops_left(request)) is None or hops == int(request.header("max-forwards")) >= 0

    for name in ("ratelimit", "date", "age"):  # each of these has a say in the wait
        headers.pop(name, None)
    alone = retry_after.least_wait({"retry-after": headers["retry-after"]}.get, None, NOW)
    if heads.number(headers.get("retry-after-ms")) is None:
        assert retry_after.least_wait(headers.get, None, NOW) == alone
    if re.fullmatch("[1-9][0-9]{0,8}", headers["retry-after"]):
        assert alone == int(headers["retry-after"])

    counts = headers.get("x-retry-attempt", "") + headers.get("amz-sdk-request", "")
    assert not _CLASSIFIER.is_nested(SimpleNamespace(header=headers.get)) or re.search(
        "[1-9]", counts
    )
