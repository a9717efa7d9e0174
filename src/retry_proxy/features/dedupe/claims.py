"""The process's part in dedupe: the keys that it holds, and those of others that it waits for."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary, finalize

from msgspec.structs import replace

from retry_proxy.config.schema import LimitsSection
from retry_proxy.features.dedupe.fingerprint import BodyDigest
from retry_proxy.features.dedupe.records import (
    FIRST_BYTES,
    Record,
    Records,
    RedisRecords,
    Refused,
    Stage,
    Stored,
    StoredResponse,
    Unavailable,
    decode_record,
    encode_record,
)
from retry_proxy.features.dedupe.sqlite_records import SqliteRecords
from retry_proxy.http.messages import HIGH_WATER
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.http.replay import Quota
from retry_proxy.net.timer import Clock, is_set_within, spawn
from retry_proxy.protection.live import Turn, give
from retry_proxy.store.store import Store

# A running record that has not been written for this long is taken for a dead proxy's. That only
# ends the wait of its duplicates. The key stays claimed, so an owner that lives can still finish.
LEASE = 6.0
RENEW_EVERY = 1.5
FREE_FOR = 15.0  # long enough for duplicates to see it, and to outlast a claim that is still coming
WRITE_RETRY_DELAYS = (0.1, 0.2, 0.4, *[1.0] * 10, *[5.0] * 10)
OVERHEAD = 4096  # bytes that a claim takes while it waits to write again, beside its record
FIRST_POLL, SLOWEST_POLL = 0.01, 0.2  # the time between two reads of a running record
LAST_WRITES = 1.0  # how long a process that stops waits for the next write to end


class Claim:
    """One request's hold on a key. It is settled once: by `release` or by `finish`."""

    def __init__(self, name: str, record: Record, on_settled: Callable[["Claim"], object]) -> None:
        self.record = record
        self.write = name, encode_record(record), record.lifetime_ms
        self.settled = asyncio.Event()
        self.stored = asyncio.Event()  # once the first write of its outcome has ended, well or not
        self._on_settled = on_settled

    def release(self) -> None:
        """The request has not run and will not, so that the next with its key may."""
        self._settle(FREE_FOR, stage=Stage.FREE)

    def finish(self, ttl: float, body: BodyDigest, response: StoredResponse | None) -> None:
        """The request may have run. Without a response, its outcome is unknown."""
        stage = Stage.UNKNOWN if response is None else Stage.DONE
        self._settle(ttl, stage=stage, body=body, response=response)

    def _settle(self, ttl: float, **changes: Any) -> None:
        """Only the first outcome counts."""
        if not self.settled.is_set():
            self.record = replace(self.record, lifetime_ms=max(1, round(ttl * 1000)), **changes)
            self.write = self.write[0], encode_record(self.record), self.record.lifetime_ms
            self.settled.set()
            self._on_settled(self)


@dataclass(slots=True)
class Watch:
    """All duplicates of one running request share its reads of the store."""

    # The latest news; None for a record that cannot be read.
    record: Record | Unavailable | None
    turns: set[Turn] = field(default_factory=set)


