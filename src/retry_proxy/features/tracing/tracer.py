"""Where a request's trace begins: its `traceparent`, by W3C Trace Context, and the sampling."""

import os
import re
from random import getrandbits
from typing import Any

from retry_proxy.features.tracing.export import Exporter
from retry_proxy.features.tracing.spans import Context, Trace, TracedTransport, header, of_method
from retry_proxy.features.tracing.variables import Variables
from retry_proxy.http import heads
from retry_proxy.http.messages import Request
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.recorder import Recorder

SAMPLED, RANDOM = 1, 2  # flags

# A later version may add fields (section 3.2.4). Ids of all zeros are invalid.
_TRACEPARENT = re.compile(
    rb"(?:(00)|(?!00|ff)[0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})"
    rb"(?(1)|(?:-.{0,400})?)[ \t]*"
)
_SIGNED = re.compile(rb"\n(?i:(?:authorization|signature|signature-input):[^\r]*traceparent)")
_split_parent = heads.splitter(frozenset({b"traceparent"}))
_split_both = heads.splitter(frozenset({b"traceparent", b"tracestate"}))


def start(log: Log) -> "Tracing | None":
    """Call it inside the loop. None if the variables turn tracing off. Raises ConfigError."""
    off = ("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")
    is_off = any(os.environ.get(name, "").lower() == value for name, value in off)
    return None if is_off else Tracing(Variables(), log)


class Tracing:
    """Begins each request's trace. There is one for the process."""

    layer = TracedTransport

    def __init__(self, asked: Variables, log: Log) -> None:
        self._exporter = Exporter(asked, log)
        self.close = self._exporter.close
        self._known_methods, self._follows_parent = asked.known_methods, asked.follows_parent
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
        method = of_method(request.method, self._known_methods)
        return Trace(request, recorder, self._exporter, context, method)


def parent_in(traceparent: bytes) -> tuple[int, int, int] | None:
    """The trace's id, the parent's id, and the flags."""
    found = _TRACEPARENT.fullmatch(traceparent)
    return (int(found[2], 16), int(found[3], 16), int(found[4], 16)) if found else None
