"""Where clients connect, under TLS or not: the main listener, and those of routes."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from retry_proxy.config.problems import ConfigError
from retry_proxy.config.settings import Settings, explained
from retry_proxy.config.watch import WatchedCertificate
from retry_proxy.downstream.http1 import Connection
from retry_proxy.downstream.server import QUIET_FOR, Client, Server
from retry_proxy.net import tls
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.listener import Address, Listener
from retry_proxy.net.tls import TlsTransport
from retry_proxy.proxy.handler import Handler
from retry_proxy.telemetry.log import Log

HANDSHAKE_TIMEOUT = 10.0


class ClientTls:
    """Makes the protocol for each connection. One that is open keeps the certificate it had."""

    def __init__(self, settings: Settings, log: Log) -> None:
        """Raises ConfigError."""
        self._files = WatchedCertificate(settings)
        self._tls = self._files.load()
        self._log = log
        self.handshakes = 0  # under way. The server does not know these clients yet.

    def __call__(self, server: Callable[[], asyncio.Protocol]) -> asyncio.Protocol:
        def established() -> asyncio.Protocol:
            self.handshakes -= 1
            return server()

        self.handshakes += 1
        return TlsTransport(self._tls, established, self._failed, HANDSHAKE_TIMEOUT)

    async def follow_files(self) -> None:
        """Load them again if they have changed. A failure changes nothing."""
        if not await asyncio.to_thread(self._files.has_changed):
            return
        try:
            self._tls = await asyncio.to_thread(self._files.load)
        except (ConfigError, OSError) as error:
            self._log.event("error", "tls_reloaded", result="failure", error=str(error))
        else:
            self._log.event("info", "tls_reloaded", result="success")

    def _failed(self, error: ssl.SSLError | None) -> None:
        """A client that only connects and leaves is a health check, and not worth a line."""
        self.handshakes -= 1
        if error is not None:
            self._log.event("warning", "tls_handshake_failed", error=tls.describe(error))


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
