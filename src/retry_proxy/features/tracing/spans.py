"""One request's spans, in the words of the HTTP semantic conventions.

No header but Host is read, and of a URL only what cannot be a credential is kept. Each value is
short, so the queue of spans is bounded in bytes; and is valid UTF-8, or its batch would be lost.
"""

import os
import re
import time
from collections.abc import Awaitable
from random import getrandbits
from typing import Any, NamedTuple
from urllib.parse import quote

from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from retry_proxy.config.compiled import RouteConfig
from retry_proxy.features.tracing.export import Exporter, Variables
from retry_proxy.http import heads
from retry_proxy.http.identity import REDACTED, masked_path
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Abort, Cause, GrpcStatus, Kind, Outcome, Reason
from retry_proxy.http.transport import Transport, UpstreamRequest
from retry_proxy.net.url import DEFAULT_PORTS, Url
from retry_proxy.protection.endpoint import Entry
from retry_proxy.retry.attempt import Attempt
from retry_proxy.retry.route import Result
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.recorder import Recorder

Attributes = dict[str, str | int]

LONGEST_STATE = 512  # of a `tracestate` that is copied into spans; any length reaches the upstream
SAMPLED, RANDOM = 1, 2  # flags

_SERVER, _CLIENT = Span.SPAN_KIND_SERVER, Span.SPAN_KIND_CLIENT
_LOCAL_PARENT, _REMOTE_PARENT = 0x100, 0x300  # among OTLP's flags of a span

_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]{2,45})\]|([\w.-]{1,253}))(?::([0-9]{1,5}))?", re.A)
_CUT = frozenset({Reason.RESPONSE_STARTED, Reason.CLIENT_LEFT, Reason.SHUTDOWN, Reason.INTERNAL})

# A later version may add fields (section 3.2.4). Ids of all zeros are invalid.
_TRACEPARENT = re.compile(
    rb"(?:(00)|(?!00|ff)[0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})"
    rb"(?(1)|(?:-.{0,400})?)[ \t]*"
)
_SIGNED = re.compile(rb"\n(?i:(?:authorization|signature|signature-input):[^\r]*traceparent)")
_split_parent = heads.splitter(frozenset({b"traceparent"}))
_split_both = heads.splitter(frozenset({b"traceparent", b"tracestate"}))


class TracedTransport:
    """The layer that tells a request's trace of each attempt, before that is sent."""

    def __init__(self, inner: Transport, entry: Entry) -> None:
        self._inner, self._entry = inner, entry
        self.connect = inner.connect

    def send(self, request: UpstreamRequest, /) -> Awaitable[Outcome]:
        if type(request) is Attempt and isinstance(trace := request.state.events, Trace):
            trace.sending(request, self._entry)
        return self._inner.send(request)


class Context(NamedTuple):
    """What a sampled request brings to its trace."""

    trace_id: int
    parent_id: int  # 0 if the trace begins here
    flags: int
    state: bytes
    is_signed: bool  # whether a signature lists its `traceparent`, which must then stay


