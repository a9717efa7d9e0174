"""TLS, run over memory buffers so that the TCP transport stays ours.

The loop's own TLS transport loses data if the peer closes while it is paused, hides the socket
from which an early response must be rescued, and costs 256 KiB for each connection.
"""

import asyncio
import contextlib
import hashlib
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from retry_proxy.net.flow import SmallReads
from retry_proxy.net.timer import SocketTimer

RECORD = 16 * 1024

# The methods of a transport in which TLS has no part.
_DELEGATED = (
    *("abort", "is_closing", "is_reading", "pause_reading", "resume_reading"),
    *("set_write_buffer_limits", "get_write_buffer_size"),
)


@dataclass(frozen=True, slots=True)
class Tls:
    """One side's TLS settings."""

    context: ssl.SSLContext
    server_name: str | None
    require_close_notify: bool = True


def make_context(
    ca_file: Path | None, cert_file: Path | None, key_file: Path | None, verify: bool
) -> ssl.SSLContext:
    """Raises OSError if a file cannot be used."""
    context = ssl.create_default_context(cafile=ca_file)
    # Python 3.13 turned this on. It rejects many private CAs that every other client accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # And this: any authority that we are given is trusted, though it is not a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.options |= ssl.OP_NO_RENEGOTIATION
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if cert_file is not None:
        # With no password given, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert_file, key_file, password="")
    return context


def describe(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"certificate refused: {error.verify_message}"
    return f"TLS failed: {str(error.reason or 'protocol error').lower().replace('_', ' ')}"


def _slices(data: bytes) -> list[bytes]:
    """A memory buffer never shrinks, so it is given no more than a record at a time."""
    return [data[at : at + RECORD] for at in range(0, len(data), RECORD)]


class TlsTransport(asyncio.Transport, asyncio.Protocol):
    """The TCP transport's protocol, and the transport of the protocol that `established` makes.

    All that arrives is decrypted at once, so pausing the socket holds nothing back.
    """

    _socket: asyncio.Transport

    def __init__(
        self,
        settings: Tls,
        established: Callable[[], asyncio.Protocol],
        failed: Callable[[ssl.SSLError | None], None],
        timeout: float,
        host: str | None = None,
        offer: str = "",
    ) -> None:
        """With no `host`, we are the server. A client makes its `offer` by ALPN.

        `failed` gets None if the peer left or was slow.
        """
        self._settings = settings
        self._established = established
        self._failed = failed
        self._timeout = timeout
        self._host, self._offer = host, offer
        self._protocol: asyncio.Protocol | None = None
        self._error: ssl.SSLError | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._is_secured = self._heard_eof = self._said_eof = self._blocked = False
        self._notified = False  # whether the peer has sent close_notify
        self._torn = False  # whether what has arrived ends in the middle of a record

    # Towards the socket.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = socket = cast(asyncio.Transport, transport)
        socket.set_protocol(SmallReads(self, socket, exempts_few=self._host is not None))
        for method in _DELEGATED:
            setattr(self, method, getattr(socket, method))
        context, name = self._settings.context, None
        if self._host is not None:
            name = (self._settings.server_name or self._host).rstrip(".")
            context.set_alpn_protocols([self._offer])  # the connection takes a copy
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, self._host is None, name)
        loop = asyncio.get_running_loop()
        self._timer = SocketTimer(loop, socket.abort)
        self._timer.set(loop.time() + self._timeout)
        if self._host is not None:
            self.data_received(b"")

    def data_received(self, data: bytes) -> None:
        try:
            data = self._decrypt(data)
        except (ssl.SSLError, RuntimeError) as error:
            # The latter: TLS has something to say, but we have shut our half.
            self._error = error.with_traceback(None) if isinstance(error, ssl.SSLError) else None
            self._socket.abort()
            return
        if self._protocol is None:
            if not self._is_secured:
                return
            self._timer.close()
            self._protocol = self._established()
            self._protocol.connection_made(self)
            if self._blocked:
                self._protocol.pause_writing()
        if data:
            self._protocol.data_received(data)
        if self._notified and not self._heard_eof and not self.eof_received():
            self.close()

    def eof_received(self) -> bool:
        if self._protocol is None:
            return False
        if self._heard_eof:
            return True  # the protocol chose to stay open, when close_notify came
        self._heard_eof = True
        return bool(self._protocol.eof_received())

    def pause_writing(self) -> None:
        self._blocked = True
        if self._protocol is not None:
            self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._blocked = False
        if self._protocol is not None:
            self._protocol.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._protocol is None:
            self._timer.close()
            self._failed(self._error)
        else:
            self._protocol.connection_lost(self._error or exc)
        self._protocol = None
        del self._established, self._failed

    # Towards the protocol.

    def write(self, data: Any) -> None:
        try:
            if not self._socket.is_closing():
                self._socket.write(self._encrypt(data))
        except ssl.SSLError:  # the peer has stopped in the middle of a handshake message
            self._socket.abort()

    def write_eof(self) -> None:
        self._notify()
        self._socket.write_eof()

    def close(self) -> None:
        self._notify()
        (self._socket.abort if self._blocked else self._socket.close)()  # the peer may never read

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "ssl_object":
            return self._ssl
        if name == "may_be_cut":  # anybody can end a TCP connection: RFC 9112, 9.8
            return not self._notified if self._settings.require_close_notify else self._torn
        return self._socket.get_extra_info(name, default)

    def _notify(self) -> None:
        if not (self._said_eof or self._socket.is_closing()):
            self._said_eof = True
            with contextlib.suppress(ssl.SSLError):  # the peer's own close_notify is not waited for
                self._ssl.unwrap()
            self._socket.write(self._outgoing.read())

    def _decrypt(self, data: bytes) -> bytes:
        """Or advance the handshake. Raises ssl.SSLError."""
        if len(data) > RECORD:
            return b"".join(self._decrypt(each) for each in _slices(data) if not self._notified)
        self._incoming.write(data)
        pieces, self._torn = [], False
        try:
            if not self._is_secured:
                self._ssl.do_handshake()
                self._is_secured = True
            while self._incoming.pending and not self._notified:
                pieces.append(self._ssl.read(RECORD))
                self._notified = not pieces[-1]
        except ssl.SSLWantReadError:
            self._torn = True
        except ssl.SSLZeroReturnError:
            self._notified = True
        finally:
            if self._outgoing.pending:  # after an error, the alert that says why
                self._socket.write(self._outgoing.read())
        return b"".join(pieces)

    def _encrypt(self, data: bytes) -> bytes:
        if len(data) > RECORD:
            return b"".join(map(self._encrypt, _slices(data)))
        self._ssl.write(data)
        return self._outgoing.read()


def certificate_digest(connection: ssl.SSLObject) -> bytes | None:
    """Of the peer's certificate. A server asks for one only if it is going to verify it."""
    certificate = connection.getpeercert(binary_form=True)
    return hashlib.sha256(certificate).digest() if certificate else None
