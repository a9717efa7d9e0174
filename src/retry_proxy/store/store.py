"""The store as one proxy sees it: scripts that end in time, and whether it is up.

A heartbeat alone decides whether it is up, so that one slow step, or one lost shard of a cluster,
does not stop all the others. The same heartbeat counts the proxies and reads the store's clock.
"""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from math import inf
from operator import length_hint
from typing import Any
from urllib.parse import quote

from retry_proxy.net.timer import is_set_within, spawn
from retry_proxy.store.client import Argument, Call, Script, StoreError, StoreSettings, StoreTimeout

MOST_CALLS, MOST_BYTES = 64, 1024 * 1024  # in one round trip
TICKS = 20  # in a `timeout`; enough turns of the loop to open a connection
MOST_TICKS = 100 * TICKS  # for a call, behind a server that answers but cannot keep up

VERSION = "v1"  # of the keys' format
BEAT_EVERY = 1.0
PROBE_EVERY = 0.25  # the heartbeat while the store is down, or has failed a step
MEMBER_FOR = 5.0  # after its last heartbeat
INSPECT_EVERY = 2.0  # which is also how an idle proxy finds that a cluster has lost a node
WARN_EVERY = 10.0  # at most, for each operation that fails

HEARTBEAT = Script(
    "heartbeat",
    """
    -- A full store lets a script write on, once it has begun with a command that frees memory.
    redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
    local is_new = redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
    redis.call('PEXPIRE', KEYS[1], ARGV[2])
    return {redis.call('ZCARD', KEYS[1]), is_new, math.floor(now)}
    """,
)
LEAVE = Script("leave", "return redis.call('ZREM', KEYS[1], ARGV[1])")


class Pipeline:
    """Sends calls in order. It calls `settle` once for each, with its reply or a StoreError."""

    def __init__(self, timeout: float, settle: Callable[[Call, Any], None]) -> None:
        self._timeout, self._settle = timeout, settle
        self._waiting: deque[tuple[Call, int]] = deque()  # sent or not, and since which tick
        self._ticks = self._heard_at = 0

    def add(self, call: Call) -> None:
        self._waiting.append((call, self._ticks))

    async def drain(self, send: Callable[[list[Call]], Awaitable[list[Any]]]) -> None:
        """Until no call is left. If it is cancelled, those that are left fail."""
        waiting, ticking = self._waiting, asyncio.create_task(self._tick())
        try:
            while calls := [call for call, _ in islice(waiting, MOST_CALLS)]:
                sizes = accumulate(sum(map(length_hint, call.args)) for call in calls)
                del calls[1 + sum(size < MOST_BYTES for size in sizes) :]
                try:
                    replies, self._heard_at = await send(calls), self._ticks
                except StoreError as error:
                    replies = [error] * len(calls)
                for call, reply in zip(calls, replies, strict=True):
                    if waiting and waiting[0][0] is call:  # or it has timed out
                        self._settle(waiting.popleft()[0], reply)
        finally:
            ticking.cancel()
            for call, _ in waiting:
                self._settle(call, StoreError("the proxy has left the store"))

    async def _tick(self) -> None:
        waiting, late = self._waiting, f"no reply within {self._timeout * 1000:.0f}ms"
        while True:
            await asyncio.sleep(self._timeout / TICKS)
            self._ticks += 1
            patience = TICKS if self._ticks - self._heard_at >= TICKS else MOST_TICKS
            while waiting and self._ticks - waiting[0][1] >= patience:
                self._settle(waiting.popleft()[0], StoreTimeout(late))


