"""The connections to one URL: the engine's transport to a real upstream."""

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from retry_proxy.http.outcome import Failure, Fault, Outcome
from retry_proxy.http.transport import PoolSettings, UpstreamRequest
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.timer import ConnectTimeout
from retry_proxy.net.url import Url
from retry_proxy.protection.balancer import Outliers
from retry_proxy.upstream.dialing import ProxiedConnection, dial
from retry_proxy.upstream.http1 import Connection, describe

if TYPE_CHECKING:
    from retry_proxy.upstream.http2_pool import Http2Pool


class Pool:
    """Keeps those of HTTP/1.1 itself, and hands to an `Http2Pool` what goes over HTTP/2."""

    _http2: "Http2Pool | None" = None

    def __init__(self, url: Url, settings: PoolSettings, dialer: Dialer) -> None:
        self.url, self._settings, self._dialer = url, settings, dialer
        self._loop = asyncio.get_running_loop()
        self._idle: dict[Connection, None] = {}  # newest last
        self._outliers = Outliers(Connection.abort)
        self._closed = False
        self._prefers_http2 = settings.protocol == "http2"
        dialer.idle.pools.add(self)

    def send(self, request: UpstreamRequest) -> Awaitable[Outcome]:
        may_be_http2 = self._prefers_http2 or (request.client and request.client.is_grpc)
        # HTTP/2 cannot carry an offer to upgrade.
        if may_be_http2 and self._settings.protocol != "http1" and not request.upgrade:
            return (self._http2 or self._open_http2()).send(request)
        if self._idle and not request.fresh:
            connection, now = self._idle.popitem()[0], self._loop.time()
            if connection.health.failures or request.avoid is not None:
                self._idle[connection] = None
                chosen = self._outliers.choose(reversed(self._idle), request.avoid, now)
                if chosen is None:
                    return self._send_on_new_connection(request)
                del self._idle[connection := chosen]
            is_young = now - connection.idle_since < self._settings.idle_unsafe
            if not connection.transport.is_closing() and (is_young or request.survives_reset()):
                return connection.send(request)
            connection.abort()
        return self._send_on_new_connection(request)

    async def _send_on_new_connection(self, request: UpstreamRequest) -> Outcome:
        timeout = ConnectTimeout(
            min(request.deadline, self._loop.time() + request.timeouts.connect)
        )
        if isinstance(opened := await self._dial(timeout), Failure):
            outcome: Outcome = opened
        else:
            request.postpone(timeout.lag)  # this process's lag is not charged to the upstream
            outcome = await opened.send(request)
        if request.client is None and self._http2 and outcome.fault in (Fault.INVALID, Fault.RESET):
            return await self._http2.send(request)  # a probe, and the server may speak only gRPC
        return outcome

    async def connect(self, deadline: float) -> Failure | None:
        if self._prefers_http2:
            return await (self._http2 or self._open_http2()).connect(deadline)
        opened = await self._dial(ConnectTimeout(deadline))
        if isinstance(opened, Failure):
            return opened
        self.put(opened)
        return None

    def put(self, connection: Connection) -> None:
        now, old = self._loop.time(), connection.too_old_at
        expires = stale if (stale := now + self._settings.idle) < old else old
        if self._closed or expires <= now:
            connection.abort()
            return
        connection.idle_since = now
        connection.timer.set(expires)
        self._idle[connection] = None

    def forget(self, connection: Connection) -> None:
        self._idle.pop(connection, None)
        self._outliers.health.pop(connection, None)

    def close(self) -> None:
        """Keep no connection from now on. Requests under way may still dial."""
        self._closed = True
        self.close_idle()
        if self._http2 is not None:
            self._http2.close()

    def close_idle(self) -> bool:
        idle = list(self._idle)
        for connection in idle:
            connection.abort()
        return bool(idle)

    def _open_http2(self) -> "Http2Pool":
        from retry_proxy.upstream.http2_pool import Http2Pool  # only now is ngh2 imported

        self._http2 = Http2Pool(self.url, self._settings, self._dialer)
        if self._closed:
            self._http2.close()
        return self._http2

    async def _dial(self, timeout: ConnectTimeout) -> Connection | Failure:
        kind = ProxiedConnection if self.url.proxy and self.url.scheme == "http" else Connection
        connection = kind(self, self._settings.head_limit)
        connection.too_old_at = self._loop.time() + self._settings.max_age
        failure = await dial(self._dialer, self.url, self._settings.tls, connection, timeout)
        if failure is not None or connection.transport.is_closing():
            return failure or Failure(Fault.CONNECT, describe(None))
        self._outliers.health[connection] = connection.health
        return connection
