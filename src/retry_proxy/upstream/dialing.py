"""Opening a connection to an upstream, direct or through an HTTP proxy, and its failures."""

import asyncio
from math import inf
from typing import TYPE_CHECKING, cast

from retry_proxy.http.framing import END_OF_HEAD, Malformed
from retry_proxy.http.messages import Response
from retry_proxy.http.outcome import Abort, Failure, Fault, Outcome, Reason
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.net.descriptors import NONE_LEFT
from retry_proxy.net.dialer import Dialer, LoopsBack
from retry_proxy.net.timer import ConnectTimeout
from retry_proxy.net.tls import Tls, TlsTransport
from retry_proxy.net.url import Url
from retry_proxy.upstream.http1 import Connection, describe
from retry_proxy.upstream.parser import HeadParser

if TYPE_CHECKING:
    from retry_proxy.upstream.http2 import Http2Connection

    Either = Connection | Http2Connection

LARGEST_REPLY = 64 * 1024


def timed_out(url: Url) -> Failure:
    return Failure(Fault.CONNECT, f"connecting timed out{url.hint}")


async def dial(
    dialer: Dialer, url: Url, tls: Tls | None, connection: "Either", timeout: ConnectTimeout
) -> Failure | None:
    """Waits until the connection is `ready`. Raises Abort if this process is at fault."""
    loop = asyncio.get_running_loop()
    protocol: asyncio.Protocol = connection
    if url.scheme == "https":
        assert tls is not None
        offer = "http/1.1" if isinstance(connection, Connection) else "h2"
        failed = connection.connection_lost
        protocol = TlsTransport(tls, lambda: connection, failed, inf, url.host, offer)
    if url.proxy and not isinstance(connection, ProxiedConnection):
        protocol = Tunnel(url, protocol, connection.ready)
    adopt = loop.create_unix_connection if url.scheme == "unix" else loop.create_connection
    try:
        async with timeout:
            transport = None
            try:
                connected = await dialer.dial(url.proxy or url)
                transport, _ = await adopt(lambda: protocol, sock=connected)
                return await connection.ready
            except asyncio.CancelledError:
                connection.connection_lost(None)  # within `adopt`, uvloop closes without a word
                if transport is not None:
                    transport.abort()
                raise
    except TimeoutError:
        return timed_out(url)
    except LoopsBack:
        return Failure(Fault.INVALID, f"the upstream is this proxy itself{url.hint}", written=False)
    except OSError as error:
        if error.errno in NONE_LEFT:
            raise Abort(Reason.OVERLOADED, "the proxy has no file descriptors left") from None
        return Failure(Fault.CONNECT, describe(error) + url.hint)


def _refusal(status: int) -> Failure:
    """Another attempt would not change the proxy's mind about who may go where."""
    fault = Fault.INVALID if status in (401, 403, 407) else Fault.CONNECT
    return Failure(fault, f"the HTTP proxy answered {status}", written=False)


class Tunnel(asyncio.Protocol):
    """Sends CONNECT (RFC 9110, 9.3.6), and then hands the socket to `inner`, or fails `ready`."""

    def __init__(
        self, url: Url, inner: asyncio.Protocol, ready: asyncio.Future[Failure | None]
    ) -> None:
        self._request = f"CONNECT {url.address} HTTP/1.1\r\nHost: {url.address}".encode()
        self._request += cast(Url, url.proxy).credentials + END_OF_HEAD
        self._inner, self._ready, self._parser = inner, ready, HeadParser(LARGEST_REPLY)
        self._failure = Failure(Fault.CONNECT, "the HTTP proxy gave no valid reply to CONNECT")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        try:
            while (reply := self._parser.next_head(data)) and 100 <= reply.status < 200:
                data = b""
        except Malformed:
            self._transport.abort()
            return
        if reply and 200 <= reply.status < 300:
            self._transport.set_protocol(self._inner)
            self._inner.connection_made(self._transport)
            if self._parser.unparsed:  # an HTTP/2 server need not wait for us to speak
                self._inner.data_received(self._parser.unparsed)
        elif reply:
            self._failure = _refusal(reply.status)
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._ready.done():
            self._ready.set_result(self._failure)


class ProxiedConnection(Connection):
    """Carries plain HTTP/1, for which few proxies would allow a tunnel: RFC 9112, 3.2.2."""

    def send(self, request: UpstreamRequest) -> asyncio.Future[Outcome]:
        url, target, lines = self._pool.url, request.target, request.lines
        # The origin is never taken from Host, which may be the client's. `*` is no path: 3.2.4.
        request.target = url.origin + (target if target.startswith("/") else "")
        request.lines += cast(Url, url.proxy).credentials
        try:
            return super().send(request)
        finally:
            request.target, request.lines = target, lines

    def _receive_head(self, response: Response, request: UpstreamRequest) -> None:
        if response.status == 407:  # any other status may be the upstream's own
            self.fail(_refusal(407))
        else:
            super()._receive_head(response, request)
