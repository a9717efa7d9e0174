"""The addresses that a host's name stands for, kept up to date."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from math import inf

from retry_proxy.net.timer import Timer

FRESH_FOR = 5.0  # getaddrinfo does not tell the record's own time to live
RECHECK_AFTER = 0.5  # when a connection has failed
SLOW_LOOKUP = 0.25  # a request that can do without the answer waits no longer for it
GONE_AFTER = 30.0  # of answers that there is no address: by then a pod's may be another's

_NO_ADDRESS = (socket.EAI_NONAME, socket.EAI_NODATA)  # any other error is the resolver's own


class Name:
    """One host and port. Everybody who needs its addresses shares one look-up.

    While it has `watchers`, it is looked up by the clock, and otherwise when it is dialled.
    """

    def __init__(self, look_up: Callable[[], Awaitable[Sequence[str]]]) -> None:
        self.watchers: dict[Callable[[], None], None] = {}  # called when `replicas` changes
        self.replicas: list[str] = []  # the addresses of one family; none until that is known
        self._look_up = look_up
        self._loop = asyncio.get_running_loop()
        self._addresses: Sequence[str] = ()
        self._is_ipv6: bool | None = None  # the family that connects
        self._failed: set[str] = set()  # since the latest connection
        self._error = OSError()
        self._asked, self._gone_at = -inf, inf
        self._lookup: asyncio.Task[None] | None = None
        self._timer = Timer(self._loop, lambda: self.refresh(0.0) if self.watchers else None)

    def refresh(self, older_than: float) -> None:
        if self._lookup is None and self._loop.time() - self._asked >= older_than:
            self._asked, self._lookup = self._loop.time(), self._loop.create_task(self._ask())

    async def wait(self) -> None:
        """For the look-up under way, unless that is slow."""
        if self._lookup is not None:
            await asyncio.wait(
                [self._lookup], timeout=self._asked + SLOW_LOOKUP - self._loop.time()
            )

    async def resolve(self) -> Sequence[str]:
        """Raises OSError if there is no address. While the resolver fails, the old ones stay."""
        self.refresh(FRESH_FOR if self._addresses else RECHECK_AFTER)
        await (self.wait() if self._addresses or not self._lookup else asyncio.wait([self._lookup]))
        if not self._addresses:
            raise socket.gaierror(*self._error.args)
        return self._addresses

    def is_public(self) -> bool:
        return any(ipaddress.ip_address(each).is_global for each in self._addresses)

    def connected(self, is_ipv6: bool) -> None:
        self._failed.clear()
        if self._is_ipv6 is None:
            self._is_ipv6 = is_ipv6
            self._publish()

    def failed(self, addresses: Sequence[str]) -> None:
        """Nobody answered there, so the name may have moved, or the other family may work."""
        self.refresh(RECHECK_AFTER)
        self._failed.update(addresses)
        if self._is_ipv6 is not None and self._failed.issuperset(self.replicas):
            self._is_ipv6 = None
            self._publish()

    async def _ask(self) -> None:
        try:
            self._addresses, self._gone_at = await self._look_up(), inf
        except OSError as error:
            self._error = error
            if error.errno in _NO_ADDRESS:
                self._gone_at = min(self._gone_at, self._asked + GONE_AFTER)
                self._addresses = self._addresses if self._asked < self._gone_at else ()
        finally:
            self._lookup = None
            self._timer.set(self._asked + FRESH_FOR)
        self._failed.intersection_update(self._addresses)
        self._publish()

    def _publish(self) -> None:
        """A name with addresses of both families lists each server twice."""
        replicas = sorted(set(self._addresses))
        if len({":" in each for each in replicas}) > 1:
            replicas = [each for each in replicas if (":" in each) is self._is_ipv6]
        if replicas != self.replicas:
            self.replicas = replicas
            for on_change in list(self.watchers):
                on_change()
