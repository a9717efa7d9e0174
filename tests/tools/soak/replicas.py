"""The replicas behind one name. Each new one has an address that no other has had."""

import asyncio
import time

from tests.support.process import free_port
from tests.tools.peers.names import NAME, HostsFile, loopback
from tests.tools.soak.upstreams import FORGOTTEN_WITHIN, Upstream

LISTED = 3


class Replicas:
    def __init__(self, ledger, seed, folder):
        self._ledger, self._seed, self._port = ledger, seed, free_port()
        self.url = f"http://{NAME}:{self._port}"
        self.hosts = HostsFile(folder, [])
        self._all, self._listed = [], []

    async def start(self):
        for _ in range(LISTED):
            await self._add()
        self._publish()

    def kill(self):
        for each in self._all:
            each.kill()

    def newcomers_served(self):
        return sum(each.visits > 0 for each in self._all[LISTED:])

    async def replace_one(self, turn, dice):
        """It ends before the name says so, or it lives on, as if its address were another's now."""
        how = ("unlisted", "killed", "stopped")[turn % 3]
        old = self._listed.pop(dice.randrange(LISTED))
        await self._add()
        if how == "killed":
            old.kill()
        elif how == "stopped":
            await old.stop()
        else:
            asyncio.get_running_loop().call_later(2 * FORGOTTEN_WITHIN, old.kill)
        await asyncio.sleep(dice.uniform(0, 1))
        self._publish()
        old.unlisted = time.monotonic()
        return f"replica {how}"

    async def _add(self):
        host = loopback(len(self._all))
        replica = Upstream(self._ledger, f"{self._seed}/{host}", host=host, port=self._port)
        await replica.start()
        self._all.append(replica)
        self._listed.append(replica)

    def _publish(self):
        self.hosts.publish(each.host for each in self._listed)
