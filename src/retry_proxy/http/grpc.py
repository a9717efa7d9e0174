"""What gRPC says in headers and trailers: its PROTOCOL-HTTP2.md, and its proposal A6 on retries."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from math import ceil
from urllib.parse import quote

from retry_proxy.http import heads
from retry_proxy.http.heads import Field
from retry_proxy.http.messages import HIGH_WATER, Body, Request, Response
from retry_proxy.http.outcome import Failure, Fault, GrpcStatus, Outcome
from retry_proxy.http.replay import Quota, Quotas, ReplayBody
from retry_proxy.http.transport import Transport, UpstreamRequest
from retry_proxy.net.timer import SocketTimeout

CONTENT_TYPE = b"content-type", b"application/grpc"
EMPTY_MESSAGE = bytes(5)  # not compressed, and of length 0
PUSHBACK = "grpc-retry-pushback-ms"
PREVIOUS_ATTEMPTS = "grpc-previous-rpc-attempts"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
LONGEST_MESSAGE = 512  # characters. Encoded, they fit the 8 KiB of trailers that clients allow.

OK = GrpcStatus.OK  # Python 3.11 is slow to look up a member
_TYPES = "application/grpc", "application/grpc+", "application/grpc;"
_BY_NUMBER = {str(status.number): status for status in GrpcStatus}
# What a client makes of a response that has no status, and of a reset by its error code.
_BY_HTTP_STATUS = {
    400: GrpcStatus.INTERNAL,
    401: GrpcStatus.UNAUTHENTICATED,
    403: GrpcStatus.PERMISSION_DENIED,
    404: GrpcStatus.UNIMPLEMENTED,
    **dict.fromkeys((429, 502, 503, 504), GrpcStatus.UNAVAILABLE),
}
_BY_RESET = {
    7: GrpcStatus.UNAVAILABLE,
    8: GrpcStatus.CANCELLED,
    11: GrpcStatus.RESOURCE_EXHAUSTED,
    12: GrpcStatus.PERMISSION_DENIED,
}
_OF_OUR_ERRORS = {
    404: GrpcStatus.UNIMPLEMENTED,
    **dict.fromkeys((429, 431), GrpcStatus.RESOURCE_EXHAUSTED),
    **dict.fromkeys((408, 504), GrpcStatus.DEADLINE_EXCEEDED),
}
_SERVING = b"\0\0\0\0\2\x08\x01"  # a message of two bytes: field 1 is 1
_NOT_METADATA = heads.FRAMING | {b"content-type", b"cache-control", b"grpc-status", b"grpc-message"}
_TIMEOUT = re.compile("([0-9]{1,8})([HMSmun])")
_SECONDS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "S": 1.0, "M": 60.0, "H": 3600.0}
_MILLISECONDS = re.compile("[0-9]{1,10}")
_UNENCODED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def is_grpc(content_type: str | None) -> bool:
    """Not `application/grpc-web`, which is ordinary HTTP."""
    return (content_type or "")[:17].lower() in _TYPES


def final_status(response: Response, trailers: Sequence[Field] = ()) -> GrpcStatus:
    """As the client reads it. A trailers-only response has it in the head."""
    if (trailers := trailers or response.trailers) and trailers[0] == (b"grpc-status", b"0"):
        return OK
    text = heads.first_value(heads.to_lines(trailers) + response.lines, "grpc-status")
    if text is None:
        return _BY_HTTP_STATUS.get(response.status, GrpcStatus.UNKNOWN)
    return _BY_NUMBER.get(text, GrpcStatus.UNKNOWN)


def status_of_cut(reset_code: int | None) -> GrpcStatus:
    """Without a code, it was the connection that was lost."""
    if reset_code is None:
        return GrpcStatus.UNAVAILABLE
    return _BY_RESET.get(reset_code, GrpcStatus.INTERNAL)


def timeout(request: Request) -> float | None:
    """In seconds. One that cannot be read is left for the server to refuse."""
    given = _TIMEOUT.fullmatch(text) if (text := request.header("grpc-timeout")) else None
    return None if given is None else int(given[1]) * _SECONDS[given[2]]


def timeout_field(seconds: float) -> Field:
    """Rounded up, so that the server never gives up before its client does."""
    for unit in "mSMH":
        if (count := max(1, ceil(round(seconds / _SECONDS[unit], 6)))) < 10**8:
            break
    return b"grpc-timeout", f"{count}{unit}".encode()


def pushback(text: str) -> float | None:
    """The seconds to wait. None, for what is negative or no 32-bit number, forbids a retry."""
    return int(text) / 1000 if _MILLISECONDS.fullmatch(text) and int(text) < 2**31 else None


def pushback_field(seconds: float | None) -> Field:
    return PUSHBACK.encode(), b"%d" % (-1 if seconds is None else round(seconds * 1000))


def status_fields(status: GrpcStatus, message: str = "") -> list[Field]:
    fields = [(b"grpc-status", b"%d" % status.number)]
    if words := quote(heads.encode(message.strip()[:LONGEST_MESSAGE]), _UNENCODED):
        fields.append((b"grpc-message", words.encode()))
    return fields


def trailers_only(status: GrpcStatus, message: str = "", more: Sequence[Field] = ()) -> Response:
    return Response(200, [CONTENT_TYPE, *status_fields(status, message), *more])


def metadata(response: Response) -> list[Field]:
    """Those of an HTTP response's headers that a call can be given."""
    return heads.without(response.fields, _NOT_METADATA)


def from_error(error: Response, message: str, reset_code: int | None = None) -> Response:
    """One of the proxy's own errors, in the form that a gRPC client can read."""
    status = status_of_cut(reset_code if error.status == 502 else None)
    more = heads.without(metadata(error), frozenset({b"retry-after"}))
    if (wait := heads.number(error.header("retry-after"))) is not None:
        more.append(pushback_field(wait))
    return trailers_only(_OF_OUR_ERRORS.get(error.status, status), message, more)


async def check_health(transport: Transport, probe: UpstreamRequest) -> Outcome:
    """Send the probe as a call. A server without the health service passes, as in proposal A17."""
    probe.method, probe.target, probe.client = "POST", HEALTH_CHECK, Request("POST", HEALTH_CHECK)
    probe.client.is_grpc = probe.client.accepts_trailers = True
    probe.lines += heads.to_lines([CONTENT_TYPE])
    probe.body = ReplayBody(Body(whole=EMPTY_MESSAGE), None, HIGH_WATER, Quotas(Quota(HIGH_WATER)))
    response = await transport.send(probe)
    if not isinstance(response, Response):
        return response
    body = response.body if isinstance(response.body, Body) else Body(whole=response.body)
    with suppress(TimeoutError), closing(body):
        async with SocketTimeout(probe.deadline):
            await body.peek(HIGH_WATER)
    status = final_status(response, body.end.trailers if body.end else ())
    if status is GrpcStatus.UNIMPLEMENTED or (status is OK and body.take() == _SERVING):
        return response
    answer = "not serving" if status is OK else status
    return Failure(Fault.INVALID, f"the health check answered {answer}")
