"""Serving the original request, which has claimed its key, in a task that outlives its client.

The task serves it as any other, hands the client the result as soon as there is a head, and
settles the claim when the body has ended. `_ended` settles it if the task did not get that far.
"""

import asyncio
import copy
from collections.abc import Callable, Sequence
from math import inf

from retry_proxy.config.policy_schema import DedupeSection
from retry_proxy.features.dedupe.claims import Claim, Claims
from retry_proxy.features.dedupe.fingerprint import BodyHash
from retry_proxy.features.dedupe.records import StoredResponse
from retry_proxy.http import heads, links
from retry_proxy.http.identity import digest
from retry_proxy.http.messages import HIGH_WATER, Body, End, Response, Sink
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.http.replay import Tee
from retry_proxy.http.transport import Timeouts
from retry_proxy.net.flow import READ_SIZE
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.retry.route import Result, Serve
from retry_proxy.retry.state import RequestState

HOUR, DAY = 3600.0, 86400.0

_REPLAYED = (b"X-Retry-Replayed", b"true")


def longest_run(timeouts: Timeouts) -> float:
    """The time to allow for a request at one upstream, even where no timeout would end it."""
    return HOUR if timeouts.is_total_soft else min(timeouts.total, DAY)


class Original:
    """Runs the request that has a key, and settles its claim whatever happens."""

    def __init__(
        self, claims: Claims, state: RequestState, settings: DedupeSection, claim: Claim, key: bytes
    ) -> None:
        self._claims = claims
        self._state = state
        self._settings = settings
        self._claim = claim
        self._upload = state.body  # a fallback may put another in its place
        self._hashed: BodyHash | None = None  # for a body that is yet to arrive
        if state.body is not None and not claim.record.body.whole:
            self._hashed = BodyHash(key, state.request)
            state.body.on_piece = self._hashed.update
        self._result: asyncio.Future[Result] = state.clock.loop.create_future()
        self._task: asyncio.Task[None] | None = None
        self._tee: Tee | None = None
        self._relayed: _Relayed | None = None
        self._timers: list[asyncio.TimerHandle] = []

    async def run(self, serve: Serve) -> Result:
        loop, result = self._state.clock.loop, self._result
        if (until := self._state.outlast_client()) != inf:
            self._timers.append(loop.call_at(until, self._stop_waiting))
        self._task = loop.create_task(self._serve(serve))
        self._task.add_done_callback(self._ended)
        try:
            return await result
        except asyncio.CancelledError:
            if not result.cancelled():
                result.result().close()
            self._client_done()
            raise

    def _stop_waiting(self) -> None:
        """The client's deadline has passed. Its retry may yet find the response."""
        if not self._result.done():
            self._result.set_result(Result.interrupted(self._state, Abort(Reason.DEADLINE)))
            self._client_done()

    async def _serve(self, serve: Serve) -> None:
        try:
            result = await serve(self._state)
        except Abort as abort:
            result = Result.interrupted(self._state, abort)
        response, is_handed_over = result.response, False
        try:
            if self._may_run_again(result):
                self._claim.release()
            elif response is None or not self._is_storable(result, response):
                self._finish()
            elif isinstance(response.body, bytes):
                self._finish(result, response.body, response.trailers)
            else:
                await self._relay(result)
            if response is None or isinstance(response.body, bytes):
                await self._claim.stored.wait()  # a crash must not lose what a client was told
            if not self._result.done():
                self._result.set_result(result)
                is_handed_over = True
        finally:
            if not is_handed_over:
                self._state.set_response(None)
                result.close()

    async def _relay(self, result: Result) -> None:
        """The client gets the body as it comes, and the record gets it once it is whole."""
        relayed = self._relayed = _Relayed(result, self._claim, self._client_done)
        tee = self._tee = Tee(relayed, self._claims.memory, self._settings.max_size, self._finish)
        if self._result.done():
            self._client_done()
        else:
            self._result.set_result(relayed)
        end = End(abort=Abort(Reason.INTERNAL))
        try:
            end = await result.pipe_to(tee)
            if tee.copy is not None:
                self._finish(result, bytes(tee.copy), end.trailers)
        except Abort as abort:
            end = End(abort=abort.with_traceback(None))
        finally:
            tee.copy = None
            relayed.unread.finish(end)
            self._refund()

    def _refund(self) -> None:
        """The copy stays charged until the client has gone, which may not have read that much."""
        if self._tee and self._tee.copy is None and self._relayed and self._relayed.has_left:
            self._tee.close()
            self._tee = self._relayed = None

    def _client_done(self) -> None:
        """The client has gone, or has had all of its response. May be repeated."""
        task, relayed = self._task, self._relayed
        if relayed is not None:
            relayed.has_left = True
            relayed.unread.take()
            self._refund()
        if task is None or task.done():
            return
        self._claims.detached.add(task)
        if not self._state.may_have_side_effects() or self._claim.settled.is_set():
            task.cancel()  # there is nothing for a retry to find
            return
        # A stream need never end, nor need an attempt that has no hard limit.
        timeouts, loop = self._state.policy.timeouts, self._state.clock.loop
        if relayed is not None or timeouts.is_total_soft or timeouts.total > DAY:
            self._timers.append(loop.call_later(longest_run(timeouts), task.cancel))

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._claims.detached.discard(task)
        while self._timers:
            self._timers.pop().cancel()
        if self._state.may_have_side_effects():
            self._finish()
        else:
            self._claim.release()
        if not task.cancelled() and (error := task.exception()) is not None:
            assert isinstance(error, Exception)
            self._state.events.crashed(error)
        if not self._result.done():
            self._result.set_result(Result.interrupted(self._state, Abort(Reason.INTERNAL)))
        self._state.close()
        # A result and a cancelled task both lead back here, and would keep the bodies in a cycle.
        del self._result
        self._task = None

    def _may_run_again(self, result: Result) -> bool:
        """A fallback that the proxy made is not stored, and is no reason to refuse a PUT."""
        state = self._state
        is_made_up = result.served_by in ("static", "last_good")
        return not state.may_have_side_effects() or (is_made_up and state.idempotent)

    def _is_storable(self, result: Result, response: Response) -> bool:
        size = len(response.body) if isinstance(response.body, bytes) else response.length or 0
        is_real = result.served_by in (None, "upstream") and not response.synthetic
        return is_real and response.tunnel is None and size <= self._settings.max_size

    def _finish(
        self, result: Result | None = None, body: bytes = b"", trailers: Sequence[heads.Field] = ()
    ) -> None:
        """Without a result, the outcome is unknown. Does nothing if the claim is settled."""
        if self._claim.settled.is_set():
            return
        sent, upload = self._claim.record.body, self._upload
        if self._hashed is not None and upload is not None:
            if upload is not self._state.body:  # it was read whole, and the rest never sent
                self._hashed.update(upload.source.take())
                upload.end()
            sent = self._hashed.digest(upload.trailers if upload.ended else None)
        stored = None if result is None else _to_stored(result, body, trailers)
        self._claim.finish(self._settings.ttl, sent, stored)


