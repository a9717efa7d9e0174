"""Obeying a quota that only the upstream knows.

A Retry-After stops everybody. Then requests are paced at the rate that the upstream accepted, and
the pace rises until nobody waits.

A later refusal may be chance, so a few probes go at once. A spent quota refuses them all, and only
that lowers the pace. Near a quota so found, or near the slowest pace, a refusal needs no probes. A
run of refusals that goes on at the lower pace starts a new pause.

Accepted means sent and not refused, since refusals are quick and answers may be slow.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil, inf, log, nextafter

from retry_proxy.http.outcome import Abort, Cause, Reason
from retry_proxy.net.timer import Clock
from retry_proxy.protection.context import RequestContext
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.permit import Permit
from retry_proxy.protection.throttle import CATCH_UP
from retry_proxy.protection.wait_queue import WaitQueue

LONGEST = 3600.0  # one absurd Retry-After must not stop a route for good
WINDOW, SHORTEST_WINDOW, HISTORY = 1.0, 0.1, 5.0  # seconds, for measuring rates
SLOWEST = 1.0  # requests a second
LEAST_RISE, MOST_RISE = 0.01, 1.0  # of the pace, in a second; the rise doubles each second
SHORTEST_RUN, LONGEST_RUN, CHANCE = 4, 30, 0.001  # a run counts if chance makes it this rarely
NEAR, TRUSTED_FOR = 0.7, 30.0  # a quota explains refusals down to this share of it, for this long
SETTLED = 0.3  # refusals newer than this may belong to a run whose other answers are on their way
CUT = 0.9  # of the pace, at a new pause

BURST_LASTS = 1.0  # a queue that lasts longer is a backlog

MOST_KEYS = 20_000
SEARCHED = 16  # for a key to forget; a search of them all would hold up the loop
IDLE_AFTER = 60.0  # long enough for a slow refusal to find the rate at which its key was sending
REVIEW_STEP = 1.0  # each refusal lengthens a pause a little; the queue is walked only for this much
NEWS = 0.05  # a pause that grows by less is not worth a notice


@dataclass(frozen=True, slots=True)
class PauseSettings:
    """Whom a Retry-After stops. A reload keeps the pauses if these stay the same."""

    key: tuple[str, ...] | None  # lower-case request headers; None: the caller
    shared: bool = False  # whether other proxies obey it
    by_url: bool = False  # whether each URL has pauses of its own


class Pause:
    """When the requests of one key may go."""

    def __init__(self) -> None:
        self.until = self._next = self._paced = -inf
        self.rate = inf  # when not pacing
        self._quota, self._found = inf, -inf  # the rate at which probes were refused, and when
        self._probes, self._probed = 0, -inf  # how many may still go, and since when
        self._rise = MOST_RISE
        self._sent: list[float] = []
        self._refused: list[float] = []  # when those were sent that were refused

    def opens(self) -> float:
        """When the next request may go."""
        return self.until if self._probes else max(self.until, self._next)

    def quiet_since(self) -> float:
        """After this, nothing was sent and nothing had to wait."""
        return max([self.opens(), *self._sent[-1:]])

    def enter(self, now: float, waited: bool) -> None:
        """A request takes its turn."""
        if self._probes and now < self._probed + SETTLED:  # later ones would prove nothing
            self._probes -= 1
            return
        self._probes = 0
        if waited:
            elapsed = min(now - max(self._paced, self.until), WINDOW)
            self._rise = min(MOST_RISE, self._rise * 2**elapsed)
            self.rate *= (1 + self._rise) ** elapsed
        elif now - self.opens() >= WINDOW:
            self.rate = inf
        if self.rate < inf:
            self._paced, self._next = now, max(self.opens(), now - CATCH_UP) + 1 / self.rate

    def sending(self, now: float) -> None:
        self._sent.append(now)
        if len(self._sent) > 2 * LONGEST_RUN and self._sent[0] < now - 2 * HISTORY:
            oldest = min(now - HISTORY, self._sent[-LONGEST_RUN])  # thin traffic needs a sample too
            for times in (self._sent, self._refused):
                del times[: bisect_left(times, oldest)]

    def refused(self, wait: float, sent: float, now: float) -> None:
        until = now + min(wait, LONGEST)
        insort(self._refused, sent)
        if sent < self.until <= now:
            return  # old news, from before the pause
        run = max(self._run(sent), self._run(self._refused[-1]))  # answers overtake each other
        needed, since_found = self._run_needed(sent, run), self._count(self._found, sent)[0]
        is_near = now < self._found + TRUSTED_FOR and self.rate > self._quota * NEAR
        is_slow = max(self._accepted(sent), self._accepted(self._refused[0]) / 2) <= SLOWEST
        if now < self.until:
            self.until = max(self.until, until)
        elif self.rate == inf:
            self._paced, self._rise = now, MOST_RISE
            if run > needed or self._count(-inf, sent)[1] <= run:  # chance stops nobody twice
                self.until = until
        elif is_near or is_slow or run > since_found:
            self._rise = LEAST_RISE
            if min(run, since_found) > needed:
                # A quota by windows is spent at any speed: its count is the limit, not its rate.
                self.until = until
                self.rate = self._quota = min(self.rate * CUT, self._accepted(sent))
        elif run >= needed:
            self._found, self._rise = nextafter(now, inf), LEAST_RISE
            self._quota = min(self.rate, self._accepted_rate())
        else:
            if sent > self._probed:
                self._probed, self._probes, self._rise = now, needed, MOST_RISE
            return
        self.rate, self._probes = max(SLOWEST, min(self.rate, self._accepted_rate())), 0

    def apply_remote(self, until: float, now: float, chance: float) -> None:
        """Another proxy was refused. Each resumes at the pace at which it was accepted itself, so
        that the paces add up to what the upstream took, and not all at the same moment.
        """
        if now >= self.until:
            is_first = self.rate == inf or now - self.opens() >= WINDOW
            self._rise = MOST_RISE if is_first else LEAST_RISE
            self.rate = max(SLOWEST, self._accepted(now) * (1 if is_first else CUT))
            self._quota, self._found = self.rate, now  # or every proxy would probe it
        self.until, self._probes = max(self.until, min(until, now + LONGEST)), 0
        self._next = self.until + chance / self.rate

    def _count(self, start: float, end: float) -> list[int]:
        """How many were sent between these times, and how many of those were refused."""
        return [bisect_right(t, end) - bisect_left(t, start) for t in (self._sent, self._refused)]

    def _accepted(self, end: float) -> int:
        sent, refused = self._count(end - WINDOW, end)
        return sent - refused

    def _accepted_rate(self) -> float:
        """Up to the latest refusal."""
        end = self._refused[-1]
        first = bisect_left(self._sent, end - WINDOW)
        began = self._sent[first] if first < len(self._sent) else end - WINDOW
        least = 1 if self.rate == inf else 0  # one refusal must not start the pace at its slowest
        return max(least, self._accepted(end)) / max(SHORTEST_WINDOW, end - began)

    def _run(self, end: float) -> int:
        """How many in a row were refused since the pause, up to `end`."""
        sent, refused = bisect_right(self._sent, end), bisect_right(self._refused, end)
        most, run = min(*self._count(self.until, end), 4 * LONGEST_RUN), 0
        while run < most and self._sent[sent - run - 1] == self._refused[refused - run - 1]:
            run += 1
        return run

    def _run_needed(self, end: float, run: int) -> int:
        """The more refusals came scattered before it, the longer a run must be to count."""
        sent, refused = self._count(max(self.until, self._found), end)
        new, new_refused = self._count(end - SETTLED, end)
        scattered = max(0, refused - max(run, new_refused))
        # A small sample proves little, so it is padded.
        share = scattered / (max(scattered, sent - max(run, new)) + SHORTEST_RUN)
        return min(LONGEST_RUN, max(SHORTEST_RUN, ceil(log(CHANCE, max(share, CHANCE)))))


class PauseQueue(WaitQueue):
    """The requests that wait for one key's pause."""

    def __init__(
        self, clock: Clock, by_url: bool, tell: Callable[[float], None] | None = None
    ) -> None:
        super().__init__(clock, Cause.PAUSE)
        self.pause = Pause()
        self._announced = -inf  # the latest end that other proxies know of
        self._tell, self._by_url = tell, by_url
        self._last_empty = self._reviewed_for = -inf

    def refused(self, retry_after: float, sent: float, now: float) -> None:
        self.pause.refused(retry_after, sent, now)
        if self._tell is not None and self.pause.until > max(now, self._announced + NEWS):
            self._announced = self.pause.until
            self._tell(self.pause.until - now)  # how many seconds are left
        self._review()
        self._serve()

    def apply_remote(self, until: float, now: float) -> None:
        self._announced = max(self._announced, until)
        self.pause.apply_remote(until, now, self._clock.draw())
        self._review()

    def _review(self) -> None:
        if self.pause.until >= self._reviewed_for + REVIEW_STEP:
            self._reviewed_for = self.pause.until
            for permit in list(self.waiting):
                if self._by_url:
                    self.wake(permit)  # to choose again; another URL may be free sooner
                elif refusal := self._refusal(permit):
                    self.wake(permit, refusal)

    def lift(self) -> None:
        self.pause, self._reviewed_for, self._announced = Pause(), -inf, -inf
        self._serve()

    def next_turn(self, now: float) -> float:
        """About when a request that joined now would go."""
        return max(now, self.pause.opens()) + len(self.waiting) / self.pause.rate

    def is_free(self, now: float) -> bool:
        return not self.waiting and self.pause.opens() <= now

    def is_idle(self, since: float) -> bool:
        return not self.waiting and self.pause.quiet_since() <= since

    async def admit(self, permit: Permit) -> Abort | None:
        now = self._clock.now()
        if self.is_free(now):
            self.pause.enter(now, waited=False)
            return None
        if refusal := self._refusal(permit):
            return refusal
        if not self.waiting:
            self._last_empty = now
        return await self.wait(permit)

    def _serve(self) -> None:
        pause, now = self.pause, self._clock.now()
        # In a backlog, the oldest have been given up by their clients, or soon will be.
        is_backlog = now - max(self._last_empty, pause.until) > BURST_LASTS
        while self.waiting and pause.opens() <= now:
            pause.enter(now, waited=True)
            # But a retry that jumped the queue would meet the same shortage as its last attempt.
            jumps = is_backlog and not self.newest().state.attempts
            self.wake(self.newest() if jumps else self.next(now))
        self._next_turn.set(pause.opens() if self.waiting else inf)

    def _refusal(self, permit: Permit) -> Abort | None:
        if self.pause.until < permit.state.effective_deadline():
            return None
        return Abort(Reason.RETRY_AFTER, retry_after=self.pause.until - self._clock.now())


