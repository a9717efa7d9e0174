"""Notices in the store, one a line: its end in milliseconds from now, a blank, and its JSON.

They may be a later release's, or not ours at all. Whatever they hold, both topics are still heard
afterwards, only known overrides are in force, and a reload and `/status` still work.
"""

import asyncio
from collections import Counter
from types import SimpleNamespace

from retry_proxy.features.fleet.fleet import Fleet
from tests.tools.fuzz.steered import Steered, run

_OVERRIDE = b'60000 {"sender": "a", "action": "override", "route": %b, "values": %b}\n'
_PAUSE = b'60000 {"sender": "a", "route": "app", "upstream": 0, "key": "k"}\n'
SEEDS = [
    _OVERRIDE % (b"null", b'{"breaker": "open"}') + _OVERRIDE % (b'"app"', b'{"retries": "off"}'),
    b'0 {"sender": "a", "action": "end", "route": "app", "values": {}}',
    b'10 {"sender": "a", "action": "lift", "route": null, "values": {}}',
    _PAUSE + b'0 {"lift": "app"}\n' + _PAUSE,
    # Each of these once ended a listener, or broke every later reload or `/status`.
    _OVERRIDE % (b"null", b'{"breaker": "half_open"}'),
    _OVERRIDE % (b"null", b"[]"),
    b"9" * 15 + _OVERRIDE % (b"null", b'{"retries": "off"}'),
    b"9" * 400 + _PAUSE,
    b"1 " + b"[" * 2000,
    b'1 "lift"\nsoon {}\n1 \xff',
]
WORDS = [b"null", b"[]", b"{}", b'"values":', b'"lift":', b'"closed"', b"9" * 20, b"NaN", b"-"]


class Store:
    """It gives each listener the entries, and then nothing more."""

    error, up, member, members = None, True, "me", 1
    settings = SimpleNamespace(url="", io_timeout=1)

    def __init__(self, entries):
        self.client, self._entries = self, entries
        self.operations, self.listeners = Counter(), []
        self._now = asyncio.get_running_loop().time()
        self.known = asyncio.Event()
        self.known.set()

    def key(self, _, part):
        return part

    def local_time(self, milliseconds):
        return self._now + milliseconds / 1000

    def spawn(self, work):
        self.listeners.append(asyncio.create_task(work))

    async def read(self, _stream, after, *_):
        return self._entries if after == b"0" else await asyncio.Future()


def check(data):
    pairs = (line.partition(b" ")[::2] for line in data.split(b"\n"))
    run(_hear([(b"1", {b"ends": ends, b"notice": notice}) for ends, notice in pairs]))


async def _hear(entries):
    fleet = Fleet(store := Store(entries))
    steered = Steered(fleet)
    steered.control.follow(fleet)
    await asyncio.sleep(0)
    for each in store.listeners:
        each.cancel()
    endings = await asyncio.gather(*store.listeners, return_exceptions=True)
    assert [type(each) for each in endings] == [asyncio.CancelledError] * 2, endings
    steered.overrides()
