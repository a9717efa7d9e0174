"""What a route knows of one URL, and of each replica behind it. It outlives reloads."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from itertools import count, islice
from math import inf
from typing import NamedTuple

from retry_proxy.http.outcome import Abort, Fault, Outcome
from retry_proxy.http.transport import Transport
from retry_proxy.net.names import FRESH_FOR, Name
from retry_proxy.net.timer import Clock, Timer, spawn
from retry_proxy.protection.breaker import Breaker, BreakerSettings, State
from retry_proxy.protection.budget import Crash
from retry_proxy.protection.events import Events
from retry_proxy.protection.latency import HUNG, Latency, two_of, untried
from retry_proxy.protection.slow_start import SlowStart
from retry_proxy.protection.window import Latest

BY_NAME = ""  # the address of a replica that is whatever the URL's host leads to
FAILED_PROBES = 2  # in a row, of those by `probe_every`
FEW = 4  # the most replicas that one request looks through
FORCED_OPEN = "an operator has forced the breaker open"


class HealthSettings(NamedTuple):
    """What the latest file says of a URL."""

    breaker: BreakerSettings | None
    # An active probe is nobody's request. It returns None if it only connected, and that worked.
    probe: Callable[[Transport], Awaitable[Outcome | None]]
    has_probe_path: bool
    probe_every: float | None
    has_siblings: bool  # whether the upstream has other URLs
    name: Name | None  # if its addresses are to be replicas
    even_if_public: bool
    transport_to: Callable[[str], Transport]  # by address
    drain: Callable[[str], None]


class Health:
    """One URL's replicas: one for each address of its name, or else a single one."""

    # Set by `configure`.
    label: str
    settings: HealthSettings

    def __init__(self, clock: Clock, events: Events) -> None:
        self.clock, self.events = clock, events
        self.replicas: dict[str, Replica] = {}  # by address
        self.healthy: list[Replica] = []
        self.sick: deque[Replica] = deque()
        self.states: Counter[State] = Counter()
        self.is_alone = True  # whether the upstream has no other replica, at any URL
        self.state, self.since = State.CLOSED, clock.now()  # the best of the replicas' states
        self.forced: State | None = None  # by an operator. The breakers go on judging, unheard.
        self.in_flight = 0
        self.slow: Latest[int, None] = Latest(256)  # operations whose latest response took long
        self.watchers: dict[Callable[[], None], None] = {}  # of queues that wait for this URL
        self.sample_at = -inf  # when the class of a good response is next worth noting
        self.probes: set[asyncio.Task[None]] = set()
        self.retired = False
        self._name: Name | None = None  # which is followed from the first request on

    def configure(self, label: str, settings: HealthSettings) -> None:
        self.label, self.settings = label, settings
        self._follow(settings.name if self._name or settings.probe_every else None)

    def follow_name(self) -> Name | None:
        """A request has come, so from now on the replicas are the name's addresses."""
        if self._name is not self.settings.name and not self.retired:
            self._follow(self.settings.name)
        return self._name

    def force(self, state: State | None) -> None:
        if state is not self.forced:
            self.forced = state
            self._update()

    def close(self) -> None:
        """From now on, probe only for requests that are still waiting."""
        self.retired = True
        if self._name is not None:
            self._name.watchers.pop(self._update, None)
        for probe in () if self.watchers else self.probes:
            probe.cancel()

    def watch(self, on_change: Callable[[], None]) -> None:
        self.watchers[on_change] = None
        for replica in self.sick if self.retired else ():
            replica.schedule_probe()

    def tell_watchers(self) -> None:
        for on_change in list(self.watchers):
            on_change()

    def pick(self, tried: Sequence["Replica"]) -> "Replica":
        """The better of two healthy ones. The work does not grow with their number."""
        choices, draw = self.healthy, self.clock.draw
        if len(choices) == 1:
            return choices[0]
        if tried:
            start, old = int(draw() * len(choices)), set(tried)
            around = (choices[start - index] for index in range(len(choices)))
            new = (each for each in around if each not in old)
            choices = list(islice(new, 2)) or untried(choices, tried)
        return quicker(*two_of(choices, draw))

    def wanting_probes(self) -> list[tuple["Replica", Breaker]]:
        """Of a few sick replicas, taken in turn, those that need a client's request."""
        self.sick.rotate(FEW)
        few = (self.sick[index] for index in range(min(FEW, len(self.sick))))
        return [(each, breaker) for each in few if (breaker := each.wanting_probe())]

    def trouble(self) -> str | None:
        """Why the URL is not healthy."""
        return None if self.healthy else self.sick[0].trouble()

    def recount(self) -> None:
        """After a replica has changed its state, or come or gone."""
        replicas = self.replicas.values()
        self.healthy = [each for each in replicas if each.healthy]
        self.sick = deque(each for each in replicas if not each.healthy)
        self.states = Counter(each.state for each in replicas)
        for each in replicas if self.is_alone else ():  # nothing was measured meanwhile
            each.latency = Latency()
        self.is_alone = len(replicas) == 1 and not self.settings.has_siblings
        if (state := next(each for each in State if self.states[each])) is not self.state:
            self.state, self.since = state, self.clock.now()
            self.events.breaker_changed(self.label, state, self.trouble())

    def _follow(self, name: Name | None) -> None:
        if self._name is not None:
            self._name.watchers.pop(self._update, None)
        self._name = name
        if name is not None:
            name.watchers[self._update] = None
            name.refresh(FRESH_FOR)
        self._update()

    def _update(self) -> None:
        """An address that stays keeps its replica. One that has gone is drained."""
        name, settings, before = self._name, self.settings, self.replicas
        addresses: Sequence[str] = ()
        if name is not None and (settings.even_if_public or not name.is_public()):
            addresses = name.replicas
        self.replicas = {
            each: before.get(each) or Replica(self, each) for each in addresses or [BY_NAME]
        }
        for gone in before.keys() - self.replicas.keys():
            before[gone].healthy, before[gone].is_gone = False, True
            settings.drain(gone)
        for replica in self.replicas.values():
            replica.configure(settings)
        self.recount()
        self.tell_watchers()