class _Relayed(Result):
    """The client's end of a response that the task is reading, and the sink that the task fills.

    Until the claim is settled the upstream sets the pace, so a stalled client cannot keep its own
    retry waiting. If the body proves too large to store, the client sets the pace from then on.
    """

    def __init__(self, result: Result, claim: Claim, on_close: Callable[[], None]) -> None:
        super().__init__(result.state, result.abort)
        self.served_by, self.lines, self.via = result.served_by, result.lines, result.via
        self._settled, self._on_close = claim.settled, on_close
        self.has_left = False
        self._room = room = asyncio.Event()
        room.set()
        assert self.response is not None
        self.response = copy.copy(self.response)
        self.response.body = self.unread = Body(lambda go: room.set() if go else room.clear())

    def write(self, data: bytes) -> bool:
        if not self.has_left:
            self.unread.put(data)
        elif self._settled.is_set():
            raise Abort(Reason.CLIENT_LEFT)
        return self._settled.is_set() and not self._room.is_set()

    async def drain(self) -> None:
        if self._settled.is_set():
            await self._room.wait()

    def close(self) -> None:
        self._on_close()


class Replayed(Result):
    """A stored response on its way to a duplicate."""

    stored: StoredResponse  # counts as in use for as long as it is referred to: see `Claims.share`

    async def pipe_to(self, sink: Sink) -> End:
        """In pieces, since framing and TLS copy what they are given, for each client."""
        body = self.stored.body
        for start in range(0, len(body), READ_SIZE):
            if sink.write(body[start : start + READ_SIZE]):
                await sink.drain()
        end = End(self.stored.trailers)
        self.classify_end(end)
        return end


def _to_stored(result: Result, body: bytes, trailers: Sequence[heads.Field]) -> StoredResponse:
    response, responder = result.response, result.state.responder
    assert response is not None
    return StoredResponse(
        response.status,
        response.phrase,
        response.fields,
        response.length,
        len(body),
        body,
        trailers,
        _name(responder) if responder else "",
        result.abort.reason if result.abort else None,
        result.served_by is not None,
    )


def replay(state: RequestState, stored: StoredResponse, endpoints: Sequence[Endpoint]) -> Result:
    """A duplicate counts as a success if the original did.

    Its links are rewritten for this client, not for the first one.
    """
    fields = [*heads.without(stored.headers, frozenset({_REPLAYED[0].lower()})), _REPLAYED]
    response = Response(stored.status, fields, stored.body, stored.length, stored.phrase)
    response.has_links = any(name.lower() in links.NAMES for name, _ in fields)
    if stored.trailers or len(stored.body) > HIGH_WATER:
        response.body = Body()  # a stream, which `Replayed.pipe_to` writes
    responder = next((each for each in endpoints if _name(each) == stored.responder), endpoints[0])
    state.set_response(response, responder)
    result = Replayed(state, None if stored.reason is None else Abort(stored.reason))
    if stored.from_fallback:
        result.served_by, result.lines = "upstream", b"\r\nX-Retry-Fallback: upstream"
    result.stored, result.via = stored, "dedupe"
    return result


def _name(endpoint: Endpoint) -> str:
    """Its base path may hold a token."""
    return digest(map(heads.encode, (endpoint.url.origin, endpoint.url.base))).hex()[:16]
