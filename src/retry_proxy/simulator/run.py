"""Runs a scenario through the real engine in virtual time. Only the sockets are pretended."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from math import inf
from random import Random

from retry_proxy.config.compiled import RouteConfig
from retry_proxy.http import heads
from retry_proxy.http.outcome import Abort, Failure, Fault, GrpcStatus, Outcome
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.net.names import Name
from retry_proxy.net.timer import Clock
from retry_proxy.net.url import Url, encode_path
from retry_proxy.protection.events import Events
from retry_proxy.retry.route import Route
from retry_proxy.routing.router import RouteBuilder
from retry_proxy.simulator import virtual
from retry_proxy.simulator.model import Behaviour, Model, Reply, response_to, response_to_call
from retry_proxy.simulator.trial import NUMBER_HEADER, Request, Requests, Scenario

ROUND_TRIP = 0.0005

_FALLBACK = Url("http", "127.0.0.1", 0, "")  # an address, so that it is not looked up


class Upstream:
    """A transport that acts out a behaviour, and notes its arrivals on the trial's requests."""

    def __init__(
        self, behaviour: Behaviour, random: Random, requests: Requests, error: GrpcStatus | None
    ) -> None:
        """With an `error`, it speaks gRPC."""
        self.model = Model(behaviour, random)
        self._requests, self._error = requests, error

    def reply(self, request: Request | None, now: float) -> Reply:
        replay = self.model.behaviour.replay
        reply = replay(request, now) if replay else self.model.reply(now)
        if request is not None and reply.ending is Fault.CONNECT:
            request.refused += 1
        elif request is not None:
            request.arrivals.append((now, reply.status))
        return reply

    def serve_directly(self, request: Request, patience: float) -> None:
        request.took = ROUND_TRIP
        if not self.model.refuses(request.sent):
            reply = self.reply(request, request.sent)
            request.took = min(ROUND_TRIP + reply.delay, patience)
            good = reply.status == 200 and reply.ending == "whole"
            request.succeeded = good and request.took < patience

    async def connect(self, deadline: float) -> Failure | None:
        refuses = self.model.refuses(asyncio.get_running_loop().time())
        return Failure(Fault.CONNECT) if refuses else None

    async def send(self, sent: UpstreamRequest) -> Outcome:
        now, header = asyncio.get_running_loop().time(), partial(heads.first_value, sent.lines)
        if self.model.refuses(now):
            await asyncio.sleep(ROUND_TRIP)
            return Failure(Fault.CONNECT)
        number = header(NUMBER_HEADER)
        reply = self.reply(self._requests[int(number)] if number and self._requests else None, now)
        delay, size = ROUND_TRIP + reply.delay, self.model.behaviour.body_size
        if delay == inf or now + delay > sent.deadline:
            await asyncio.sleep(sent.deadline - now)
            return Failure(Fault.TIMEOUT)
        await asyncio.sleep(delay)
        if reply.ending not in ("whole", "cut"):
            return Failure(Fault(reply.ending))
        if self._error is not None and sent.client is not None:
            return response_to_call(self._error, reply, size)
        return response_to(header, reply, size)


def unprotected(config: RouteConfig) -> RouteConfig:
    """The same attempts and backoff, with nothing that protects the upstream."""
    policy = replace(config.policy, budget=None, breaker=None, pause=None, hedge=None)
    upstream = replace(config.upstream, probe_path=None, probe_every=None, throttle=None)
    return replace(config, policy=policy, upstream=upstream, fallback=None)


def simulate(
    scenario: Scenario,
    config: RouteConfig | None,
    seed: int,
    make: Callable[..., Upstream] = Upstream,
) -> list[Request]:
    """The scenario's upstreams replace the route's, and a healthy one plays its fallback.

    With no route, each client connects to an upstream at random and tries once.
    """
    requests, error, random = scenario.requests(seed), scenario.grpc_error, Random(f"{seed} proxy")
    upstreams = {  # by the port of their URL, or the last part of their address
        number: make(each, Random(f"{seed} {number}"), requests, error)
        for number, each in enumerate(scenario.upstreams, start=1)
    }
    if config is None:
        for request in requests:
            random.choice([*upstreams.values()]).serve_directly(request, scenario.patience)
        return requests
    addresses = [f"10.0.0.{number}" for number in upstreams if scenario.are_replicas]
    urls = [Url("http", "upstream", port, "") for port in ([1] if addresses else upstreams)]
    config = replace(config, upstream=config.upstream.at(urls))
    if (fallback := config.fallback) is not None and fallback.upstream is not None:
        usual = scenario.upstreams[0]
        healthy = Behaviour(usual.latency, body_size=usual.body_size)
        upstreams[_FALLBACK.port] = make(healthy, Random(f"{seed} fallback"), [], error)
        other = fallback.upstream.at([_FALLBACK])
        config = replace(config, fallback=replace(fallback, upstream=other))

    def transport_for(_: object, url: Url) -> Upstream:
        return upstreams[int(url.at.rpartition(".")[2] or url.port)]

    async def send_all(config: RouteConfig) -> None:
        clock = Clock(unix=lambda: clock.now(), draw=random.random)
        names = (lambda *_: Name(lambda: asyncio.sleep(0, addresses))) if addresses else None
        route = RouteBuilder(clock, transport_for, names=names).build(config, Events())
        clients, under = [], encode_path(config.stripped)
        for number, request in enumerate(requests):
            request.number = number
            if request.sent > clock.now():
                await asyncio.sleep(request.sent - clock.now())
            clients.append(clock.loop.create_task(_client(route, under, request, scenario)))
        await asyncio.gather(*clients)

    virtual.run(send_all(config))
    return requests


class _Discard:
    """A client that takes a body as fast as it comes."""

    def write(self, data: bytes) -> bool:
        return False

    async def drain(self) -> None:
        pass


async def _client(route: Route, under: str, request: Request, scenario: Scenario) -> None:
    """`under` is the prefix that the route strips."""
    message = request.message(request.number, as_call=scenario.grpc_error is not None)
    message.target = under + message.target
    with suppress(TimeoutError, Abort), closing(route.begin(message, Events())) as state:
        async with asyncio.timeout(scenario.patience):
            with closing(await route.result_for(state)) as result:
                if result.abort is None and result.response is not None:
                    await result.pipe_to(_Discard())
                    request.succeeded = result.response.effective_status() < 400
                request.fell_back = result.served_by is not None
    request.took = route.clock.now() - request.sent