class Replica:
    """One address, with its pool, its breaker and its load. It also sends the active probes."""

    transport: Transport  # set by `configure`

    def __init__(self, health: Health, address: str) -> None:
        self.address, self.is_gone = address, False
        self.state, self.since = State.CLOSED, health.clock.now()
        self.healthy = True  # whether the breaker is closed, or off
        self.breaker: Breaker | None = None
        self.error: str | None = None  # the latest fault that the breaker heard of, in words
        self.timed_out = False  # whether that fault was a timeout
        self.slow_start, self.latency, self.crash = SlowStart(self.since), Latency(), Crash()
        self.in_flight, self.numbers = 0, count(1)  # of its attempts, in the order sent
        self.probes_out = 0  # clients' requests sent as probes, and not yet answered
        self._health, self._clock = health, health.clock
        self._timer = Timer(health.clock.loop, self._probe_if_due)
        self._probed, self._failed_probes = -inf, 0  # by `probe_every`

    def configure(self, settings: HealthSettings) -> None:
        self.transport = settings.transport_to(self.address)
        if settings.breaker is None:
            self.breaker = None
        else:
            self.breaker = self.breaker or Breaker(settings.breaker, self.numbers)
            self.breaker.configure(settings.breaker)
        self._has_changed()
        self.schedule_probe()

    def wanting_probe(self) -> Breaker | None:
        """The breaker, if it is not closed and needs a client's request to find out more."""
        breaker, health = self.breaker, self._health
        if self.healthy or health.forced or breaker is None:
            return None
        return None if health.settings.has_probe_path or breaker.unreachable else breaker

    def note_fault(self, outcome: Outcome) -> None:
        self.error, self.timed_out = outcome.describe(), outcome.fault is Fault.TIMEOUT

    def take_out(self) -> bool:
        """Because it hangs. Returns whether there is a breaker to do that."""
        if self.breaker is not None and not self._health.forced:
            self.error, self.timed_out = HUNG, True
            self.breaker.hung(self._clock.now())
            self.sync()
        return not self.healthy

    def trouble(self) -> str | None:
        """Why it is not healthy."""
        return None if self.healthy else FORCED_OPEN if self._health.forced else self.error

    def sync(self) -> None:
        """Act on whatever the breaker has concluded."""
        self.note_state()
        self.schedule_probe()
        self._health.tell_watchers()

    def note_state(self) -> None:
        if self._has_changed():
            self._health.recount()

    def schedule_probe(self) -> None:
        self._timer.set(self._next_probe())

    def _has_changed(self) -> bool:
        health = self._health
        state = health.forced or (State.CLOSED if self.breaker is None else self.breaker.state)
        if state is self.state or self.is_gone:
            return False
        self.state, self.healthy, self.since = state, state is State.CLOSED, self._clock.now()
        self.slow_start.restart(self.since, self.timed_out)
        if self.healthy:
            self.latency, self._failed_probes = Latency(), 0
        if len(health.replicas) > 1 and not health.forced:
            health.events.breaker_changed(health.label, state, self.trouble(), self.address)
        return True

    def _next_probe(self) -> float:
        health = self._health
        is_unwanted = self.is_gone or (health.retired and not health.watchers)
        if self.breaker is None or health.forced or is_unwanted:
            return inf
        if not self.healthy and not self.wanting_probe():
            return self.breaker.probe_due
        every = health.settings.probe_every
        return self._probed + every if every and self.healthy else inf

    def _probe_if_due(self) -> None:
        if self.breaker is not None and self._next_probe() != inf:
            self._probed = self._clock.now()
            self.breaker.probing(self._probed, len(self._health.sick))
            spawn(self._health.probes, self._run_probe(self.breaker))
            self.schedule_probe()

    async def _run_probe(self, breaker: Breaker) -> None:
        number, sent, was_healthy = next(self.numbers), self._clock.now(), self.healthy
        try:
            outcome = await self._health.settings.probe(self.transport)
        except Abort:
            return
        now = self._clock.now()
        passed = outcome is None or (0 < outcome.status < 500 and not breaker.is_slow(now - sent))
        connect = outcome is not None and outcome.fault is Fault.CONNECT
        if outcome is not None and not passed:
            self.note_fault(outcome)
        if was_healthy:  # it must neither join a run of clients' failures, nor break one
            breaker.remember(number, None)
            self._failed_probes = 0 if passed else self._failed_probes + 1
            if self._failed_probes >= FAILED_PROBES and breaker.state is State.CLOSED:
                breaker.trip(now, connect)
        elif outcome is None:
            breaker.connected(number, now)
        else:
            breaker.count(number, not passed, now - sent, now)
            if passed:
                breaker.good(number, now)
            else:
                breaker.failed(number, number, sent, now, connect)
        self.sync()


def quicker(first: Replica, second: Replica) -> Replica:
    wins = first.latency.beats(first.in_flight, second.latency, second.in_flight)
    return first if wins else second
