"""Sets the verdicts of `check --against` beside what then happens on real sockets.

    python -m tests.tools.against [--routes N] [WORD ...]

Each pair whose name has one of the words is a route of one proxy. All get a light load at once,
the new file is checked and loaded, and they get the same load again. That takes 80 s. The clients
and upstreams do their own counting, and share no code with the simulator. It exits 1 if over one
verdict in 20 is wrong; "unknown" is wrong for a pair that can be foreseen.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from random import Random
from time import monotonic

import uvloop

from retry_proxy.cli.terminal import table
from tests.support.process import Proxy, free_port
from tests.tools.against.pairs import DROP, PAIRS, Attempt

LENGTH = 30  # seconds of load


class World:
    """The upstreams and the clients of all pairs."""

    def __init__(self, pairs):
        self.pairs, self.ports = pairs, [free_port(), free_port()]
        self.lag = 0.0  # the most that a request was sent late

    def file(self, side):
        upstreams, routes = {}, []
        for index, pair in enumerate(self.pairs):
            policy = dict(getattr(pair, side))
            keys = {key: policy.pop(key) for key in ("throttle", "balance") if key in policy}
            urls = [f"http://127.0.0.1:{port}" for port in self.ports[: pair.urls]]
            upstreams[f"u{index}"] = {"urls": urls, **keys}
            route = {"name": pair.name, "match": {"prefix": f"/{index}"}, "upstream": f"u{index}"}
            routes.append(route | {"fallback": policy.pop("fallback", None), "policy": policy})
        return {"upstreams": upstreams, "routes": routes}

    async def answer(self, reader, writer):
        url = self.ports.index(writer.get_extra_info("sockname")[1])
        with (
            contextlib.closing(writer),
            contextlib.suppress(EOFError, OSError, asyncio.CancelledError),
        ):
            while head := await reader.readuntil(b"\r\n\r\n"):
                key = index, _ = tuple(map(int, head.split()[1].split(b"/")[1:]))
                self.arrivals[key] += 1
                chance, nature = Random(f"{key} {self.arrivals[key]}"), Random(f"{key}").random()
                attempt = Attempt(chance, nature, monotonic() - self.began, url)
                delay, status = self.pairs[index].upstream(attempt)
                await asyncio.sleep(delay)
                if status == DROP or writer.is_closing():
                    break
                writer.write(b"HTTP/1.1 %d -\r\nContent-Length: 4\r\n\r\nreal" % status)

    async def load(self, port):
        """The figures of each pair."""
        self.began, self.arrivals, self.idle = monotonic(), Counter(), []
        figures = await asyncio.gather(*(self._load(port, n) for n in range(len(self.pairs))))
        for _, writer in self.idle:
            writer.close()
        return figures

    async def _send(self, port, request, patience):
        """The body of a 200, and the wait."""
        began = monotonic()
        both = self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", port)
        reader, writer = both
        writer.write(request.encode())
        try:
            async with asyncio.timeout(patience):
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"(?i)-length: (\d+)", head)[1]))
        except TimeoutError:
            writer.close()
            return None, patience
        self.idle.append(both)
        return body if head.startswith(b"HTTP/1.1 200") else None, monotonic() - began

    async def _load(self, port, index):
        pair, random, clients = self.pairs[index], Random(index), []
        moments = [random.uniform(0, LENGTH) for _ in range(int(pair.rate * LENGTH / pair.burst))]
        for number, moment in enumerate(sorted(moments * pair.burst)):
            await asyncio.sleep(self.began + moment - monotonic())
            self.lag = max(self.lag, monotonic() - self.began - moment)
            line = f"{random.choice(pair.methods)} /{index}/{number} HTTP/1.1"
            request = "\r\n".join([line, "Host: app", *pair.headers, "\r\n"])
            clients.append(asyncio.create_task(self._send(port, request, pair.patience)))
        results = await asyncio.gather(*clients)
        bodies, times = Counter(body for body, _ in results), sorted(took for _, took in results)
        count = len(results)
        return {
            "success": bodies[b"real"] / count,
            "fallback": bodies[b"stale"] / count,
            "p50": times[count // 2],
            "p99": times[count * 99 // 100],
            "load": sum(n for (each, _), n in self.arrivals.items() if each == index) / count,
        }


def reality(old, new):
    """By the manual's thresholds: the first figure that differs clearly decides."""
    for key in old:
        change = new[key] - old[key]
        if key in ("success", "fallback"):
            change, clear = -change, 0.01
        else:
            clear = 0.1 if key == "load" else max(0.05, min(old[key], new[key]))
        if abs(change) > clear:
            return "worse" if change > 0 else "fine"
    return "fine"


async def run(pairs, folder):
    world, new = World(pairs), Path(folder) / "new.json"
    servers = [await asyncio.start_server(world.answer, "127.0.0.1", it) for it in world.ports]
    new.write_text(json.dumps(world.file("new")))
    with Proxy(world.file("old"), folder) as proxy:
        before = await world.load(proxy.port)
        command = f"{sys.executable} -m retry_proxy check {new} --json --against {proxy.admin_port}"
        spent = os.times().children_user + os.times().children_system
        checked = await asyncio.to_thread(subprocess.run, command.split(), stdout=subprocess.PIPE)
        spent = os.times().children_user + os.times().children_system - spent
        print(f"The check of {len(pairs)} changed routes took {spent:.1f} s of CPU time.")
        assert proxy.reload(world.file("new"))["result"] == "success"
        after = await world.load(proxy.port)
    for server in servers:
        server.close()
    print(
        f"Requests were sent up to {world.lag:.2f} s late. A busy machine makes pairs look worse."
    )
    return zip(pairs, json.loads(checked.stdout)["against"], before, after, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--routes", type=int, help="repeat the pairs until there are so many")
    options = parser.parse_args()
    pairs = [pair for pair in PAIRS if any(word in pair.name for word in options.words)]
    if options.routes:
        numbered = zip(range(options.routes), cycle(pairs))
        pairs = [replace(pair, name=f"{number} {pair.name}") for number, pair in numbered]
    rows, wrong = [["pair", "verdict", "reality", "", "success", "p99", "load"]], 0
    with tempfile.TemporaryDirectory() as folder:
        for pair, said, old, new in uvloop.run(run(pairs, folder)):
            truth = reality(old, new)
            is_wrong = said["verdict"] not in (truth, truth if pair.is_foreseeable else "unknown")
            wrong += is_wrong
            rows.append([pair.name, said["verdict"], truth, "WRONG" * is_wrong, *_moves(old, new)])
            if is_wrong and "now" in said:
                rows.append([f"  {said['why']}", "", "", "", *_moves(said["now"], said["new"])])
    print(*table(rows, left=4), f"Right in {len(pairs) - wrong} of {len(pairs)}.", sep="\n")
    return wrong > len(pairs) / 20


def _moves(old, new):
    return (f"{old[key]:.3f} -> {new[key]:.3f}" for key in ("success", "p99", "load"))


if __name__ == "__main__":
    sys.exit(main())
