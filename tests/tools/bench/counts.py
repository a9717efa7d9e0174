"""Instructions and cache misses for each request, which repeat on a machine too busy for timing.

callgrind counts them in user space only, with simulated caches of the same size on any machine.
"""

import contextlib
import subprocess

from tests.support.wire import Client
from tests.tools.bench.figures import Goal, Result, require
from tests.tools.bench.rig import KIB, SMALL, origin, route
from tests.tools.bench.wrk import CONNECTIONS
from tests.tools.peers.proxies import BASELINE, OURS, TITLES, ours
from tests.tools.peers.server import need

# In each, every connection sends one request. With few, the proxy's timers would add to the count.
TURNS = 30
# A turn takes seconds, in which the connections would otherwise be replaced.
LASTING = dict.fromkeys(("idle", "idle_unsafe", "max_age"), "1h")
CACHES = ("--I1=32768,8,64", "--D1=32768,8,64", "--LL=1048576,16,64")
PROFILE = "callgrind.out"
_FEW = "User-Agent: bench/1.0", "Accept: */*", "Accept-Encoding: gzip"
_OF_AN_SDK = (
    *("Accept-Encoding: gzip, deflate", "Connection: keep-alive", "Accept: application/json"),
    *("Content-Type: application/json", "User-Agent: OpenAI/Python 1.50.0"),
    *("X-Stainless-Lang: python", "X-Stainless-Package-Version: 1.50.0", "X-Stainless-OS: Linux"),
    *("X-Stainless-Arch: x64", "X-Stainless-Runtime: CPython"),
    *("X-Stainless-Runtime-Version: 3.11.7", "Authorization: Bearer sk-" + "0123456789abcdef" * 3),
    *("x-stainless-retry-count: 0", f"Content-Length: {KIB}"),
)


def _request(start, lines, body=""):
    return "\r\n".join([f"{start} HTTP/1.1", "Host: 127.0.0.1:7070", *lines, "", body]).encode()


GET, POST = "GET, 4 headers", "POST of 1 KiB, 15 headers"
REQUESTS = {
    GET: _request("GET /items/1", _FEW),
    POST: _request("POST /v1/chat/completions", _OF_AN_SDK, "x" * KIB),
    "GET, 20% of attempts fail": _request("GET /flaky", _FEW),
}
MOST_INSTRUCTIONS = {GET: 150_000, POST: 195_000}


def instructions(rig):
    """Instructions and cache misses for a small request, counted by valgrind"""
    checkouts = {OURS: None} | ({BASELINE: rig.baseline} if rig.baseline else {})
    counts = {}
    with origin() as upstream:
        upstreams = {"origin": {"urls": [upstream.url], "pool": LASTING}}
        file = {"upstreams": upstreams, "routes": [route("origin")]}
        for name, checkout in checkouts.items():
            with under_callgrind(file, checkout, "--cache-sim=yes", *CACHES) as server:
                for what, request in REQUESTS.items():
                    counts[what, name] = count(server, request)
    rows = [
        [what, TITLES[name], *(f"{figure:,.0f}" for figure in counts[what, name])]
        for what in REQUESTS
        for name in checkouts
    ]
    goals = [
        Goal(f"{what}: instructions", counts[what, OURS][0], "{:,.0f}", most=most)
        for what, most in MOST_INSTRUCTIONS.items()
    ]
    goals += [
        Goal(f"{what}: instructions against the baseline's", times, "{:.3f} times", most=1.03)
        for what in (REQUESTS if rig.baseline else ())
        for times in [counts[what, OURS][0] / counts[what, BASELINE][0]]
    ]
    heading = ["Request", "Proxy", "Instructions", "Misses, 32 KiB caches", "Misses, 1 MiB cache"]
    return Result(heading, rows, goals)


def under_callgrind(file, checkout, *more):
    flags = ("--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={PROFILE}", *more)
    return ours(file, None, checkout, (need("valgrind"), *flags))


def totals(server, work):
    """callgrind's events for the work, which is done once before to warm up."""
    control(server, "--instr=on")
    work()
    control(server, "--zero")
    work()
    control(server, "--dump")
    latest = max(server.folder.glob(f"{PROFILE}.*"), key=lambda file: int(file.suffix[1:]))
    lines = dict(line.partition(": ")[::2] for line in latest.read_text().splitlines())
    return dict(zip(lines["events"].split(), map(int, lines["totals"].split()), strict=False))


def count(server, request):
    """Instructions, first-level misses and last-level misses, for each request."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(server.port)) for _ in range(CONNECTIONS)]
        events = totals(server, lambda: _load(clients, request, TURNS))
    kinds = ["Ir"], ["I1mr", "D1mr", "D1mw"], ["ILmr", "DLmr", "DLmw"]
    return [sum(events.get(each, 0) for each in kind) / (TURNS * CONNECTIONS) for kind in kinds]


def _load(clients, request, turns):
    succeeded = 0
    for _ in range(turns):
        for client in clients:
            client.send(request)
        succeeded += sum(client.read_response().body == SMALL for client in clients)
    require(succeeded >= 0.95 * turns * len(clients), f"only {succeeded} requests succeeded")


def control(server, order):
    command = [need("callgrind_control"), order, str(server.process.pid)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    require("OK" in done.stdout, f"callgrind_control {order} failed: {done.stdout}{done.stderr}")
