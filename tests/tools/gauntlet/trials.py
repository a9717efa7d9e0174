"""One scenario against one contender, over real sockets or in virtual time."""

import asyncio
import gc
import signal
import sys

import uvloop

from retry_proxy.http.outcome import GrpcStatus
from tests.simulator import scenarios, world
from tests.support import compiled
from tests.tools.gauntlet import replicas
from tests.tools.gauntlet.live import LiveTrial, ReplicaTrial
from tests.tools.peers import proxies

SCENARIOS = scenarios.SCENARIOS | {make().name: make for make in replicas.REPLICAS}
DIRECT = "none"
CONTENDERS = (DIRECT, proxies.OURS, *proxies.PEERS)
FOR_REPLICAS = tuple(each for each in CONTENDERS if each in (proxies.OURS, "haproxy", "envoy"))
TITLES = {DIRECT: "no proxy", **proxies.TITLES}
# The upstreams answer nothing while a proxy starts. Its health checks get this long to recover.
SETTLE = 0.5


def live(scenario, contender, seed):
    """Returns the requests, each with what became of it."""
    # A full collection would stall the clients and the upstream, and count against the contender.
    gc.freeze()
    try:
        return uvloop.run(_live(scenario, contender, seed))
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
    finally:
        gc.unfreeze()


def by_name(work):
    """For a pool's worker, which could not import it from `__main__` unless it was forked."""
    name, over_grpc, contender, seed = work
    return (name, contender), live(named(name, over_grpc), contender, seed)


def named(name, over_grpc):
    scenario = SCENARIOS[name]()
    return scenario.over_grpc(GrpcStatus.UNAVAILABLE) if over_grpc else scenario


def lateness(scenario, seed, requests):
    """Seconds by which the load fell behind its plan, at worst: the mark of a busy machine."""
    planned = scenario.requests(seed)
    return max(real.sent - plan.sent for real, plan in zip(requests, planned, strict=True))


def simulated(scenario, seed):
    """The same for retry-proxy's engine in virtual time, on the same file."""
    route = compiled.table(scenario.file(["http://upstream"])).routes[0]
    return world.simulate(scenario, route, seed)


async def _live(scenario, contender, seed):
    # An exception from a signal handler could land in a callback of the loop's, and be lost there.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    if isinstance(scenario, replicas.Scenario):
        return await _behind_a_name(scenario, contender, seed)
    trial = LiveTrial(scenario, seed)
    async with trial.upstreams() as urls:
        if contender == DIRECT:
            return await trial.run(urls)
        if contender == proxies.OURS:
            proxy = proxies.ours(scenario.file(urls))
        else:
            proxy = proxies.peer(contender, "gauntlet", urls)
        with proxy as server:
            await asyncio.sleep(SETTLE)
            return await trial.run([server.url])


async def _behind_a_name(scenario, contender, seed):
    trial = ReplicaTrial(scenario, seed)
    async with trial.upstreams() as urls:
        if contender == proxies.OURS:
            proxy = proxies.ours(scenario.file(urls), env=trial.hosts.env)
        else:
            proxy = proxies.peer(contender, "replicas", urls, dns_port=trial.dns.port)
        with proxy as server:
            await asyncio.sleep(3 * SETTLE)  # a peer must look the name up first
            return await trial.run([server.url])
