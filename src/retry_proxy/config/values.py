"""The types of value that keys take: quantities, and parts of an HTTP message."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isfinite
from operator import attrgetter
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import unquote

from pydantic import AfterValidator, PlainValidator

from retry_proxy.config import units
from retry_proxy.config.document import BLANK
from retry_proxy.config.problems import closest, suggest
from retry_proxy.config.section import Many, ValueType, Words, one_of, text, verbatim, whole
from retry_proxy.http import heads
from retry_proxy.http.identity import masked_path
from retry_proxy.http.matching import Pattern, Wanted
from retry_proxy.http.outcome import Fault, GrpcStatus
from retry_proxy.http.paths import has_dot_segment
from retry_proxy.net.url import encode_path, parse_host
from retry_proxy.retry.expression import Expression
from retry_proxy.retry.policy import HedgeSettings

T = TypeVar("T")

HIDDEN = "***"  # shown in place of what may be a secret
UNMATCHED = "_unmatched"
LARGEST_PEEK = 1024 * 1024
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")  # that an editor offers

TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_HOST = re.compile(r"(\*|(\*\.)?[a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_PLACEHOLDER = re.compile(r"\{[^/]*\}|<[^/]*>|/:[A-Za-z_]")
_LITERAL = re.compile(r"true|false|-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_PROXYS_OWN = heads.FRAMING | {b"connection", b"upgrade", b"expect"}
_GRPC_FAULTS = tuple(str(status) for status in GrpcStatus if status is not GrpcStatus.OK)


def parse_method(value: str) -> str:
    """Any token is a method, but for one that is clearly a slip of the hand."""
    method = value.upper()
    if not TOKEN.fullmatch(value) or "*" in value or "|" in value or method in ("ALL", "ANY"):
        raise ValueError("this is not an HTTP method; name each one, as in [GET, POST]")
    if method == "CONNECT":
        raise ValueError("the proxy refuses CONNECT; leave it out")
    if method not in METHODS:
        reordered = (each for each in METHODS if sorted(each) == sorted(method))
        if meant := next(reordered, None) or closest(method, METHODS, 0.8):
            raise ValueError(f"this is not a known method; did you mean {meant}?")
    return method


def _header_name(value: str) -> str:
    if not TOKEN.fullmatch(value):
        raise ValueError("this is not a header name; use letters, digits and hyphens")
    return value


def _editable_header(value: str) -> str:
    if _header_name(value).lower().encode() in _PROXYS_OWN:
        raise ValueError("the proxy manages this header itself; leave it out")
    return value


def _header_value(value: str) -> str:
    if _CONTROL.search(value):
        raise ValueError("a header's value may not hold a line break or other control character")
    return value


def _distinct_headers(headers: dict[str, T]) -> dict[str, T]:
    if len({name.lower() for name in headers}) < len(headers):
        raise ValueError("a header is repeated in another letter case; remove one")
    return headers


def _host(value: str) -> str:
    if not _HOST.fullmatch(value.lower()):
        raise ValueError("expected a host, such as api.example.com, *.example.com or app:8080")
    return value.lower().removesuffix(".")  # as a request's is


def _server_name(value: str) -> str:
    try:
        return parse_host(value.lower())
    except ValueError:
        raise ValueError("expected a host name, such as api.example.com") from None


def _path(value: str) -> str:
    if not value.startswith("/"):
        raise ValueError("a path starts with /; add one")
    if "*" in value or "?" in value:
        raise ValueError("a path takes no wildcard or query; use prefix or regex (%2A is a *)")
    if "\N{REPLACEMENT CHARACTER}" in unquote(value.encode(errors="surrogateescape")):
        raise ValueError("this path is not UTF-8 once decoded; match it with regex")
    if _PLACEHOLDER.search(value):
        raise ValueError(
            "a segment such as {id} or :id is no placeholder; use regex with [^/]+ in its place, "
            "or a prefix that ends before it (for that very text, write %7B, %3C or %3A)"
        )
    if has_dot_segment(value):
        raise ValueError("a request with . or .. in its path gets 400; write the path without")
    return re.sub("(?:/|%2[Ff]){2,}", "/", value)  # as a request's is matched


def _probe_path(value: str) -> str:
    if not value.startswith("/"):
        raise ValueError("a path starts with /; add one")
    return encode_path(value)


def masked_target(target: str) -> str:
    return masked_path(target) + (f"?{HIDDEN}" if target.partition("?")[2] else "")


def _show_regex(regex: Pattern) -> str:
    """Its words are masked as a path's segments are."""
    return re.sub(r"(?a)[\w-]+", lambda word: masked_path(f"/{word[0]}")[1:], regex.pattern)


