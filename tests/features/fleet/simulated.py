"""Many proxies in virtual time, with the real engine, `Store` and scripts, on a real server.

Only the network is pretended. A script is handed the virtual time in place of the server's, and no
key expires.
"""

import asyncio
import json
from bisect import bisect_left
from functools import cache
from random import Random

from retry_proxy.features.fleet import fleet as shared
from retry_proxy.routing.router import RouteBuilder
from retry_proxy.store.client import CLOCK, StoreError
from retry_proxy.store.store import Store
from tests.support import compiled
from tests.support.rig import EXACT, Rig, Say, Transport, now

EPOCH = 1_800_000_000_000
VIRTUAL_CLOCK = """
local now, real = tonumber(table.remove(ARGV)), redis
local redis = {call = function(command, ...)
    if command == 'PEXPIRE' then return 1 end
    return real.call(command, ...)
end}
"""


class Network:
    """The store's client, for every proxy. `fault` may be set to "killed" or "hung"."""

    def __init__(self, server, round_trip=0.001):
        self.fault = None
        self.calls = 0
        self._redis, self._one_way = server.client, round_trip / 2
        self._posted = asyncio.Event()
        self._scripts = {}

    async def info(self):
        return []

    def server_of(self, key):
        return ""

    async def run(self, calls):
        await self._travel()
        replies = [self._run(call.script, call.keys, call.args) for call in calls]
        await self._travel()
        return replies

    def _run(self, script, keys, args):
        if script not in self._scripts:
            source = VIRTUAL_CLOCK + script.source.removeprefix(CLOCK)
            self._scripts[script] = self._redis.register_script(source)
        self.calls += 1
        reply = self._scripts[script](keys, [*args, EPOCH + now() * 1000])
        if script.name == "post":
            self._posted.set()
            self._posted.clear()
        return reply

    async def read(self, stream, after, most, wait):
        await self._travel()
        found = self._redis.xread({stream: after}, most)
        if wait and not found:
            await self._posted.wait()
            found = self._redis.xread({stream: after}, most)
        await self._travel()
        return found[0][1] if found else []

    async def disconnect(self):
        pass

    async def _travel(self):
        await asyncio.sleep(self._one_way)
        if self.fault == "hung":
            await asyncio.sleep(2)
        if self.fault:
            raise StoreError(self.fault)


@cache
def _table(text):
    return compiled.table(text)


class Member(Rig):
    """One proxy. `cut_off` is for it what being killed is to the store."""

    def __init__(self, network, upstream, policy, seed, **settings):
        self._network, self.fleet = network, None
        super().__init__(upstream, policy, seed=seed, **settings)

    def configure(self, policy=None, hosts="a", fallback=None, **settings):
        file = {
            "store": {"url": "redis://store"},
            "policies": {"default": {"retry": {"backoff": EXACT}}},
            "upstreams": {"app": {"urls": [f"http://{host}" for host in hosts], **settings}},
            "routes": [{"name": "app", "upstream": "app", "policy": policy or "default"}],
        }
        table = _table(json.dumps(file))
        if self.fleet is None:
            self.fleet = shared.Fleet(Store(table.store))
            self.fleet.store.client = self._network
            self.fleet.store.start()
        self._builder = RouteBuilder(
            self.clock,
            lambda _, url: Transport(self, url.host, url.at),
            None,
            self._builder,
            self.fleet,
        )
        self.route = self._builder.build(table.routes[0], self)
        self._builder.finish()

    def cut_off(self):
        self.fleet.store.client = Network.__new__(Network)
        vars(self.fleet.store.client).update(vars(self._network), fault="killed")

    async def poisson(self, rate, seconds, **options):
        random, end = Random(self.clock.draw()), now() + seconds
        while (gap := random.expovariate(rate)) < end - now():
            await asyncio.sleep(gap)
            self.request(**options)
        await asyncio.sleep(end - now())

    async def clients(self, count, seconds):
        """Each sends its next request when the last has ended."""

        async def client(end):
            while now() < end:
                await self.request()

        await asyncio.gather(*(client(now() + seconds) for _ in range(count)))


class Fleet(list):
    def __init__(self, server, upstream, policy=None, **settings):
        self.network = Network(server)
        self._arguments = upstream, policy, settings

    async def grow(self, count):
        """Start proxies over a second, and wait until each has counted the others."""
        for _ in range(count):
            await self.add()
            await asyncio.sleep(1 / count)
        await asyncio.sleep(1.1)
        return self

    async def add(self):
        upstream, policy, settings = self._arguments
        self.append(member := Member(self.network, upstream, policy, len(self), **settings))
        if len(self) < 10:
            await member.fleet.ready()
        return member

    def sent(self):
        return sorted((each for member in self for each in member.sent), key=lambda each: each.at)

    def times(self):
        return [each.at for each in self.sent()]

    def requests(self):
        return [each for member in self for each in member.started]

    def most_at_once(self):
        changes = [(each.at, 1) for each in self.sent()]
        changes += [(each.ended, -1) for each in self.sent() if each.ended is not None]
        level = most = 0
        for _, change in sorted(changes):
            most = max(most, level := level + change)
        return most


def count_between(times, start, end):
    return bisect_left(times, end) - bisect_left(times, start)


def busiest_second(times):
    return max(count_between(times, start, start + 1) for start in times)


class Quota:
    """An upstream with a token bucket of a fifth of a second, that asks for a wait of one."""

    def __init__(self, rate):
        self.refusals = []
        self._rate, self._paid_until = rate, 0

    def __call__(self, sent):
        if self._paid_until > sent.at + 0.2:
            self.refusals.append(sent.at)
            return Say(429, headers={"Retry-After": "1"})
        self._paid_until = max(self._paid_until, sent.at) + 1 / self._rate
        return 200
