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

from aiohttp import ClientError, ClientSession, ClientTimeout
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from retry_proxy import __version__
from retry_proxy.features.tracing.variables import Variables
from retry_proxy.net.timer import is_set_within
from retry_proxy.retry.retry_after import least_wait
from retry_proxy.telemetry.log import Log

LAST_EXPORT = 0.5  # the seconds that shutdown waits for the spans that are still queued
QUIET_FOR = 60.0  # seconds, before the same complaint is logged again
TRANSIENT = (429, 502, 503, 504)  # as OTLP lists them


class Exporter:
    """Completes spans, within the limits that the variables set, and sends them in batches."""

    def __init__(self, asked: Variables, log: Log) -> None:
        self._asked, self._log = asked, log
        self._quiet_until: dict[str, float] = {}  # by complaint

        self._encoded = lru_cache(512)(self._encode)  # most attributes repeat from span to span
        self._queue: deque[Span] = deque(maxlen=asked.queue_size)
        self._is_due = asyncio.Event()
        self._is_closing = False
        self._task = asyncio.create_task(self._run())

    def add_event(self, span: Span, name: str, at: int, about: Mapping[str, str | float]) -> None:
        if len(span.events) < self._asked.most_events:
            attributes = starmap(_attribute, islice(about.items(), self._asked.most_of_an_event))
            span.events.add(name=name, time_unix_nano=at, attributes=attributes)

    def end(self, span: Span, about: Mapping[str, str | int]) -> None:
        span.end_time_unix_nano = time.time_ns()
        attributes = starmap(self._encoded, islice(about.items(), self._asked.most_attributes))
        span.MergeFromString(b"".join(attributes))
        if len(self._queue) == self._queue.maxlen:
            self._complain("the queue is full, so the oldest spans are dropped")
        self._queue.append(span)
        if len(self._queue) == self._asked.batch_size:
            self._is_due.set()

    async def close(self) -> None:
        self._is_closing = True
        self._is_due.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._task, LAST_EXPORT)

    def _encode(self, key: str, value: str | int) -> bytes:
        """As a span with nothing else in it, which can be merged into another."""
        value = value[: self._asked.longest_value] if isinstance(value, str) else value
        return Span(attributes=[_attribute(key, value)]).SerializeToString()

    async def _run(self) -> None:
        about = {"service.name": "retry-proxy", "service.version": __version__}
        about |= {"service.instance.id": str(uuid.uuid4())} | self._asked.resource
        resource = list(starmap(_attribute, about.items()))
        scope = {"name": "retry_proxy", "version": __version__}
        headers = self._asked.headers | {"Content-Type": "application/x-protobuf"}
        # It ignores HTTP_PROXY, which could name this very proxy.
        async with ClientSession(headers=headers, timeout=ClientTimeout()) as session:
            while self._queue or not self._is_closing:
                if len(self._queue) < self._asked.batch_size and not self._is_closing:
                    self._is_due.clear()
                    await is_set_within(self._is_due, self._asked.delay)
                if size := min(len(self._queue), self._asked.batch_size):
                    batch = ExportTraceServiceRequest()
                    ours = batch.resource_spans.add(resource={"attributes": resource})
                    spans = (self._queue.popleft() for _ in range(size))
                    ours.scope_spans.add(scope=scope, spans=spans)
                    await self._send(session, batch.SerializeToString())

    async def _send(self, session: ClientSession, batch: bytes) -> None:
        """Until the collector takes it or refuses it for good, or the time is up."""
        try:
            async with asyncio.timeout(self._asked.timeout):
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
        asked = self._asked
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
