"""The standard OTEL_ variables. No message repeats a value, which may hold a secret."""

import os
import re
import ssl
from collections.abc import Callable
from typing import Any, NoReturn
from urllib.parse import unquote, urlsplit

from retry_proxy.config.problems import ConfigError, Problem

MOST = 999_999_999
_METHODS = "CONNECT,DELETE,GET,HEAD,OPTIONS,PATCH,POST,PUT,QUERY,TRACE"
_SAMPLERS = ("always_on", "always_off", "traceidratio")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[ -~]*", re.ASCII)
_PAIRS = "expected NAME=VALUE pairs, percent-encoded, with commas"


class Variables:
    """What they ask for, with times in seconds. Raises ConfigError if that cannot be obeyed."""

    def __init__(self) -> None:
        self._problems: list[Problem] = []
        read, number, one_of = self._read, self._number, self._one_of
        for name in ("CONFIG_FILE", "EXPERIMENTAL_CONFIG_FILE"):
            read(name, "the proxy reads no such file; use the other OTEL_ variables", _refuse)
        one_of("TRACES_EXPORTER", "otlp", "none")
        one_of("EXPORTER_OTLP_PROTOCOL", "http/protobuf")
        one_of("PROPAGATORS", "tracecontext", "tracecontext,baggage", "baggage,tracecontext")
        sampler = one_of("TRACES_SAMPLER", *(f"parentbased_{s}" for s in _SAMPLERS), *_SAMPLERS)
        self.follows_parent, self.share = "parent" in sampler, float("off" not in sampler)
        if "ratio" in sampler:
            self.share = read("TRACES_SAMPLER_ARG", "expected a number from 0 to 1", _share, 1.0)
        methods = os.environ.get("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS") or _METHODS
        self.known_methods = frozenset(map(str.strip, methods.split(",")))
        self.resource: dict[str, str] = read("RESOURCE_ATTRIBUTES", _PAIRS, _pairs, {})
        self.resource |= read("SERVICE_NAME", "expected UTF-8", lambda it: {"service.name": it}, {})

        most, longest = number("ATTRIBUTE_COUNT_LIMIT", 128), number("ATTRIBUTE_VALUE_LENGTH_LIMIT")
        self.most_attributes = number("SPAN_ATTRIBUTE_COUNT_LIMIT", most)
        self.most_of_an_event = number("EVENT_ATTRIBUTE_COUNT_LIMIT", most)
        self.longest_value = number("SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", longest)
        self.most_events = number("SPAN_EVENT_COUNT_LIMIT", 128)
        self.queue_size = size = number("BSP_MAX_QUEUE_SIZE", 2048, least=1)
        self.batch_size = number("BSP_MAX_EXPORT_BATCH_SIZE", min(512, size), least=1, most=size)
        self.delay = number("BSP_SCHEDULE_DELAY", 5000, least=1) / 1000
        timeouts = number("EXPORTER_OTLP_TIMEOUT", 10_000), number("BSP_EXPORT_TIMEOUT", 30_000)
        self.timeout = min(each or MOST for each in timeouts) / 1000  # 0 is no limit

        url = read("EXPORTER_OTLP_ENDPOINT", "expected a URL such as http://collector:4318", _url)
        url_for_all = (url or "http://localhost:4318").rstrip("/") + "/v1/traces"
        self.url: str = url if os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") else url_for_all
        self.headers: dict[str, str] = read("EXPORTER_OTLP_HEADERS", _PAIRS, _headers, {})
        self.compression = one_of("EXPORTER_OTLP_COMPRESSION", "none", "gzip", "deflate")
        self.tls = self._tls()
        if self._problems:
            raise ConfigError(self._problems)

    def _tls(self) -> ssl.SSLContext:
        words, new = "expected a readable PEM file of certificates", ssl.create_default_context
        tls = self._read("EXPORTER_OTLP_CERTIFICATE", words, lambda it: new(cafile=it)) or new()
        key = self._read("EXPORTER_OTLP_CLIENT_KEY", "expected UTF-8", str)
        name, words = "EXPORTER_OTLP_CLIENT_CERTIFICATE", "expected PEM, with an unencrypted key"
        load = tls.load_cert_chain  # which returns None
        if self._read(name, words, lambda it: load(it, key, password=""), "absent") == "absent":
            self._read("EXPORTER_OTLP_CLIENT_KEY", f"this needs a valid OTEL_{name} too", _refuse)
        return tls

    def _read(self, name: str, words: str, parse: Callable[[str], Any], default: Any = None) -> Any:
        """An exporter's variable for traces beats that for all signals."""
        own = f"OTEL_{name}".replace("_OTLP_", "_OTLP_TRACES_")
        name = own if os.environ.get(own) else f"OTEL_{name}"
        try:
            return parse(text.encode().decode()) if (text := os.environ.get(name)) else default
        except (ValueError, OSError):
            self._problems.append(Problem(name, None, (), words))
            return default

    def _number(self, name: str, default: int = MOST, least: int = 0, most: int = MOST) -> int:
        words, allowed = f"expected a whole number from {least} to {most}", range(least, most + 1)
        return int(self._read(name, words, lambda it: allowed[allowed.index(int(it))], default))

    def _one_of(self, name: str, *choices: str) -> str:
        """The first is the default."""
        words, find = f"the proxy supports only {' or '.join(choices)}", choices.index
        return choices[
            int(self._read(name, words, lambda it: find("".join(it.lower().split())), 0))
        ]


def _refuse(_: str) -> NoReturn:
    raise ValueError


def _share(text: str) -> float:
    return float(text) if 0 <= float(text) <= 1 else _refuse(text)


def _url(text: str) -> str:
    url = urlsplit(text)
    is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    return text if is_valid else _refuse(text)


def _pairs(text: str) -> dict[str, str]:
    found = (each.split("=", 1) for each in text.split(",") if each.strip())
    return {unquote(name).strip(): unquote(value).strip() for name, value in found}


def _headers(text: str) -> dict[str, str]:
    lines = map("\n".join, _pairs(text).items())
    return _pairs(text) if all(map(_HEADER.fullmatch, lines)) else _refuse(text)
