"""What gRPC says in fields, one a line: a timeout, a pushback, a status and a message.

A time that is read survives being written, and a timeout never comes out shorter. Only a plain 0
is OK. A message that is written is printable ASCII, fits in trailers and decodes to its start.
"""

import re
from urllib.parse import unquote_to_bytes

from retry_proxy.http import grpc, heads
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import GrpcStatus
from tests.tools.fuzz.links import field_value

SEEDS = [
    b"30S\n250\n14\nbusy",
    b"99999999H\n2147483647\n0\n100% caf\xc3\xa9 \xff\r",
    b"1n\n-1\n00\n" + "\N{GRINNING FACE}".encode() * 510,
    b"1.5S\n2147483648\n17",
]
WORDS = [b"\n", b"99999999", b"H", b"M", b"S", b"m", b"u", b"n", b"%", b"-", b"\xd9\xa1"]

NANOSECONDS = {"n": 1, "u": 10**3, "m": 10**6, "S": 10**9, "M": 60 * 10**9, "H": 3600 * 10**9}


def check(data):
    timeout, pushback, status, message = [*data.split(b"\n", 3), b"", b"", b""][:4]
    _timeout(field_value(timeout))
    _pushback(pushback)
    _status(field_value(status))
    _message(message.decode(errors="surrogateescape"))


def _timeout(value):
    seconds = grpc.timeout(Request("POST", "/", [(b"grpc-timeout", value)]))
    given = _nanoseconds(value)
    assert (seconds is None) == (given is None)
    if seconds is not None:
        written = _nanoseconds(grpc.timeout_field(seconds)[1])
        assert given <= written <= given * 1.001 + NANOSECONDS["m"], written


def _nanoseconds(value):
    count, unit = value[:-1], value[-1:].decode("latin-1")
    is_valid = count.isdigit() and len(count) <= 8 and unit in NANOSECONDS
    return int(count) * NANOSECONDS[unit] if is_valid else None


def _pushback(value):
    seconds = grpc.pushback(value.decode(errors="surrogateescape"))
    is_valid = value.isdigit() and len(value) <= 10 and int(value) < 2**31
    assert int(grpc.pushback_field(seconds)[1]) == (int(value) if is_valid else -1)


def _status(value):
    fields = [(b"grpc-status", value)]
    status = grpc.final_status(Response(200, fields))
    assert status is grpc.final_status(Response(200, []), fields)
    assert status is GrpcStatus.UNKNOWN or value == b"%d" % status.number


def _message(text):
    words = dict(grpc.status_fields(GrpcStatus.INTERNAL, text)).get(b"grpc-message", b"")
    assert re.fullmatch(rb"[ -~]{0,7000}", words)
    assert words == words.strip(), "HTTP/2 forbids blanks around a value (RFC 9113, 8.2.1)"
    assert heads.encode(text.strip()).startswith(unquote_to_bytes(words))
    assert bool(words) == bool(text.strip())
