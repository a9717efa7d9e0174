"""Where clients connect: the main listener, and those that routes have of their own."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from retry_proxy.config.settings import explained
from retry_proxy.downstream.http1 import Connection
from retry_proxy.downstream.server import QUIET_FOR, Client, Server
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.listener import Address, Listener
from retry_proxy.proxy.client_tls import ClientTls
from retry_proxy.proxy.handler import Handler


class Listeners:
    """Each has a server, which outlives it until its clients are done."""

    def __init__(
        self,
        main: Address,
        handler: Handler,
        tls: ClientTls | None,
        dialer: Dialer,
        refusal: Callable[[], bytes],
    ) -> None:
        self.closing = False  # whether the process is stopping
        self._servers: list[Server] = []
        self._open: dict[Address, tuple[Listener, Server]] = {}
        self._main = main
        self._handler = handler
        self._tls = tls
        self._dialer = dialer
        self._refusal = refusal

    @property
    def addresses(self) -> list[Address]:
        """As they are bound, with the main listener's first."""
        return [each for listener, _ in self._open.values() for each in listener.addresses]

    @contextlib.contextmanager
    def changing_to(self, own: Mapping[Address, str]) -> Iterator[None]:
        """Open those that are new, and afterwards drain those that are left out.

        `own` says where each is written. After any error, such as ConfigError, all is as before.
        """
        wanted, kept = {self._main: "--listen", **own}, set(self._open)
        try:
            for address, source in wanted.items():
                if address not in self._open:
                    with explained(address, source):
                        self._listen(address)
            yield
            kept = set(wanted)
        finally:
            for address in self._open.keys() - kept:
                listener, server = self._open.pop(address)
                listener.close()
                server.closing = True
                self._drain(server)
            self._dialer.own_addresses = self.addresses

    def announce_close(self) -> None:
        """From now on, each response is the last on its connection."""
        self.closing = True
        for server in self._servers:
            server.closing = True

    def shed_clients(self) -> None:
        """Go on listening, but keep no connection: a client's next one can reach another pod."""
        self.announce_close()
        for connection in self.clients():
            connection.close_if_quiet()
        asyncio.get_running_loop().call_later(QUIET_FOR, self.shed_clients)

    def clients(self) -> list[Client]:
        return [client for server in self._servers for client in server.clients]

    def close(self) -> None:
        for listener, _ in self._open.values():
            listener.close()

    def _listen(self, address: Address) -> None:
        server = Server(self._handler, None if address is self._main else address)
        server.closing, plain = self.closing, partial(Connection, server)
        protocol = partial(self._tls, plain) if self._tls else plain
        listener = Listener(address, protocol, self._dialer.idle, self._refusal)
        self._open[address] = listener, server
        self._servers.append(server)

    def _drain(self, server: Server) -> None:
        for connection in list(server.clients):
            connection.close_if_quiet()
        if server.clients:
            asyncio.get_running_loop().call_later(QUIET_FOR, self._drain, server)
        else:
            self._servers.remove(server)
