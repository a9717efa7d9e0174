"""A route that is ready to serve: the seam by which a layer joins it, and what that returns."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Self

from retry_proxy.http.messages import Body, End, Request, Response, Sink
from retry_proxy.http.outcome import Abort, Failure, Fault, Kind, Reason
from retry_proxy.http.replay import Quotas
from retry_proxy.net.timer import Clock
from retry_proxy.protection.admission import Admission
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.events import Events
from retry_proxy.retry.attempt import Attempt
from retry_proxy.retry.classifier import RouteSettings
from retry_proxy.retry.reading import read_request
from retry_proxy.retry.resume import Download, announced_length, may_ask_for_rest, resumable
from retry_proxy.retry.state import RequestState

# Given an attempt whose body was cut, returns one whose response should be the missing part.
Resume = Callable[[Attempt], Awaitable[Attempt | None]]

_FIRST = Kind.FIRST  # every success asks, and Python 3.11 is slow to look up a member


class Result:
    """Holds a connection and a permit until the body is relayed. Its owner must `close` it."""

    # Set by a layer that serves a request which has failed. That does not make it a success.
    served_by: str | None = None
    lines = b""  # headers to add

    def __init__(
        self,
        state: RequestState,
        abort: Abort | None = None,
        attempt: Attempt | None = None,
        resume: Resume | None = None,
    ) -> None:
        self.state = state
        self.abort = abort  # None for a success
        self.attempt = attempt  # the successful one, whose response is being relayed
        self._resume = resume
        kind = _FIRST if attempt is None else attempt.kind
        self.via = "hold" if attempt and attempt.held and kind is _FIRST else kind  # for a success
        self.response = state.response  # a failed request may still have the upstream's last
        self.took = state.clock.loop.time() - state.started

    @classmethod
    def failure(cls, state: RequestState, abort: Abort) -> Self:
        """A refusal would invite a second run, so it is withheld if an earlier attempt has run."""
        if state.response and state.response.is_refusal() and state.must_not_be_repeated():
            state.set_response(None)
        return cls(state, abort)

    @classmethod
    def interrupted(cls, state: RequestState, abort: Abort) -> Self:
        """For a cause that is not the upstream's. No response of the upstream's is given."""
        result = cls(state, abort.without_frames())
        result.response = None
        return result

    def is_healthy_stream(self) -> bool:
        """Whether the response may have no end, so that to leave it is the usual way to finish."""
        is_stream = self.response is not None and self.response.length is None
        return is_stream and self.abort is None and not self.state.is_client_out_of_time()

    async def pipe_to(self, sink: Sink) -> End:
        """Pass on the whole body, resuming it if need be. Raises Abort if it stays cut."""
        assert self.response is not None
        # Only a download that may be resumed pays for counting each piece.
        download = resumable(self.response) if self.state.request.method == "GET" else None
        counter = CountingSink(sink)
        end = await _pipe(self.response, counter if download else sink)
        while end.failure is not None:
            if (part := await self._fetch_rest(end.failure, download, counter.sent)) is None:
                raise Abort(Reason.RESPONSE_STARTED, end.failure.error)
            end = await counter.resume(part)
        self.classify_end(end)
        return end

    def classify_end(self, end: End) -> None:
        """Trailers can make a failure of a whole response. It is too late for a retry."""
        assert self.response is not None
        state = self.state
        verdict = state.classifier.classify_end(self.response, end.trailers, state.clock.unix)
        if verdict is not None:
            self.abort = self.abort or Abort(Reason.RESPONSE_STARTED)
            if self.attempt is not None:
                self.attempt.verdict = verdict

    def close(self) -> None:
        if self.attempt is not None:
            self.attempt.end()

    async def _fetch_rest(
        self, cut: Failure, download: Download | None, sent: int
    ) -> Response | None:
        """These attempts count toward `max_attempts` like any other, but have a fresh `total`."""
        state, broken = self.state, self.attempt
        state.set_response(None)
        if broken is None or self._resume is None:
            return None
        state.note_failure(broken.endpoint, cut)
        broken.cut(cut)
        if download is None or not may_ask_for_rest(state.request):
            return None
        state.begin_resume(download.rest(sent), download.validator)
        self.attempt, self.via = await self._resume(broken), Kind.RESUME
        part = state.response
        return part if self.attempt and part and download.continued_by(part, sent) else None


class CountingSink:
    """Stands before the client, and sees to it that each resumed part fills its range exactly."""

    def __init__(self, sink: Sink) -> None:
        self.sent = 0
        self.drain = sink.drain
        self._sink = sink
        self._promised = inf

    def write(self, data: bytes) -> bool:
        self.sent += len(data)
        if self.sent > self._promised:
            raise Abort(Reason.RESPONSE_STARTED, "the resumed part is longer than its range")
        return self._sink.write(data)

    async def resume(self, part: Response) -> End:
        self._promised = self.sent + (announced_length(part) or 0)
        if (end := await _pipe(part, self)).is_whole and self.sent < self._promised:
            return End(failure=Failure(Fault.RESET, "the resumed part is shorter than its range"))
        return end


async def _pipe(response: Response, sink: Sink) -> End:
    body = response.body
    return await (Body(whole=body) if isinstance(body, bytes) else body).pipe_to(sink)


# Gets the best response that there is. A layer wraps one of these, and is one. It raises Abort if
# the cause is not the upstream's, and is cancelled if the client leaves.
Serve = Callable[[RequestState], Awaitable[Result]]


@dataclass(frozen=True, slots=True)
class Route:
    """Its settings, joined to its breakers, budgets and queues."""

    config: RouteSettings
    clock: Clock
    quotas: Quotas
    serve: Serve
    admission: Admission  # to the route's own upstream
    endpoints: tuple[Endpoint, ...]  # of every upstream that it sends to
    series: Mapping[str, Sequence[str]]  # by metric, the label values that its layers add

    def begin(self, request: Request, events: Events) -> RequestState:
        return RequestState(self.config, self.clock, self.quotas, request, events)

    async def result_for(self, state: RequestState) -> Result:
        """Serve the request. A layer's refusal is a result like any other."""
        try:
            return await self.serve(state)
        except Abort as abort:
            return Result.interrupted(state, abort)


def reading_requests(inner: Serve) -> Serve:
    """The layer for a policy that goes by what a request's body says."""

    async def serve(state: RequestState) -> Result:
        if state.classifier.needs_body(state.request):  # no local: it would outlast every wait
            state.note_content(await read_request(state.policy, state.request))
        return await inner(state)

    return serve
