"""File descriptors, and who may have the last of them.

The kernel hands out the lowest free number, so a high one means that few are left. Clients are
turned away first, so that those already in can still reach an upstream. The very last are kept for
the admin listener, the policy file and DNS, so that running out can be observed.
"""

import asyncio
import contextlib
import errno
import resource
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

RESERVE = 16
CLIENTS_SHARE = 7 / 8
ENOUGH = 1 << 20
NONE_LEFT = (errno.EMFILE, errno.ENFILE)


def set_limit(connections: int | None = None) -> None:
    """Allow so many, or all that the hard limit does: the usual soft one is only 500 requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, ENOUGH) if connections is None else connections + RESERVE
    soft = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def usable() -> int:
    """How many there are, less the reserve."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return ENOUGH if limit == resource.RLIM_INFINITY else limit - RESERVE


class Pool(Protocol):
    def close_idle(self) -> bool:
        """Returns whether there were any idle connections."""


class IdleConnections:
    """The pools, whose idle connections give way to any that is needed now."""

    def __init__(self) -> None:
        self.pools: WeakSet[Pool] = WeakSet()
        # Ends an exchange that hangs, and returns whether there was one.
        self.last_resort: Callable[[], bool] = lambda: False
        self._closing = False

    def make_room(self) -> bool:
        """Returns whether more descriptors will be free on the next turn of the loop."""
        closed = sum(pool.close_idle() for pool in self.pools)
        if not self._closing and (closed or self.last_resort()):
            self._closing = True
            asyncio.get_running_loop().call_soon(setattr, self, "_closing", False)
        return self._closing
