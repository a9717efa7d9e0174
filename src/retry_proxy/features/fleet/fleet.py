"""Pauses that one proxy meets and all obey, and the way from a route to what the proxies share."""

import asyncio
import json
from collections.abc import Hashable
from hashlib import blake2b
from weakref import WeakValueDictionary

from retry_proxy.net.timer import Clock, is_set_within
from retry_proxy.protection.pause import PauseQueue, Pauses, PauseSettings
from retry_proxy.store.store import Store
from retry_proxy.store.topic import Notice, Topic

NEWS = 0.05  # a pause that grows by less is not worth a notice

Owner = tuple[str, int]  # of pauses: a route's name, and 0 for its upstream or 1 for its fallback's


class Fleet:
    """This proxy's link to the others that use its store. It outlives reloads."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._loop = asyncio.get_running_loop()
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
        def tell(until: float) -> None:
            if until > queue.announced + NEWS:
                queue.announced = until
                self._fleet.pause(self._owner, str(key), until - self._clock.now())

        queue = PauseQueue(self._clock, self.by_url, tell)
        return queue
