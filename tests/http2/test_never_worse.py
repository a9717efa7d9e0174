"""HTTP/2 is never worse than HTTP/1: the same faults meet both, over real sockets."""

import ctypes
import signal
import socket
import struct
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import uvloop

from retry_proxy.http.outcome import GrpcStatus
from retry_proxy.simulator.trial import load, success
from tests.simulator.scenarios import faults, harms
from tests.support.process import free_port, until
from tests.support.steps import CHUNKED
from tests.support.wire import chunk, head, request_bytes
from tests.tools.gauntlet.live import LiveTrial

BODY = bytes(range(256)) * 4
SCENARIOS = [
    faults.flaky(rate=100, fault=1),
    faults.lost_reply(rate=100, fault=1),
    faults.restart(rate=30, fault=0.5),
    faults.brownout(rate=30, fault=0.5),
    faults.throttled(rate=50, fault=1),
    harms.flapping(rate=50, fault=0.2),
    harms.twin_refusing(rate=100, fault=1),
    harms.twin_failing(rate=100, fault=1),
    harms.poison_few(rate=100, fault=1),
]

# The kernel is to give up on a peer after 2 s, in place of a minute.
SHORT_KEEP_ALIVE = """
import socket
from retry_proxy.net import dialer
def shorten(tcp, usual=dialer.keep_alive):
    usual(tcp)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        tcp.setsockopt(socket.IPPROTO_TCP, option, 1)
dialer.keep_alive = shorten
"""
COUNT_ROUTES = """
import gc, signal
from retry_proxy.config.compiled import RouteConfig
def count(*_):
    gc.collect()
    routes = sum(isinstance(each, RouteConfig) for each in gc.get_objects())
    print('{"event": "counted", "routes": %d}' % routes, flush=True)
signal.signal(signal.SIGUSR2, count)
"""


def begin_stream(http, then=lambda connection: None):
    """A step that sends the start of a response of unknown length, and stays."""

    def step(connection, request):
        if http.is_http2:
            connection.send_head(request.number, {":status": "200"})
            connection.send_data(request.number, b"first")
            connection.sync()
        else:
            connection.send(head("HTTP/1.1 200 OK", CHUNKED) + chunk(b"first"))
        then(connection)
        return True

    return step


def cut(http):
    def step(connection, request):
        if http.is_http2:
            connection.wait(lambda: request.ended)
            connection.send_head(request.number, {":status": "200", "content-length": "1024"})
            connection.send_data(request.number, BODY[:500])
            connection.reset(request.number, 2)
        else:
            connection.read_body(request)
            connection.send(head("HTTP/1.1 200 OK", {"Content-Length": 1024}) + BODY[:500])

    return step


def storm(http, serve, seed):
    """Each attempt's fate is drawn from its target and number, so both versions meet the same."""
    fates = [http.reply(body=BODY), http.reply(503), http.reply(429), http.lose_response, cut(http)]
    runs, refused = Counter(), Counter()

    def step(connection, request):
        runs[request.target] += 1
        fate = Random(f"{seed} {request.target} {runs[request.target]}").choice(fates)
        refused[request.target] += fate is fates[2]
        return fate(connection, request)

    def ask(number):
        method = ("GET", "POST", "PUT")[number % 3]
        response = http.request(running, method, f"/{number}", body=BODY if number % 3 else None)
        assert response.whole
        assert response.status != 200 or response.body == BODY
        assert method != "POST" or runs[f"/{number}"] - refused[f"/{number}"] <= 1
        return response.verdict, runs[f"/{number}"]

    app = http.start(step)
    running = serve(http.file(app, {"breaker": "off", "budget": "off"}))
    with ThreadPoolExecutor(6) as clients:
        results = list(clients.map(ask, range(60)))
    assert {bytes(each.body) for each in app.requests if each.method != "GET"} == {BODY}
    failed = sum(status != 200 for (status, _, _), _ in results)
    until(lambda: running.count("requests_total") == 60)
    assert running.count("final_failures_total") == failed > 0
    return results


@pytest.mark.parametrize("seed", range(2))
def test_the_promises_hold_with_the_same_result_for_each_request(versions, serve, seed):
    over_http1, over_http2 = (storm(http, serve, seed) for http in versions)
    assert over_http2 == over_http1


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda each: each.name)
def test_a_scenario_of_the_gauntlet_goes_as_well(serve, scenario):
    async def run(scenario):
        trial = LiveTrial(scenario, seed=1)
        async with trial.upstreams() as urls:
            file = scenario.file(urls)
            if len(routes := file["routes"]) == 1:  # calls that read have a route, and its breaker
                routes.insert(0, routes[0] | {"name": "reads", "match": {"methods": "GET"}})
            return await trial.run([serve(file).url])

    over_http1 = uvloop.run(run(scenario))
    over_http2 = uvloop.run(run(scenario.over_grpc(GrpcStatus.UNAVAILABLE)))
    assert success(over_http2) >= success(over_http1) - 0.06 > 0.5
    assert load(over_http2) <= load(over_http1) + 0.25


def test_a_crash_with_700_gets_in_flight_fails_none(http, serve, connect):
    app = http.start(http.hang, port=free_port())
    client = connect(serve(http.file(app)))
    streams = [client.begin(end=True) for _ in range(700)]
    until(lambda: len(app.requests) == 700)
    app.stop()
    http.start(http.reply(), port=app.port)
    assert Counter(client.finish(each).status for each in streams) == {200: 700}


def test_a_quiet_stream_ends_when_the_upstreams_host_vanishes(http, proxy, cleanup):
    cleanup.callback((over := threading.Event()).set)
    attach_filter, return_nothing = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))

    def vanish(connection):
        """The upstream's own socket drops every packet, so its kernel answers none."""
        time.sleep(0.3)  # for what is on its way
        program = struct.pack("HP", 1, ctypes.addressof(return_nothing))
        connection.socket.setsockopt(socket.SOL_SOCKET, attach_filter, program)
        over.wait(60)

    running = proxy(http.file(http.start(begin_stream(http, vanish))), prelude=SHORT_KEEP_ALIVE)
    response = http.request(running)
    assert (response.body, response.whole) == (b"first", False)


def test_a_stream_keeps_only_its_own_route_across_reloads(http, proxy):
    file = http.file(http.start(begin_stream(http)))
    others = [{"name": f"r{n}", "match": {"prefix": f"/{n}"}, "upstream": "app"} for n in range(49)]
    file["routes"][:0] = others
    running = proxy(file, prelude=COUNT_ROUTES)
    for _ in range(5):
        running.reload(file)
        (client := running.connect()).send(request_bytes())
        assert client.read_head() is not None
    running.reload(file)
    assert running.metric("requests_in_flight") == 5
    running.process.send_signal(signal.SIGUSR2)
    assert 50 <= until(lambda: running.events("counted"))[0]["routes"] <= 50 + 2 * 5
