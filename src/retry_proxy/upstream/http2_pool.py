"""The HTTP/2 connections to one URL. A further one opens when none has room, or all fail."""

import asyncio

from retry_proxy.http import grpc
from retry_proxy.http.outcome import Abort, Failure, Fault, Outcome, Reason
from retry_proxy.http.transport import ConnectionHealth, PoolSettings, UpstreamRequest
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.timer import ConnectTimeout
from retry_proxy.net.url import Url
from retry_proxy.protection.balancer import Outliers
from retry_proxy.upstream.dialing import dial, timed_out
from retry_proxy.upstream.http2 import NOT_PROCESSED, Http2Connection

# A request that was not processed goes again at once, within its attempt, as in gRPC's proposal A6.
# An upstream that refuses more often is unwell, and then the policy decides.
RESENDS = 2


class Http2Pool:
    """One dial at a time, which all who need a connection wait for.

    It goes on if they leave. Otherwise clients with less patience than a handshake takes would
    never get through.
    """

    def __init__(self, url: Url, settings: PoolSettings, dialer: Dialer) -> None:
        self._url = url
        self._scheme = b"https" if url.scheme == "https" else b"http"
        self._settings = settings
        self._dialer = dialer
        self._loop = asyncio.get_running_loop()
        self._outliers = Outliers(Http2Connection.retire)
        self._connections = self._outliers.health  # that take requests; oldest first
        self._dialing: asyncio.Task[Http2Connection | Failure] | None = None
        self._waiting = 0
        self._closed = self._has_calls = False
        dialer.idle.pools.add(self)

    async def send(self, request: UpstreamRequest) -> Outcome:
        if (client := request.client) is not None:
            client.reset_code = None  # of an earlier attempt
            self._has_calls |= client.is_grpc
        for _ in range(1 + RESENDS):
            connection = self._find(request) or await self._wait_for_connection(request)
            if isinstance(connection, Failure):
                return connection
            if request.body is not None and not request.body.is_replayable():
                raise Abort(Reason.NOT_REPLAYABLE)
            request.connection = self._connections.get(connection)
            exchange = connection.send(request, self._scheme)
            if self._closed and not self._waiting:
                self.close()
            if exchange is None:
                continue
            request.carrier = exchange
            outcome = await exchange.outcome
            if outcome.status:
                exchange.add_body()
            elif client is None and self._has_calls and outcome.fault is Fault.RESET:
                return await grpc.check_health(self, request)  # a gRPC server resets a probe's GET
            if outcome is not NOT_PROCESSED:
                return outcome
            if request.body is not None:
                if not request.body.is_replayable():
                    break
                request.deadline = request.postpone(0.0)
        return NOT_PROCESSED

    async def connect(self, deadline: float) -> Failure | None:
        opened = await self._join_dial(deadline, ConnectTimeout(deadline))
        return opened if isinstance(opened, Failure) else None

    def close(self) -> None:
        """Keep no connection from now on. Requests under way may still dial."""
        self._closed = True
        if self._dialing is not None and not self._waiting:
            self._dialing.cancel()
            self._dialing = None
        for connection in list(self._connections):
            connection.retire()

    def close_idle(self) -> bool:
        idle = [each for each in self._connections if not each.busy]
        for connection in idle:
            connection.retire()
        return bool(idle)

    def _find(self, request: UpstreamRequest) -> Http2Connection | None:
        if request.fresh:
            return None
        now, free = self._loop.time(), []
        for each, health in tuple(self._connections.items()):
            unsafe = not each.busy and now - each.idle_since >= self._settings.idle_unsafe
            if now >= each.expires or (unsafe and not request.survives_reset()):
                each.retire()
            elif each.has_room(request):
                if not health.failures and request.avoid is None:
                    return each
                free.append(each)
        return self._outliers.choose(free, request.avoid, now)

    async def _wait_for_connection(self, request: UpstreamRequest) -> Http2Connection | Failure:
        """Those who find the new connection full dial the next, or one of their own."""
        is_alone = False
        while True:
            until = self._loop.time() + request.timeouts.connect
            timeout = ConnectTimeout(min(until, request.deadline) if is_alone else request.deadline)
            opened = await (self._open(timeout) if is_alone else self._join_dial(until, timeout))
            request.postpone(timeout.lag)
            if isinstance(opened, Failure):
                return opened
            if opened not in self._connections and not opened.streams:
                return opened  # it has gone away at once, which counts as a refusal
            if opened in self._connections and opened.has_room(request):
                return opened
            is_alone = opened.needs_all(request)
            if (other := self._find(request)) is not None:
                return other

    async def _join_dial(self, until: float, timeout: ConnectTimeout) -> Http2Connection | Failure:
        """`until` is for a dial that begins here, and `timeout` for this wait."""
        if self._dialing is None or self._dialing.done():
            self._dialing = self._loop.create_task(self._open(ConnectTimeout(until)))
            # Or the loop would report an exception that nobody has waited for.
            self._dialing.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._waiting += 1
        try:
            async with timeout:
                return await asyncio.shield(self._dialing)
        except TimeoutError:
            return timed_out(self._url)
        finally:
            self._waiting -= 1

    async def _open(self, timeout: ConnectTimeout) -> Http2Connection | Failure:
        connection = Http2Connection(self._settings, lambda it: self._connections.pop(it, None))
        failure = await dial(self._dialer, self._url, self._settings.tls, connection, timeout)
        if failure is None and not connection.most_streams:
            failure = Failure(Fault.CONNECT, "the upstream allows no streams")
            connection.retire()
        if failure is None and connection.takes_requests:
            self._connections[connection] = ConnectionHealth()
        return failure or connection
