"""How a sick upstream behaves. The simulator and the real flaky server both act this out."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from math import floor, inf
from random import Random
from typing import Literal, NamedTuple

from retry_proxy.http import grpc
from retry_proxy.http.heads import HeaderLookup
from retry_proxy.http.messages import Body, End, Response
from retry_proxy.http.outcome import Failure, Fault, GrpcStatus

POISON_PATH = "/poison"  # always fails
LATENCY_SPREAD = 0.2  # each response takes its latency, give or take this share

_LINE = b"The flaky upstream has answered this request, and did so whole.\n"
_FAILED = "The flaky upstream has failed this request on purpose."
_ETAG = '"1"'
_RANGE = re.compile(r"bytes=([0-9]{1,15})-")
_CUT = End(failure=Failure(Fault.RESET))
_LAST_FIELD = (2**29 - 1) << 3 | 2  # protobuf's highest field number, holding bytes


class Outage(NamedTuple):
    """A time in which every request fails. `refuse` is a restart that finishes its work first."""

    kind: Literal["refuse", "error", "hang", "stall"]
    start: float
    length: float
    every: float = inf

    def covers(self, now: float) -> bool:
        return now >= self.start and (now - self.start) % self.every < self.length

    def next_change(self, now: float) -> float:
        if now < self.start:
            return self.start
        phase = (now - self.start) % self.every
        return now - phase + (self.length if phase < self.length else self.every)


class Quota(NamedTuple):
    """A rate limit, and what a request beyond it gets."""

    rate: float
    burst: int | None = None  # of a token bucket; None for windows of one second
    status: int = 429
    retry_after: int | None = 1


@dataclass(frozen=True, slots=True)
class Behaviour:
    """How fast an upstream is, and which faults it has."""

    latency: float = 0.005
    error_share: float = 0.0
    error_status: int = 503
    slow_share: float = 0.0
    slow_latency: float = 0.5
    reset_share: float = 0.0  # carried out, and then the connection is dropped
    cut_share: float = 0.0  # the body breaks off halfway
    body_size: int = 64
    outage: Outage | None = None
    quota: Quota | None = None
    capacity: float | None = None  # a second, of a FIFO queue that serves abandoned requests too
    replay: "Callable[..., Reply] | None" = None  # in place of all that, by request and time


class Reply(NamedTuple):
    """What an upstream does with one request."""

    delay: float
    status: int = 200
    ending: Literal["whole", "reset", "cut"] | Fault = "whole"
    retry_after: int | None = None


class Model:
    """Draws replies for a `Behaviour`, and keeps the state of its queue and quota."""

    def __init__(self, behaviour: Behaviour, random: Random) -> None:
        self.behaviour = behaviour
        self._random = random
        self.reset()

    def reset(self) -> None:
        """Empty the queue and fill the quota, for a clock that starts again from zero."""
        self._queue_ends = 0.0
        self._tokens = inf
        self._tokens_at = -inf

    def refuses(self, now: float) -> bool:
        return self._suffers("refuse", now)

    def reply(self, now: float, path: str = "/") -> Reply:
        behaviour, draw = self.behaviour, self._random.random
        if self._suffers("hang", now):
            return Reply(inf)
        if (quota := behaviour.quota) is not None and not self._within(quota, now):
            return Reply(0.001, quota.status, retry_after=quota.retry_after)
        usual = behaviour.slow_latency if draw() < behaviour.slow_share else behaviour.latency
        delay = usual * (1 + LATENCY_SPREAD * (2 * draw() - 1)) + self._queueing(now)
        if path == POISON_PATH or self._suffers("error", now) or draw() < behaviour.error_share:
            return Reply(delay, behaviour.error_status)
        if draw() < behaviour.reset_share:
            return Reply(delay, ending="reset")
        return Reply(delay, ending="cut" if draw() < behaviour.cut_share else "whole")

    def _suffers(self, kind: str, now: float) -> bool:
        outage = self.behaviour.outage
        return outage is not None and outage.kind == kind and outage.covers(now)

    def _queueing(self, now: float) -> float:
        begins, outage = max(now, self._queue_ends), self.behaviour.outage
        if outage is not None and self._suffers("stall", begins):
            begins = outage.next_change(begins)
        if self.behaviour.capacity is not None:
            self._queue_ends = begins + 1 / self.behaviour.capacity
        return begins - now

    def _within(self, quota: Quota, now: float) -> bool:
        if quota.burst is not None:
            self._tokens = min(quota.burst, self._tokens + (now - self._tokens_at) * quota.rate)
        elif self._tokens_at < floor(now):
            self._tokens = quota.rate
        self._tokens_at = now
        allowed = self._tokens >= 1
        self._tokens -= allowed
        return allowed


def response_to(header: HeaderLookup, reply: Reply, size: int) -> Response:
    """For a request with these headers. A good response has `size` bytes, and can be resumed."""
    headers = {"Content-Type": "text/plain"}
    if reply.status != 200:
        headers |= {"Retry-After": str(reply.retry_after)} if reply.retry_after else {}
        return Response.of(reply.status, headers, f"{_FAILED}\n")
    status, body = 200, body_of(size)
    wanted = _RANGE.fullmatch(header("range") or "")
    if wanted and header("if-range") in (None, _ETAG) and (first := int(wanted[1])) < size:
        status, body = 206, body[first:]
        headers["Content-Range"] = f"bytes {first}-{size - 1}/{size}"
    headers |= {"ETag": _ETAG, "Accept-Ranges": "bytes", "Content-Length": str(len(body))}
    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    content = _ending(body, _CUT) if reply.ending == "cut" else body
    return Response(status, fields, content, len(body), HTTPStatus(status).phrase.encode())


def response_to_call(error: GrpcStatus, reply: Reply, size: int) -> Response:
    """A spent quota is `resource_exhausted`, and any other failure is `error`."""
    if reply.status != 200:
        status = GrpcStatus.RESOURCE_EXHAUSTED if reply.status == 429 else error
        wait = [grpc.pushback_field(reply.retry_after)] if reply.retry_after else []
        return grpc.trailers_only(status, _FAILED, wait)
    end = _CUT if reply.ending == "cut" else End(grpc.status_fields(GrpcStatus.OK))
    return Response(200, [grpc.CONTENT_TYPE], _ending(message_of(size), end))


def _ending(data: bytes, end: End) -> Body:
    body = Body(whole=data if end.is_whole else data[: len(data) // 2])
    body.finish(end)
    return body


@cache
def body_of(size: int) -> bytes:
    return (_LINE * (size // len(_LINE) + 1))[:size]


@cache
def message_of(size: int) -> bytes:
    """Framed. Its text is in a field that no type defines, so it is valid as any of them."""
    message = _varint(_LAST_FIELD) + _varint(size) + body_of(size) if size else b""
    return b"\0" + len(message).to_bytes(4) + message


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low | 128]) + _varint(rest) if rest else bytes([low])
