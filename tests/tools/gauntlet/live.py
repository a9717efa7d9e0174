"""Runs a scenario over real sockets on loopback, through whichever proxy the caller starts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from math import inf, isfinite
from random import Random

from retry_proxy.http import grpc
from retry_proxy.http.messages import Body, Response
from retry_proxy.http.outcome import GrpcStatus
from retry_proxy.http.replay import Quota, Quotas, ReplayBody
from retry_proxy.http.transport import PoolSettings, Timeouts, UpstreamRequest
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.url import parse_url
from retry_proxy.simulator.flaky import FlakyUpstream
from retry_proxy.simulator.model import body_of, message_of
from retry_proxy.simulator.trial import NUMBER_HEADER, Request
from retry_proxy.upstream.pool import Pool
from tests.simulator.scenarios.targets import Scenario
from tests.simulator.world import Model
from tests.support.process import free_port
from tests.tools.peers.names import NAME, DnsServer, HostsFile, loopback
from tests.tools.peers.proxies import scratch
from tests.tools.peers.server import HOST

# The clients use the proxy's own pool, since HTTP libraries repeat requests without being asked.
_POOL = PoolSettings(idle=1.0, idle_unsafe=1.0, max_age=inf, head_limit=64 * 1024, tls=None)


def _empty_message() -> ReplayBody:
    body, size = Body(whole=grpc.EMPTY_MESSAGE), len(grpc.EMPTY_MESSAGE)
    body.finish()
    return ReplayBody(body, size, size, Quotas(Quota(size)))


class LiveTrial:
    """`async with trial.upstreams() as urls`, start a proxy for them, and `await trial.run`."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.requests = scenario.requests(seed)
        self._scenario = scenario
        self._seed = seed
        self._calls = scenario.grpc_error is not None
        self._body = (message_of if self._calls else body_of)(scenario.upstreams[0].body_size)
        self._servers = [
            self._server(index, Model(behaviour, Random(f"{seed} {index + 1}")))
            for index, behaviour in enumerate(scenario.upstreams)
        ]

    @contextlib.asynccontextmanager
    async def upstreams(self) -> AsyncIterator[list[str]]:
        async with contextlib.AsyncExitStack() as stack:
            urls = []
            for server in self._servers:
                urls.append(f"http://{HOST}:{await server.start(HOST, 0)}")
                stack.push_async_callback(server.stop)
            yield urls

    async def run(self, urls: Sequence[str]) -> list[Request]:
        """Send the load; each client picks one of the URLs at random."""
        dialer, random = Dialer(), Random(self._seed)
        settings = replace(_POOL, protocol="http2") if self._calls else _POOL
        pools = [Pool(parse_url(url), settings, dialer) for url in urls]
        for server in self._servers:
            server.restart_clock()
        try:
            async with asyncio.TaskGroup() as clients:
                for number, request in enumerate(self.requests):
                    if (early := request.sent - self._servers[0].now()) > 0:
                        await asyncio.sleep(early)
                    clients.create_task(self._client(number, request, random.choice(pools)))
        finally:
            for pool in pools:
                pool.close()
        return self.requests

    def _server(self, index, model):
        trial, error = self, self._scenario.grpc_error

        class Observed(FlakyUpstream):
            def decide(self, request):
                number = request.header(NUMBER_HEADER) or ""
                is_planned = number.isdecimal() and int(number) < len(trial.requests)
                planned = trial.requests[int(number)] if is_planned else None
                return trial._reply(index, model, self.now(), planned)

        return Observed(model, error)

    def _reply(self, index, model, now, request):
        """Of the upstream with this index. A health check is no `request`."""
        if request is None:
            return model.reply(now)
        reply = model.reply(now, request.path, request.caller)
        request.arrivals.append((now, reply.status))
        return reply

    async def _client(self, number: int, request: Request, pool: Pool) -> None:
        request.sent = self._servers[0].now()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._scenario.patience):
                request.succeeded = await self._fetch(number, request, pool)
        request.took = self._servers[0].now() - request.sent

    async def _fetch(self, number: int, request: Request, pool: Pool) -> bool:
        long = 2 * self._scenario.patience
        deadline = asyncio.get_running_loop().time() + long
        message, timeouts = request.message(number, self._calls), Timeouts(long, long, long, long)
        host = pool.url.authority
        sent = UpstreamRequest(
            message.method, message.target, host, message.lines, timeouts, deadline
        )
        if self._calls:
            sent.client, sent.body = message, _empty_message()
        try:
            response = await pool.send(sent)
        except asyncio.CancelledError:
            sent.abandon()
            raise
        if not isinstance(response, Response):
            return False
        try:
            body, pieces = response.body, []
            while not isinstance(body, bytes) and await body.peek(1):
                piece = body.take()
                pieces.append(piece)
            content = body if isinstance(body, bytes) else b"".join(pieces)
            if not (response.has_arrived() and response.status == 200 and content == self._body):
                return False
            trailers = () if isinstance(body, bytes) or body.end is None else body.end.trailers
            return not self._calls or grpc.final_status(response, trailers) is GrpcStatus.OK
        finally:
            response.close()


class ReplicaTrial(LiveTrial):
    """Its upstreams are replicas on one port, behind a name that `hosts` and `dns` both know."""

    @contextlib.asynccontextmanager
    async def upstreams(self) -> AsyncIterator[list[str]]:
        self._port, self._began, self._random = free_port(), False, Random(self._seed)
        async with contextlib.AsyncExitStack() as stack:
            self.hosts = HostsFile(stack.enter_context(scratch()), self._addresses(0))
            self.dns = stack.enter_context(DnsServer(self._addresses(0)))
            for index, server in enumerate(self._servers):
                await server.start(loopback(index), self._port)
                stack.push_async_callback(server.stop)
            if self._scenario.one_address:
                stack.callback((await asyncio.start_server(self._relay, HOST, self._port)).close)
            yield [f"http://{NAME}:{self._port}"]

    async def run(self, urls: Sequence[str]) -> list[Request]:
        loop, self._began = asyncio.get_running_loop(), True
        for when in {when for each in self._scenario.replicas for when in each.listed}:
            for name in (self.hosts, self.dns) if isfinite(when) else ():
                loop.call_later(when, name.publish, self._addresses(when))
        return await super().run(urls)

    def _addresses(self, now):
        if self._scenario.one_address:
            return [HOST]
        spans = enumerate(each.listed for each in self._scenario.replicas)
        return [loopback(index) for index, (start, end) in spans if start <= now < end]

    def _reply(self, index, model, now, request):
        replica = self._scenario.replicas[index]
        if replica.sickness and self._began and now >= replica.sickens:
            model = Model(replica.sickness, self._random)
        if request is not None:
            request.visits.append((now, index))
        return super()._reply(index, model, now, request)

    async def _relay(self, reader, writer):
        """As a Kubernetes Service does, it gives a whole connection to one replica."""
        address = loopback(self._random.randrange(len(self._servers)))
        with contextlib.suppress(asyncio.CancelledError):  # the trial is over
            its_reader, its_writer = await asyncio.open_connection(address, self._port)
            await asyncio.gather(_copy(reader, its_writer), _copy(its_reader, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while (data := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(data)
