"""What a name with many addresses costs, beside one with few.

Pools are warm, and keep their connections. The figure is the median of several counts, so it leaves
out the look-up every 5 s, most of which is the work of libnss-wrapper.
"""

import contextlib
from statistics import median

from tests.support.process import free_port
from tests.support.wire import Client
from tests.tools.bench import counts
from tests.tools.bench.figures import Goal, Result, require, spread
from tests.tools.bench.rig import SMALL, route
from tests.tools.bench.wrk import CONNECTIONS
from tests.tools.peers import proxies
from tests.tools.peers.names import NAME, HostsFile, loopback
from tests.tools.peers.server import Server, need

FEW, MANY = 3, 1000
WARM_UP = 120  # turns: enough for nearly every address to have a connection


def addresses(rig):
    """Instructions for a small GET, and metric series, when a name has 3 or 1,000 addresses"""
    measured = {count: _measure(count, rig.rounds) for count in (FEW, MANY)}
    rows = [[f"{n:,}", spread(costs), f"{series:,}"] for n, (costs, series) in measured.items()]
    (few, few_series), (many, many_series) = measured.values()
    what = f"{MANY:,} addresses against {FEW}"
    goals = [
        Goal(f"{what}: instructions", median(many) / median(few), "{:.2f} times", most=1.1),
        Goal(f"{what}: further series", many_series - few_series, "{:.0f}", most=0),
    ]
    return Result(["Addresses", "Instructions", "Series"], rows, goals)


def _measure(count, rounds):
    port, listed = free_port(), [loopback(number) for number in range(count)]
    request = counts.REQUESTS[counts.GET]
    pool = dict.fromkeys(("idle", "idle_unsafe", "max_age"), "1h")
    upstream = {"urls": f"http://{NAME}:{port}", "pool": pool}
    file = {"upstreams": {"origin": upstream}, "routes": [route("origin")]}
    flags = "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={counts.PROFILE}"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(proxies.scratch())
        values = {"address": listed, "port": port, "small": SMALL.decode()}
        command = proxies.nginx_command("bench/replicas.conf", folder, **values)
        stack.enter_context(Server("the origin", command, folder, port))
        under, env = (need("valgrind"), *flags), HostsFile(folder, listed).env
        server = stack.enter_context(proxies.ours(file, under=under, env=env))
        clients = [stack.enter_context(Client(server.port)) for _ in range(CONNECTIONS)]
        for _ in range(WARM_UP):
            for client in clients:
                client.send(request)
            require(all(each.read_response().body == SMALL for each in clients), "a request failed")
        costs = [counts.count(server, request)[0] for _ in range(rounds)]
        page = stack.enter_context(Client(server.admin_port)).request("GET", "/metrics").body
    return costs, sum(not line.startswith(b"#") for line in page.splitlines())
