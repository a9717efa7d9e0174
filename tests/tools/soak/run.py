"""The soak: a fleet of three proxies and a durable store, and two proxies that dedupe in SQLite.

The mix has HTTP/1, HTTP/2 and gRPC, large uploads, resumed downloads, retried streams, tunnels,
TLS, HEAD, `Expect`, HTTP/1.0, three listeners, responses that are garbage, and clients that leave
or stall. Meanwhile the file is reloaded, a secret is rotated, and overrides come and go, as do the
replicas behind a name. The upstreams, the store and three of the proxies are stopped and killed by
turns. One proxy of each kind lives throughout: its memory must be flat after the first quarter, and
its descriptors must return to where they began. Its counters are read throughout, and must never
fall.

The client's and the upstreams' notes of each request must agree with each other, and with its one
line in an access log (ledger.py). A proxy's metrics must agree with its log (balance.py). They end
with the process, so each proxy is brought to rest and scraped shortly before its end, and then put
under load again. Requests after that scrape are counted by the log alone. If the proxy is killed,
their lines may be missing too; every other check still holds for them.
"""

import asyncio
import itertools
import random
import time
from collections import Counter, namedtuple

import uvloop

from tests.support.store import DURABLE, Server
from tests.tools.soak import footprint
from tests.tools.soak.clients import REPLAYED, Clients
from tests.tools.soak.config import BROKEN, ROUTES, SECRET, proxy_file
from tests.tools.soak.ledger import Ledger
from tests.tools.soak.proxies import REST_WITHIN, Proxy
from tests.tools.soak.replicas import Replicas
from tests.tools.soak.upstreams import Upstream, server_tls

WORKERS = 128
FULL_GAPS = 100_000  # a run of fewer requests has shorter gaps between its disruptions
MOST_PROBLEMS = 1000
ROTATES_WITHIN = 60  # a broken file holds a new secret up until the next good reload
OVERRIDES = ({"retries": "off"}, {"breaker": "open"}, {"breaker": "closed"})

# A balanced ledger says nothing of what never happened, so a run goes on until these have.
DISRUPTIONS = [
    *(
        f"{what} {how}"
        for what in ("upstream", "store", "proxy", "proxy with SQLite", "replica")
        for how in ("stopped", "killed")
    ),
    *("good reload", "bad reload", "override", "scrape under load"),
    *("replica unlisted", "secret rotated"),
]
OUTCOMES = [
    *(("successes_total", route.name, None) for route in ROUTES if route.name != "stall"),
    ("final_failures_total", "stall", "client_timeout"),
    *(("final_failures_total", "once", reason) for reason in ("duplicate", "key_reused")),
    ("final_failures_total", "once", "store_unavailable"),
    ("final_failures_total", "sqlite", "key_reused"),
    ("final_failures_total", "graphql", "not_idempotent"),
    ("final_failures_total", "grpc-read", "response_started"),
]
# And until the metrics show these.
MUST_HAPPEN = [
    *(("successes_total", {"via": "retry", "route": name}) for name in ("graphql", "grpc-read")),
    *(("successes_total", {"via": "dedupe", "route": name}) for name in ("once", "grpc-once")),
    ("successes_total", {"via": "retry", "route": "stream"}),
    ("successes_total", {"via": "dedupe", "route": "sqlite"}),
    ("fallbacks_total", {"kind": "last_good"}),
    ("fallbacks_total", {"kind": "upstream"}),
    ("successes_total", {"via": "resume"}),
    ("attempts_total", {"result": "invalid"}),
    ("store_operations_total", {"operation": "lease", "result": "ok"}),
    ("config_reloads_total", {"result": "success"}),
]


Report = namedtuple("Report", "problems figures")


def soak(requests, limit, seed, folder, tell=lambda _: None):
    """It fails if it takes more than `limit` seconds. `tell` is given a line at each twentieth."""
    with Server(folder / "store", *DURABLE) as store:
        return uvloop.run(Stage(requests, seed, folder, store, tell).run(limit))


