"""A transport that makes up faults. The retry loop above it cannot tell them from real ones."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import ClassVar

from retry_proxy.config.schema import InjectSection
from retry_proxy.http.matching import Match
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Failure, Fault, Outcome
from retry_proxy.http.paths import decoded_path
from retry_proxy.http.transport import Transport, UpstreamRequest
from retry_proxy.net.timer import Clock
from retry_proxy.protection.events import Events
from retry_proxy.telemetry.metrics import layer_counter

Injections = Sequence[tuple[InjectSection, Match | None]]

_WORDS = "an injected fault"
_COUNTER = layer_counter("injected_faults_total", "kind", "Faults that `inject` made up.")


class Injector:
    """Stands before a route's own upstream. Its fallback is left alone."""

    series: ClassVar = {_COUNTER: ("delay", "status", Fault.CONNECT, Fault.RESET, Fault.TIMEOUT)}

    def __init__(
        self, real: Transport, injections: Injections, clock: Clock, events: Events
    ) -> None:
        self._real = real
        self._injections = injections
        self._clock = clock
        self._events = events

    async def send(self, request: UpstreamRequest, /) -> Outcome:
        outcome = await self._make_up(request)
        if outcome is None:
            return await self._real.send(request)
        outcome.synthetic = True
        return outcome

    async def connect(self, deadline: float, /) -> Failure | None:
        if any(each.error == "connect" for each in self._draw(None)):
            return Failure(Fault.CONNECT, _WORDS)
        return await self._real.connect(deadline)

    async def _make_up(self, request: UpstreamRequest) -> Outcome | None:
        """Delays add up, and the first status or error ends the attempt."""
        for each in self._draw(request.client):
            self._events.count(_COUNTER, each.error or ("status" if each.status else "delay"))
            delay, left = each.delay or 0.0, request.deadline - self._clock.now()
            if each.error == "timeout" or delay >= left:
                await asyncio.sleep(left)
                return Failure(Fault.TIMEOUT, _WORDS)
            await asyncio.sleep(delay)
            if each.error is not None:
                return Failure(Fault(each.error), _WORDS)
            if each.status is not None:
                return Response.of(each.status, each.headers)
        return None

    def _draw(self, client: Request | None) -> Iterator[InjectSection]:
        """The faults that strike one attempt, each by its own chance. A probe has no client."""
        for section, match in self._injections:
            if self._clock.draw() < section.share and (
                match is None or (client and match.accepts(client, decoded_path(client.target)))
            ):
                yield section
