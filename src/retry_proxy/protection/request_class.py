"""Telling requests apart, so that the failures of some are not held against the others."""

import re
from collections import Counter, OrderedDict
from math import inf
from typing import NamedTuple

from retry_proxy.http.identity import Identity
from retry_proxy.http.messages import Request
from retry_proxy.protection.window import Latest

LONGEST_PATH = 256  # what follows does not count
MANY = 10  # callers or operations that fail together, after which the rest are assumed to fail too

# A number, a UUID, or any other long segment with a digit in it.
_ID = re.compile(r"/(?:[0-9]+|(?=[^/]*[0-9])(?:[0-9a-fA-F]{8,}|[^/]{16,}))(?=/|\Z)")


class RequestClass(NamedTuple):
    """Who asks for what. It holds only hashes, since a caller is known by its credentials."""

    caller: int
    operation: int  # the method, the path without its ids, and the value of `pause.json`


def class_of(request: Request, route: str, identity: Identity, value: str | None) -> RequestClass:
    path = _ID.sub("/", request.target[:LONGEST_PATH].partition("?")[0])
    caller, operation = (route, *identity.caller_fields(request)), (request.method, path, value)
    return RequestClass(hash(caller), hash(operation))


def target_of(request: Request, which: RequestClass) -> int:
    """Tells apart the requests of one class that ask for different things."""
    return hash((which, request.target[:LONGEST_PATH]))


class FailingClasses:
    """The classes that have failed at one URL since it last succeeded.

    A breaker holds back only the requests that are suspect. Those are the classes that failed; all
    of a caller once MANY of its operations have; all of an operation once it has for MANY callers;
    and everyone once MANY of each have. So it takes at most MANY * MANY failures to suspect all.
    A class that is known to have worked is suspect only when it has failed itself.

    Suspicion can be wrong, so now and then a target that has not failed is tried in spite of it.
    """

    def __init__(self) -> None:
        self.failed: OrderedDict[RequestClass, None] = OrderedDict()  # the latest failure last
        self._callers: Counter[int] = Counter()
        self._operations: Counter[int] = Counter()
        self.proven: Latest[RequestClass, None] = Latest(64)  # that have worked
        self._trials: Latest[RequestClass, float] = Latest(128)
        self._targets: Latest[int, None] = Latest(256)  # that have failed
        self._next_exception = -inf

    def is_suspect(self, which: RequestClass) -> bool:
        if which in self.failed:
            return True
        callers, operations = self._callers, self._operations
        is_general = min(len(callers), len(operations)) >= MANY
        is_widespread = max(callers[which.caller], operations[which.operation]) >= MANY
        return (is_general or is_widespread) and which not in self.proven

    def makes_exception(self, target: int, now: float, every: float) -> bool:
        if target in self._targets or now < self._next_exception:
            return False
        self._next_exception = now + every
        return True

    def begin_trial(self, which: RequestClass, now: float) -> float | None:
        """When a class that is not suspect was first let through; None if that is now."""
        if (began := self._trials.get(which)) is None:
            self._trials.put(which, now)
        return began

    def note_failure(self, which: RequestClass, target: int) -> None:
        self._targets.put(target, None)
        self.proven.pop(which, None)
        self._trials.pop(which, None)
        if which in self.failed:
            self.failed.move_to_end(which)
        elif not self.is_suspect(which):
            self.failed[which] = None
            self._callers[which.caller] += 1
            self._operations[which.operation] += 1

    def forget_oldest(self) -> None:
        """Give another trial to the class that failed longest ago, which may have been unlucky."""
        if len(self.failed) > 1:
            self.forget(next(iter(self.failed)))

    def forget(self, which: RequestClass) -> None:
        if which in self.failed:
            del self.failed[which]
            self._callers -= Counter([which.caller])
            self._operations -= Counter([which.operation])

    def forget_all(self) -> None:
        for table in (self.failed, self._callers, self._operations, self._trials, self._targets):
            table.clear()