class Claims:
    """The keys that this process holds or waits for. It outlives reloads, as its records do."""

    records: Records  # the store's if there is one, or else the file's

    def __init__(self, clock: Clock, detached: set[asyncio.Task[None]]) -> None:
        self.memory = Quota()  # counts bytes against `limits.dedupe_memory`
        self.detached = detached  # requests that go on without their clients
        self._clock = clock
        self._earlier: Records | None = None  # the file's, from before there was a store
        self._renewer: asyncio.Task[None] | None = None
        # Until its outcome is stored, we know more of a key that we hold than the store does.
        self._held: dict[str, Claim] = {}
        self._watches: dict[str, Watch] = {}
        # The large responses that are being replayed, by owner, and their size together.
        self._responses: WeakValueDictionary[str, StoredResponse] = WeakValueDictionary()
        self._replays = Quota()
        self._large_reads = asyncio.Semaphore(8)  # each holds a whole response until it is shared
        self._tasks: set[asyncio.Task[None]] = set()

    def configure(
        self, store: Store | None, file: SqliteRecords | None, limits: LimitsSection
    ) -> None:
        self.memory.limit = self._replays.limit = limits.dedupe_memory
        if file is not None:
            self.records, self._earlier, file.limit = file, None, limits.dedupe_disk
        if store is not None:
            self.records, self._earlier = RedisRecords(store), file

    async def claim(self, name: str, record: Record, unchecked: bool) -> Claim | Record | None:
        """Take the key, or return the record that has it: None if that cannot be read.

        Raises Unavailable, unless the request may go `unchecked`. A Claim must be settled.
        """
        if (held := self._holder(name)) is not None:
            return held.record
        claim = Claim(name, record, lambda it: spawn(self._tasks, self._store_outcome(it)))
        stored = None if self._earlier is None else await self._earlier.get(name)
        if stored and ((earlier := _decode(stored)) is None or earlier.stage is not Stage.FREE):
            return earlier
        try:
            stored = await self.records.put(*claim.write)
        except BaseException as error:
            held = self._holder(name)
            if unchecked and held is None and isinstance(error, Unavailable):
                return self._hold(claim)
            if not isinstance(error, Refused):  # the claim may stand, with nobody to run it
                claim.release()
            raise
        if stored is not None:
            if len(stored.value) == FIRST_BYTES:
                async with self._large_reads:
                    stored = await self.records.get(name) or stored
            return _decode(stored)
        if (held := self._holder(name)) is not None:  # it went unchecked, or the store has lost it
            claim.release()  # so that the holder's next write is taken
            return held.record
        return self._hold(claim)

    def watch(self, name: str, running: Record, turn: Turn) -> Watch:
        """The turn comes when there is news. Whoever leaves must take it out of `turns`."""
        if (watch := self._watches.get(name)) is None:
            watch = self._watches[name] = Watch(running)
            spawn(self._tasks, self._follow(name, running, watch))
        watch.turns.add(turn)
        return watch

    def share(self, owner: str, response: StoredResponse) -> StoredResponse:
        """The one copy in memory of a response, for all duplicates that are being sent it.

        Raises Abort if there is no room. Replays have an allowance of their own, as large as
        `memory`, so that they never keep a response from being stored.
        """
        if (size := response.size) <= HIGH_WATER:  # any connection may buffer this much
            return response
        if (shared := self._responses.get(owner)) is not None and shared == response:
            return shared
        if self._replays.used and self._replays.used + size > self._replays.limit:
            raise Abort(Reason.OVERLOADED, "other replays have used up limits.dedupe_memory")
        shared = self._responses[owner] = replace(response)  # only replays refer to this one
        self._replays.used += size
        finalize(shared, self._replays.release, size)
        return shared

    async def close(self) -> None:
        """End the requests that have no clients, and try to store what became of them."""
        for task in self.detached:
            task.cancel()
        if self._renewer is not None:
            self._renewer.cancel()
        while tasks := self._tasks | self.detached:
            if not (await asyncio.wait(tasks, timeout=LAST_WRITES))[0]:
                break
        for task in self._tasks:
            task.cancel()

    def _holder(self, name: str) -> Claim | None:
        held = self._held.get(name)
        return None if held is None or held.record.stage is Stage.FREE else held

    def _hold(self, claim: Claim) -> Claim:
        self._held[claim.write[0]] = claim
        if self._renewer is None or self._renewer.done():
            self._renewer = asyncio.create_task(self._renew())
        return claim

    async def _renew(self) -> None:
        """All leases at once. That also restores a record that was lost."""
        while self._held:
            await asyncio.sleep(RENEW_EVERY)
            running = (each for each in self._held.values() if not each.settled.is_set())
            puts = (self.records.put(*each.write) for each in running)
            await asyncio.gather(*puts, return_exceptions=True)

    async def _store_outcome(self, claim: Claim) -> None:
        """If that fails for good, the lease runs out, and the outcome is unknown."""
        name, value, _ = claim.write
        size, is_charged = len(value) + OVERHEAD, False
        try:
            for delay in WRITE_RETRY_DELAYS:
                with suppress(Unavailable):
                    await self.records.put(*claim.write)
                    return
                claim.stored.set()
                if not (is_charged := is_charged or self.memory.reserve(size)):
                    return
                await asyncio.sleep(delay)
        finally:
            claim.stored.set()
            self.memory.release(size if is_charged else 0)
            if self._held.get(name) is claim:
                del self._held[name]

    async def _follow(self, name: str, running: Record, watch: Watch) -> None:
        """A record that has vanished was lost, not freed. Its owner may yet restore it."""
        held, delay, last_seen = self._held.get(name), FIRST_POLL, self._clock.now()
        try:
            while watch.turns and watch.record == running:
                if held is not None and held.record.owner == running.owner:
                    await is_set_within(held.settled, SLOWEST_POLL)
                    watch.record = held.record
                    continue
                await asyncio.sleep(delay)
                delay = min(delay * 1.5, SLOWEST_POLL)
                if (stored := await self.records.get(name)) is not None:
                    watch.record, last_seen = _decode(stored), self._clock.now()
                elif self._clock.now() > last_seen + LEASE:
                    watch.record = replace(running, stage=Stage.UNKNOWN)
        except Unavailable as error:
            watch.record = error.with_traceback(None)
        finally:
            del self._watches[name]
            for turn in watch.turns:
                give(turn, None)


def _decode(stored: Stored) -> Record | None:
    """None if it cannot be read. A running record whose lease has run out is of unknown outcome."""
    try:
        record = decode_record(stored.value)
    except ValueError:
        return None
    if record.stage is Stage.RUNNING and record.lifetime_ms - stored.left_ms > LEASE * 1000:
        return replace(record, stage=Stage.UNKNOWN)
    return record