def _regex(value: Any) -> Pattern:
    if "\b" in (pattern := verbatim(value)):
        raise ValueError("in double quotes, \\b is a control character; use single quotes")
    return Pattern(pattern)


def _wanted(read: Callable[[Any], str], value: Any) -> Wanted:
    if not isinstance(value, dict):
        return _header_value(read(value))
    if value.keys() != {"regex"}:
        raise ValueError('expected a value, "*", or {regex: ...}')
    return _regex(value["regex"])


def _show_header_value(value: Wanted) -> str:
    if isinstance(value, str):
        return value if value in ("", "*") else HIDDEN
    return f"{{regex: {HIDDEN}}}"


def _some_text(value: Any) -> str:
    if not (found := verbatim(value)):
        raise ValueError("this is empty; give some text, or remove it")
    return found


def _peek(value: str) -> int:
    if not 0 < (size := units.size(value)) <= LARGEST_PEEK:
        raise ValueError(f"expected a size above zero, up to {units.spell_size(LARGEST_PEEK)}")
    return size


def _byte_rate(value: str) -> float:
    size, slash, period = value.partition("/")
    if not slash or not (count := units.size(size.strip())):
        raise ValueError("expected a size above zero for each unit of time, such as 1KiB/s")
    return count * units.positive_rate(f"1/{period.strip()}")


def _part_of_all(value: str) -> float:
    if not (share := units.share(value)):
        raise ValueError("expected a share above 0, such as 50%")
    return share


def _jitter(value: str) -> float:
    return 0.0 if value.lower() in units.NO else units.share(value)


def _hedge_after(value: str) -> HedgeSettings:
    share = units.percentile(value)
    return HedgeSettings(None if share else units.positive_duration(value), share)


def _show_hedge_after(hedge: HedgeSettings) -> str:
    if hedge.percentile is None:
        return units.spell_duration(hedge.after or 0)
    return f"p{hedge.percentile * 100:g}"


def parse_grpc_status(value: str) -> GrpcStatus:
    """By name or by number."""
    word = value.lower().replace("-", "_")
    if word in ("ok", "0"):
        raise ValueError("ok is a success, and no fault; leave it out")
    for status in GrpcStatus:
        if word in (status, str(status.number)):
            return status
    raise ValueError(f"this is not a gRPC status; {suggest(word, _GRPC_FAULTS)}")