class Store:
    """The way to the store. It lasts through reloads, and does nothing until `start`."""

    def __init__(self, settings: StoreSettings) -> None:
        from retry_proxy.store.redis_client import RedisClient

        self.settings = settings
        self.client = RedisClient(settings)
        self.member = secrets.token_hex(8)  # this proxy's name in the store
        self.members = 1  # as last known
        self.sharers = 10  # of a limit, without the store: `members`, or a guess until it is known
        self.up = False
        self.error: str | None = None  # why it is down; None until that is known
        self.operations: Counter[tuple[str, str]] = Counter()  # by name, and ok, error or timeout
        self.evictions = 0  # keys that the store has evicted, while this proxy has watched
        self._report: Callable[..., None] | None = None
        self._warned: dict[str, float] = {}  # when, of each operation and each policy that evicts
        self._loop = asyncio.get_running_loop()
        self._pipelines: dict[tuple[str, float], Pipeline] = {}  # busy ones, by server and timeout
        self._tasks: set[asyncio.Task[Any]] = set()
        self._steps: set[asyncio.Task[Any]] = set()
        self.known = asyncio.Event()  # once the first heartbeat has succeeded or failed
        self._check_soon = asyncio.Event()  # brings the next heartbeat forward
        self._closed = False
        self._joined = -inf
        self._offset = inf  # our clock less the store's

    def key(self, kind: str, *names: str, part: str = "") -> str:
        """Keys of one kind and the same names are in one slot, so a script may use several."""
        tag = ":".join((kind, *(quote(name, safe="") for name in names)))
        return f"{self.settings.prefix}:{VERSION}:{{{tag}}}{part and ':'}{part}"

    def local_time(self, milliseconds: float) -> float:
        """The loop's time at a time of the store's. Valid once the store has been up."""
        return milliseconds / 1000 + self._offset

    def run(
        self, script: Script, keys: Sequence[str], args: Sequence[Argument]
    ) -> asyncio.Future[Any]:
        """The reply, or StoreError: after `timeout` of silence, and at once if the store is down.

        Calls that are made together are sent together. A call goes on if its caller does not.
        """
        if self.error is None:
            return self._run(script, keys, args, self.settings.timeout)
        refusal = self._loop.create_future()
        refusal.set_exception(StoreError(self.error))
        return refusal

    def count_failure(self, operation: str, error: StoreError) -> None:
        """And log it, since a store that is full or forbids a command still has a heartbeat."""
        self.operations[operation, "timeout" if isinstance(error, StoreTimeout) else "error"] += 1
        if operation != HEARTBEAT.name:
            self._check_soon.set()
            if self._report and self._loop.time() > self._warned.get(operation, -inf) + WARN_EVERY:
                self._warned[operation] = self._loop.time()
                self._report("warning", "store_failed", operation=operation, error=str(error))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run something in the background, until `close` at the latest."""
        spawn(self._tasks, work)

    def start(self) -> None:
        self.spawn(self._keep_beating())
        self.spawn(self._watch_evictions())

    def report_to(self, report: Callable[..., None] | None) -> None:
        """It logs our events, among them the state: now if it is known, and at each change."""
        self._report = report
        if report and self.up:
            report("info", "store_changed", state="up", members=self.members)
        elif report and self.error is not None:
            report("warning", "store_changed", state="down", error=self.error)

    def configure(self, settings: StoreSettings) -> None:
        if settings != self.settings:
            self.spawn(self._after_steps(self.client.disconnect))
            self.settings, self.client = settings, type(self.client)(settings)
            self._check_soon.set()

    async def close(self) -> None:
        """Leave the fleet. A request that is still under way may yet `run` its last steps."""
        await _cancel(self._tasks)
        with suppress(StoreError):
            await self.run(LEAVE, [self.key("fleet", part="members")], [self.member])
        self._closed = True
        await _cancel(self._steps)
        await self.client.disconnect()

    def _run(
        self, script: Script, keys: Sequence[str], args: Sequence[Argument], timeout: float
    ) -> asyncio.Future[Any]:
        """The heartbeat has a timeout of its own, and so waits behind no other call."""
        way = self.client.server_of(keys[0]), timeout
        if way not in self._pipelines:
            self._pipelines[way] = Pipeline(timeout, self._settle)
            spawn(self._steps, self._drain(way))
        self._pipelines[way].add(call := Call(script, keys, args, self._loop.create_future()))
        return call.reply

    def _settle(self, call: Call, reply: Any) -> None:
        if is_error := isinstance(reply, StoreError):
            self.count_failure(call.script.name, reply)
        else:
            self.operations[call.script.name, "ok"] += 1
        if not call.reply.cancelled():
            (call.reply.set_exception if is_error else call.reply.set_result)(reply)

    async def _drain(self, way: tuple[str, float]) -> None:
        try:
            await self._pipelines[way].drain(lambda calls: self.client.run(calls))
        finally:
            del self._pipelines[way]
        if self._closed and not self._pipelines:
            await self.client.disconnect()

    async def _after_steps(self, disconnect: Callable[[], Awaitable[None]]) -> None:
        try:
            await asyncio.sleep(2 * self.settings.io_timeout)
        finally:
            await disconnect()

    async def _keep_beating(self) -> None:
        while True:
            self._check_soon.clear()
            try:
                await self._beat()
            except StoreError as error:
                self._note(str(error))
                await self.client.disconnect()  # its address may lead to a new primary by now
            else:
                self._note(None)
            await asyncio.sleep(PROBE_EVERY)
            await is_set_within(self._check_soon, BEAT_EVERY - PROBE_EVERY if self.up else 0)

    async def _beat(self) -> None:
        sent, key = self._loop.time(), self.key("fleet", part="members")
        reply = await self._run(
            HEARTBEAT, [key], [self.member, int(MEMBER_FOR * 1000)], self.settings.io_timeout
        )
        if not (isinstance(reply, list) and [type(each) for each in reply] == [int] * 3):
            raise StoreError("the server does not reply as Redis or Valkey would")
        (members, is_new, time), now = reply, self._loop.time()
        # The store read its clock between `sent` and `now`.
        self._offset = min(max(self._offset, sent - time / 1000), now - time / 1000)
        if is_new:
            self._joined = now
        # A store that has forgotten us has forgotten the others too, until they are back.
        self.members = members if now - self._joined > MEMBER_FOR else max(members, self.members)
        self.sharers = self.members

    async def _watch_evictions(self) -> None:
        counts: dict[str, int] = {}  # by each run of a server, which counts from zero
        await self.known.wait()
        while True:
            with suppress(StoreError, KeyError):  # a store need not allow INFO, or say all this
                for info in await self.client.info() if self.up else ():
                    run, count = info["run_id"], info["evicted_keys"]
                    self.evictions += max(0, count - counts.get(run, count))
                    counts[run], policy = count, info["maxmemory_policy"]
                    may_evict = policy != "noeviction" and info["maxmemory"]
                    if may_evict and self._report and policy not in self._warned:
                        self._warned[policy] = self._loop.time()
                        self._report("warning", "store_may_evict", policy=policy)
            await asyncio.sleep(INSPECT_EVERY)

    def _note(self, error: str | None) -> None:
        is_news = self.up != (error is None) or not self.known.is_set()
        self.up, self.error = error is None, error
        self.known.set()
        if is_news:
            self.report_to(self._report)


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    """Again and again: redis-py writes under `wait_for`, which can swallow a cancellation."""
    await asyncio.sleep(0)  # one that has not begun would not clean up
    while tasks:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=PROBE_EVERY)
