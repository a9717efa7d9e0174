"""Names of upstreams, in this process, where the loop's `getaddrinfo` can be replaced."""

import asyncio
import socket
from itertools import count
from types import SimpleNamespace

import pytest

from retry_proxy.http.transport import PoolSettings, Timeouts, UpstreamRequest
from retry_proxy.net import names
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.url import parse_url
from retry_proxy.upstream.pool import Pool
from tests.support.process import free_port
from tests.support.upstream import reply
from tests.tools.peers.names import loopback


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def upstream(upstream, port):
    """Each is at a further address."""
    hosts = map(loopback, count())
    return lambda *script: upstream(*script, host=next(hosts), port=port)


@pytest.fixture
async def dns(monkeypatch):
    """Every name leads to the upstreams in `apps`."""
    zone = SimpleNamespace(apps=[], asked=0, reachable=asyncio.Event())
    zone.reachable.set()

    async def getaddrinfo(*_, **__):
        zone.asked += 1
        await zone.reachable.wait()
        if not zone.apps:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        tcp = (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "")
        return [(*tcp, (parse_url(app.url).host, 0)) for app in zone.apps]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(names, "FRESH_FOR", 600)
    return zone


@pytest.fixture
async def pool(port):
    shared, pools = Dialer(), []

    def make(max_age=0):
        settings = PoolSettings(30, 1, max_age, 65536, None)
        pools.append(Pool(parse_url(f"http://app.test:{port}"), settings, shared))
        return pools[-1]

    yield make
    for each in pools:
        each.close()


async def get(pool):
    """The body, or the fault in words."""
    deadline, timeouts = asyncio.get_running_loop().time() + 20, Timeouts(20, 20, 20, 20)
    outcome = await pool.send(UpstreamRequest("GET", "/", "app.test", b"", timeouts, deadline))
    return f"{outcome.fault}: {outcome.error}" if outcome.fault else outcome.body.decode()


async def get_until(pool, wanted):
    async with asyncio.timeout(20):
        while await get(pool) != wanted:
            await asyncio.sleep(0.02)


async def test_one_look_up_serves_all_pools_and_connections(upstream, dns, pool):
    dns.apps = [upstream()]
    assert await asyncio.gather(*(get(pool()) for _ in range(10))) == ["ok"] * 10
    assert await get(pool()) == "ok"
    assert (dns.asked, dns.apps[0].connections) == (1, 11)


async def test_a_request_that_gives_up_does_not_take_the_look_up_with_it(upstream, dns, pool):
    dns.apps = [upstream()]
    dns.reachable.clear()
    patient = asyncio.create_task(get(pool()))
    failure = await pool().connect(asyncio.get_running_loop().time() + 0.02)
    dns.reachable.set()
    assert (failure.fault, await patient, dns.asked) == ("connect", "ok", 1)


async def test_every_address_is_tried(upstream, dns, pool):
    dns.apps = [upstream(), upstream(), upstream(reply(200, b"third"))]
    for dead in dns.apps[:2]:
        dead.stop()
    assert await get(pool()) == "third"


async def test_traffic_follows_a_name_though_its_old_address_stays_up(
    upstream, dns, pool, monkeypatch
):
    monkeypatch.setattr(names, "FRESH_FOR", 0.1)
    monkeypatch.setattr(names, "SLOW_LOOKUP", 20)
    dns.apps, busy = [upstream(reply(200, b"old"))], pool(max_age=0.2)
    assert await get(busy) == "old"
    dns.apps = [upstream(reply(200, b"new"))]
    for _ in range(7):  # for longer than the two times together
        await get(busy)
        await asyncio.sleep(0.05)
    assert await get(busy) == "new"


async def test_a_name_is_asked_for_again_early_when_its_addresses_refuse(upstream, dns, pool):
    old = upstream()
    dns.apps = [old]
    assert await get(pool()) == "ok"
    dns.apps = [upstream(reply(200, b"new"))]
    old.stop()
    await get_until(pool(), "new")
    assert dns.asked == 2


async def test_an_unknown_name_is_a_connect_fault_until_it_appears(upstream, dns, pool):
    assert await get(pool()) == "connect: DNS look-up failed: Name or service not known"
    dns.apps = [upstream()]
    await get_until(pool(), "ok")


@pytest.mark.parametrize("outage", ["fails", "hangs"])
async def test_known_addresses_outlast_the_resolver(upstream, dns, pool, monkeypatch, outage):
    monkeypatch.setattr(names, "FRESH_FOR", 0)
    dns.apps = [upstream()]
    assert await get(pool()) == "ok"
    dns.apps = []
    if outage == "hangs":
        dns.reachable.clear()
    assert (await get(pool()), dns.asked) == ("ok", 2)
    dns.reachable.set()
