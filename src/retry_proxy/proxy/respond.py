"""Giving the client its response or our own error, with the headers that say what the proxy did.

An error's JSON has the shape that the common SDKs read. Neither it nor Proxy-Status (RFC 9209)
names an address: those are for the operator's log.
"""

import asyncio
import json
from math import ceil

from retry_proxy.downstream.server import DownstreamRequest
from retry_proxy.http import grpc, heads
from retry_proxy.http.links import rewrite_cookies
from retry_proxy.http.messages import WHOLE, Body, Response, Tunnel
from retry_proxy.http.outcome import Abort, BreakerOpen, Fault, MalformedResponse, Reason
from retry_proxy.net.timer import CLOCK_SLACK
from retry_proxy.retry.route import Result
from retry_proxy.retry.state import RequestState

_ATTEMPTS = b"\r\nX-Retry-Attempts: %d"
_ONE_ATTEMPT = _ATTEMPTS % 1

ALLOW = "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"

# Status, Proxy-Status error and words, for a reason that says it all.
_BY_REASON = {
    Reason.NO_ROUTE: (404, "destination_not_found", "no route matches this request"),
    Reason.BAD_REQUEST: (400, "http_request_error", "the request is malformed"),
    Reason.CLIENT_TIMEOUT: (408, "http_request_error", "the request stopped arriving"),
    Reason.SHUTDOWN: (503, "proxy_internal_response", "the proxy is shutting down"),
    Reason.INTERNAL: (500, "proxy_internal_error", "the proxy has failed; its log says how"),
    Reason.OVERLOADED: (503, "connection_limit_reached", "too many requests are in flight"),
    Reason.BREAKER_OPEN: (503, "destination_unavailable", "the upstream's circuit breaker is open"),
    Reason.RETRY_AFTER: (429, "destination_unavailable", "the upstream has asked for a long pause"),
}
# For any other reason, the last fault says what happened and the reason why that was the end.
_BY_FAULT = {
    Fault.CONNECT: (502, "destination_unavailable", "the upstream could not be reached"),
    Fault.RESET: (502, "connection_terminated", "the upstream's response did not arrive whole"),
    Fault.INVALID: (502, "http_protocol_error", "the upstream's address or TLS is not valid"),
    Fault.TIMEOUT: (504, "http_response_timeout", "the upstream did not answer in time"),
}
_WHY_NOT_AGAIN = {
    Reason.NOT_TRANSIENT: "the policy does not retry this fault",
    Reason.NOT_IDEMPOTENT: "the request may have been carried out, so it was not repeated",
    Reason.TOLD_NOT_TO: "the upstream said not to retry",
    Reason.NESTED: "the request is already a retry",
    Reason.NOT_REPLAYABLE: "no copy of the body could be kept for a retry",
    Reason.ATTEMPTS_EXHAUSTED: "no attempts are left",
    Reason.DISABLED: "an operator has turned retries off",
    Reason.DEADLINE: "no time is left",
    Reason.BUDGET: "the retry budget is spent",
}


def respond(request: DownstreamRequest, result: Result) -> bool:
    """Write what is at hand. Returns whether that was all; if not, await `finish_response`."""
    response, abort = result.response, result.abort
    if response is None:
        assert abort is not None
        if abort.reason is Reason.CLIENT_LEFT:
            raise Abort(abort.reason)
        return respond_with_error(request, abort, result)
    if request.is_grpc and (isinstance(response.body, bytes) or response.status != 200):
        request.grpc_status = grpc.final_status(response)
    state, lines = result.state, response.lines
    if response.has_links or state.config.wire.rewrite_cookies:
        lines = _with_our_urls(response, state)
    if abort is None:
        lines += _ONE_ATTEMPT if state.attempts == 1 else _ATTEMPTS % state.attempts
    else:
        lines = with_verdict(lines, abort, result)
    return request.respond(response, lines, state.policy.timeouts.idle)


def _with_our_urls(response: Response, state: RequestState) -> bytes:
    wire = state.config.wire
    if state.responder is None or not (wire.rewrite_urls or wire.rewrite_cookies):
        return response.lines
    fields, rewriter = response.fields, state.responder.rewriter(state.request)
    if response.has_links and wire.rewrite_urls:
        fields = rewriter.fields(fields)
    return heads.to_lines(rewrite_cookies(fields, rewriter) if wire.rewrite_cookies else fields)


