"""A name that stands for loopback addresses, without any change to the machine's own resolver."""

import os
import socket
import socketserver
import struct
import threading
from ctypes.util import find_library

import pytest

from tests.tools.peers.server import HOST, MissingProgramError

NAME = "app.test"
_LIBRARY = "libnss_wrapper.so"
_A = b"\0\1"


def loopback(number):
    """The address of a replica, counted from 0. None of them is 127.0.0.1."""
    return f"127.0.{number // 250}.{number % 250 + 2}"


needs_hosts_file = pytest.mark.skipif(
    not find_library("nss_wrapper"), reason="libnss-wrapper is not installed"
)


class HostsFile:
    """What `getaddrinfo` says of NAME in a process that has `env`, through libnss-wrapper."""

    def __init__(self, folder, addresses):
        self.file, self._edition = folder / "hosts", 0
        self.env = {
            "LD_PRELOAD": _LIBRARY,
            "NSS_WRAPPER_HOSTS": str(self.file),
            "NSS_WRAPPER_MAX_HOSTENTS": "2000",
            "UV_THREADPOOL_SIZE": "1",  # the library crashes if two threads read the file anew
            "RES_OPTIONS": "attempts:0",  # no other name goes to DNS
        }
        if not find_library("nss_wrapper"):
            raise MissingProgramError(f"{_LIBRARY} is not installed; .ci/tools installs it")
        self.publish(addresses)

    def publish(self, addresses):
        fresh = self.file.with_suffix(".new")
        fresh.write_text("".join(f"{address} {NAME}\n" for address in addresses))
        # The library reads the file again only if the second of its time has changed.
        self._edition += 1
        os.utime(fresh, (self._edition, self._edition))
        fresh.replace(self.file)


class DnsServer(socketserver.UDPServer):
    """Gives the addresses to any query for A records (RFC 1035). 30 fit in its 512 bytes."""

    def __init__(self, addresses):
        super().__init__((HOST, 0), None)
        self.port = self.server_address[1]
        self.publish(addresses)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, addresses):
        record = b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 1, 4)  # the question's name, IN A, 1 s
        self._records = [record + socket.inet_aton(address) for address in addresses]

    def finish_request(self, request, client_address):
        query, sender = request
        question = query[12 : query.index(0, 12) + 5]
        records = self._records if question[-4:-2] == _A else []
        header = query[:2] + struct.pack(">5H", 0x8580, 1, len(records), 0, 0)
        sender.sendto(header + question + b"".join(records), client_address)
