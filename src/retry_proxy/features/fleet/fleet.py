"""What the proxies share: pauses that one meets and all obey, and throttles.

Under a shared throttle, a request needs the consent of the proxy's own throttle, and a lease.
Without the store it needs no lease, and the proxy's own throttle is narrowed to its share.
"""

import asyncio
import json
from collections.abc import Hashable
from functools import partial
from hashlib import blake2b
from math import inf
from weakref import WeakValueDictionary

from retry_proxy.features.fleet.lease import Ask, Leases, share, take_lease
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.net.timer import Clock, Timer, is_set_within
from retry_proxy.protection.pause import PauseQueue, Pauses, PauseSettings
from retry_proxy.protection.permit import Permit
from retry_proxy.protection.throttle import ThrottleQueue, ThrottleSettings
from retry_proxy.store.client import StoreError
from retry_proxy.store.store import Store
from retry_proxy.store.topic import Notice, Topic

RETRY_AFTER = 0.1  # seconds, before a lease that failed is asked for again
# When the store returns, the others keep to their shares until they notice. So must we.
REJOIN = 1.0

Owner = tuple[str, int]  # of pauses: a route's name, and 0 for its upstream or 1 for its fallback's


class Fleet:
    """This proxy's link to the others that use its store. It outlives reloads."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._topic = Topic(store, "pause")
        self._listens = False
        self._followers: WeakValueDictionary[Owner, SharedPauses] = WeakValueDictionary()

    async def ready(self) -> None:
        """Wait to learn of the pauses in force, but not for a store that is away."""
        await self.store.known.wait()
        if self._listens:
            await is_set_within(self._topic.caught_up, self.store.settings.io_timeout)

    def pause(self, owner: Owner, key: str, seconds: float) -> None:
        """Tell the other proxies. If that fails, they will get a Retry-After of their own."""
        notice = {"route": owner[0], "upstream": owner[1], "key": key, "sender": self.store.member}
        self._topic.post(notice, seconds).add_done_callback(asyncio.Future.exception)

    async def lift(self, route: str | None) -> None:
        """On every proxy, the pauses of one route or of all. Raises StoreError."""
        await self._topic.post({"lift": route}, 0)

    def follow(self, owner: Owner, follower: "SharedPauses") -> None:
        """The routes of the first file that shares any also hear of the pauses in force."""
        if not self._listens:
            self._listens = True
            self._topic.listen(self._hear)
        self._followers[owner] = follower

    def _hear(self, notice: Notice, until: float) -> None:
        if "lift" in notice:
            for (route, _), each in list(self._followers.items()):
                if notice["lift"] in (None, route):
                    each.lift()
        elif notice["sender"] != self.store.member:
            follower = self._followers.get((notice["route"], notice["upstream"]))
            if follower is not None:
                follower.apply_remote(notice["key"], until)


class SharedPauses(Pauses):
    """A route's pauses, which it tells the fleet of and hears of from the fleet."""

    def __init__(self, clock: Clock, settings: PauseSettings, fleet: Fleet, owner: Owner) -> None:
        super().__init__(clock, settings)
        self._fleet = fleet
        self._owner = owner

    def apply_remote(self, key: str, until: float) -> None:
        if until > (now := self._clock.now()):
            self._queue_at(key).apply_remote(until, now)

    def _key(self, values: tuple[str | None, ...]) -> str:
        """A digest, since the values may be credentials. The same in every process and release."""
        return blake2b(json.dumps([self._owner[0], *values]).encode(), digest_size=16).hexdigest()

    def _new_queue(self, key: Hashable) -> PauseQueue:
        tell = partial(self._fleet.pause, self._owner, str(key))
        return PauseQueue(self._clock, self.by_url, tell)


class SharedThrottleQueue(ThrottleQueue):
    """Lets requests go as leases allow, and asks the store for more in the background."""

    def __init__(self, clock: Clock, settings: ThrottleSettings, store: Store, name: str) -> None:
        super().__init__(clock, settings)
        self._settings = settings
        self._store = store
        self._name = name
        self._leases = Leases(settings)
        self._timer = Timer(clock.loop, self._serve)
        self._asking: asyncio.Task[None] | None = None
        self._failures = 0  # of leases, in a row
        self._retry_at = -inf
        self._share_until: float | None = None

    def configure(self, settings: ThrottleSettings) -> None:
        if settings != self._settings:
            self._settings = settings
            self._leases.configure(settings)
            self._keep_to_share(self._share_until)
            self._serve()

    def enter(self, permit: Permit, now: float, waited: bool = False) -> None:
        super().enter(permit, now, waited)
        self._leases.spend(self._throttle.in_flight)
        if self._share_until is not None and not waited:
            self._plan(now)

    def _opens(self, now: float) -> float:
        own = self._throttle.opens()
        if self._failures:
            return own
        return max(own, self._leases.opens(now, self._throttle.in_flight))

    def _turn_of(self, ahead: int) -> float:
        own = self._throttle.turn_of(ahead)
        return own if self._failures else max(own, self._leases.none_before)

    def _serve(self) -> None:
        now = self._clock.now()
        if self._share_until is not None and now >= self._share_until:
            self._keep_to_share(None)
        super()._serve()
        self._plan(now)

    def _plan(self, now: float) -> None:
        """Ask the store, or set the timer for that."""
        if self._asking is not None:
            return
        in_flight = self._throttle.in_flight
        if self._failures:
            due = self._retry_at if self.waiting or in_flight else inf
        else:
            due = self._leases.due(now, len(self.waiting), in_flight)
        if due > now:
            self._timer.set(min(due, self._share_until or inf))
            return
        ends = (self.oldest(), self.newest()) if self.waiting else ()
        deadline = max((each.state.effective_deadline() for each in ends), default=inf)
        ask = self._leases.ask(now, len(self.waiting), in_flight, deadline - now)
        self._asking = self._clock.loop.create_task(self._lease(ask))

    async def _lease(self, ask: Ask) -> None:
        try:
            lease = await take_lease(self._store, self._name, ask)
        except StoreError:
            lease = None
        finally:
            self._asking = None
        now = self._clock.now()
        if lease is None:
            self._failures += 1
            self._retry_at = now + RETRY_AFTER
            self._keep_to_share(inf)
        else:
            if self._failures:  # a lone failure is no outage, and sent nobody else to a share
                self._keep_to_share(now + REJOIN if self._failures > 1 else None)
                self._failures = 0
            self._leases.take(ask, lease, now)
            self._refuse_late_waiters(now)
        self._serve()

    def _keep_to_share(self, until: float | None) -> None:
        now, members = self._clock.now(), 1 if until is None else self._store.sharers
        self._throttle.configure(share(self._settings, members), now)
        if self._share_until is None and members > self._settings.burst:
            # Each has a burst of one, which is too many if all use it at the same moment.
            self._throttle.put_off(self._clock.draw(), now)
        self._share_until = until

    def _refuse_late_waiters(self, now: float) -> None:
        turn = self._leases.none_before
        if turn > now and self._leases.opens(now, 0) == inf:
            for permit in list(self.waiting):
                if permit.state.effective_deadline() <= turn:
                    self.wake(permit, Abort(Reason.DEADLINE))
