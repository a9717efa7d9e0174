"""How an attempt can end, and why a request can stop."""

from enum import StrEnum
from typing import Any, Self

_REFUSALS = frozenset({401, 407, 421, 425, 429})


class GrpcStatus(StrEnum):
    """How a gRPC call can end: its name, its number, and its HTTP status by google.rpc.Code."""

    number: int
    http_status: int

    OK = "ok", 0, 200
    CANCELLED = "cancelled", 1, 499
    UNKNOWN = "unknown", 2, 500
    INVALID_ARGUMENT = "invalid_argument", 3, 400
    DEADLINE_EXCEEDED = "deadline_exceeded", 4, 504
    NOT_FOUND = "not_found", 5, 404
    ALREADY_EXISTS = "already_exists", 6, 409
    PERMISSION_DENIED = "permission_denied", 7, 403
    RESOURCE_EXHAUSTED = "resource_exhausted", 8, 429
    FAILED_PRECONDITION = "failed_precondition", 9, 400
    ABORTED = "aborted", 10, 409
    OUT_OF_RANGE = "out_of_range", 11, 400
    UNIMPLEMENTED = "unimplemented", 12, 501
    INTERNAL = "internal", 13, 500
    UNAVAILABLE = "unavailable", 14, 503
    DATA_LOSS = "data_loss", 15, 500
    UNAUTHENTICATED = "unauthenticated", 16, 401

    def __new__(cls, name: str, number: int, http_status: int) -> Self:
        status = str.__new__(cls, name)
        status._value_, status.number, status.http_status = name, number, http_status
        return status


# Failures whatever a policy lists. Any other status is the application's answer, as a 404 is.
GRPC_FAILURES = frozenset(
    {GrpcStatus.UNKNOWN, GrpcStatus.DEADLINE_EXCEEDED, GrpcStatus.INTERNAL, GrpcStatus.DATA_LOSS}
)


class Fault(StrEnum):
    CONNECT = "connect"  # no request byte was written
    RESET = "reset"  # the connection ended before the response did
    TIMEOUT = "timeout"  # no response in time
    INVALID = "invalid"  # a bad certificate, or not HTTP


class Reason(StrEnum):
    """Why a request failed for good. When several apply, the first in this order is given."""

    NO_ROUTE = "no_route"
    BAD_REQUEST = "bad_request"
    CLIENT_LEFT = "client_left"
    CLIENT_TIMEOUT = "client_timeout"
    SHUTDOWN = "shutdown"
    INTERNAL = "internal"
    OVERLOADED = "overloaded"
    DUPLICATE = "duplicate"
    KEY_REUSED = "key_reused"
    STORE_UNAVAILABLE = "store_unavailable"
    RESPONSE_STARTED = "response_started"
    NOT_TRANSIENT = "not_transient"
    NOT_IDEMPOTENT = "not_idempotent"
    TOLD_NOT_TO = "told_not_to"
    NESTED = "nested"
    NOT_REPLAYABLE = "not_replayable"
    ATTEMPTS_EXHAUSTED = "attempts_exhausted"
    DISABLED = "disabled"
    BREAKER_OPEN = "breaker_open"
    RETRY_AFTER = "retry_after"
    DEADLINE = "deadline"
    BUDGET = "budget"


class Kind(StrEnum):
    """Why an attempt is made."""

    FIRST = "first"
    RETRY = "retry"
    HEDGE = "hedge"
    RESUME = "resume"
    FALLBACK = "fallback"


class Cause(StrEnum):
    """Why a request is waiting."""

    BACKOFF = "backoff"
    HOLD = "hold"
    PAUSE = "pause"
    THROTTLE = "throttle"
    DEDUPE = "dedupe"


class Abort(Exception):
    """Why a request ends without success.

    The engine returns one when it gives up on an upstream. A cause that is not the upstream's,
    such as a client that stops sending, is raised from wherever it is noticed.
    """

    def __init__(
        self, reason: Reason, message: str = "", status: int = 0, retry_after: float = 0.0
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.status = status  # 0: the usual one for the reason
        self.retry_after = retry_after  # seconds until it is worth asking again

    def without_frames(self) -> "Abort":
        """For one that is kept after it was raised. Its frames would hold bodies in a cycle."""
        self.__traceback__ = self.__context__ = None
        return self


class BreakerOpen(Abort):
    def __init__(self, retry_after: float, unreachable: bool, trouble: str | None) -> None:
        super().__init__(Reason.BREAKER_OPEN, retry_after=retry_after)
        self.unreachable = unreachable  # whether no URL takes connections
        self.trouble = trouble  # the upstream's latest fault in words, for the log alone


class Outcome:
    """The result of one attempt: a `Response` or a `Failure`."""

    status = 0
    grpc_status: GrpcStatus | None = None  # of a response to a gRPC call, once it has been judged
    fault: Fault | None = None
    error = ""  # the fault in words, for the log
    written = True  # whether any byte of the request may have reached the upstream
    stale = False  # whether a reused connection died before any byte of a response
    already_counted = False  # whether another attempt shared the connection, and reports its loss
    synthetic = False  # whether it was made up. It passes for real, but is never stored.
    body: Any = b""  # of a response

    def header(self, name: str) -> str | None:
        """The value of a response's header, by its lower-case name."""
        return None

    def effective_status(self) -> int:
        """For a response that says 200 whatever has happened, the status that it stands for."""
        return self.status if self.grpc_status is None else self.grpc_status.http_status

    def is_refusal(self) -> bool:
        """Whether the response shows that nothing was done.

        A bare 503 or a 408 does not: gateways send those for a request that ran. What only one
        service documents as a refusal is a rule's `safe_to_repeat`.
        """
        status = self.status
        return status in _REFUSALS or (status == 503 and self.header("retry-after") is not None)

    def describe(self) -> str:
        """For the log."""
        answer = self.grpc_status or self.status
        return self.error or (self.fault or f"the upstream answered {answer}")

    def close(self) -> None:
        """Give up whatever part of the response has not arrived."""


class Failure(Outcome):
    def __init__(
        self, fault: Fault, error: str = "", *, written: bool = True, stale: bool = False
    ) -> None:
        self.fault = fault
        self.error = error
        self.written = written and fault is not Fault.CONNECT
        self.stale = stale


class MalformedResponse(Failure):
    """Its words name the rule that was broken and quote nothing, so a client may be told them."""

    def __init__(self, error: str) -> None:
        super().__init__(Fault.INVALID, error)
