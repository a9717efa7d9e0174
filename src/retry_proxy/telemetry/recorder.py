"""One route's counts and log lines. The counts are plain numbers, read when there is a scrape."""

import re
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from retry_proxy.http import grpc
from retry_proxy.http.identity import masked_path
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Abort, BreakerOpen, Cause, GrpcStatus, Kind, Outcome, Reason
from retry_proxy.protection.breaker import State
from retry_proxy.protection.events import Events
from retry_proxy.retry.route import Result
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.timings import Timings, shared

CLIENT_LEFT = 499
LONGEST_ID = 128
# The places in the key of a request. It has a `via` if it succeeded, and otherwise a `reason`.
METHOD, REPEATABLE_BY, STATUS, VIA, REASON = range(5)

_CLIENTS_DOING = {
    *(Reason.NO_ROUTE, Reason.BAD_REQUEST, Reason.CLIENT_LEFT, Reason.CLIENT_TIMEOUT),
    Reason.KEY_REUSED,
}
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE", "POST", "PATCH"})


class Recorder(Events):
    """Counts and logs what happens on one route."""

    def __init__(self, route: str, log: Log, access_log: bool) -> None:
        self.route = route
        self.in_flight: dict[Request, float] = {}  # when each began; the oldest first
        self.requests = Timings()
        self.attempts = Timings()  # by URL, kind, result and status
        self.waits = Timings()  # by cause
        self.grpc_requests: dict[GrpcStatus, int] = defaultdict(int)
        self.counters: Counter[tuple[str, str]] = Counter()  # of the layers, by name and label
        self.transitions: dict[tuple[str, State], int] = defaultdict(int)
        self.waiting = dict.fromkeys(Cause, 0)
        self._log = log
        self._access_log = access_log and log.shows("info")

    def attempt_ended(
        self, url: str, kind: Kind, result: str, outcome: Outcome | None, took: float
    ) -> None:
        status = 0 if outcome is None else outcome.status
        self.attempts.new[url, kind, result, status].append(shared(took, took))

    def retrying(
        self, request: Request, attempts: int, url: str, outcome: Outcome, delay: float
    ) -> None:
        if self._log.admits("info", "attempt_failed", self.route):
            fields = self._about(request) | {"url": url, "attempt": attempts} | _fault(outcome)
            fields |= {"status": outcome.status or None, "delay_ms": round(delay * 1000)}
            fields["grpc_status"] = outcome.grpc_status
            self._log.write("info", "attempt_failed", fields)

    def wait_began(self, cause: Cause) -> None:
        self.waiting[cause] += 1

    def wait_ended(self, cause: Cause, took: float) -> None:
        self.waiting[cause] -= 1
        self.waits.new[cause].append(took)
        if self._log.admits("debug", "waited", self.route):
            fields = {"route": self.route, "cause": cause, "duration_ms": round(took * 1000)}
            self._log.write("debug", "waited", fields)

    def breaker_changed(self, url: str, state: State, error: str | None, address: str = "") -> None:
        self.transitions[url, state] += not address
        level = "warning" if state is State.OPEN else "info"
        fields = {"url": url, "address": address or None, "state": state, "error": error}
        self._log.event(level, "breaker_changed", route=self.route, **fields)

    def count(self, counter: str, label: str) -> None:
        self.counters[counter, label] += 1

    def warn(self, request: Request, event: str, **fields: str) -> None:
        self._log.event("warning", event, **self._about(request) | fields)

    def crashed(self, error: Exception) -> None:
        self._log.event("error", "internal_error", route=self.route, error=describe_crash(error))

    def finished(
        self, request: Request, status: int, abort: Abort | None, result: Result | None
    ) -> None:
        """Count a request, once. It has no result if it was answered before the engine saw it."""
        self.in_flight.pop(request, None)
        method = request.method if request.method in _METHODS else "OTHER"  # any may be invented
        took = 0.0 if result is None else shared(result.took, result.took)
        repeatable_by = None if result is None else result.state.repeatable_by
        if abort is None:
            via = "first" if result is None else result.via
            self.requests.new[method, repeatable_by, status, via, None].append(took)
        else:
            if abort.reason is Reason.CLIENT_LEFT or not status:
                status = CLIENT_LEFT
            self.requests.new[method, repeatable_by, status, None, abort.reason].append(took)
            self._failed(request, status, abort, result)
        if request.is_grpc:
            self.grpc_requests[_grpc_status(request, abort)] += 1
        if self._access_log:  # asked for in full, so never suppressed
            attempts = result.state.attempts if result else 0
            fields = {"attempt": attempts, "status": status, "duration_ms": round(took * 1000)}
            self._log.write("info", "request", self._about(request) | fields | _end(request, abort))

    def _failed(self, request: Request, status: int, abort: Abort, result: Result | None) -> None:
        if result is not None and result.served_by:
            self.count("fallbacks_total", result.served_by)
        level = "warning" if abort.reason in _CLIENTS_DOING else "error"
        # Somebody may have to find out what became of each of these, so none is suppressed.
        may_have_run = result is not None and result.state.must_not_be_repeated()
        log = self._log
        if log.shows(level) if may_have_run else log.admits(level, "request_failed", self.route):
            fields = self._about(request) | (_last_attempt(result) if result else {"attempt": 0})
            took = round(result.took * 1000) if result else 0
            fields |= {"status": status, "duration_ms": took} | _end(request, abort)
            trouble = abort.trouble if isinstance(abort, BreakerOpen) else None
            fields["error"] = abort.message or fields.get("error") or trouble
            fields["may_have_run"] = may_have_run or None
            log.write(level, "request_failed", fields, is_essential=may_have_run)

    def _about(self, request: Request) -> dict[str, Any]:
        trace = _TRACEPARENT.match(text) if (text := request.header("traceparent")) else None
        return {
            "route": self.route,
            "method": request.method,
            "path": masked_path(request.target),
            "request_id": (request.header("x-request-id") or "")[:LONGEST_ID] or None,
            "trace_id": request.trace_id or (trace and trace[1]),
        }


def _end(request: Request, abort: Abort | None) -> dict[str, Any]:
    grpc_status = _grpc_status(request, abort) if request.is_grpc else None
    return {"reason": abort and abort.reason, "grpc_status": grpc_status}


def _grpc_status(request: Request, abort: Abort | None) -> GrpcStatus:
    """A success that has no status is a stream that its client has left."""
    if request.grpc_status is None if abort is None else abort.reason is Reason.CLIENT_LEFT:
        return GrpcStatus.CANCELLED
    return request.grpc_status or grpc.status_of_cut(request.reset_code)


def _last_attempt(result: Result) -> dict[str, Any]:
    """After a fallback, that of the route's own upstream: it says why the fallback was needed."""
    state = result.state
    endpoint, last = state.tried[-1] if state.tried else state.endpoint, state.last
    if result.served_by and state.has_moved:
        endpoint, last = state.left_behind or (None, None)
    fields = {"url": endpoint and endpoint.health.label, "attempt": state.attempts}
    if last is not None:
        fields |= _fault(last) | ({"error": last.describe()} if result.served_by else {})
    return fields | {"fallback": result.served_by}


def _fault(outcome: Outcome) -> dict[str, Any]:
    return {"fault": outcome.fault or "status", "error": outcome.error or None}


def describe_crash(error: BaseException) -> str:
    """Its kind and its place. Its message could quote a request, so that is left out."""
    frames = traceback.extract_tb(error.__traceback__)
    places = (f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__} at {' < '.join(places)}"
