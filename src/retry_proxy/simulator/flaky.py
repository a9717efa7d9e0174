"""A real server that acts out a `Model`, over the proxy's own HTTP/1 and HTTP/2; and the demo's."""

import asyncio
import contextlib
import socket
from functools import partial
from math import inf
from random import Random

import aiohttp

from retry_proxy.downstream.http1 import Connection
from retry_proxy.downstream.server import ClientLimits, DownstreamRequest, Server
from retry_proxy.http import grpc, paths
from retry_proxy.http.http2 import frames
from retry_proxy.http.messages import WHOLE, Body, Request, Response
from retry_proxy.http.outcome import Abort, GrpcStatus
from retry_proxy.net.listener import BACKLOG
from retry_proxy.retry.policy import WireSettings
from retry_proxy.simulator import trial
from retry_proxy.simulator.model import Behaviour, Model, Reply, response_to, response_to_call

QUERY = '{"query": "{ stock }"}'

_WIRE = WireSettings(False, "leave", rewrite_urls=False, rewrite_cookies=False)
_PATIENCE = aiohttp.ClientTimeout(total=15)
_STOCK = '{"data": {"stock": 42}}\n'
_THROTTLED = '{"errors": [{"message": "Throttled", "extensions": {"code": "THROTTLED"}}]}\n'


class FlakyUpstream:
    """The model's time starts at `start`, and at each `restart_clock`."""

    client_limits = ClientLimits(header_size=64 * 1024, idle=3600, min_body_rate=None)

    def __init__(self, model: Model, grpc_error: GrpcStatus | None = None) -> None:
        """With a `grpc_error`, it answers the calls of any service, and fails them with that."""
        self._model, self._grpc_error = model, grpc_error
        self._server = Server(self)
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._listener: asyncio.Server | None = None
        self._reserved = contextlib.ExitStack()
        self._outages: asyncio.Task[None] | None = None

    async def start(self, host: str, port: int) -> int:
        """Returns the port. Raises OSError."""
        self._address = host, await self._listen(host, port)
        self.restart_clock()
        return self._address[1]

    def restart_clock(self) -> None:
        self._began = self._loop.time()
        self._model.reset()
        if self._outages is not None:
            self._outages.cancel()
        self._outages = asyncio.create_task(self._act_out_restarts())

    async def stop(self) -> None:
        if self._outages is not None:
            self._outages.cancel()
        self._stop_listening()
        self._reserved.close()
        for connection in list(self._server.clients):
            connection.transport.abort()

    def now(self) -> float:
        return self._loop.time() - self._began

    def decide(self, request: Request) -> Reply:
        path = paths.decoded_path(request.target)
        method = path[path.rfind("/") :].lower()  # of a call
        return self._model.reply(self.now(), method if request.is_grpc else path)

    async def handle(self, request: DownstreamRequest) -> None:
        reply = self.decide(request)
        request.reset_code = frames.INTERNAL_ERROR
        with contextlib.suppress(Abort):
            request.accept(_WIRE)
            while request.body and not request.is_grpc and await request.body.peek(1):
                request.body.take()
            await asyncio.sleep(reply.delay)
            if reply.ending != "reset":
                response = self._response(request, reply)
                body = response.body = b"" if request.method == "HEAD" else response.body
                if request.respond(response, response.lines, inf):
                    return
                end = await body.pipe_to(request) if isinstance(body, Body) else WHOLE
                if end.is_whole:
                    await request.finish(end)
                    return
        request.abort()

    def reject(self, request: DownstreamRequest, abort: Abort) -> None:
        response = Response.of(400, {})
        with contextlib.suppress(Abort):
            request.respond(response, response.lines, 0)

    def _response(self, request: Request, reply: Reply) -> Response:
        size = self._model.behaviour.body_size
        if self._grpc_error is None or not request.is_grpc:
            return response_to(request.header, reply, size)
        if request.target.startswith("/grpc.reflection."):
            return grpc.trailers_only(GrpcStatus.UNIMPLEMENTED, "The flaky upstream has no schema.")
        return response_to_call(self._grpc_error, reply, size)

    async def _listen(self, host: str, port: int) -> int:
        self._reserved.close()
        self._server.closing = False
        accept = partial(Connection, self._server)
        self._listener = await self._loop.create_server(accept, host, port, backlog=BACKLOG)
        return int(self._listener.sockets[0].getsockname()[1])

    def _stop_listening(self) -> None:
        """The port stays bound, so that it refuses connections and no other process takes it."""
        if self._listener is None:
            return
        addresses = [(each.family, each.getsockname()) for each in self._listener.sockets]
        self._listener.close()
        self._listener, self._server.closing = None, True
        for family, address in addresses:
            reserved = self._reserved.enter_context(socket.socket(family))
            # Reuse lets it bind beside our open connections, but would let others bind too.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(address)
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        self._drain()

    def _drain(self) -> None:
        """Each connection closes once it has answered what it has accepted."""
        for connection in list(self._server.clients):
            connection.close_if_quiet()

    async def _act_out_restarts(self) -> None:
        outage = self._model.behaviour.outage
        while outage is not None and outage.kind == "refuse":
            if outage.covers(now := self.now()):
                self._stop_listening()
            elif self._listener is None:
                await self._listen(*self._address)
            await asyncio.sleep(max(0.001, outage.next_change(now) - self.now()))


class Shop(FlakyUpstream):
    """A flaky upstream that counts what reaches it, and at /graphql hides its failures in a 200."""

    def __init__(self, behaviour: Behaviour) -> None:
        super().__init__(Model(behaviour, Random(1)))
        self.url = ""  # once it listens
        self._expected: dict[str, trial.Request] = {}  # by number

    async def meet(self, requests: trial.Requests, url: str) -> None:
        """Send these to a URL that leads here, each at its time and on a new connection."""
        self.restart_clock()
        self._expected = {str(number): each for number, each in enumerate(requests)}
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        session = aiohttp.ClientSession(connector=connector, timeout=_PATIENCE)

        async def send(number: str, request: trial.Request) -> None:
            headers = {"Content-Type": "application/json", trial.NUMBER_HEADER: number}
            data = QUERY if request.method == "POST" else None
            await asyncio.sleep(request.sent - self.now())
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.request(request.method, url, headers=headers, data=data) as got:
                    request.succeeded = got.ok and await got.text() != _THROTTLED
            request.took = self.now() - request.sent

        async with session, asyncio.TaskGroup() as clients:
            for number, request in self._expected.items():
                clients.create_task(send(number, request))

    def _drain(self) -> None:
        """As in a careful deploy, each open connection answers one more request, and closes."""

    def _response(self, request: Request, reply: Reply) -> Response:
        if expected := self._expected.get(request.header(trial.NUMBER_HEADER) or ""):
            expected.arrivals.append((self.now(), reply.status))
        if request.target != "/graphql":
            return super()._response(request, reply)
        text = _STOCK if reply.status == 200 else _THROTTLED
        return Response.of(200, {"Content-Type": "application/json"}, text)
