"""One proxy process, whose log is read into the ledger as it is written."""

import asyncio
import json
import os
import signal
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from tests.support.launch import COMMAND
from tests.support.process import free_port
from tests.support.wire import Client
from tests.tools.soak.balance import imbalances
from tests.tools.soak.config import ROUTES, SECRET, TOTAL
from tests.tools.soak.connections import Pool
from tests.tools.soak.ledger import Life
from tests.tools.soak.scrape import Scrape

TOKEN = "the-admin-token-of-the-soak"
REST_WITHIN = 3 * TOTAL
FLAGS = (
    *("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--access-log"),
    *("--shutdown-delay", "50ms", "--shutdown-timeout", f"{3 * TOTAL}s"),
)


class Proxy:
    """One with a `home` has no store. It takes over the SQLite file of the last with that home."""

    def __init__(self, name, folder, ledger, home=None):
        self.life, self.home = Life(name), home
        self.ports = {each.name: free_port() for each in ROUTES if each.listens and not home}
        self.pools = {name: Pool(port) for name, port in self.ports.items()}  # None: the main one
        self.in_flight = 0  # as its clients see it
        self.events = Counter()  # by event, and its result or source
        self.scrape = Scrape([])  # the latest at rest
        self.latest = Scrape([])  # at rest or not
        self.process = None
        self.temporary = folder / name
        self.temporary.mkdir()
        self._file, self._ledger = folder / f"{home or name}.yaml", ledger

    async def start(self, config, env):
        self._write(config)
        env = os.environ | env | {"TMPDIR": str(self.temporary), "RETRY_PROXY_ADMIN_TOKEN": TOKEN}
        env["RETRY_PROXY_STATE_DIR"] = str(self._file.with_suffix(".state"))
        command = *COMMAND, "run", "--config", str(self._file), *FLAGS
        self.process = await asyncio.create_subprocess_exec(
            *command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, limit=1 << 22
        )
        self._started = asyncio.get_running_loop().create_future()
        self._reader = asyncio.create_task(self._read_log())
        await asyncio.wait([self._started, self._reader], return_when=asyncio.FIRST_COMPLETED)
        assert self._started.done(), await self.process.stderr.read()
        port, self._admin_port = (
            int(self._started.result()[name].rpartition(":")[2])
            for name in ("listen", "admin_listen")
        )
        self.pools[None] = Pool(port)

    def reload(self, config):
        self._write(config)
        self.process.send_signal(signal.SIGHUP)

    async def control(self, method, path, body=None):
        """Returns the status."""
        return (await asyncio.to_thread(self._call, method, path, body and json.dumps(body))).status

    async def read_metrics(self):
        """No counter may be lower than at the reading before."""
        before, self.latest = self.latest, await asyncio.to_thread(self._scrape)
        fallen = self.latest.fallen_since(before)
        self._ledger.problems += [f"{problem}, in {self.life.name}" for problem in fallen]
        return self.latest

    async def balance(self):
        """It must be out of service. Waits for it to come to rest."""
        while self.in_flight:  # each client gives up in time
            await asyncio.sleep(0.02)
        deadline = time.monotonic() + REST_WITHIN
        while True:
            self.scrape = await self.read_metrics()
            problems = list(imbalances(self.life, self.scrape))
            if not problems or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        self._ledger.problems += [f"{problem}, in {self.life.name}" for problem in problems]
        self.life.balanced = time.monotonic()

    async def stop(self):
        self.life.stopped = time.monotonic()
        self.process.terminate()
        await self._end(0)

    async def kill(self):
        self.life.killed = time.monotonic()
        self.process.kill()
        await self._end(-signal.SIGKILL)

    async def _end(self, status):
        errors = await self.process.stderr.read()
        await self._reader
        if (ending := (await self.process.wait(), errors)) != (status, b""):
            self._ledger.problems.append(f"{self.life.name} did not end cleanly: {ending}")

    def _write(self, config):
        fresh = self._file.with_suffix(".new")
        fresh.write_text(config if isinstance(config, str) else json.dumps(config))
        fresh.replace(self._file)

    def _call(self, method, path, body=None):
        with Client(self._admin_port) as client:
            headers = {"Authorization": f"Bearer {TOKEN}"}
            return client.request(method, path, headers, body and body.encode())

    def _scrape(self):
        self._look_for_secret(self._call("GET", "/status").body, "/status")
        self._look_for_secret(metrics := self._call("GET", "/metrics").body, "/metrics")
        lines = metrics.decode().splitlines(keepends=True)
        page = "".join(line for line in lines if "_seconds_" not in line)  # the most, and unused
        families = text_string_to_metric_families(page)
        return Scrape(sample for family in families for sample in family.samples)

    async def _read_log(self):
        rest = b""  # a kill may leave half a line
        while data := await self.process.stdout.read(1 << 20):
            self._look_for_secret(rest + data, "the log")
            *lines, rest = (rest + data).split(b"\n")
            for line in json.loads(b"[%b]" % b",".join(lines)):
                self._note(line)

    def _look_for_secret(self, output, where):
        if SECRET.encode() in output:
            self._ledger.problems.append(f"{self.life.name} showed the secret in {where}")

    def _note(self, line):
        if (event := line["event"]) == "request":
            self._ledger.note_line(self.life, line)
        elif event == "started":
            self._started.set_result(line)
        elif event in ("internal_error", "log_dropped"):
            self._ledger.problems.append(f"{self.life.name} logged {line}")
        else:
            self.events[event, line.get("result") or line.get("source")] += 1