def _typed(value: Any) -> object:
    """A value with JSON's types. What is quoted, or comes from a variable, stays text."""
    if value is BLANK:
        return None
    if isinstance(value, dict):
        return {name: _typed(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if type(value) is not str or not _LITERAL.fullmatch(value):
        return value
    if not isfinite(literal := json.loads(value)):
        raise ValueError("this number is too large for JSON; quote it if it is text")
    return literal


JsonValue = Annotated[object, PlainValidator(_typed), ValueType("any value", show=lambda _: HIDDEN)]

_flag = ValueType("true or false", units.boolean, lambda flag: str(flag).lower(), ("on", "off"))
Flag = Annotated[bool, _flag]
FlagOrAuto = Annotated[bool | Literal["auto"], _flag.or_word("auto")]

_timeout = ValueType("duration above 0", units.positive_duration, units.spell_duration)
Duration = Annotated[float, ValueType("duration", units.duration, units.spell_duration)]
Timeout = Annotated[float, _timeout]
TIMEOUT_OR_OFF = _timeout.or_word("off")
TimeoutOrOff = Annotated[float | None, TIMEOUT_OR_OFF]
TimeoutOrAuto = Annotated[float | Literal["auto"] | None, TIMEOUT_OR_OFF.or_word("auto")]
HedgeAfter = Annotated[
    HedgeSettings, ValueType("duration or percentile", _hedge_after, _show_hedge_after)
]

Size = Annotated[int, ValueType("size", units.size, units.spell_size)]
Peek = Annotated[int, ValueType("size up to 1MiB", _peek, units.spell_size)]
_speed = ValueType("size a second", _byte_rate, lambda rate: f"{units.spell_size(round(rate))}/s")
ByteRateOrOff = Annotated[float | None, _speed.or_word("off")]

_share = ValueType("share", partial(units.share, most=100.0), lambda share: f"{share * 100:g}%")
RatioOrAuto = Annotated[float | Literal["auto"], _share.or_word("auto")]
_part = replace(_share, name="share above 0", parse=_part_of_all)
Share = Annotated[float, _part]
ShareOrOff = Annotated[float | None, _part.or_word("off")]
Jitter = Annotated[float, replace(_share.or_word("off"), parse=_jitter)]
_factor = partial(units.number, least=1, most=100)
Factor = Annotated[float, ValueType("number from 1 to 100", _factor, "{:g}".format)]

_rate = ValueType("rate", units.positive_rate, "{:g}/s".format)
Rate = Annotated[float, replace(_rate, parse=units.rate)]
RateOrOff = Annotated[float | None, _rate.or_word("off")]

_count = whole(1, 1_000_000)
Count = Annotated[int, _count]
COUNT_OR_OFF = _count.or_word("off")
CountOrOff = Annotated[int | None, COUNT_OR_OFF]
Attempts = Annotated[int, whole(1, 100)]
Weight = Annotated[int, whole(0, 1000)]
Failures = Annotated[int, whole(1, 1000)]

Status = Annotated[int, whole(200, 599)]
Statuses = Words[Annotated[range, ValueType("status", units.statuses, units.spell_statuses)]]
Errors = Words[Annotated[Fault, one_of(*Fault, name="error")]]
_grpc_status = ValueType("gRPC status", parse_grpc_status, words=_GRPC_FAULTS)
GrpcStatuses = Words[Annotated[GrpcStatus, _grpc_status]]

Methods = Words[Annotated[str, ValueType("method", parse_method, words=METHODS)]]
Hosts = Words[Annotated[str, ValueType("host", _host)]]
ServerName = Annotated[str, ValueType("name", _server_name)]
UrlPath = Annotated[str, ValueType("path", _path, masked_path)]
ProbePath = Annotated[str, ValueType("path and query", _probe_path, masked_target)]
Regex = Annotated[Pattern, PlainValidator(_regex), ValueType("regex", show=_show_regex)]

HeaderName = Annotated[str, ValueType("header name", _header_name)]
EditableHeader = Annotated[str, ValueType("header name", _editable_header)]
HeaderValue = Annotated[str, ValueType("text", _header_value, _show_header_value)]
_test = ValueType("text or regex", show=_show_header_value)
_HeaderTest = Annotated[Wanted, PlainValidator(partial(_wanted, text)), _test]
HeaderTests = Annotated[dict[HeaderName, _HeaderTest], AfterValidator(_distinct_headers)]
_Text = Annotated[str, PlainValidator(_some_text), ValueType("text")]
QueryTests = dict[_Text, Annotated[Wanted, PlainValidator(partial(_wanted, verbatim)), _test]]
Texts = Many[_Text]
JmesPath = Annotated[Expression, ValueType("JMESPath", Expression, attrgetter("text"))]
Headers = Annotated[dict[EditableHeader, HeaderValue], AfterValidator(_distinct_headers)]
Body = Annotated[str, ValueType("text", show=lambda body: HIDDEN if body else "")]