class Trace:
    """A server span for the request, and under it a client span for each attempt.

    It stands in for the request's recorder, and passes each event on.
    """

    def __init__(
        self, request: Request, recorder: Recorder, exporter: Exporter, context: Context
    ) -> None:
        self._recorder, self._exporter, self._context = recorder, exporter, context
        known_methods = exporter.asked.known_methods
        self._method = of_method(request.method, known_methods)
        self._name = request.method if request.method in known_methods else "HTTP"
        request.trace_id = f"{context.trace_id:032x}"
        self._about = self._method | of_server(request)
        parent = context.parent_id.to_bytes(8) if context.parent_id else b""
        self._server = self._span(_SERVER, parent, _REMOTE_PARENT if parent else _LOCAL_PARENT)
        # Only a hedge runs beside another attempt, so the kind tells the running ones apart.
        self._attempts: dict[Kind, tuple[Span, Attributes]] = {}

    def __getattr__(self, event: str) -> Any:
        return getattr(self._recorder, event)

    def sending(self, attempt: Attempt, entry: Entry) -> None:
        if attempt.kind in self._attempts:  # it has gone on to another address
            return
        about = self._method | of_client(entry.url, attempt.target)
        about["retry_proxy.attempt.kind"] = attempt.kind
        if attempt.number > 1:
            about["http.request.resend_count"] = attempt.number - 1
        span, context = self._span(_CLIENT, self._server.span_id, _LOCAL_PARENT), self._context
        self._attempts[attempt.kind] = span, about
        if not context.is_signed and entry.forwarding.passes(b"traceparent"):
            attempt.lines += header(context.trace_id, int.from_bytes(span.span_id), context.flags)

    def attempt_ended(
        self, url: str, kind: Kind, result: str, outcome: Outcome | None, took: float
    ) -> None:
        self._recorder.attempt_ended(url, kind, result, outcome, took)
        status, answer = (outcome.status, outcome.grpc_status) if outcome else (0, None)
        if kind not in self._attempts:  # its client left before it began
            return
        span, about = self._attempts.pop(kind)
        about["retry_proxy.attempt.result"], about["retry_proxy.url"] = result, url
        if isinstance(outcome, Response) and not outcome.synthetic:
            about["network.protocol.version"] = outcome.version
        if answer is not None:
            about["retry_proxy.grpc_status"] = answer.value
        error = None
        if status >= 400:
            error = str(status)
        elif answer not in (None, GrpcStatus.OK):
            error = str(answer)
        elif result not in ("ok", "cancelled"):
            error = "rule" if result == "status" else str(result)
        self._end(span, about, status, error)

    def wait_ended(self, cause: Cause, took: float) -> None:
        self._recorder.wait_ended(cause, took)
        if not self._server.end_time_unix_nano:  # under dedupe, the work can outlast the request
            began = time.time_ns() - round(took * 1e9)
            about: Any = {"retry_proxy.wait.cause": cause, "retry_proxy.wait.duration": took}
            self._exporter.add_event(self._server, "wait", began, about)

    def finished(
        self, request: Request, status: int, abort: Abort | None, result: Result | None
    ) -> None:
        self._recorder.finished(request, status, abort, result)
        about, subject = self._about, self._recorder.route
        about["retry_proxy.route"] = subject
        about["retry_proxy.attempts"] = result.state.attempts if result else 0
        if result and isinstance(route := result.state.config, RouteConfig):
            path, prefix = route.match.path, route.match.prefix
            about["http.route"] = template = masked_path(path or f"{prefix}/*")
            subject = template if path or prefix else subject  # the name says more than `/*`
        self._server.name = f"{self._name} {subject}"
        fallback = result and result.served_by
        if fallback:
            about["retry_proxy.fallback"] = fallback
        meant = status  # a gRPC call gets 200 whatever has happened
        if request.grpc_status is not None:
            about["retry_proxy.grpc_status"] = request.grpc_status.value
            meant = request.grpc_status.http_status
        error = str(request.grpc_status or status) if meant >= 500 else None
        if abort is None:
            about["retry_proxy.via"] = str(result.via) if result else "first"
        else:
            about["retry_proxy.reason"] = abort.reason.value
            # A 4xx is no error of a server's, and neither is a whole response from a fallback.
            if abort.reason in _CUT or not (400 <= meant < 500 or fallback):
                error = abort.reason.value
        self._end(self._server, about, status, error)

    def _span(self, kind: Span.SpanKind.ValueType, parent: bytes, where: int) -> Span:
        trace_id, _, flags, state, _ = self._context
        span = Span(name=self._name, kind=kind, flags=flags | where, parent_span_id=parent)
        span.trace_id, span.span_id = trace_id.to_bytes(16), (getrandbits(64) or 1).to_bytes(8)
        span.start_time_unix_nano = time.time_ns()
        if state and len(state) <= LONGEST_STATE and state.isascii():
            span.trace_state = state.decode()
        return span

    def _end(self, span: Span, about: Attributes, status: int, error: str | None) -> None:
        if status:
            about["http.response.status_code"] = status
        if error is not None:
            about["error.type"], span.status.code = error, Status.STATUS_CODE_ERROR
        self._exporter.end(span, about)