async def finish_response(request: DownstreamRequest, result: Result) -> None:
    """Raises Abort if the response cannot be finished."""
    response = result.response
    if response is None or isinstance(response.body, bytes):
        await request.finish(WHOLE)
    elif response.tunnel is not None:
        await _run_tunnel(request, response.body, response.tunnel)
    else:
        if result.state.body is not None:
            result.state.body.forgo_copy()
        end = await result.pipe_to(request)
        if request.is_grpc:
            request.grpc_status = grpc.final_status(response, end.trailers)
        await request.finish(end)


def respond_with_error(request: DownstreamRequest, abort: Abort, result: Result | None) -> bool:
    """Returns whether that was all, as `respond` does."""
    response = error_response(abort, result.state if result else None, request.is_grpc)
    if request.is_grpc:
        request.grpc_status = grpc.final_status(response)
    idle = result.state.policy.timeouts.idle if result else 0.0
    return request.respond(response, with_verdict(response.lines, abort, result), idle)


def with_verdict(lines: bytes, abort: Abort, result: Result | None) -> bytes:
    """Adds the headers that say what the proxy did about a request that has failed."""
    attempts = 0 if result is None else result.state.attempts
    lines += _ATTEMPTS % attempts
    lines += b"\r\nX-Retry-Stopped: " + abort.reason.encode() + (result.lines if result else b"")
    if result is not None and attempts > 1 and abort.reason is not Reason.SHUTDOWN:
        vetoes = result.state.classifier.veto_fields()
        lines = heads.remove(lines, frozenset(name.lower() for name, _ in vetoes))
        lines += heads.to_lines(vetoes)
    return lines


async def _run_tunnel(request: DownstreamRequest, from_upstream: Body, to_upstream: Tunnel) -> None:
    """After a 101, bytes go both ways until the upstream's side ends or is `idle`."""
    from_client = request.open_tunnel()
    sending = asyncio.create_task(_send_up(from_client, to_upstream))
    try:
        end = await from_upstream.pipe_to(request)
    except Abort as abort:
        if from_client.end is not None and abort.reason is Reason.CLIENT_LEFT:
            return
        raise
    finally:
        sending.cancel()
    # Once the client has hung up, it does not matter how the upstream does.
    if from_client.end is None and end.failure is not None:
        raise Abort(Reason.RESPONSE_STARTED, end.failure.error)


async def _send_up(from_client: Body, to_upstream: Tunnel) -> None:
    await to_upstream.finish_request()
    await from_client.pipe_to(to_upstream)
    to_upstream.write_eof()


def error_response(abort: Abort, state: RequestState | None, for_call: bool = False) -> Response:
    reason = abort.reason
    if abort.status and reason not in _BY_REASON:  # a layer's own
        status, message = abort.status, abort.message
        error = "proxy_internal_response" if status >= 500 else "http_request_denied"
    elif reason in _BY_REASON:
        status, error, message = _BY_REASON[reason]
        if isinstance(abort, BreakerOpen) and abort.unreachable:
            message += ", because the upstream cannot be reached"
    else:
        status, error, what = _BY_FAULT[_last_fault(reason, state)]
        if state is not None and isinstance(last := state.last, MalformedResponse):
            what = last.error if status == 502 else what
        message = f"{what}, and {_WHY_NOT_AGAIN[reason]}"
    headers = {
        "Content-Type": "application/json",
        "Cache-Control": "no-store",
        "Proxy-Status": f"retry-proxy; error={error}",
    }
    status, message = abort.status or status, abort.message or message
    if status in (429, 503) and state is not None and state.must_not_be_repeated():
        status = 502  # a refusal would invite a second run
        message += "; the request may have been carried out"
    if status in (429, 503):
        headers["Retry-After"] = str(ceil(max(1.0, abort.retry_after)))
    if abort.status == 405:
        headers["Allow"] = ALLOW
    message = f"retry-proxy: {message}"
    body = {"error": {"type": reason, "message": message}}
    response = Response.of(status, headers, json.dumps(body) + "\n")
    reset_code = state.request.reset_code if state else None
    return grpc.from_error(response, message, reset_code) if for_call else response


def _last_fault(reason: Reason, state: RequestState | None) -> Fault:
    if state is None or (last := state.last) is None:
        return Fault.TIMEOUT
    if reason is Reason.DEADLINE and state.clock.now() + CLOCK_SLACK >= state.deadline:
        return Fault.TIMEOUT
    return last.fault or Fault.RESET
