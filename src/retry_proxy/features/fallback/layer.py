"""The layer that tries the other upstream, then the last good response, then the static one."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from retry_proxy.config.compiled import RouteConfig, Upstream
from retry_proxy.features.fallback.last_good import Key, LastGood, LastGoodCache
from retry_proxy.http import grpc
from retry_proxy.http.messages import CONTINUE, Body, End, Response
from retry_proxy.http.outcome import Abort, GrpcStatus, Reason
from retry_proxy.http.replay import ReplayBody
from retry_proxy.net.timer import CLOCK_SLACK, SocketTimeout
from retry_proxy.retry.route import Result, Serve
from retry_proxy.retry.state import RequestState
from retry_proxy.telemetry.metrics import layer_counter

LARGEST = 4 * 1024 * 1024  # it is parsed on the loop
MOST_MEMBERS = 1000

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_ERRORS = (500, 502, 503, 504)  # for which a stale response may stand in (RFC 5861, 4)
_NO_KEY = Key(b"", b"", frozenset())
_COUNTER = layer_counter("fallbacks_total", "kind", "Requests served by a fallback.")
_NAME = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
_DECODER = json.JSONDecoder()


class Fallbacks:
    """Serves a request that `inner` has failed. All three kinds share one `after`."""

    def __init__(
        self,
        inner: Serve,
        config: RouteConfig,
        other: Serve | None,
        cache: Callable[[], LastGoodCache],
    ) -> None:
        """`other` serves from the fallback's upstream. `cache` is called only if one is needed."""
        assert config.fallback is not None
        self._inner = inner
        self._config = config
        self._fallback = config.fallback
        self._other = other
        self._last_good = None if config.fallback.max_age is None else LastGood(cache(), config)
        self.series = {_COUNTER: ["upstream", "static", *["last_good"] * bool(self._last_good)]}

    async def serve(self, state: RequestState) -> Result:
        last_good = self._last_good
        key = last_good.key_of(state.request) if last_good else _NO_KEY
        state.stand_by(self._fallback.after, partial(self._can_serve, state, key))
        try:
            result = await self._inner(state)
            is_due = state.clock.now() + CLOCK_SLACK >= state.hand_over_at
        finally:
            state.stand_down()
        if (abort := result.abort) is None:
            return last_good.keep(key, result) if last_good else result
        # A timeout at `after` is of our own making, whatever the policy says of timeouts.
        was_cut_short = is_due and state.last is not None and state.last.fault is not None
        if abort.reason is Reason.NOT_TRANSIENT and not was_cut_short:
            is_error = result.response is None or result.response.status in _ERRORS
            return (is_error and self._kept(key, result)) or result

        if self._fallback.upstream is not None:
            result = await self._move(state, self._fallback.upstream, result)
        if result.attempt is not None:
            if last_good and state.request.method != "GET":
                last_good.invalidate(key, result)
        elif kept := self._kept(key, result):
            result = kept
        elif static := self._static_for(state, state.must_not_be_repeated()):
            state.set_response(grpc_static(static) if state.request.is_grpc else static)
            result = served_by("static", Result(state, result.abort))
        return result

    def _kept(self, key: Key, failed: Result) -> Result | None:
        state = failed.state
        if not (kept := self._last_good and self._last_good.find(key, state, explain=True)):
            return None
        state.set_response(kept.replay(state.clock.now()), kept.endpoint)
        return served_by("last_good", Result(state, failed.abort))

    async def _move(self, state: RequestState, upstream: Upstream, failed: Result) -> Result:
        """The reason stays that of the route's own upstream."""
        assert self._other is not None
        if objection := upstream.forwarding.objection_to(state.request):
            _warn_skipped(state, objection)
        if not self._may_move(state) or state.clock.now() + CLOCK_SLACK >= state.client_deadline:
            return failed
        state.move(upstream.passes(state.classifier.key_header))
        if (fields := self._fallback.request_json) and not await set_fields(state, fields):
            _warn_skipped(state, "limits.replay_memory has no room in which to change the body")
            return failed
        result = await self._other(state)
        is_unsafe = result.abort is not None and state.may_have_run and not state.idempotent
        result.abort = Abort(Reason.NOT_IDEMPOTENT) if is_unsafe else failed.abort
        is_its_own = result.response not in (None, failed.response)
        return served_by("upstream", result) if is_its_own else result

    def _can_serve(self, state: RequestState, key: Key, after_run: bool) -> bool:
        could_go_on = not after_run or (state.idempotent and state.stays_replayable())
        return bool(
            self._static_for(state, after_run and not state.idempotent)
            or (could_go_on and self._may_move(state))
            or (self._last_good and self._last_good.find(key, state))
        )

    def _may_move(self, state: RequestState) -> bool:
        """The other upstream never saw the request's key, so none counts."""
        upstream = self._fallback.upstream
        return (
            upstream is not None
            and (state.idempotent or not state.may_have_run)
            and state.is_replayable()
            and not (state.attempts and state.request.may_have_left)
            and upstream.forwarding.objection_to(state.request) is None
        )

    def _static_for(self, state: RequestState, may_have_run: bool) -> Response | None:
        """Unless it would tell the client that a write was done, or that none can have been."""
        if (static := self._fallback.response) is None or (may_have_run and static.is_refusal()):
            return None
        request = state.request
        says_done = static.header("grpc-status") == "0" if request.is_grpc else static.status < 300
        is_meant = request.method in _SAFE_METHODS or request.method in self._config.match.methods
        return static if state.repeatable_by == "body" or is_meant or not says_done else None


