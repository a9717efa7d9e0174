"""What relaying an event stream costs, and what holding its preamble does."""

import contextlib
import selectors
import time
from statistics import median

from tests.support.steps import CHUNKED, LAST_CHUNK
from tests.support.upstream import Upstream
from tests.support.wire import Client, chunk, head, request_bytes
from tests.tools.bench.figures import Goal, Result, ratio, require, spread
from tests.tools.bench.rig import route, running
from tests.tools.peers.proxies import OURS, TITLES

HEAD = head("HTTP/1.1 200 OK", CHUNKED | {"Content-Type": "text/event-stream"})
START = chunk(b'data: {"type": "start"}\n\n')
EVENT = chunk(b'data: {"type": "text", "text": "%b"}\n\n' % (b"x" * 64))  # 100 bytes
STREAMS = 64
STREAMS_A_SECOND = 100
THINKING = 0.003  # between a stream's preamble and its first output

RULE = {"when": {"statuses": [200], "json": "error.type=='overloaded_error'"}}
POLICIES = {
    "nothing is held": "default",
    "the preamble is held": {"retry": {"rules": [RULE], "preamble": "type=='start'"}},
}


def events(rig):
    """64 streams of 100-byte events. Each event is read before its stream's next is written"""
    senders = []

    def stream(peer, _):
        peer.send(HEAD + EVENT)
        senders.append(peer.socket)
        peer.is_closed()

    def cpu_for_each(server):
        with contextlib.ExitStack() as stack:
            ready = stack.enter_context(selectors.DefaultSelector())
            for _ in range(STREAMS):
                client = stack.enter_context(Client(server.port))
                client.send(request_bytes())
                is_good = client.read_head().status == 200 and client.file.read(len(EVENT)) == EVENT
                require(is_good, "the stream did not begin as it was sent")
                while not senders:
                    time.sleep(0.001)
                ready.register(client.socket, selectors.EVENT_READ, senders.pop())
            before = server.cpu_seconds()
            count = _exchange(ready, rig.seconds)
            return 1e6 * (server.cpu_seconds() - before) / count

    with Upstream(stream) as upstream:
        # As they are set up, these two hold small pieces back.
        names = [name for name in rig.proxies if name not in ("nginx", "haproxy")]
        with running({name: rig.proxy(name, upstream.url) for name in names}) as servers:
            rounds = rig.take_turns(servers, cpu_for_each)
    goals = []
    if {OURS, "envoy"} <= rounds.keys():
        share = ratio(rounds[OURS], rounds["envoy"])
        goals.append(Goal("An event stream: CPU per event, of Envoy's", share, "{:.2f}", most=1))
    rows = [[TITLES[name], spread(each, 1)] for name, each in rounds.items()]
    return Result(["Proxy", "CPU per event, µs"], rows, goals)


def _exchange(ready, seconds):
    """Returns how many events came through."""
    count, ends = 0, time.monotonic() + seconds
    for key in ready.get_map().values():
        key.data.sendall(EVENT)
    while time.monotonic() < ends:
        require(found := ready.select(5), "the events stopped")
        for key, _ in found:
            # A proxy may write the framing apart from the event.
            count += (whole := key.fileobj.recv(4096).count(b"}"))
            if whole:
                key.data.sendall(EVENT)
    return count


def preamble(rig):
    """From the upstream's writing a stream's first output to the client's reading it"""
    written = []

    def stream(peer, _):
        peer.send(HEAD + START)
        time.sleep(THINKING)
        written.append(time.perf_counter())
        peer.send(EVENT)
        time.sleep(THINKING)
        peer.send(LAST_CHUNK)
        return True

    def delay(client):
        client.send(request_bytes())
        response = client.read_head()
        while (line := client.file.readline()) and b"text" not in line:
            pass
        took = time.perf_counter() - written.pop()
        rest = b"\n\r\n" + LAST_CHUNK
        is_good = response.status == 200 and client.file.read(len(rest)) == rest
        require(is_good, "the stream did not arrive as it was sent")
        return 1000 * took

    def typical(server):
        with Client(server.port) as client:
            return median(delay(client) for _ in range(STREAMS_A_SECOND * rig.seconds))

    with Upstream(stream) as upstream:
        proxies = {n: rig.ours([route(upstream.url, policy=each)]) for n, each in POLICIES.items()}
        with running(proxies) as servers:
            rounds = rig.take_turns(servers, typical)
    added = median(held - plain for plain, held in zip(*rounds.values(), strict=True))
    goal = Goal("A held preamble: added delay of the first output", added, "{:.2f} ms", most=1)
    rows = [[name, spread(each, 2)] for name, each in rounds.items()]
    return Result(["Policy", "Median delay, ms"], rows, [goal])
