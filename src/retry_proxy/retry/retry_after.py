"""How long a response asks us to wait."""

import re
from typing import Literal, NamedTuple

from retry_proxy.http.content import Content
from retry_proxy.http.heads import HeaderLookup, http_date, number
from retry_proxy.retry.expression import Expression

Format = Literal["unix", "seconds"]

_UNIX_TIME = 1e9  # September 2001. Nobody means a wait of 31 years.
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,30})?)(ms|s|m|h)")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern}){{1,4}}")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"?')


class WaitHeader(NamedTuple):
    """A rule's own header that says how long to wait."""

    name: str
    format: Format


class WaitJson(NamedTuple):
    """The value in a response's body that says how long to wait."""

    path: Expression
    format: Format

    def wait(self, content: Content, header: HeaderLookup, unix_now: float) -> float | None:
        found = self.path.search(content)
        if isinstance(found, str) and _DURATION.fullmatch(found):  # as Go and protobuf write one
            return sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(found))
        if isinstance(found, str):
            found = number(found)
        if type(found) not in (int, float) or not 0 <= found < 1e15:
            return None
        return float(found - _upstream_time(header, unix_now) if self.format == "unix" else found)


def least_wait(
    header: HeaderLookup, extra: WaitHeader | None, unix_now: float, in_body: float | None = None
) -> float | None:
    """The seconds that a response asks us to wait, or None if it makes no usable request."""
    longest = max(_retry_after(header, unix_now) or 0, in_body or 0)
    if extra is not None and (value := number(header(extra.name))) is not None:
        wait = value - _upstream_time(header, unix_now) if extra.format == "unix" else value
        longest = max(longest, wait)
    return longest if longest > 0 else None


def _retry_after(header: HeaderLookup, unix_now: float) -> float | None:
    # Servers that send both round Retry-After up to whole seconds; the other is the exact one.
    if (milliseconds := number(header("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if (text := header("retry-after")) is not None:
        if (value := number(text)) is None:
            moment = http_date(text)
        elif value < _UNIX_TIME:
            return value
        else:
            moment = value if value < _UNIX_TIME * 1000 else value / 1000
        if moment is not None:
            return moment - _upstream_time(header, unix_now)
    for name in ("x-ms-retry-after-ms", "x-amz-retry-after"):
        if (milliseconds := number(header(name))) is not None:
            return milliseconds / 1000
    limits = header("ratelimit")
    return None if limits is None else _until_reset(limits)


def _upstream_time(header: HeaderLookup, unix_now: float) -> float:
    """A moment is by the upstream's clock. Ours is finer than `Date`, so it counts if it agrees."""
    if (text := header("date")) is None or (sent := http_date(text)) is None:
        return unix_now
    sent += number(header("age")) or 0
    return unix_now if sent <= unix_now < sent + 1 else sent


def _until_reset(limits: str) -> float | None:
    """The longest `t` of the quotas that have nothing remaining, as in `"day";r=0;t=5`."""
    waits = []
    for quota in _QUOTED.sub("", limits).split(","):
        given = dict(each.strip().partition("=")[::2] for each in quota.split(";")[1:])
        if number(given.get("r")) == 0 and (wait := number(given.get("t"))) is not None:
            waits.append(wait)
    return max(waits, default=None)