class Pauses:
    """The queues of one upstream of one route: one for each value of `pause.key`."""

    def __init__(self, clock: Clock, settings: PauseSettings) -> None:
        self._clock, self._names, self.by_url = clock, settings.key, settings.by_url
        self._queues: OrderedDict[Hashable, PauseQueue] = OrderedDict()
        self._unused = PauseQueue(clock, self.by_url)  # always free

    def find(self, state: RequestContext, endpoints: Sequence[Endpoint]) -> list[PauseQueue]:
        """The request's queue at each of these. Looking takes no memory."""
        return [self._queues.get(key, self._unused) for key in self._keys(state, endpoints)]

    def queue_for(self, state: RequestContext, endpoint: Endpoint) -> PauseQueue:
        """The queue that is to hear of an attempt."""
        return self._queue_at(*self._keys(state, [endpoint]))

    def _keys(self, state: RequestContext, endpoints: Sequence[Endpoint]) -> list[Hashable]:
        request = state.request
        values = [*map(request.header, self._names or ())]
        if self._names is None:
            values = [state.identity.upstream_caller(request, endpoints[0].upstream_sees).hex()]
        urls = (each.health.label if self.by_url else None for each in endpoints)
        return [self._key((*values, state.pause_value, url)) for url in urls]

    def _key(self, values: tuple[str | None, ...]) -> Hashable:
        """The values are credentials, so only their hash is kept."""
        return hash(values)

    def _new_queue(self, key: Hashable) -> PauseQueue:
        return PauseQueue(self._clock, self.by_url)

    def _queue_at(self, key: Hashable) -> PauseQueue:
        if key in self._queues:
            self._queues.move_to_end(key)
            return self._queues[key]
        queue = self._new_queue(key)
        if self._make_room():  # if not, a Retry-After holds only the request that drew it
            self._queues[key] = queue
        return queue

    def _make_room(self) -> bool:
        """Forget the keys that were used longest ago, but never one whose pause is in force."""
        queues, now = self._queues, self._clock.now()
        for key in list(islice(queues, SEARCHED)):
            if not queues[key].is_idle(now):
                queues.move_to_end(key)
            elif len(queues) >= MOST_KEYS or queues[key].is_idle(now - IDLE_AFTER):
                del queues[key]
            else:
                break
        return len(queues) < MOST_KEYS

    def lift(self) -> None:
        for queue in list(self._queues.values()):
            queue.lift()

    def ends(self, now: float) -> list[float]:
        """Of the pauses that are in force."""
        return [queue.pause.until for queue in self._queues.values() if queue.pause.until > now]
