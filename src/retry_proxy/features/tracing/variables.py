"""The standard OTEL_ variables. No message repeats a value, which may hold a secret."""

import os
import re
import ssl
from collections.abc import Callable, Iterator
from urllib.parse import unquote, urlsplit

from retry_proxy.config.problems import Problem


def variable(name: str) -> str:
    return os.environ.get(_in_force(name), "")


def _in_force(name: str) -> str:
    """An exporter's variable for traces beats that for all signals."""
    own = f"OTEL_{name}".replace("_OTLP_", "_OTLP_TRACES_")
    return own if os.environ.get(own) else f"OTEL_{name}"


def number(name: str, default: int) -> int:
    return int(variable(name) or default)


def limit(of: str, name: str, default: int = 128) -> int:
    """That for spans or for events beats the general one."""
    return number(f"{of}_{name}_LIMIT", number(f"{name}_LIMIT", default))


def pairs(name: str) -> dict[str, str]:
    found = (each.split("=", 1) for each in variable(name).split(",") if each.strip())
    return {unquote(key).strip(): unquote(value).strip() for key, value in found}


def endpoint() -> str:
    if own := os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        return own
    return (variable("EXPORTER_OTLP_ENDPOINT") or "http://localhost:4318").rstrip(
        "/"
    ) + "/v1/traces"


def export_timeout() -> float:
    """In seconds. The variables are in milliseconds, and 0 is no limit."""
    given = number("EXPORTER_OTLP_TIMEOUT", 10_000), number("BSP_EXPORT_TIMEOUT", 30_000)
    return min(each or 999_999_999 for each in given) / 1000


def tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=variable("EXPORTER_OTLP_CERTIFICATE") or None)
    if own := variable("EXPORTER_OTLP_CLIENT_CERTIFICATE"):
        context.load_cert_chain(own, variable("EXPORTER_OTLP_CLIENT_KEY") or None, password="")
    return context


def problems() -> Iterator[Problem]:
    """The variables that cannot be obeyed."""
    for name, (check, words) in _RULES.items():
        try:
            value = variable(name)
            is_valid = not value or (
                re.fullmatch(check, value, re.I) if isinstance(check, str) else check(value)
            )
        except (ValueError, OSError):
            is_valid = False
        if not is_valid:
            yield Problem(_in_force(name), None, (), words)


def _is_url(text: str) -> bool:
    url = urlsplit(text)
    return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0


def _are_headers(_: str) -> bool:
    lines = [f"{name}\n{value}" for name, value in pairs("EXPORTER_OTLP_HEADERS").items()]
    return all(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+\n[ -~]*", line, re.A) for line in lines)


_ONLY, _PAIRS = "the proxy supports only", "expected NAME=VALUE pairs, percent-encoded, with commas"
_NO_FILE = "", "the proxy reads no OpenTelemetry file; use the other OTEL_ variables"
_NUMBER = "[0-9]{1,9}", "expected a whole number up to 999999999"
_SIZE = "0*[1-9][0-9]{0,8}", "expected a whole number from 1 to 999999999"
# For each variable, a pattern or a test of its value, and what to say if that fails.
_RULES: dict[str, tuple[str | Callable[[str], object], str]] = {
    "CONFIG_FILE": _NO_FILE,
    "EXPERIMENTAL_CONFIG_FILE": _NO_FILE,
    "TRACES_EXPORTER": ("otlp", f"{_ONLY} otlp, none"),
    "PROPAGATORS": (  # baggage passes like any other header
        lambda text: set(re.findall(r"[^,\s]+", text.lower())) - {"baggage"} == {"tracecontext"},
        f"{_ONLY} tracecontext, with or without baggage",
    ),
    "TRACES_SAMPLER": (
        "(parentbased_)?(always_on|always_off|traceidratio)",
        f"{_ONLY} always_on, always_off and traceidratio, each also after parentbased_",
    ),
    "TRACES_SAMPLER_ARG": (
        lambda text: "ratio" not in variable("TRACES_SAMPLER").lower() or 0 <= float(text) <= 1,
        "expected a number from 0 to 1, such as 0.01",
    ),
    "SERVICE_NAME": (str.encode, "expected text in UTF-8"),
    "RESOURCE_ATTRIBUTES": (lambda text: text.encode() and [pairs("RESOURCE_ATTRIBUTES")], _PAIRS),
    **{f"{of}ATTRIBUTE_COUNT_LIMIT": _NUMBER for of in ("", "SPAN_", "EVENT_")},
    **{f"{of}ATTRIBUTE_VALUE_LENGTH_LIMIT": _NUMBER for of in ("", "SPAN_")},
    "SPAN_EVENT_COUNT_LIMIT": _NUMBER,
    "BSP_SCHEDULE_DELAY": _SIZE,
    "BSP_EXPORT_TIMEOUT": _NUMBER,
    "BSP_MAX_QUEUE_SIZE": _SIZE,
    "BSP_MAX_EXPORT_BATCH_SIZE": (
        lambda text: 0 < int(text) <= number("BSP_MAX_QUEUE_SIZE", 2048),
        "expected a whole number from 1 to the size of the queue",
    ),
    "EXPORTER_OTLP_PROTOCOL": ("http/protobuf", f"{_ONLY} http/protobuf"),
    "EXPORTER_OTLP_ENDPOINT": (_is_url, "expected a URL such as http://collector:4318"),
    "EXPORTER_OTLP_HEADERS": (_are_headers, _PAIRS),
    "EXPORTER_OTLP_COMPRESSION": ("none|gzip|deflate", f"{_ONLY} none, gzip, deflate"),
    "EXPORTER_OTLP_TIMEOUT": _NUMBER,
    "EXPORTER_OTLP_CERTIFICATE": (
        lambda path: ssl.create_default_context(cafile=path),
        "expected a readable PEM file of certificates",
    ),
    "EXPORTER_OTLP_CLIENT_CERTIFICATE": (
        lambda _: tls_context(),
        "expected a readable PEM certificate, and its unencrypted key",
    ),
    "EXPORTER_OTLP_CLIENT_KEY": (
        lambda _: variable("EXPORTER_OTLP_CLIENT_CERTIFICATE"),
        "this needs OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE too",
    ),
}
