"""What we do of RFC 9113 without the library: the preface, error codes and GOAWAY."""

import struct
from functools import cache
from importlib.util import find_spec

PREFACE_LINE = b"PRI * HTTP/2.0\r\n"
INSTALL = "in the project's folder, run: pip install '.[http2]'"

# Error codes: section 7.
NO_ERROR = 0
PROTOCOL_ERROR = 1
INTERNAL_ERROR = 2
REFUSED_STREAM = 7
CANCEL = 8
ENHANCE_YOUR_CALM = 11
HTTP_1_1_REQUIRED = 13

_GOAWAY = 7  # the frame's type
_EMPTY_SETTINGS = b"\0\0\0\4\0\0\0\0\0"


@cache
def is_installed() -> bool:
    return find_spec("ngh2") is not None


def goaway(last_stream: int, code: int, words: bytes = b"") -> bytes:
    fixed = struct.pack(">BBIII", _GOAWAY, 0, 0, last_stream, code)
    return (8 + len(words)).to_bytes(3) + fixed + words


def refusal(words: bytes) -> bytes:
    """All that a server says if it will process nothing. Its first frame must be SETTINGS."""
    return _EMPTY_SETTINGS + goaway(0, HTTP_1_1_REQUIRED, words)
