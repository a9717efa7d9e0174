"""The way to the collector: the standard OTEL_ variables, and a bounded queue of spans to post.

Spans are built as OTLP's own messages. The OpenTelemetry SDK takes several times the CPU of a whole
request to make two, and to convert them into the same messages.
"""

import asyncio
import contextlib
import os
import re
import ssl
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import count, islice, starmap
from typing import Any, NoReturn
from urllib.parse import unquote, urlsplit

from aiohttp import ClientError, ClientSession, ClientTimeout
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from retry_proxy import __version__
from retry_proxy.config.problems import ConfigError, Problem
from retry_proxy.net.timer import is_set_within
from retry_proxy.retry.retry_after import least_wait
from retry_proxy.telemetry.log import Log

MOST = 999_999_999
LAST_EXPORT = 0.5  # the seconds that shutdown waits for the spans that are still queued
QUIET_FOR = 60.0  # seconds, before the same complaint is logged again
TRANSIENT = (429, 502, 503, 504)  # as OTLP lists them

_METHODS = "CONNECT,DELETE,GET,HEAD,OPTIONS,PATCH,POST,PUT,QUERY,TRACE"
_SAMPLERS = ("always_on", "always_off", "traceidratio")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[ -~]*", re.ASCII)
_PAIRS = "expected NAME=VALUE pairs, percent-encoded, with commas"


class Variables:
    """What they ask for, with times in seconds. Raises ConfigError, which repeats no value."""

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
        position: int = self._read(name, words, lambda it: find("".join(it.lower().split())), 0)
        return choices[position]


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


class Exporter:
    """Completes spans, within the limits that the variables set, and sends them in batches."""

    def __init__(self, asked: Variables, log: Log) -> None:
        self.asked, self._log = asked, log
        self._quiet_until: dict[str, float] = {}  # by complaint

        self._encoded = lru_cache(512)(self._encode)  # most attributes repeat from span to span
        self._queue: deque[Span] = deque(maxlen=asked.queue_size)
        self._is_due = asyncio.Event()
        self._is_closing = False
        self._task = asyncio.create_task(self._run())

    def add_event(self, span: Span, name: str, at: int, about: Mapping[str, str | float]) -> None:
        if len(span.events) < self.asked.most_events:
            attributes = starmap(_attribute, islice(about.items(), self.asked.most_of_an_event))
            span.events.add(name=name, time_unix_nano=at, attributes=attributes)

    def end(self, span: Span, about: Mapping[str, str | int]) -> None:
        span.end_time_unix_nano = time.time_ns()
        attributes = starmap(self._encoded, islice(about.items(), self.asked.most_attributes))
        span.MergeFromString(b"".join(attributes))
        if len(self._queue) == self._queue.maxlen:
            self._complain("the queue is full, so the oldest spans are dropped")
        self._queue.append(span)
        if len(self._queue) == self.asked.batch_size:
            self._is_due.set()

    async def close(self) -> None:
        self._is_closing = True
        self._is_due.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._task, LAST_EXPORT)

    def _encode(self, key: str, value: str | int) -> bytes:
        """As a span with nothing else in it, which can be merged into another."""
        value = value[: self.asked.longest_value] if isinstance(value, str) else value
        return Span(attributes=[_attribute(key, value)]).SerializeToString()

    async def _run(self) -> None:
        about = {"service.name": "retry-proxy", "service.version": __version__}
        about |= {"service.instance.id": str(uuid.uuid4())} | self.asked.resource
        resource = list(starmap(_attribute, about.items()))
        scope = {"name": "retry_proxy", "version": __version__}
        headers = self.asked.headers | {"Content-Type": "application/x-protobuf"}
        # It ignores HTTP_PROXY, which could name this very proxy.
        async with ClientSession(headers=headers, timeout=ClientTimeout()) as session:
            while self._queue or not self._is_closing:
                if len(self._queue) < self.asked.batch_size and not self._is_closing:
                    self._is_due.clear()
                    await is_set_within(self._is_due, self.asked.delay)
                if size := min(len(self._queue), self.asked.batch_size):
                    batch = ExportTraceServiceRequest()
                    ours = batch.resource_spans.add(resource={"attributes": resource})
                    spans = (self._queue.popleft() for _ in range(size))
                    ours.scope_spans.add(scope=scope, spans=spans)
                    await self._send(session, batch.SerializeToString())

    async def _send(self, session: ClientSession, batch: bytes) -> None:
        """Until the collector takes it or refuses it for good, or the time is up."""
        try:
            async with asyncio.timeout(self.asked.timeout):
                for retries in count():
                    try:
                        wait = await self._post(session, batch)
                    except (ClientError, ValueError) as error:  # its words quote the URL
                        self._complain(f"the collector was not reached: {type(error).__name__}")
                        wait = 0
                    if wait is None:
                        return
                    await asyncio.sleep(wait or min(2**retries, 30))
        except TimeoutError:
            self._complain("the collector did not take a batch in time, so that is dropped")

    async def _post(self, session: ClientSession, batch: bytes) -> float | None:
        """If it is worth trying again, the seconds that the collector asks us to wait."""
        asked = self.asked
        coding = asked.compression != "none" and asked.compression
        async with session.post(
            asked.url, data=batch, compress=coding, ssl=asked.tls, allow_redirects=False
        ) as response:
            await response.read()
        if response.status >= 300:
            self._complain(f"the collector answered {response.status}")
        wait = least_wait(response.headers.get, None, time.time()) or 0
        return wait if response.status in TRANSIENT else None

    def _complain(self, words: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until.get(words, now):
            self._quiet_until[words] = now + QUIET_FOR
            self._log.event("warning", "tracing_failed", error=words)


def _attribute(key: str, value: str | float) -> KeyValue:
    if isinstance(value, str):
        return KeyValue(key=key, value=AnyValue(string_value=value))
    boxed = AnyValue(int_value=value) if isinstance(value, int) else AnyValue(double_value=value)
    return KeyValue(key=key, value=boxed)
