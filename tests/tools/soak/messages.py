"""What clients and upstreams send. Each response is stamped with the request that drew it, and its
body follows from that stamp, so a client can tell a corrupt response from somebody else's.
"""

import random
import struct
from typing import NamedTuple
from zlib import crc32

MIB = 1 << 20
_STARTS = 1_000_003
_NOISE = random.Random(0).randbytes(2 * MIB + _STARTS)

# What an upstream can say: its status, and its status in gRPC.
STATUSES = {
    "ok": (200, b"0"),
    "switched": (101, None),
    "busy": (503, b"14"),
    "limited": (429, b"8"),
    "throttled": (200, None),  # only the body says so
    "failed": (500, b"13"),  # in gRPC, after a message
}


class Stamp(NamedTuple):
    caller: str
    target: str
    request: str
    attempt: str
    word: str

    def encode(self):
        return " ".join(self).encode()

    @classmethod
    def decode(cls, value):
        """None if this is no stamp."""
        parts = value.decode("latin-1").split(" ")
        return cls(*parts) if len(parts) == len(cls._fields) and parts[-1] in STATUSES else None


def request_body(job):
    route, number = job.route, job.number
    if route.method in ("GET", "HEAD"):
        return b""
    if route.name == "upload" and number % 5 == 0:  # the proxy keeps its copy of this on disk
        return _content(number, MIB + number * 7919 % MIB)
    data = _noise(b"%d" % number)
    if route.name == "graphql":
        operation = b"query" if job.repeatable else b"mutation"
        return b'{"query": "%b {a}", "variables": {"b": "%b"}}' % (operation, _text(data))
    return _framed(data) if route.is_grpc else data


def response_body(route, stamp):
    if route.method == "HEAD":
        return b""
    if route.name == "download":  # half of it is more than the proxy holds back
        return _content(crc32(stamp.encode()), 200_000)
    data = _noise(stamp.encode())
    if route.name == "graphql":
        errors = b'[{"code": "THROTTLED"}]' if stamp.word == "throttled" else b"[]"
        return b'{"data": "%b", "errors": %b}' % (_text(data), errors)
    if route.streams:  # even the preamble is the attempt's own
        last = b"throttled" if stamp.word == "throttled" else b"output"
        events = (b"start", stamp.encode()), (last, _text(data))
        return b": wait\n\n" + b"".join(b'data: {"type":"%b","a":"%b"}\n\n' % e for e in events)
    if route.is_grpc:
        return _framed(data) if stamp.word in ("ok", "failed") else b""
    return data


def _noise(name):
    """One in a hundred is of up to 200 KB: past HTTP/2's window, and what the proxy holds back."""
    number = crc32(name)
    return _content(number, 16 + number // 100 % (200_000 if number % 100 == 0 else 2000))


def _content(number, size):
    """Bytes that belong to one number, so that a swap or a shift shows as well as a flip."""
    start = number * 7919 % _STARTS
    return _NOISE[start : start + size]


def _text(data):
    return data[:4000].hex().encode()


def _framed(message):
    return struct.pack(">BI", 0, len(message)) + message
