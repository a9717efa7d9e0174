"""Many requests that all need a new connection to one URL. The dialer is pretended."""

import asyncio
import signal
import socket
import time
from collections import Counter

from retry_proxy.config.load import load_flags
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.net.descriptors import IdleConnections
from retry_proxy.routing.table import compile_table
from retry_proxy.upstream.pool import Pool
from tests.support.process import free_port, one_route, until
from tests.support.wire import request_bytes

(ROUTE,) = compile_table(load_flags({"upstream": "http://app.test"})).routes


class Dialer:
    """`before(number)` runs first in each dial. If it returns, the peer answers 200."""

    def __init__(self, before):
        self.idle, self.dials, self._before = IdleConnections(), 0, before

    async def dial(self, _):
        self.dials += 1
        await self._before(self.dials)
        ours, theirs = socket.socketpair()
        loop = asyncio.get_running_loop()

        def answer():
            loop.remove_reader(theirs)
            with theirs:
                if theirs.recv(9999):
                    theirs.send(
                        b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
                    )

        loop.add_reader(theirs, answer)
        return ours


async def herd(count, before, seconds=30):
    """How the requests ended, and the number of dials."""
    pool = Pool(ROUTE.upstream.urls[0], ROUTE.upstream.pool, dialer := Dialer(before))
    deadline = asyncio.get_running_loop().time() + seconds
    requests = (
        UpstreamRequest("GET", "/", "app", b"", ROUTE.policy.timeouts, deadline)
        for _ in range(count)
    )
    outcomes = await asyncio.gather(*map(pool.send, requests))
    return Counter(each.fault or each.status for each in outcomes), dialer.dials


async def test_a_stall_of_this_process_during_the_dials_is_not_the_upstreams_fault():
    async def stall(number):
        await asyncio.sleep(0)
        if number == 1:
            time.sleep(0.7)

    assert await herd(50, stall, seconds=0.5) == ({200: 50}, 50)


def test_a_herd_at_a_dead_upstream_is_held_and_then_served(upstream, proxy):
    port, policy = free_port(), {"breaker": {"hold": "30s"}}
    running = proxy(one_route(f"http://127.0.0.1:{port}", policy))
    crowd = [running.connect() for _ in range(400)]
    running.process.send_signal(signal.SIGSTOP)  # so that they all arrive in one moment
    for client in crowd:
        client.send(request_bytes())
    running.process.send_signal(signal.SIGCONT)
    until(lambda: running.metric("requests_waiting", cause="hold") == len(crowd))
    upstream(port=port)
    assert {client.read_response().status for client in crowd} == {200}
