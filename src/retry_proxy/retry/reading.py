"""Judging a message whose body is still arriving, which may mean holding its head back."""

import contextlib
from collections.abc import Callable
from math import inf

from retry_proxy.http.content import Content, Reader, request_reader
from retry_proxy.http.messages import BUFFERED, Body, Request, Response
from retry_proxy.http.outcome import Failure, Fault, Outcome
from retry_proxy.net.timer import SocketTimeout
from retry_proxy.retry.classifier import Verdict
from retry_proxy.retry.policy import Policy
from retry_proxy.retry.state import RequestState

# A client may be waiting for the response before it ends its body. After this, it goes unread.
REQUEST_BODY_WAIT = 5.0
# The longest that a head is held back for a retry's sake. A stream's keep-alives must get through,
# and a call's client may be waiting for the headers alone.
STREAM_HOLD, CALL_HOLD = 10.0, 0.2


async def read_request(policy: Policy, request: Request) -> Content | None:
    """What `safe_when` and `pause.json` see. The body is left as it is, for the first attempt."""
    reader, body = request_reader(request, policy.peek), request.body
    if body is None or reader.done or request.forwards_expect:
        return None
    await wait_for_body(policy, request)
    reader.show(await body.peek(0), body.has_arrived())
    return reader.content


async def wait_for_body(policy: Policy, request: Request) -> None:
    """Until a small body has ended, or proves large or slow. None of it is used up."""
    is_coming = (request.length or 0) <= policy.peek and not request.forwards_expect
    if (body := request.body) is not None and body.end is None and is_coming:
        with contextlib.suppress(TimeoutError):
            async with SocketTimeout.after(min(REQUEST_BODY_WAIT, policy.timeouts.idle)):
                await body.peek(policy.peek + 1)


async def classify_arriving(
    state: RequestState, response: Outcome, deadline: float, can_take_over: Callable[[], bool]
) -> tuple[Outcome, Verdict | None]:
    """Waits for what a rule reads, and for all of a small body, so that a cut can be retried.

    If the attempt's deadline comes first, that is a timeout, provided that a retry or a layer
    `can_take_over`. Otherwise, and after STREAM_HOLD of a stream, it is relayed as it comes.
    """
    assert isinstance(response, Response)
    classifier, unix = state.classifier, state.clock.unix
    body, reader = response.body, classifier.reader_for(response)
    verdict = classifier.classify_content(response, None, unix)  # by the head alone
    assert isinstance(body, Body)
    commit_at = state.clock.now() + STREAM_HOLD if reader and reader.is_stream else inf
    outcome: Outcome = response
    try:
        if reader is None and not _is_buffered(response, verdict):
            if verdict is None and not body.size and _is_repeatable_call(state):
                return await _classify_call(state, response, body, deadline)
            return response, verdict
        async with SocketTimeout(min(deadline, commit_at)):
            if reader is not None:
                await _read(body, reader)
                verdict = classifier.classify_content(response, reader.content, unix)
                if not reader.done and verdict is None and body.end is not None:
                    outcome = body.end.failure or response
            if outcome is response and _is_buffered(response, verdict):
                outcome = await response.buffer_body()
                if verdict is None and isinstance(response.body, bytes):
                    verdict = classifier.classify_end(response, (), unix)
    except TimeoutError:
        if commit_at < deadline or verdict is not None or not can_take_over():
            return response, verdict
        response.close()
        outcome = Failure(Fault.TIMEOUT, "the response's body did not arrive in time")
    except BaseException:
        response.close()
        raise
    return outcome, verdict if outcome is response else classifier.classify_outcome(outcome, unix)


async def _classify_call(
    state: RequestState, response: Response, body: Body, deadline: float
) -> tuple[Outcome, Verdict | None]:
    """A status that follows the headers with no message between can still be retried."""
    classifier, unix = state.classifier, state.clock.unix
    with contextlib.suppress(TimeoutError):
        async with SocketTimeout(min(deadline, state.clock.now() + CALL_HOLD)):
            await body.peek(1)
    if body.size or (end := body.end) is None or end.abort is not None:
        return response, None
    if end.failure is not None:
        return end.failure, classifier.classify_outcome(end.failure, unix)
    return response, classifier.classify_end(response, end.trailers, unix)


def _is_repeatable_call(state: RequestState) -> bool:
    request = state.request
    has_ended = request.body is None or request.body.has_arrived()
    return request.is_grpc and has_ended and state.repeatable and state.stays_replayable()


def _is_buffered(response: Response, verdict: Verdict | None) -> bool:
    is_small = response.length is not None and response.length <= BUFFERED
    return is_small and not (verdict is not None and verdict.transient)


async def _read(body: Body, reader: Reader) -> None:
    """Until the reader is done, or the body turns out to be cut."""
    while not reader.done:
        wanted = reader.wanted()
        arrived = await body.peek(wanted)
        reader.show(arrived, body.has_arrived())
        if len(arrived) < wanted:
            return
