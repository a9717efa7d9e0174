"""A dial may be given up at any turn of the loop."""

import asyncio
import socket
from math import inf

import uvloop

from retry_proxy.http.transport import PoolSettings
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.timer import ConnectTimeout
from retry_proxy.net.url import parse_url
from retry_proxy.upstream.dialing import dial
from retry_proxy.upstream.http2 import Http2Connection


def test_a_cancelled_dial_ends_its_connection_without_an_error():
    async def scenario(url):
        errors, ended = [], []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        for turns in range(1, 20):
            connection = Http2Connection(PoolSettings(inf, inf, inf, 4096, None), lambda _: None)
            task = asyncio.create_task(dial(Dialer(), url, None, connection, ConnectTimeout(inf)))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.sleep(0.005)
            ended.append(connection.closed)
        return errors, all(ended)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = parse_url(f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert uvloop.run(scenario(url)) == ([], True)
