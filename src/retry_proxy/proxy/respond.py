"""Giving the client its response, with the headers that say what the proxy did."""

import asyncio
from functools import cache

from retry_proxy.downstream.server import DownstreamRequest
from retry_proxy.http import grpc, heads
from retry_proxy.http.body import WHOLE, Body
from retry_proxy.http.links import rewrite_cookies
from retry_proxy.http.messages import Response, Tunnel
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.proxy.errors import error_response
from retry_proxy.retry.result import Result
from retry_proxy.retry.state import RequestState

_attempts_line = cache(b"\r\nX-Retry-Attempts: %d".__mod__)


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
        lines += _attempts_line(state.attempts)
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
    """Returns whether the kernel has taken all of it."""
    response = error_response(abort, result.state if result else None, request.is_grpc)
    if request.is_grpc:
        request.grpc_status = grpc.final_status(response)
    idle = result.state.policy.timeouts.idle if result else 0.0
    return request.respond(response, with_verdict(response.lines, abort, result), idle)


def with_verdict(lines: bytes, abort: Abort, result: Result | None) -> bytes:
    """Adds the headers that say what the proxy did about a request that has failed."""
    attempts = 0 if result is None else result.state.attempts
    lines += _attempts_line(attempts)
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
