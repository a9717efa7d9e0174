"""A write that waits for the end of the loop's turn is never lost, reordered or left for ever.

The connections run in this process, so that a test can act between two turns.
"""

import asyncio
import socket
from math import inf
from unittest.mock import Mock

import pytest
import uvloop

from retry_proxy.downstream import http1 as downstream
from retry_proxy.downstream.server import ClientLimits, Server
from retry_proxy.http.messages import WHOLE, Body, Response
from retry_proxy.http.outcome import Fault
from retry_proxy.http.replay import Quota, Quotas, ReplayBody
from retry_proxy.http.transport import Timeouts, UpstreamRequest
from retry_proxy.upstream import http1 as upstream
from tests.support.upstream import response_bytes
from tests.support.wire import Peer, request_bytes

SIZE = 15_000  # small enough to be batched, and more than the socket takes
IDLE = 0.3


class Echo:
    """Fills a response with the last letter of its request's target."""

    def __init__(self, idle, size=SIZE):
        self.size = size
        self.client_limits, self.served = ClientLimits(4096, idle, None), asyncio.Semaphore(0)

    async def handle(self, request):
        response = Response.of(200, {}, request.target[-1] * self.size)
        is_done = request.respond(response, response.lines, inf)
        self.served.release()
        if not is_done:
            await request.finish(WHOLE)


async def connect(connection):
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, ours)
    return Peer(theirs, timeout=5)


async def unread_response(idle=inf):
    """A connection that waits for a request, though its last response has not all been taken."""
    handler = Echo(idle)
    connection = downstream.Connection(Server(handler))
    client = await connect(connection)
    client.send(request_bytes("GET", "/a"))
    await handler.served.acquire()
    while connection.writable is None:
        await asyncio.sleep(0)
    return connection, client


async def body_of_next(client):
    return await asyncio.to_thread(lambda: client.read_body(client.read_head()).body)


def test_the_next_response_follows_one_that_is_still_unread():
    async def scenario():
        connection, client = await unread_response()
        with client:
            client.send(request_bytes("GET", "/b") + request_bytes("GET", "/c"))
            await asyncio.sleep(0.05)
            assert connection.server.handler.served.locked()  # or a refusal could cut the first
            return [await body_of_next(client) for _ in range(3)]

    assert uvloop.run(scenario()) == [b"a" * SIZE, b"b" * SIZE, b"c" * SIZE]


@pytest.mark.parametrize("event", ["half-close", "drain"])
def test_a_late_reader_gets_all_of_its_response(monkeypatch, event):
    monkeypatch.setattr(downstream, "QUIET_FOR", 0)

    async def scenario():
        connection, client = await unread_response()
        with client:
            if event == "drain":
                connection.close_if_quiet()
            else:
                client.socket.shutdown(socket.SHUT_WR)
            await asyncio.sleep(0.05)
            return await body_of_next(client)

    assert uvloop.run(scenario()) == b"a" * SIZE


@pytest.mark.parametrize("half_closes", [False, True])
def test_a_client_that_never_reads_loses_its_connection(half_closes):
    async def scenario():
        connection, client = await unread_response(IDLE)
        with client:
            if half_closes:
                client.socket.shutdown(socket.SHUT_WR)
            for _ in range(500):
                if connection.server.clients:
                    await asyncio.sleep(0.01)
            return connection.server.clients

    assert not uvloop.run(scenario())


def test_bytes_that_come_before_a_request_is_written_are_not_its_response():
    async def scenario():
        pool = Mock()
        connection = upstream.Connection(pool, 4096)
        with await connect(connection) as server:
            outcome = connection.send(
                UpstreamRequest("GET", "/", "a", b"", Timeouts(*[5] * 4), inf)
            )
            connection.data_received(response_bytes(body=b"for another caller"))
            assert await asyncio.to_thread(server.is_closed)
            return (await outcome).fault, (await outcome).written, pool.put.called

    assert uvloop.run(scenario()) == (Fault.RESET, False, False)


@pytest.mark.parametrize(("copy_limit", "is_held"), [(0, False), (100, True)])
def test_a_request_that_could_not_go_again_is_written_at_once(copy_limit, is_held):
    async def scenario():
        connection = upstream.Connection(Mock(), 4096)
        with await connect(connection):
            request = UpstreamRequest("POST", "/", "a", b"", Timeouts(*[5] * 4), inf)
            request.body = ReplayBody(Body(whole=b"order"), 5, copy_limit, Quotas(Quota(100)))
            connection.send(request)
            held = connection.transport in connection.batch.unsent
            connection.abort()
            return held

    assert uvloop.run(scenario()) is is_held


def test_a_response_is_written_before_its_quiet_connection_is_closed(monkeypatch):
    monkeypatch.setattr(downstream, "QUIET_FOR", 0)

    async def scenario():
        handler = Echo(inf, size=10)
        connection = downstream.Connection(Server(handler))
        with await connect(connection) as client:
            client.send(request_bytes("GET", "/a"))
            while not connection.batch.unsent:
                await asyncio.sleep(0)
            connection.close_if_quiet()
            body = await body_of_next(client)
            connection.close_if_quiet()
            # At once: a request that came in a later turn would be lost.
            return body, connection.transport.is_closing()

    assert uvloop.run(scenario()) == (b"a" * 10, True)


def test_a_write_that_fails_costs_only_its_own_connection():
    async def scenario():
        broken, sound = (downstream.Connection(Server(Echo(inf))) for _ in range(2))
        with await connect(broken) as first, await connect(sound) as second:
            broken.transport.write_eof()  # so that a write raises
            for each in (broken, sound):
                each.batch.add(each.transport, response_bytes(body=b"whole"))
            return await body_of_next(second), first.is_closed(), broken.transport.is_closing()

    assert uvloop.run(scenario()) == (b"whole", True, True)
