"""Real Redis and Valkey servers, on loopback."""

import contextlib
import signal
import subprocess
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from retry_proxy.store.client import StoreSettings, StoreUrl
from retry_proxy.store.store import Store
from tests.support.process import free_port, program, until

PROGRAMS = ("redis-server", "valkey-server")
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")
PATIENT = 5  # seconds of `timeout`, for tests that a busy machine must not fail
SLOTS = 16384


class Server:
    """One server. `client` is a blocking client of it, for looking and meddling."""

    cluster = False

    def __init__(self, folder, *flags, name="valkey-server", password=None, tls=False):
        """With `tls` it listens on `tls_port` too, and the flags must name its certificate."""
        self.port, self.password = free_port(), password
        if tls:
            self.tls_port = free_port()
            flags = *flags, "--tls-port", self.tls_port
        self.url = f"redis://127.0.0.1:{self.port}"
        Path(folder).mkdir(exist_ok=True)
        self._command = [
            *(program(name), "--bind", "127.0.0.1", "--port", self.port, "--dir", folder),
            *("--save", "", *(("--requirepass", password) if password else ()), *flags),
        ]
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0)
        )
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Also after `kill`, on the same port and with whatever it had saved."""
        self.process = subprocess.Popen(list(map(str, self._command)), stdout=subprocess.DEVNULL)
        until(self._is_ready)

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def hang(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def empty(self):
        self.client.flushall()
        self.client.script_flush()

    def section(self, **keys):
        """The `store` of a file."""
        secret = {"password": self.password} if self.password else {}
        usual = {"url": self.url, "timeout": f"{PATIENT}s", "cluster": self.cluster}
        usual["prefix"] = "retry-proxy"
        return usual | secret | keys

    def settings(self, **fields):
        usual = {"password": self.password, "timeout": PATIENT, "cluster": self.cluster}
        return StoreSettings(**{"url": StoreUrl("redis", "127.0.0.1", self.port)} | usual | fields)

    @contextlib.asynccontextmanager
    async def store(self, **fields):
        """A started `Store`, as one proxy has."""
        store = Store(self.settings(**fields))
        store.start()
        try:
            await store.known.wait()
            yield store
        finally:
            await store.close()

    def _is_ready(self):
        assert self.process.poll() is None, "the server has ended"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class Cluster(Server):
    """Three primaries, in `nodes`. It takes about two seconds to form."""

    cluster = True

    def __init__(self, folder, *flags, password=None, **options):
        self.password, self.nodes = password, []
        buses = [free_port() for _ in range(3)]
        with contextlib.ExitStack() as stack:
            for index, bus in enumerate(buses):
                own = ("--cluster-enabled", "yes", "--cluster-port", bus, *flags)
                node = Server(Path(folder) / str(index), *own, password=password, **options)
                self.nodes.append(stack.enter_context(node))
                command = node.client.execute_command
                slots = SLOTS * index // 3, SLOTS * (index + 1) // 3 - 1
                command("CLUSTER", "ADDSLOTSRANGE", *slots)
                command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
                for other, its_bus in zip(self.nodes[:-1], buses, strict=False):
                    command("CLUSTER", "MEET", "127.0.0.1", other.port, its_bus)
            until(self._is_ready)
            stack.pop_all()
        self.port, self.url = self.nodes[0].port, self.nodes[0].url
        self.client = redis.RedisCluster("127.0.0.1", self.port, password=password, protocol=2)

    def start(self):
        for node in self.nodes:
            node.start()
        until(self._is_ready)

    def kill(self):
        self.client.close()
        for node in self.nodes:
            node.kill()

    def hang(self):
        for node in self.nodes:
            node.hang()

    def resume(self):
        for node in self.nodes:
            node.resume()

    def _is_ready(self):
        states = (node.client.execute_command("CLUSTER INFO") for node in self.nodes)
        return all(state["cluster_state"] == "ok" for state in states)
