"""Request targets: routes match the decoded path, and the raw one is forwarded."""

import re
from urllib.parse import unquote, unquote_to_bytes

from retry_proxy.http.heads import encode

_ABSOLUTE = re.compile(
    r"(?as)[A-Za-z][A-Za-z0-9+.-]*://(?:[\w.~%!$&'()*+,;=:-]*@)?"
    r"((?:[\w.~%!$&'()*+,;=-]+|\[[\w:.%-]+\])(?::[0-9]*)?)([/?#].*|)"
)
# Some servers take a backslash for a slash, or ignore a segment from its semicolon on.
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?(?:[/\\;]|\Z)")
_SLASHES = re.compile("//+")
# What stands for one byte of the decoded path.
_RAW_BYTE = re.compile(rb"(?:/|%2[Ff])+|%[0-9A-Fa-f]{2}|.", re.DOTALL)
DECODINGS = 3  # servers behind other proxies may decode more than once


def split_absolute(target: str) -> tuple[str, str] | None:
    """The host and the ordinary target within a whole URL, as clients with HTTP_PROXY send."""
    found = _ABSOLUTE.fullmatch(target)
    if found is None:
        return None
    return found[1], found[2] if found[2].startswith("/") else f"/{found[2]}"


def decoded_path(target: str) -> str:
    """As routes see it. Most servers take repeated slashes for one."""
    path = target.partition("?")[0]
    if "%" in path:
        path = unquote_to_bytes(encode(path)).decode(errors="surrogateescape")
    return _SLASHES.sub("/", path) if "//" in path else path


def has_dot_segment(path: str) -> bool:
    for _ in range(DECODINGS):
        if "." in path and _DOT_SEGMENT.search(path):
            return True
        if "%" not in path:
            break
        path = unquote(path)
    return False


def strip_prefix(target: str, prefix: str) -> str:
    """What follows `prefix` in a raw target whose decoded path starts with it."""
    if "%" not in target and target.startswith(prefix):
        return target[len(prefix) :]
    raw = encode(target)
    raw_bytes = _RAW_BYTE.finditer(raw)
    end = 0
    for _ in prefix.encode():
        end = next(raw_bytes).end()
    rest = raw[end:].decode(errors="surrogateescape")
    return f"/{rest[3:]}" if rest[:3].lower() == "%2f" else rest


def under(base: str, target: str) -> str:
    """The target to send, given an upstream's base path and what is left of the client's."""
    if target[:1] == "/":
        return base + target
    return target if target == "*" else (base or "/") + target
