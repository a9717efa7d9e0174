"""The real engine in virtual time, in dialogue with upstreams that are plain functions."""

import asyncio
import functools
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from math import inf
from random import Random

from retry_proxy.features.control.overrides import with_overrides
from retry_proxy.http import heads, messages
from retry_proxy.http.outcome import Abort, Failure, Fault
from retry_proxy.net.names import Name
from retry_proxy.net.timer import Clock
from retry_proxy.protection.events import Events
from retry_proxy.retry.route import Result
from retry_proxy.routing.router import RouteBuilder
from retry_proxy.simulator import virtual
from tests.support import compiled
from tests.support.records import InMemory

EXACT = {"base": "100ms", "factor": 2, "jitter": 0}


def virtually(test):
    """Run an async test on the virtual loop."""

    async def tidily(coroutine):
        await coroutine
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    @functools.wraps(test)
    def run(*arguments, **named):
        virtual.run(tidily(test(*arguments, **named)))

    return run


def now():
    return asyncio.get_running_loop().time()


@dataclass
class Say:
    """What an upstream does: a status, or the name of a fault."""

    what: int | str = 200
    after: float = 0.01
    headers: dict = field(default_factory=dict)


HANG = Say(after=inf)


@dataclass
class Sent:
    at: float
    host: str
    request: "Request"
    attempt: int
    kind: str
    lines: bytes
    address: str
    ended: float | None = None
    say: Say | None = None


class Request(Events):
    """`await` it for itself, finished: `reason` is then None for a success."""

    def __init__(self, rig, number, method, headers, timeout, tag, target):
        self.rig, self.route, self.tag = rig, rig.route, tag
        self.method, self.headers, self.timeout = method, headers, timeout
        self.reason, self.status, self.took, self.success_via = "unfinished", None, None, None
        self.started, self.sent, self.state, self.fallback = now(), [], None, None
        headers = {"x-number": str(number), **headers}
        if timeout != inf:
            headers["x-request-timeout-ms"] = f"{timeout * 1000:f}"
        self.task = asyncio.create_task(self._serve(rig.message(method, target, headers)))

    def __await__(self):
        yield from asyncio.wait([self.task]).__await__()
        if not self.task.cancelled():
            self.task.result()
        return self

    @property
    def attempts(self):
        return self.state.attempts if self.state else 0

    @property
    def times(self):
        return [round(each.at, 3) for each in self.sent]

    @property
    def hosts(self):
        return "".join(each.host for each in self.sent)

    def attempt_ended(self, url, kind, result, outcome, took):
        self.rig.ended[kind, result] += 1

    def wait_began(self, cause):
        self.rig.waiting[cause] += 1

    def wait_ended(self, cause, took):
        self.rig.waiting[cause] -= 1

    async def _serve(self, message):
        with closing(self.route.begin(message, self)) as state:
            self.state = state
            try:
                result = await self.route.serve(state)
            except Abort as abort:
                result = Result.interrupted(state, abort)
            finally:
                self.took, self.moved = round(now() - self.started, 3), state.has_moved
            self._note(result)

    def _note(self, result):
        self.fallback = result.served_by
        self.reason = result.abort and result.abort.reason
        self.success_via = None if result.abort else result.via
        if result.response and result.served_by != "static":
            self.status = result.response.status
        result.close()


class Carrier:
    """A wait that the engine can end."""

    def __init__(self, seconds):
        self.ended = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_later(seconds, self.give_up, None, None)

    def give_up(self, _, failure):
        if not self.ended.done():
            self.ended.set_result(failure)