def _warn_skipped(state: RequestState, why: str) -> None:
    state.events.warn(state.request, "fallback_skipped", fallback="upstream", error=why)


def grpc_static(static: Response) -> Response:
    """Its `grpc-status` header gives the status, and its body the words.

    A call that succeeds must have a message, so it gets an empty one: all fields at their defaults.
    """
    assert isinstance(static.body, bytes)
    status = grpc.final_status(static) if static.header("grpc-status") else GrpcStatus.UNAVAILABLE
    metadata = grpc.metadata(static)
    if status is GrpcStatus.OK:
        body = Body(whole=grpc.EMPTY_MESSAGE)
        body.finish(End(grpc.status_fields(status)))
        return Response(200, [grpc.CONTENT_TYPE, *metadata], body)
    words = static.header("grpc-message") or static.body.decode(errors="replace")
    return grpc.trailers_only(status, words, metadata)


def served_by(kind: str, result: Result) -> Result:
    result.served_by, result.lines = kind, b"\r\nX-Retry-Fallback: %b" % kind.encode()
    return result


async def set_fields(state: RequestState, fields: Mapping[str, object]) -> bool:
    """False if memory is short. Only a JSON object within the limits changes. Raises Abort."""
    body, request, quotas = state.body, state.request, state.quotas
    is_json = "json" in (request.header("content-type") or "").lower()
    if body is None or not is_json or request.header("content-encoding"):
        return True
    size = body.received + body.source.size if body.source.has_arrived() else body.length
    if (size or body.received) > LARGEST:
        return True
    room = min(LARGEST, quotas.memory.limit - quotas.memory.used) if size is None else size
    if not quotas.memory.reserve(room):
        return False
    if request.awaits_continue:
        request.inform(CONTINUE)
    try:
        async with SocketTimeout(state.deadline):
            data = await _read(body, room)
    except TimeoutError:
        raise Abort(Reason.CLIENT_TIMEOUT) from None
    finally:
        quotas.memory.release(room)
    if data is not None and (changed := _with_fields(data, fields)) is not None:
        state.replace_body(changed)
    return data is not None or room == LARGEST


async def _read(body: ReplayBody, most: int) -> bytes | None:
    """All of it, or None if it is too large or cut. It can still be sent afterwards."""
    if body.received > most:
        return None
    data = bytearray()
    while len(data) < body.received:
        data += await body.reread(len(data))
    if not body.ended:
        data += await body.source.peek(most + 1 - len(data))
    return bytes(data) if body.ended or body.source.has_arrived() else None


def _with_fields(data: bytes, fields: Mapping[str, object]) -> bytes | None:
    """The other members stay as they were written: parsing would round their numbers."""
    try:
        text = data.decode("utf-8-sig")
        kept = [member for name, member in _members(text) if name not in fields]
    except (ValueError, RecursionError):
        return None
    return f"{{{','.join([*kept, json.dumps(dict(fields))[1:-1]])}}}".encode()


def _members(text: str) -> Iterator[tuple[str, str]]:
    """The name and the text of each. Raises ValueError if this is no JSON object."""
    if not isinstance(json.loads(text), dict):
        raise ValueError
    at = text.index("{")
    for _ in range(MOST_MEMBERS):
        if (name := _NAME.match(text, at)) is None:
            return
        _, at = _DECODER.raw_decode(text, name.end())
        yield json.loads(name[1]), text[name.start(1) : at]
    raise ValueError
