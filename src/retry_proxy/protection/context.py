"""What the gates know of a request."""

from typing import Protocol

from retry_proxy.http.identity import Identity
from retry_proxy.http.messages import Request
from retry_proxy.net.timer import Clock
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.events import Events
from retry_proxy.protection.health import Replica
from retry_proxy.protection.request_class import RequestClass


class RequestContext(Protocol):
    """What only a failure or a wait needs is not set until then."""

    request: Request
    clock: Clock
    events: Events
    started: float
    attempts: int  # at all upstreams
    queued: float  # seconds spent in our own queues
    pause_value: str | None = None  # from the body; it narrows the key of the pause
    has_moved: bool = False
    # These start anew if the request moves to another upstream.
    attempts_elsewhere: int = 0
    tried: tuple[Endpoint, ...] = ()  # where attempts failed or were slow
    sent_to: tuple[Replica, ...] = ()  # noted only where there is a choice
    vetoed_by: tuple[Endpoint, ...] = ()
    waits: tuple[tuple[Endpoint, float], ...] = ()  # who said Retry-After, and until when

    @property
    def attempts_here(self) -> int:
        return self.attempts - self.attempts_elsewhere

    def wait_for(self, endpoint: Endpoint, now: float) -> float:
        """What is left of the Retry-After that this URL gave the request."""
        return max([0.0, *(until - now for each, until in self.waits if each is endpoint)])

    @property
    def identity(self) -> Identity: ...

    @property
    def request_class(self) -> RequestClass: ...

    @property
    def repeatable(self) -> bool:
        """Whether the request may go to this upstream again once it was written."""

    def effective_deadline(self) -> float:
        """Until when it may wait."""

    def must_not_be_repeated(self) -> bool:
        """Whether it could run twice if its client sent it again."""