@dataclass
class Transport:
    rig: "Rig"
    host: str
    address: str
    is_closed: bool = False

    def close(self):
        self.is_closed = True

    async def connect(self, deadline):
        self.rig.probes.append(round(now(), 3))
        return None if self.rig.reachable(self.address or self.host) else Failure(Fault.CONNECT)

    async def send(self, message):
        rig, number = self.rig, heads.first_value(message.lines, "x-number")
        if number is None:
            return await self.connect(message.deadline) or messages.Response(rig.probe_status, [])
        request = rig.started[int(number)]
        about = message.number, message.kind, message.lines, self.address
        sent = Sent(now(), self.host, request, *about)
        request.sent.append(sent)
        rig.sent.append(sent)
        say = rig.upstream(sent)
        sent.say = say = say if isinstance(say, Say) else Say(say)
        late = now() + say.after > message.deadline
        message.carrier = carrier = Carrier(message.deadline - now() if late else say.after)
        try:
            if failure := await carrier.ended:
                return failure
        finally:
            sent.ended = now()
        if say.what == "stale":
            return Failure(Fault.RESET, stale=True)
        if late and say.what != "connect":
            return Failure(Fault.TIMEOUT)
        if isinstance(say.what, int):
            return messages.Response.of(say.what, say.headers)
        return Failure(Fault(say.what))


def script(*steps):
    """An upstream that takes these steps in turn, and repeats the last."""
    left = list(steps)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]


class Rig(Events):
    """One route. Its URLs are named by the letters of `hosts`; its fallback's is `z`.

    With `dns`, each name has those addresses. It may be changed, or become an error.
    """

    def __init__(
        self, upstream, policy=None, hosts="a", fallback=None, seed=0, dns=None, **settings
    ):
        self.dns, self.lookups, self.transports = dns, [], []
        self.names = dns and functools.cache(lambda *_: Name(self._look_up))
        self.upstream = upstream
        self.reachable = lambda host: True  # what the breaker's own probes find
        self.probe_status = 200
        self.started, self.sent, self.probes, self.changes = [], [], [], []
        self.ended, self.waiting = Counter(), Counter()
        self.clock = Clock(unix=now, draw=Random(seed).random)
        self._builder, self.claims, self.overrides = None, None, {}
        self.configure(policy, hosts, fallback, **settings)

    def configure(self, policy=None, hosts="a", fallback=None, inject=(), **settings):
        """As a reload does."""
        route = {"policy": policy, "fallback": fallback, "inject": list(inject)}
        file = {
            "policies": {"default": {"retry": {"backoff": EXACT}}},
            "upstreams": {"app": {"urls": [f"http://{host}" for host in hosts], **settings}},
            "routes": [{"name": "app", "upstream": "app", **route}],
        }
        self.table = compiled.table(file)
        self.override(**self.overrides)

    def override(self, **overrides):
        """As `control` does. They last through `configure`."""
        self.overrides, table = overrides, self.table
        [config] = with_overrides(table.routes, (("app", *each) for each in overrides.items()))
        self._builder = RouteBuilder(
            self.clock, self._transport, previous=self._builder, names=self.names
        )
        self.route = self._builder.build(config, self)
        self._builder.finish()
        if (claims := self._builder.claims) is not self.claims:
            self.claims, self.records = claims, InMemory(now)
            claims.configure(None, self.records, table.limits)

    def _transport(self, _, url):
        self.transports.append(Transport(self, url.host, url.at))
        return self.transports[-1]

    async def _look_up(self):
        self.lookups.append(round(now(), 3))
        await asyncio.sleep(0.001)
        if isinstance(self.dns, OSError):
            raise self.dns
        return self.dns

    def message(self, method, target, headers):
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        return messages.Request(method, target, fields)

    def request(self, method="GET", headers=None, timeout=inf, tag=None, target="/"):
        number = len(self.started)
        self.started.append(Request(self, number, method, headers or {}, timeout, tag, target))
        return self.started[number]

    async def requests(self, count, gap=0.0, **options):
        """Start requests one after another, and return them unfinished."""
        started = []
        for _ in range(count):
            started.append(self.request(**options))
            await asyncio.sleep(gap)
        return started

    def make_room(self, headers=()):
        """As the handler does for a request that finds `in_flight` full."""
        state = self.route.begin(self.message("GET", "/", dict(headers)), self)
        with suppress(Abort):
            return self.route.admission.live.waiters.make_room_for(state) is None
        return False

    def health(self, index=0):
        return self.route.admission.endpoints[index].health

    def state(self, index=0):
        return self.health(index).state

    def tokens(self):
        return round(self.route.admission.budget.tokens(now()), 6)

    def breaker_changed(self, url, state, error, address=""):
        self.changes.append((round(now(), 3), state))


async def finished(requests):
    return [await request for request in requests]
