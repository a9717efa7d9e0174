"""One request from end to end: route, serve, respond, record."""

import asyncio
import contextlib
from collections.abc import Callable

from retry_proxy.downstream.server import ClientLimits, DownstreamRequest
from retry_proxy.http.forwarding import HOP_LIMITED, hops_left
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.proxy.respond import ALLOW, finish_response, respond, respond_with_error
from retry_proxy.retry.route import Result
from retry_proxy.retry.state import RequestState
from retry_proxy.routing.router import Router
from retry_proxy.telemetry.recorder import Recorder


class Handler:
    """Is given every request, whatever its protocol. It is cancelled if the client leaves."""

    def __init__(
        self,
        router: Router,
        unmatched: Recorder,
        observe: Callable[[Request, Recorder], Recorder] | None = None,
    ) -> None:
        """`observe` may put other events in the place of a request's recorder."""
        self.in_flight = 0
        self.out_of_time = False  # once set, a cancelled request is the shutdown's doing
        self._unmatched = unmatched
        self._observe = observe
        self.use_router(router)

    def use_router(self, router: Router) -> None:
        """New requests go by this router; those under way keep their routes."""
        self.router = router
        limits = router.table.limits
        self._most_in_flight = limits.in_flight
        self.client_limits = ClientLimits(
            limits.header_size, limits.client_idle, limits.min_body_rate
        )

    async def handle(self, request: DownstreamRequest) -> None:
        try:
            route, recorder = self.router.routes[self.router.table.find(request)]
        except Abort as refusal:
            self.reject(request, refusal)
            return

        events = recorder if self._observe is None else self._observe(request, recorder)
        state = RequestState(route.config, route.clock, route.quotas, request, events)
        recorder.in_flight[request] = state.started
        self.in_flight += 1
        result = None
        try:
            if self.in_flight + len(self.router.background) > self._most_in_flight:
                route.admission.live.waiters.make_room_for(state)
            request.accept(route.config.wire)
            is_last_hop = request.method in HOP_LIMITED and hops_left(request) == 0
            try:  # as `Route.result_for` does, but every request would pay for that coroutine
                result = _as_last_hop(state) if is_last_hop else await route.serve(state)
            except Abort as abort:
                result = Result.interrupted(state, abort)
            if not respond(request, result):
                await finish_response(request, result)
        except Abort as abort:
            result = _give_up(request, state, abort, result)
        except asyncio.CancelledError:
            reason = Reason.SHUTDOWN if self.out_of_time else Reason.CLIENT_LEFT
            result = _give_up(request, state, Abort(reason), result)
            raise
        except Exception as error:
            recorder.crashed(error)
            result = _give_up(request, state, Abort(Reason.INTERNAL), result)
        finally:
            self.in_flight -= 1
            state.close()
            if result is not None:
                result.close()
                events.finished(request, request.status, result.abort, result)

    def reject(self, request: DownstreamRequest, abort: Abort) -> None:
        """Respond to a request that belongs to no route."""
        recorder = self._unmatched
        events = recorder if self._observe is None else self._observe(request, recorder)
        _tell(request, abort, None)
        events.finished(request, request.status, abort, None)


def _as_last_hop(state: RequestState) -> Result:
    """For `Max-Forwards: 0`. TRACE is refused, since its echo would show credentials."""
    if state.request.method == "TRACE":
        return Result(state, Abort(Reason.BAD_REQUEST, "the proxy does not answer TRACE", 405))
    state.set_response(Response.of(200, {"Allow": ALLOW}))
    return Result(state)


def _give_up(
    request: DownstreamRequest, state: RequestState, abort: Abort, result: Result | None
) -> Result:
    result = result or Result.interrupted(state, abort)
    if not (abort.reason is Reason.CLIENT_LEFT and request.status and result.is_healthy_stream()):
        result.abort = abort.without_frames()
    _tell(request, abort, result)
    return result


def _tell(request: DownstreamRequest, abort: Abort, result: Result | None) -> None:
    """The client, as far as that is still possible. Never waits, and never raises."""
    if request.status or abort.reason is Reason.CLIENT_LEFT:
        request.abort()
        return
    with contextlib.suppress(Abort):
        if not respond_with_error(request, abort, result):
            request.abort()  # it is not reading, so more refusals would only pile up
