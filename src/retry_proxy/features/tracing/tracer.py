"""Where a request's trace begins: its `traceparent`, by W3C Trace Context, and the sampling."""

import re
from random import getrandbits
from typing import Any

from retry_proxy.config.problems import ConfigError
from retry_proxy.features.tracing.export import Exporter
from retry_proxy.features.tracing.spans import Context, Trace, TracedTransport, header, of_method
from retry_proxy.features.tracing.variables import problems, variable
from retry_proxy.http import heads
from retry_proxy.http.messages import Request
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.recorder import Recorder

KNOWN_METHODS = "CONNECT,DELETE,GET,HEAD,OPTIONS,PATCH,POST,PUT,QUERY,TRACE"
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
    if variable("SDK_DISABLED").lower() == "true" or variable("TRACES_EXPORTER").lower() == "none":
        return None
    if found := list(problems()):
        raise ConfigError(found)
    return Tracing(Exporter(log))


class Tracing:
    """Begins each request's trace. There is one for the process."""

    layer = TracedTransport

    def __init__(self, exporter: Exporter) -> None:
        self._exporter, self.close = exporter, exporter.close
        methods = variable("INSTRUMENTATION_HTTP_KNOWN_METHODS") or KNOWN_METHODS
        self._known_methods = frozenset(map(str.strip, methods.split(",")))
        sampler = variable("TRACES_SAMPLER").lower() or "parentbased_always_on"
        self._follows_parent = sampler.startswith("parentbased_")
        share = variable("TRACES_SAMPLER_ARG") if "ratio" in sampler else ""
        # As in OpenTelemetry's SDKs, a trace is sampled if the low half of its id is below this.
        self._bound = 0 if sampler.endswith("off") else round(float(share or 1) * 2**64)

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
