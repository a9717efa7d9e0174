"""News for every proxy, also for one that starts later or was cut off.

A topic is a stream in the store. Each proxy, the sender too, hears each notice once, in the order
of posting. A proxy that starts hears them from the oldest that still lasts, so a notice that ends
an earlier one need not last at all.
"""

import asyncio
import json
from collections.abc import Callable
from math import ceil
from typing import Any

from retry_proxy.store.client import Script, StoreError
from retry_proxy.store.store import PROBE_EVERY, Store

MOST_KEPT = 10_000  # of a topic; beyond that, a proxy that starts later misses the oldest
READ_AT_ONCE = 500
LINGER = 60_000  # milliseconds that a notice is kept past its end, for those who read it late

Notice = dict[str, Any]  # anything that JSON can hold
_UNREADABLE = KeyError, TypeError, ValueError, OverflowError, RecursionError

POST = Script(
    "post",
    """
    local lasts, linger = tonumber(ARGV[2]), tonumber(ARGV[4])
    for _, entry in ipairs(redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 2)) do
        if entry[2][2] + linger > now then break end
        redis.call('XDEL', KEYS[1], entry[1])
    end
    local ends = string.format('%d', now + lasts)
    redis.call('XADD', KEYS[1], 'MAXLEN', ARGV[3], '*', 'ends', ends, 'notice', ARGV[1])
    if redis.call('PTTL', KEYS[1]) < lasts + linger then
        redis.call('PEXPIRE', KEYS[1], string.format('%d', lasts + linger))
    end
    """,
)


class Topic:
    """One stream of notices, to post to and to listen to."""

    def __init__(self, store: Store, name: str) -> None:
        self.caught_up = asyncio.Event()  # set once the past is heard, or the store has failed
        self._store = store
        self._name = name

    def post(self, notice: Notice, lasts: float) -> asyncio.Future[None]:
        """It may end in StoreError."""
        args = json.dumps(notice, separators=(",", ":")), ceil(lasts * 1000), MOST_KEPT, LINGER
        return self._store.run(POST, [self._key()], args)

    def listen(self, hear: Callable[[Notice, float], None]) -> None:
        """`hear` is also given the loop's time at which the notice ends, which may be past."""
        self._store.spawn(self._listen(hear))

    def _key(self) -> str:
        # In the heartbeat's slot, so that both go by the clock of one server.
        return self._store.key("fleet", part=self._name)

    async def _listen(self, hear: Callable[[Notice, float], None]) -> None:
        store, after, source = self._store, b"0", None
        await store.known.wait()
        while True:
            if source != (store.settings.url, self._key()):  # a reload may lead to another stream
                after, source = b"0", (store.settings.url, self._key())
            try:
                if store.error is not None:
                    raise StoreError(store.error)
                wait = store.settings.io_timeout if self.caught_up.is_set() else 0
                entries = await store.client.read(self._key(), after, READ_AT_ONCE, wait)
            except StoreError as error:
                if store.up:
                    store.count_failure("listen", error)
                self.caught_up.set()
                await asyncio.sleep(PROBE_EVERY)
                continue
            store.operations["listen", "ok"] += 1
            for after, fields in entries:  # noqa: B007
                try:
                    hear(json.loads(fields[b"notice"]), store.local_time(int(fields[b"ends"])))
                except _UNREADABLE:  # a later release's, or not ours at all
                    store.operations["listen", "error"] += 1
            if len(entries) < READ_AT_ONCE:
                self.caught_up.set()
