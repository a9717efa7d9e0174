"""One URL of an upstream, as one route sends to it."""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from retry_proxy.http import grpc, heads
from retry_proxy.http.forwarding import Forwarding, hops_left, one_hop_fewer
from retry_proxy.http.links import Rewriter
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Fault, Outcome
from retry_proxy.http.transport import Timeouts, Transport, UpstreamRequest
from retry_proxy.net.timer import Clock
from retry_proxy.net.url import Url
from retry_proxy.protection.health import Health

LONGEST_PROBE = 5.0
_PLAIN_METHODS = frozenset({"GET", "HEAD", "POST"})  # they have no Max-Forwards, and no WebDAV URLs


@dataclass(frozen=True, slots=True)
class Entry:
    """One of an upstream's URLs, as the file gives it."""

    url: Url
    forwarding: Forwarding
    name: str = ""
    weight: int = 1
    own_headers: Hashable = None  # an idempotency key holds only where these are the same


class Endpoint:
    """An entry, joined to its replicas. It addresses requests to them."""

    def __init__(self, entry: Entry, health: Health, siblings: Sequence[Entry] = ()) -> None:
        self.url, self.forwarding = entry.url, entry.forwarding
        self.weight, self.own_headers = entry.weight, entry.own_headers
        self.health, self._siblings = health, siblings
        self._host = entry.forwarding.fixed_host(entry.url)
        self._edits_target = entry.forwarding.edits_target or bool(entry.url.base)

    def upstream_sees(self, name: bytes) -> bool:
        """Whether the client's header of this name reaches any of the upstream's URLs."""
        return any(each.forwarding.passes(name) for each in self._siblings)

    def forward(self, request: Request, overrides: Sequence[heads.Field]) -> tuple[str, str, bytes]:
        """The target, Host and other header lines to send."""
        forwarding, target, lines = self.forwarding, request.target, request.passing
        if self._edits_target:
            target = forwarding.target(target, self.url)
        if forwarding.edits_lines or overrides or request.hop_by_hop or b"expect" in request.noted:
            lines = forwarding.lines(request, overrides)
        if request.method not in _PLAIN_METHODS:
            if (hops := hops_left(request)) is not None:
                lines = heads.to_lines(one_hop_fewer(heads.to_fields(lines), hops))
            if forwarding.rewrite_urls and (request.header("destination") or request.header("if")):
                fields = self.rewriter(request).request_fields(heads.to_fields(lines))
                lines = heads.to_lines(fields)
        return target, self._host or request.host or self.url.authority, lines

    def inform(self, client: Request, interim: Response) -> None:
        if interim.has_links and self.forwarding.rewrite_urls:
            interim.lines = heads.to_lines(self.rewriter(client).fields(interim.fields))
        client.inform(interim)

    def rewriter(self, request: Request) -> Rewriter:
        host = self._host or request.host or self.url.authority
        return self.forwarding.rewriter(request, self.url, host)

    async def probe(
        self, path: str | None, clock: Clock, timeouts: Timeouts, transport: Transport
    ) -> Outcome | None:
        """Ask for the probe path. Without one only connect, and return None if that worked."""
        if path is None:
            failure = await transport.connect(clock.now() + timeouts.connect)
            # A bad certificate is for requests to report; the upstream is there.
            return failure if failure and failure.fault is Fault.CONNECT else None
        deadline = clock.now() + min(timeouts.attempt, timeouts.total, LONGEST_PROBE)
        host, lines = self._host or self.url.authority, heads.to_lines(self.forwarding.added)
        probe = UpstreamRequest("GET", path, host, lines, timeouts, deadline)
        probe.fresh = True  # behind a shared address, a new connection may lead to another server
        try:
            if path == grpc.HEALTH_CHECK:
                outcome = await grpc.check_health(transport, probe)
            else:
                outcome = await transport.send(probe)
        except asyncio.CancelledError:
            probe.abandon()
            raise
        if probe.connection is not None:
            probe.connection.note(outcome)
        outcome.close()
        return outcome
