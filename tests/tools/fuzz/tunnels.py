"""An HTTP proxy's reply to CONNECT, whole and byte by byte. Only a 2xx opens the tunnel, which then
gets exactly the bytes behind that head. Any other reply is a failure that has written nothing.
"""

import re
from concurrent.futures import Future
from dataclasses import replace

from retry_proxy.net.url import parse_proxy, parse_url
from retry_proxy.upstream.dialing import Tunnel

SEEDS = [
    b"HTTP/1.1 200 Connection established\r\n\r\n\0\0\0\4\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\nContent-Length: 2\n\nabc",
    b"HTTP/1.1 407 Who\r\nProxy-Authenticate: Basic\r\nContent-Length: 2\r\n\r\nno",
    b"SSH-2.0-OpenSSH\r\n",
]
WORDS = [b"HTTP/1.1 ", b"200", b"101", b"\r\n", b"\r\n\r\n", b"Transfer-Encoding: chunked\r\n"]

_URL = replace(parse_url("https://app.test"), proxy=parse_proxy("http://proxy.test:3128"))


class Wire:
    """Stands for both the socket, and the protocol that is to get it."""

    def __init__(self, pieces):
        self.passed, self._is_aborted, ready = None, False, Future()
        self._protocol = tunnel = Tunnel(_URL, self, ready)
        tunnel.connection_made(self)
        for piece in pieces:
            if not self._is_aborted:
                self._protocol.data_received(piece)
        if self.passed is None:
            tunnel.connection_lost(None)
            assert not ready.result(0).written

    def write(self, data):
        assert data == b"CONNECT app.test:443 HTTP/1.1\r\nHost: app.test:443\r\n\r\n"

    def abort(self):
        self._is_aborted = True

    def set_protocol(self, protocol):
        self._protocol = protocol

    def connection_made(self, _):
        self.passed = b""

    def data_received(self, data):
        self.passed += data


def check(data):
    passed = Wire([data] if data else []).passed
    assert passed == Wire(data[at : at + 1] for at in range(len(data))).passed
    if passed is not None:
        head = rb"[\r\n]*HTTP/\d\.\d[ \0]+%b\d\d(?:(?!\n\r?\n).)*\n\r?\n"
        opened = re.match(b"(?s)(?:%b)*%b" % (head % b"1", head % b"2"), data)
        assert opened
        assert passed == data[opened.end() :]
