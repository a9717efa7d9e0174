"""Where the proxy listens, and how it accepts connections.

The loop's own server takes one connection in each turn, so newcomers wait for seconds while the
proxy is busy. With no descriptors left, it closes them without a word.
"""

import asyncio
import contextlib
import errno
import socket
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from retry_proxy.net import descriptors
from retry_proxy.net.descriptors import CLIENTS_SHARE, IdleConnections
from retry_proxy.net.timer import spawn
from retry_proxy.net.url import is_loopback

EVERYWHERE = "*"  # every interface, in IPv4 and IPv6

_WILDCARDS = ("0.0.0.0", "::", EVERYWHERE)
_LOOPBACK_ALIASES = {"localhost": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}

BACKLOG = 4096
IN_ONE_TURN = 128
REST = 0.05  # after accepting has failed; meanwhile the kernel keeps the newcomers waiting
# Closing with unread input resets the connection, which can destroy the refusal. So a few stay
# open for a moment, within the reserve.
LINGER = 0.25
MOST_LINGERING = descriptors.RESERVE // 2

_NO_SUCH_FAMILY = (errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT, errno.EADDRNOTAVAIL)


class Address(NamedTuple):
    """Where a listener is."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def overlaps(self, other: "Address") -> bool:
        """Whether both cannot be listened on, as far as that can be told without DNS."""
        is_shared = self.is_reached_at(*other, True) or other.is_reached_at(*self, True)
        return is_shared and self.port != 0

    def is_reached_at(self, host: str, port: int, is_ours: bool = False) -> bool:
        """Whether a connection to there would arrive at this listener.

        `is_ours` says that the host is known to be an address of this machine.
        """
        host = _LOOPBACK_ALIASES.get(host, host)
        if port != self.port:
            return False
        if self.host in _WILDCARDS:
            one_family = self.host == EVERYWHERE or (":" in host) == (":" in self.host)
            return one_family and (is_ours or is_loopback(host))
        return host == _LOOPBACK_ALIASES.get(self.host, self.host)


def keep_alive(tcp: socket.socket) -> None:
    """Have the kernel find a dead peer within a minute of silence."""
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined]
    for option, value in ((idle, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)):
        tcp.setsockopt(socket.IPPROTO_TCP, option, value)


class Listener:
    """Takes every connection that the process has a descriptor for.

    One that is given the `idle` connections leaves descriptors for upstreams: a client that would
    take one is sent `refusal()`.
    """

    def __init__(
        self,
        address: Address,
        protocol: Callable[[], asyncio.BaseProtocol],
        idle: IdleConnections | None = None,
        refusal: Callable[[], bytes] = bytes,
    ) -> None:
        """Raises OSError."""
        self._loop = asyncio.get_running_loop()
        self._protocol, self._idle, self._refusal = protocol, idle, refusal
        self._lingering: deque[socket.socket] = deque()
        self._adopting: set[asyncio.Task[None]] = set()
        self._sockets = _bind(address)
        self.addresses = [Address(*each.getsockname()[:2]) for each in self._sockets]
        for listening in self._sockets:
            self._watch(listening)

    def close(self) -> None:
        while self._sockets:
            with self._sockets.pop() as listening:
                self._loop.remove_reader(listening)

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(IN_ONE_TURN):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self._loop.remove_reader(listening)
                self._loop.call_later(REST, self._watch, listening)
                return
            if not self._take(accepted):
                return

    def _take(self, accepted: socket.socket) -> bool:
        """Returns whether to accept more in this turn."""
        if self._idle is None or accepted.fileno() < descriptors.usable() * CLIENTS_SHARE:
            spawn(self._adopting, self._adopt(accepted))
        elif self._idle.make_room():
            self._loop.call_soon(self._renumber, accepted)
            return False
        else:
            self._refuse(accepted)
        return True

    async def _adopt(self, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, accepted)
        except OSError:
            accepted.close()  # the client has left already

    def _renumber(self, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):
            accepted, high = accepted.dup(), accepted
            high.close()
        self._take(accepted)

    def _refuse(self, accepted: socket.socket) -> None:
        accepted.setblocking(False)
        with contextlib.suppress(OSError):
            accepted.send(self._refusal())
            accepted.shutdown(socket.SHUT_WR)
        self._lingering.append(accepted)
        self._loop.call_later(LINGER, _close_gently, accepted)
        if len(self._lingering) > MOST_LINGERING:
            _close_gently(self._lingering.popleft())


def _close_gently(refused: socket.socket) -> None:
    with refused, contextlib.suppress(OSError):
        refused.recv(64 * 1024)


def _bind(address: Address) -> list[socket.socket]:
    """A socket for each address of the host, but for those of a family that this machine lacks."""
    host = None if address.host == EVERYWHERE else address.host
    found = socket.getaddrinfo(host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets: list[socket.socket] = []
    lacking = OSError()
    for family, *_, where in dict.fromkeys(found):
        port = sockets[0].getsockname()[1] if sockets else address.port  # one for all, if it was 0
        try:
            sockets.append(
                socket.create_server((where[0], port, *where[2:]), family=family, backlog=BACKLOG)
            )
        except OSError as error:
            if error.errno not in _NO_SUCH_FAMILY:
                for each in sockets:
                    each.close()
                raise
            lacking = error
        else:
            sockets[-1].setblocking(False)
            keep_alive(sockets[-1])  # which the accepted ones inherit
    if not sockets:
        raise lacking
    return sockets
