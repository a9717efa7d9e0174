"""The way to the collector: a bounded queue of spans, which a task posts as OTLP over HTTP.

Spans are built as OTLP's own messages. The OpenTelemetry SDK takes several times the CPU of a whole
request to make two, and to convert them into the same messages.
"""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from itertools import count, islice, starmap

import aiohttp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from retry_proxy import __version__
from retry_proxy.features.tracing import variables
from retry_proxy.features.tracing.variables import number, pairs, variable
from retry_proxy.net.tasks import is_set_within
from retry_proxy.retry.retry_after import least_wait
from retry_proxy.telemetry.log import Log

LAST_EXPORT = 0.5  # the seconds that shutdown waits for the spans that are still queued
QUIET_FOR = 60.0  # seconds, before the same complaint is logged again
TRANSIENT = (429, 502, 503, 504)  # as OTLP lists them


class Exporter:
    """Completes spans, within the limits that the variables set, and sends them in batches."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._quiet_until: dict[str, float] = {}  # by complaint
        self._most_attributes = variables.limit("SPAN", "ATTRIBUTE_COUNT")
        self._most_of_an_event = variables.limit("EVENT", "ATTRIBUTE_COUNT")
        self._most_events = number("SPAN_EVENT_COUNT_LIMIT", 128)
        self._longest = variables.limit("SPAN", "ATTRIBUTE_VALUE_LENGTH", 999_999_999)
        self._encoded = lru_cache(512)(self._encode)  # most attributes repeat from span to span
        self._queue: deque[Span] = deque(maxlen=number("BSP_MAX_QUEUE_SIZE", 2048))
        self._batch_size = number("BSP_MAX_EXPORT_BATCH_SIZE", min(512, self._queue.maxlen or 1))
        self._is_due = asyncio.Event()
        self._is_closing = False
        self._task = asyncio.create_task(self._run())

    def add_event(self, span: Span, name: str, at: int, about: Mapping[str, str | float]) -> None:
        if len(span.events) < self._most_events:
            attributes = starmap(_attribute, islice(about.items(), self._most_of_an_event))
            span.events.add(name=name, time_unix_nano=at, attributes=attributes)

    def end(self, span: Span, about: Mapping[str, str | int]) -> None:
        span.end_time_unix_nano = time.time_ns()
        attributes = starmap(self._encoded, islice(about.items(), self._most_attributes))
        span.MergeFromString(b"".join(attributes))
        if len(self._queue) == self._queue.maxlen:
            self._complain("the queue is full, so the oldest spans are dropped")
        self._queue.append(span)
        if len(self._queue) == self._batch_size:
            self._is_due.set()

    async def close(self) -> None:
        self._is_closing = True
        self._is_due.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._task, LAST_EXPORT)

    def _encode(self, key: str, value: str | int) -> bytes:
        """As a span with nothing else in it, which can be merged into another."""
        value = value[: self._longest] if isinstance(value, str) else value
        return Span(attributes=[_attribute(key, value)]).SerializeToString()

    async def _run(self) -> None:
        delay, resource = number("BSP_SCHEDULE_DELAY", 5000) / 1000, _resource()
        scope = {"name": "retry_proxy", "version": __version__}
        async with _session() as session:
            while self._queue or not self._is_closing:
                if len(self._queue) < self._batch_size and not self._is_closing:
                    self._is_due.clear()
                    await is_set_within(self._is_due, delay)
                if size := min(len(self._queue), self._batch_size):
                    batch = ExportTraceServiceRequest()
                    ours = batch.resource_spans.add(resource={"attributes": resource})
                    spans = (self._queue.popleft() for _ in range(size))
                    ours.scope_spans.add(scope=scope, spans=spans)
                    await self._send(session, batch.SerializeToString())

    async def _send(self, session: aiohttp.ClientSession, batch: bytes) -> None:
        """Until the collector takes it or refuses it for good, or the time is up."""
        url, coding = variables.endpoint(), variable("EXPORTER_OTLP_COMPRESSION").lower()
        compress = coding in ("gzip", "deflate") and coding
        try:
            async with asyncio.timeout(variables.export_timeout()):
                for retries in count():
                    asked = None
                    try:
                        post = session.post(
                            url, data=batch, compress=compress, allow_redirects=False
                        )
                        async with post as response:
                            await response.read()
                    except (aiohttp.ClientError, ValueError) as error:  # its words quote the URL
                        self._complain(f"the collector was not reached: {type(error).__name__}")
                    else:
                        if response.status >= 300:
                            self._complain(f"the collector answered {response.status}")
                        if response.status not in TRANSIENT:
                            return
                        asked = least_wait(response.headers.get, None, time.time())
                    await asyncio.sleep(asked or min(2**retries, 30))
        except TimeoutError:
            self._complain("the collector did not take a batch in time, so that is dropped")

    def _complain(self, words: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until.get(words, now):
            self._quiet_until[words] = now + QUIET_FOR
            self._log.event("warning", "tracing_failed", error=words)


def _session() -> aiohttp.ClientSession:
    """It ignores HTTP_PROXY, which could name this very proxy."""
    headers = pairs("EXPORTER_OTLP_HEADERS") | {"Content-Type": "application/x-protobuf"}
    connector = aiohttp.TCPConnector(ssl=variables.tls_context())
    return aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()
    )


def _resource() -> list[KeyValue]:
    about = {"service.name": "retry-proxy", "service.version": __version__}
    about |= {"service.instance.id": str(uuid.uuid4())} | pairs("RESOURCE_ATTRIBUTES")
    about["service.name"] = variable("SERVICE_NAME") or about["service.name"]
    return list(starmap(_attribute, about.items()))


def _attribute(key: str, value: str | float) -> KeyValue:
    if isinstance(value, str):
        return KeyValue(key=key, value=AnyValue(string_value=value))
    boxed = AnyValue(int_value=value) if isinstance(value, int) else AnyValue(double_value=value)
    return KeyValue(key=key, value=boxed)