class Stage:
    def __init__(self, requests, seed, folder, store, tell):
        self._requests, self._seed, self._folder, self._store = requests, seed, folder, store
        self._ledger = ledger = Ledger()
        self._upstreams = [Upstream(ledger, f"{seed}/upstream {each}") for each in range(2)]
        self._upstreams.append(Upstream(ledger, f"{seed}/tls", server_tls(folder / "ca.pem")))
        self._replicas = Replicas(ledger, seed, folder)
        self._proxies, self._in_service = [], []
        self._clients = Clients(ledger, self._in_service, seed)
        self._done, self._edition = Counter(), 0
        self._over, self._tell = asyncio.Event(), tell

    async def run(self, limit):
        problems, figures = self._ledger.problems, {}
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: problems.append(f"a client or an upstream broke: {context}")
        )
        try:
            async with asyncio.timeout(limit):
                figures["seconds"] = round(await self._play())
                await self._wind_down()
                figures |= self._figures()
        except TimeoutError:
            problems.append(f"out of time, at {self._ledger.sent} requests; {self._missing()}")
        finally:
            for each in self._proxies:
                if each.process is not None and each.process.returncode is None:
                    each.process.kill()
                    await each.process.wait()
        return Report(problems, figures)

    async def _play(self):
        """Returns how long the load lasted."""
        for each in (*self._upstreams, self._replicas):
            await each.start()
        self._write_secret(0)
        await asyncio.gather(*map(self._add_proxy, (None, "lasting", None, None, "restarting")))
        self._survivor, began = self._proxies[0], time.monotonic()
        self._footprints = {
            each: footprint.Footprint(each.process.pid, each.temporary)
            for each in self._proxies[:2]
        }
        async with asyncio.TaskGroup() as tasks:
            for _ in range(WORKERS):
                tasks.create_task(self._clients.work(self._over))
            for gap, disrupt in (
                (10_000, self._restart_upstream),
                (20_000, self._restart_store),
                (15_000, self._restart_proxy),
                (25_000, self._restart_sqlite),
                (6000, self._replicas.replace_one),
                (10_000, self._rotate_secret),
                (4000, self._reload),
                (4000, self._override),
                (4000, self._scrape),
            ):
                tasks.create_task(self._repeat(gap, disrupt))
            tasks.create_task(self._tell_progress(began))
            while self._missing() and len(self._ledger.problems) < MOST_PROBLEMS:
                await asyncio.sleep(0.1)
                for each in self._footprints.values():
                    each.sample()
                self._ledger.audit()
            self._over.set()
            return time.monotonic() - began

    async def _tell_progress(self, began):
        ledger, told, first = self._ledger, 0, self._footprints[self._survivor]
        while not self._over.is_set():
            await asyncio.sleep(0.2)
            if (reached := 20 * ledger.sent // self._requests) > told:
                told, resident = reached, first.resident[-1] / footprint.MIB
                self._tell(
                    f"{time.monotonic() - began:.0f} s: {ledger.sent} requests, "
                    f"{len(ledger.problems)} problems, {resident:.1f} MiB in the first proxy"
                )

    async def _wind_down(self):
        problems = self._ledger.problems
        await asyncio.gather(*(each.balance() for each in self._in_service))
        for pool in (pool for each in self._proxies for pool in each.pools.values()):
            pool.close()
        # Idle connections to the store stay in a pool until the store's settings change.
        await asyncio.to_thread(self._store.kill)
        self._survivor.reload(self._file(self._survivor, store_timeout="100ms"))
        deadline = time.monotonic() + REST_WITHIN
        while (leftovers := self._leftovers()) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        await asyncio.gather(*(each.stop() for each in self._in_service))
        for each in (*self._upstreams, self._replicas):
            each.kill()
        self._ledger.audit(age=0)
        problems += leftovers
        for proxy, each in self._footprints.items():
            grown = footprint.growth(each.resident, proxy.scrape.total("requests_total"))
            problems += [f"{problem}, in {proxy.life.name}" for problem in grown]

    def _leftovers(self):
        pairs = self._footprints.items()
        return [f"{left}, in {proxy.life.name}" for proxy, f in pairs for left in f.leftovers()]

    def _missing(self):
        missing = [each for each in DISRUPTIONS if not self._done[each]]
        missing += [key for key in OUTCOMES if not any(p.life.logged[key] for p in self._proxies)]
        for name, labels in MUST_HAPPEN:
            if not any(each.latest.total(name, **labels) for each in self._proxies):
                missing.append(f"{name} {labels}")
        if not any(each.events["control_changed", "fleet"] for each in self._proxies):
            missing.append("an override from another proxy")
        missing += [REPLAYED] * (not self._ledger.totals[REPLAYED])
        missing += ["a request at a new replica"] * (not self._replicas.newcomers_served())
        return missing + ["more requests"] * (self._ledger.sent < self._requests)

    def _figures(self):
        outcomes = Counter()
        for proxy in self._proxies:
            for (name, _, reason), count in proxy.life.logged.items():
                if name in ("successes_total", "final_failures_total"):
                    outcomes[reason or "success"] += count
        scraped = sum(
            (each.scrape.by("via", "successes_total") for each in self._proxies), Counter()
        )
        return {
            "requests": self._ledger.sent,
            **self._ledger.totals,
            "in the logs": dict(outcomes.most_common()),
            "in the metrics": sum(each.scrape.total("requests_total") for each in self._proxies),
            "successes in the metrics": dict(scraped),
            "disruptions": dict(sorted(self._done.items())),
            "new replicas that had requests": self._replicas.newcomers_served(),
            **{
                f"the lasting proxy with {'SQLite' if proxy.home else 'the store'}": each.figures()
                for proxy, each in self._footprints.items()
            },
        }

    def _file(self, proxy, store_timeout="1s"):
        urls = [each.url for each in (*self._upstreams, self._replicas)]
        store = None if proxy.home else self._store.section(timeout=store_timeout)
        return proxy_file(urls, self._folder, store, proxy.ports, self._edition)

    def _write_secret(self, edition):
        (fresh := self._folder / "secret.new").write_text(f"{SECRET}{edition}\n")
        fresh.replace(self._folder / "secret")

    async def _add_proxy(self, home):
        proxy = Proxy(f"proxy-{len(self._proxies)}", self._folder, self._ledger, home)
        self._proxies.append(proxy)
        await proxy.start(self._file(proxy), self._replicas.hosts.env)
        self._in_service.append(proxy)

    async def _repeat(self, gap, disrupt):
        """The gap is in requests, so that a slow machine meets the same mix."""
        dice = random.Random(f"{self._seed}/{disrupt.__name__}")
        gap *= min(1, max(0.05, self._requests / FULL_GAPS))
        for turn in itertools.count(1):
            due = self._ledger.sent + gap * dice.uniform(0.5, 1.5)
            while self._ledger.sent < due:
                await asyncio.sleep(0.05)
                if self._over.is_set():
                    return
            done = await disrupt(turn, dice)
            self._done[done] += 1

    async def _restart_upstream(self, turn, dice):
        upstream = dice.choice(self._upstreams)
        if turn % 2:
            upstream.kill()
        else:
            await upstream.stop()
        await asyncio.sleep(dice.uniform(0.05, 0.8))  # on both sides of the breaker's hold
        await upstream.start()
        return "upstream killed" if turn % 2 else "upstream stopped"

    async def _restart_store(self, turn, dice):
        if turn % 2 == 0:
            self._store.process.terminate()
            await asyncio.to_thread(self._store.process.wait, REST_WITHIN)
        await asyncio.to_thread(self._store.kill)
        await asyncio.sleep(dice.uniform(0, 0.5))
        await asyncio.to_thread(self._store.start)
        return "store killed" if turn % 2 else "store stopped"

    async def _restart_sqlite(self, turn, dice):
        await self._clients.repeat_across(
            "restarting", self._restart_proxy(turn, dice, "restarting")
        )
        return "proxy with SQLite killed" if turn % 2 else "proxy with SQLite stopped"

    async def _restart_proxy(self, turn, dice, home=None):
        proxy = next(p for p in self._in_service if p.home == home and p is not self._survivor)
        self._in_service.remove(proxy)
        await proxy.balance()
        self._in_service.append(proxy)
        await asyncio.sleep(dice.uniform(0.2, 0.5))
        self._in_service.remove(proxy)
        await (proxy.kill() if turn % 2 else proxy.stop())
        await self._add_proxy(home)
        return "proxy killed" if turn % 2 else "proxy stopped"

    async def _reload(self, turn, _):
        self._edition += turn % 3 > 0
        for each in self._in_service:
            each.reload(self._file(each) if turn % 3 else BROKEN)
        return "good reload" if turn % 3 else "bad reload"

    async def _rotate_secret(self, turn, _):
        self._write_secret(turn)
        deadline = time.monotonic() + ROTATES_WITHIN
        while self._survivor.life.secret < turn and not self._over.is_set():
            if time.monotonic() > deadline:
                self._ledger.problems.append(f"edition {turn} of the secret was never sent")
                break
            await asyncio.sleep(0.05)
        return "secret rotated"

    async def _scrape(self, *_):
        for each in self._footprints:
            await each.read_metrics()
        return "scrape under load"

    async def _override(self, turn, dice):
        """Through the first proxy, for the whole fleet. It expires, or is ended."""
        control = self._survivor.control
        route = dice.choice([each.name for each in ROUTES if not each.in_sqlite])
        path, lasts = f"/control/{route}?fleet=true", f"{dice.randint(200, 1000)}ms"
        statuses = {await control("PUT", path, OVERRIDES[turn % 3] | {"for": lasts})}
        await asyncio.sleep(0.2)
        statuses.add(await control("DELETE", dice.choice([path, "/pauses/quota?fleet=true"])))
        if statuses - {200, 503}:
            self._ledger.problems.append(f"an override got {statuses}")
        return "override" if statuses == {200} else "override with the store away"
