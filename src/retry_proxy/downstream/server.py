"""What the adapters of both protocols have in common: their requests, their handler and server."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from retry_proxy.http.messages import CONTINUE, Body, End, Request, Response
from retry_proxy.http.outcome import Abort
from retry_proxy.retry.policy import WireSettings

# Closing a connection as its client sends on it loses that request. Busy clients are told to close
# by their next response; only connections that stay quiet for this long are closed under them.
QUIET_FOR = 0.5


class DownstreamRequest(Request, ABC):
    """A request, and the way back to its client. Writing raises Abort if that has left."""

    status = 0  # of the response, once its head is written

    @abstractmethod
    def accept(self, settings: WireSettings) -> None:
        """The request has a route and will be served. A client that waits may send its body."""

    def answer_expect(self, settings: WireSettings) -> None:
        """For a request that has Expect, and a body."""
        self.awaits_continue = (self.header("expect") or "").lower() == "100-continue"
        self.forwards_expect = settings.forwards_expect
        if self.awaits_continue and not settings.forwards_expect:
            self.inform(CONTINUE)

    def takes(self, interim: Response, is_blocked: bool) -> bool:
        """A 100 goes once, to a client that awaits it. Any other goes if it need not queue."""
        if interim.status != 100 or self.status:
            return not (self.status or is_blocked)
        awaited, self.awaits_continue = self.awaits_continue, False
        return awaited

    @abstractmethod
    def respond(self, response: Response, lines: bytes, idle: float) -> bool:
        """Write the head with these header lines, and the body if it is plain bytes.

        Returns whether that was all. If not, `write` any other body and then `finish`. The client
        may leave us waiting for `idle` at a time.
        """

    @abstractmethod
    def write(self, data: bytes, /) -> bool:
        """Returns whether the caller must `drain`."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait until the kernel has taken all that was written."""

    @abstractmethod
    async def finish(self, end: End) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """End a response that has begun, in a way that cannot pass for its end."""

    def open_tunnel(self) -> Body:
        """All that the client sends after a 101."""
        raise AssertionError("only HTTP/1 offers an upgrade")


@dataclass(frozen=True, slots=True)
class ClientLimits:
    header_size: int
    idle: float
    min_body_rate: float | None  # bytes a second


class Handler(Protocol):
    @property
    def client_limits(self) -> ClientLimits: ...

    async def handle(self, request: DownstreamRequest) -> None: ...

    def reject(self, request: DownstreamRequest, abort: Abort) -> None: ...


class Client(Protocol):
    """A client's connection, in either protocol."""

    transport: asyncio.Transport

    def follow_limits(self) -> None:
        """After a reload: one that is waiting for a request takes the new `client_idle`."""

    def close_if_quiet(self) -> None: ...

    def interrupt(self) -> None: ...


class Server:
    """One listener's handler, and its connections that are open."""

    def __init__(self, handler: Handler, listener: tuple[str, int] | None = None) -> None:
        self.handler, self.listener = handler, listener  # the latter goes on each request
        self.closing = False  # whether each response is the last on its connection
        self.clients: set[Client] = set()
