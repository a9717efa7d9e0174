"""Opening sockets to upstreams: the DNS look-up and the connection."""

import asyncio
import errno
import socket
from collections.abc import Collection
from functools import cache, partial
from socket import AF_INET, AF_INET6

from aiohappyeyeballs import AddrInfoType, start_connection

from retry_proxy.net import descriptors
from retry_proxy.net.listener import Address, keep_alive
from retry_proxy.net.names import Name
from retry_proxy.net.url import Url, ip_address

NEXT_ADDRESS_AFTER = 0.25  # RFC 8305
_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # some builds for Linux lack the name
UNSENT = 128 * 1024


class LoopsBack(Exception):
    """The address is the proxy's own."""


class Dialer:
    """Opens a socket to a URL, and refuses one that leads back to the proxy."""

    def __init__(self) -> None:
        self.own_addresses: Collection[Address] = ()
        self.idle = descriptors.IdleConnections()
        self.names = cache(lambda host, port: Name(partial(_look_up, host)))

    async def dial(self, url: Url) -> socket.socket:
        """Try the URL's one address, or else each of its host's. Raises OSError or LoopsBack."""
        while True:
            try:
                return await self._dial(url)
            except OSError as error:
                if error.errno not in descriptors.NONE_LEFT or not self.idle.make_room():
                    raise
            await asyncio.sleep(0)

    async def _dial(self, url: Url) -> socket.socket:
        is_unix = url.scheme == "unix"
        connected = _socket(socket.AF_UNIX) if is_unix else await self._connect(url)
        try:
            if is_unix:
                connected.connect(url.host)  # which succeeds at once or not at all
            else:
                self._check_peer(connected, url.port)
        except BaseException:
            connected.close()
            raise
        return connected

    async def _connect(self, url: Url) -> socket.socket:
        if ip_address(url.host):
            return await _connect_to_any([url.host], url.port)
        name = self.names(url.host, url.port)
        addresses = [url.at] if url.at else await name.resolve()
        try:
            connected = await _connect_to_any(addresses, url.port)
        except (OSError, asyncio.CancelledError):
            name.failed(addresses)
            raise
        name.connected(connected.family == AF_INET6)
        return connected

    def _check_peer(self, connected: socket.socket, port: int) -> None:
        peer, local = connected.getpeername(), connected.getsockname()
        if peer == local:
            # Dialling a closed local port can, by chance, connect a socket to itself.
            raise OSError(errno.ECONNREFUSED, "Connection refused")
        reached = peer[0].removeprefix("::ffff:") if "." in peer[0] else peer[0]  # IPv4 in IPv6
        if any(own.is_reached_at(reached, port, peer[0] == local[0]) for own in self.own_addresses):
            raise LoopsBack


async def _look_up(host: str) -> list[str]:
    """An IPv6 address keeps its zone."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [f"{at[0]}%{at[3]}" if len(at) == 4 and at[3] else str(at[0]) for *_, at in found]


async def _connect_to_any(addresses: Collection[str], port: int) -> socket.socket:
    tcp = socket.SOCK_STREAM, socket.IPPROTO_TCP, ""
    choices = [(AF_INET6 if ":" in each else AF_INET, *tcp, (each, port)) for each in addresses]
    return await start_connection(
        choices, happy_eyeballs_delay=NEXT_ADDRESS_AFTER, socket_factory=_socket_for
    )


def _socket_for(address: AddrInfoType) -> socket.socket:
    created = _socket(address[0])
    keep_alive(created)
    # Or the kernel would take megabytes of an upload at once, and hide whether that is moving.
    created.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, UNSENT)
    return created


def _socket(family: int) -> socket.socket:
    created = socket.socket(family, socket.SOCK_STREAM)
    if created.fileno() >= descriptors.usable():
        created.close()
        raise OSError(errno.EMFILE, "Too many open files")
    created.setblocking(False)
    return created