def of_method(method: str, known: frozenset[str]) -> Attributes:
    if method in known:
        return {"http.request.method": method}
    text = quote(method[:32], safe="/%:@!$&'()*+,;=~", errors="surrogateescape")
    return {"http.request.method": "_OTHER", "http.request.method_original": text}


def of_server(request: Request) -> Attributes:
    scheme = "https" if request.secure else "http"
    attributes: Attributes = {
        "network.protocol.version": request.version,
        "url.scheme": scheme,
        "url.path": masked_path(request.target),
        "client.address": request.peer().decode(),
    }
    if found := _AUTHORITY.fullmatch(request.host):
        attributes["server.address"] = found[1] or found[2]
        attributes["server.port"] = int(found[3] or DEFAULT_PORTS[scheme])
    return attributes


def of_client(url: Url, target: str) -> Attributes:
    """The base path of an upstream's URL may hold a token of any shape."""
    path = (f"/{REDACTED}" if url.base else "") + masked_path(target.removeprefix(url.base))
    if url.scheme == "unix":
        full = f"http://{url.authority}{path}"
        return {"url.full": full, "server.address": url.host, "network.transport": "unix"}
    return {"url.full": url.origin + path, "server.address": url.host, "server.port": url.port}


def parent_in(traceparent: bytes) -> tuple[int, int, int] | None:
    """The trace's id, the parent's id, and the flags."""
    found = _TRACEPARENT.fullmatch(traceparent)
    return (int(found[2], 16), int(found[3], 16), int(found[4], 16)) if found else None


def header(trace_id: int, span_id: int, flags: int) -> bytes:
    return b"\r\ntraceparent: 00-%032x-%016x-%02x" % (trace_id, span_id, flags)


class Tracing:
    """Begins each request's trace. There is one for the process."""

    layer = TracedTransport

    def __init__(self, asked: Variables, log: Log) -> None:
        self._exporter = Exporter(asked, log)
        self.close = self._exporter.close
        self._follows_parent = asked.follows_parent
        # As in OpenTelemetry's SDKs, a trace is sampled if the low half of its id is below this.
        self._bound = round(asked.share * 2**64)

    def begin(self, request: Request, recorder: Recorder) -> Any:
        """What to tell this request's events to: a `Trace`, or the recorder if it has no spans."""
        others, given = _split_both(request.passing)
        if parent := given and parent_in(given.get(b"traceparent", b"")):
            trace_id, parent_id, flags = parent
            was_sampled = bool(flags & SAMPLED)
            sampled = was_sampled if self._follows_parent else trace_id % 2**64 < self._bound
            if not (sampled or was_sampled):
                return recorder  # its own header says all that we would
            is_signed = "traceparent" in request.target.lower() or bool(_SIGNED.search(others))
            others = request.passing if is_signed else _split_parent(request.passing)[0]
        else:  # a `tracestate` then belongs to no trace that we know (section 4.2)
            trace_id, parent_id, flags, is_signed = getrandbits(128) or 1, 0, RANDOM, False
            sampled = trace_id % 2**64 < self._bound

        request.passing = others
        if not sampled:
            if not is_signed:
                request.passing += header(trace_id, getrandbits(64) or 1, flags & RANDOM)
            return recorder
        state = given.get(b"tracestate", b"") if parent else b""
        context = Context(trace_id, parent_id, flags & RANDOM | SAMPLED, state, is_signed)
        return Trace(request, recorder, self._exporter, context)


def start(log: Log) -> Tracing | None:
    """Call it inside the loop. None if the variables turn tracing off. Raises ConfigError."""
    off = ("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")
    is_off = any(os.environ.get(name, "").lower() == value for name, value in off)
    return None if is_off else Tracing(Variables(), log)
