"""Opening a connection to an upstream, in either protocol, and what its failures mean."""

import asyncio
from math import inf
from typing import TYPE_CHECKING

from retry_proxy.http.outcome import Abort, Failure, Fault, Reason
from retry_proxy.net.descriptors import NONE_LEFT
from retry_proxy.net.dialer import Dialer, LoopsBack
from retry_proxy.net.timer import ConnectTimeout
from retry_proxy.net.tls import Tls, TlsTransport
from retry_proxy.net.url import Url
from retry_proxy.upstream.http1 import Connection, describe
from retry_proxy.upstream.http_proxy import ProxiedConnection, Tunnel

if TYPE_CHECKING:
    from retry_proxy.upstream.http2 import Http2Connection

    Either = Connection | Http2Connection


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
            transport, _ = await adopt(lambda: protocol, sock=await dialer.dial(url.proxy or url))
            try:
                return await connection.ready
            except asyncio.CancelledError:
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
