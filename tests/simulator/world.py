"""What tests need beyond `simulate`: callers, paths, and several servers behind one address."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from string import ascii_lowercase

from retry_proxy.http.transport import ConnectionHealth
from retry_proxy.protection.balancer import Outliers
from retry_proxy.simulator import model, run, trial


@dataclass(frozen=True, slots=True)
class Behaviour(model.Behaviour):
    error_waits: tuple[int | None, ...] = ()  # each error takes one at random as its Retry-After
    # Callers and paths that are treated in another way. The rest of the upstream is not affected.
    special: Mapping[str, model.Behaviour] = field(default_factory=dict)
    others: tuple[model.Behaviour, ...] = ()  # further servers behind the same address


class Model(model.Model):
    def reset(self):
        super().reset()
        special = getattr(self.behaviour, "special", {})
        self._special = {name: Model(each, self._random) for name, each in special.items()}

    def reply(self, now, path="/", caller=""):
        if (special := self._special.get(caller) or self._special.get(path)) is not None:
            return special.reply(now)
        reply, waits = super().reply(now, path), getattr(self.behaviour, "error_waits", ())
        if waits and reply.status != 200:
            return reply._replace(retry_after=self._random.choice(waits))
        return reply


@dataclass
class Request(trial.Request):
    doomed: bool = False
    caller: str = ""
    path: str = "/"

    def message(self, number, as_call=False):
        plain = super().message(number, as_call)
        fields, target = plain.fields, plain.target
        if self.caller:
            fields.append((b"Authorization", self.caller.encode()))
        if self.path != "/":
            target = target.rpartition("/")[0] + self.path
        message = type(plain)(plain.method, target, fields, "")
        message.is_grpc = message.accepts_trailers = as_call
        return message


@dataclass(frozen=True, slots=True)
class Load(trial.Load):
    poison: float = 0.0  # the share for the path that always fails
    callers: Sequence[str] = ("",)  # values of Authorization; each request takes one at random
    path: str | None = "/"  # None: each request has a path that looks like no other
    doomed: bool = False  # whether the upstream fails these whatever a proxy does

    def draw(self, random):
        plain = trial.Load.draw(self, random)
        poisoned = random.random() < self.poison
        caller = random.choice(self.callers) if len(self.callers) > 1 else self.callers[0]
        path = self.path or "/" + "".join(random.choices(ascii_lowercase, k=8))
        path = model.POISON_PATH if poisoned else path
        doomed = poisoned or self.doomed
        return Request(plain.sent, plain.method, doomed=doomed, caller=caller, path=path)


def steady(rate, length, posts=0.0, poison=0.0):
    return (Load(max(1, round(rate * length)), rate, posts=posts, poison=poison),)


def success(requests):
    """Of the requests that could succeed."""
    hopeful = [request for request in requests if not request.doomed]
    return trial.success(hopeful) if hopeful else 1.0


class Server(run.Upstream):
    """Tells callers and paths apart."""

    def __init__(self, behaviour, random, requests, error):
        super().__init__(behaviour, random, requests, error)
        self.model = Model(behaviour, random)

    def reply(self, request, now):
        if request is None:
            return self.model.reply(now)
        reply = self.model.reply(now, request.path, request.caller)
        request.arrivals.append((now, reply.status))
        return reply


@dataclass(eq=False)
class Connection:
    server: Server
    born: float
    used: float


class Address:
    """Pools connections as the real ones do: gRPC calls share one, and others take turns."""

    def __init__(self, pool, handshakes, behaviour, random: Random, requests, error):
        behaviours = behaviour, *getattr(behaviour, "others", ())
        self._servers = [Server(each, random, requests, error) for each in behaviours]
        self._pool, self._handshakes, self._random = pool, handshakes, random
        self._is_shared = error is not None
        self._free = {}  # the latest used last
        self._outliers = Outliers(self._close)
        self.connect = self._servers[0].connect

    def serve_directly(self, request, patience):
        self._accept().serve_directly(request, patience)

    async def send(self, sent):
        now = asyncio.get_running_loop().time
        connection = self._take(sent, now())
        if connection.server.model.refuses(now()):
            self._close(connection)
            return await connection.server.send(sent)
        sent.connection = self._outliers.health[connection]
        if self._is_shared:
            return await connection.server.send(sent)
        del self._free[connection]
        try:
            outcome = await connection.server.send(sent)
            if outcome.fault is None:
                self._free[connection], connection.used = None, now()
            return outcome
        finally:
            if connection not in self._free:
                self._close(connection)

    def _accept(self):
        return self._random.choice(self._servers) if self._servers[1:] else self._servers[0]

    def _take(self, sent, now):
        pool = self._pool
        idle = pool.idle if sent.survives_reset() else pool.idle_unsafe
        while not sent.fresh and (
            found := self._outliers.choose(reversed(self._free), sent.avoid, now)
        ):
            if now - found.born < pool.max_age and now - found.used < idle:
                found.used = now
                return found
            self._close(found)
        opened = Connection(self._accept(), now, now)
        self._free[opened], self._outliers.health[opened] = None, ConnectionHealth()
        self._handshakes.append(now)
        return opened

    def _close(self, connection):
        self._free.pop(connection, None)
        del self._outliers.health[connection]


def simulate(scenario, route, seed, handshakes=None):
    """`handshakes` is told when each connection is opened."""
    pool, opened = route and route.upstream.pool, [] if handshakes is None else handshakes
    return run.simulate(scenario, route, seed, partial(Address, pool, opened))
