"""The seam towards an upstream: a connection pool, a simulated upstream, or a layer around one."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal, Protocol

from retry_proxy.http.heads import Field
from retry_proxy.http.messages import Message, Request, Response
from retry_proxy.http.outcome import Failure, Fault, Outcome
from retry_proxy.http.replay import ReplayBody
from retry_proxy.net.tls import Tls

AUTO_TOTAL = 60.0
AUTO_IDLE = 300.0


@dataclass(frozen=True, slots=True)
class Timeouts:
    """One that is off is infinite."""

    connect: float
    attempt: float
    total: float
    idle: float  # for a peer that stalls, and a body of declared length
    stream_idle: float = inf  # for any other body, and a tunnel
    is_total_soft: bool = False  # if so, it ends retries and waits, but not the attempt under way

    def gap_in(self, length: int | None) -> float:
        """The longest that the upstream may leave in a body of this declared length."""
        return self.stream_idle if length is None else self.idle


@dataclass(frozen=True, slots=True)
class PoolSettings:
    """How connections to one URL are made and kept."""

    idle: float
    # A server may close an idle connection just as we write to it. A request that could not go
    # again would be lost, so it takes only a connection too young for that.
    idle_unsafe: float
    max_age: float
    head_limit: int
    tls: Tls | None
    protocol: Literal["auto", "http1", "http2"] = "auto"


class ConnectionHealth:
    """How the latest attempts on one connection have ended."""

    def __init__(self) -> None:
        self.failures = 0  # in a row
        self._has_succeeded = False

    def note(self, outcome: Outcome) -> bool:
        """Returns whether it is a failure. That is the server's word, whatever the policy says."""
        if 0 < (outcome.effective_status() if outcome.grpc_status else outcome.status) < 500:
            self.failures, self._has_succeeded = 0, True
            return False
        self.failures += 1
        return True

    def keeps_failing(self) -> bool:
        """Any server fails now and then, so one that has succeeded is forgiven once."""
        return self.failures > self._has_succeeded


class Carrier(Protocol):
    """The connection or stream that a request is on."""

    def give_up(self, request: "UpstreamRequest", failure: Failure, /) -> None:
        """End the request with this failure, unless it has ended."""


ABANDONED = Failure(Fault.RESET, "abandoned")


class UpstreamRequest(Message):
    """What a transport sends. As it stands it is the proxy's own, such as a probe.

    None of its lines is hop-by-hop, or says that the body is in chunks.
    """

    upgrade = b""  # the protocols to offer
    fresh = False  # whether it needs a new connection
    body: ReplayBody | None = None
    client: Request | None = None  # the request that this is an attempt of
    avoid: ConnectionHealth | None = None  # where the attempt before this one failed
    # The transport says here what it used.
    connection: ConnectionHealth | None = None
    carrier: Carrier | None = None

    def __init__(
        self, method: str, target: str, host: str, lines: bytes, timeouts: Timeouts, deadline: float
    ) -> None:
        self.method, self.target, self.host, self.lines = method, target, host, lines
        self.timeouts = timeouts
        self.deadline = deadline  # for the response's head

    def survives_reset(self) -> bool:
        """Whether another attempt would follow if the connection turned out to be dead."""
        return True

    def postpone(self, seconds: float) -> float:
        """For time that is not the upstream's, such as our own lag. Returns the new deadline."""
        self.deadline += seconds
        return self.deadline

    def inform(self, interim: Response) -> None:
        """Pass an interim response on."""

    def trailers(self) -> Sequence[Field]:
        """Those to send, once the body has ended."""
        return ()

    def abandon(self, failure: Failure = ABANDONED) -> None:
        """Whoever is cancelled while waiting for the outcome must call this."""
        carrier, self.carrier = self.carrier, None
        if carrier is not None:
            carrier.give_up(self, failure)


class Transport(Protocol):
    """A way to reach one URL. A layer wraps one, and is one."""

    def send(self, request: UpstreamRequest, /) -> Awaitable[Outcome]:
        """Make one attempt, and return by its deadline with the response's head or a failure.

        Raises Abort if the client or this process is at fault.
        """

    async def connect(self, deadline: float, /) -> Failure | None:
        """Find out whether the URL takes connections, without sending a request."""
