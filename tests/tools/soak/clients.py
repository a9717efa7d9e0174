"""Callers, who send each request to any proxy in service that has its route. A few leave midway."""

import asyncio
import contextlib
import itertools
import random
import time

from tests.tools.soak.config import NAMED, ROUTES, TOTAL
from tests.tools.soak.connections import EXPECT, Exchange
from tests.tools.soak.ledger import Job, Request
from tests.tools.soak.messages import request_body

CALLERS, REGULARS = 5000, 10  # the regulars send half of all requests
LEAVING = 0.01
PATIENCE = 6 * TOTAL
REPLAYED = "replayed from SQLite after a restart"

_ROUTES = [route for route in ROUTES for _ in range(route.share)]
_GRPC = [(b"content-type", b"application/grpc"), (b"te", b"trailers"), (b"grpc-timeout", b"30S")]


class Clients:
    def __init__(self, ledger, in_service, seed):
        self._ledger, self._in_service = ledger, in_service
        self._dice = random.Random(f"{seed}/clients")
        self._numbers = itertools.count(1)

    async def work(self, over):
        """One job after another."""
        dice = self._dice
        while not over.is_set():
            route = dice.choice(_ROUTES)
            homes = [each.home for each in self._in_service if bool(each.home) == route.in_sqlite]
            job = self._job(route, dice.choice(homes))
            await (self._repeat if route.dedupes else self._send)(job, self._caller())
            self._ledger.end(job)

    async def repeat_across(self, home, restart):
        """Send keyed requests to a proxy with SQLite, await `restart`, and send them again."""
        jobs = [(self._job(NAMED["sqlite"], home), self._caller()) for _ in range(20)]
        await asyncio.gather(*(self._send(*each) for each in jobs))
        await restart
        for reply in await asyncio.gather(*(self._send(*each) for each in jobs)):
            self._ledger.totals[REPLAYED] += bool(reply.header(b"x-retry-replayed"))
        for job, _ in jobs:
            self._ledger.end(job)

    def _job(self, route, home):
        number = next(self._numbers)
        # Callers ask for the same few pages, and each must get only its own.
        target = f"/{route.name}/{number % 2 if route.name == 'last-good' else number}"
        if route.listens:  # only the listener tells it from the requests of other routes
            target = f"/{self._dice.choice(ROUTES).name}/{number}"
        repeatable = number % 3 > 0 if route.name == "graphql" else route.repeatable
        return Job(route, number, target, repeatable, home)

    def _caller(self):
        return f"caller-{self._dice.randrange(self._dice.choice((CALLERS, REGULARS)))}"

    async def _repeat(self, job, caller):
        """Copies race, or follow a while later. Some are from a caller who has the same key."""
        dice = self._dice
        await asyncio.gather(*(self._send(job, caller) for _ in range(dice.choice((1, 1, 2, 3)))))
        if dice.random() < 0.1:
            await self._send(job, self._caller())
        # After a failure, for long enough to outlast a restart of the store or a proxy.
        for pause in (0, 0.2, 1):
            await asyncio.sleep(pause * dice.random())
            reply = await self._send(job, caller)
            if reply.status and reply.header(b"x-retry-stopped") != "store_unavailable":
                return

    async def _send(self, job, caller):
        dice, route = self._dice, job.route
        protocol = "gRPC" if route.is_grpc else dice.choice(("HTTP/1", "HTTP/2"))
        protocol = "HTTP/1" if route.only_http1 else protocol
        while not (able := [each for each in self._in_service if each.home == job.home]):
            await asyncio.sleep(0.05)
        proxy = dice.choice(able)
        self._ledger.enter(request := Request(job, caller, protocol, proxy.life))
        proxy.in_flight += 1
        with contextlib.suppress(ConnectionError):
            pool = proxy.pools[route.name if route.listens else None]
            connection = await (pool.http1() if protocol == "HTTP/1" else pool.http2())
            await self._exchange(connection, request)
        proxy.in_flight -= 1
        request.ended = time.monotonic()
        return request.reply

    async def _exchange(self, connection, request):
        job, exchange, body = request.job, Exchange(request.reply), request_body(request.job)
        head = job.route.method.encode(), job.target.encode(), _headers(request, body)
        if job.route.name == "stall":
            body = body[: len(body) // 2]
        version = {"version": b"1.0"} if job.route.name == "http10" else {}
        abandon = connection.send(exchange, *head, body, **version)
        leaves = self._dice.random() < LEAVING

        def give_up():
            if not exchange.ended.done():
                request.left, request.hung = leaves, not leaves
                abandon()
                exchange.end()

        wait = self._dice.uniform(0, 0.03) if leaves else PATIENCE
        timer = asyncio.get_running_loop().call_later(wait, give_up)
        await exchange.ended
        timer.cancel()


def _headers(request, body):
    route = request.job.route
    headers = [(b"x-request-id", request.id.encode()), (b"authorization", request.caller.encode())]
    if route.is_grpc:
        headers += _GRPC
    elif body and (request.protocol == "HTTP/1" or request.job.number % 2):
        headers.append((b"content-length", b"%d" % len(body)))
    if route.name == "graphql":
        headers.append((b"content-type", b"application/json"))
    if route.name == "tunnel":
        headers += [(b"connection", b"upgrade"), (b"upgrade", b"websocket")]
    if route.name == "expect":
        headers.append(EXPECT)
    if route.dedupes:
        headers.append((b"idempotency-key", b"%d" % request.job.number))
    return headers
