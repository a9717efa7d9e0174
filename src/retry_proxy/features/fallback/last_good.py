"""The latest good response to each GET, kept to serve when the upstream has failed."""

from collections import OrderedDict
from itertools import islice
from math import inf
from typing import NamedTuple

from retry_proxy.config.compiled import RouteConfig
from retry_proxy.http import heads
from retry_proxy.http.identity import digest, digest_of
from retry_proxy.http.messages import End, Request, Response, Sink
from retry_proxy.http.replay import Quota, Tee
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.retry.route import Result
from retry_proxy.retry.state import RequestState

LARGEST = 1024 * 1024  # of one body
ENTRY_COST, FIELD_COST = 1400, 220  # bytes, beyond the text itself
VARIANTS = 8  # of one target, for one caller
COMPARED = 8  # the latest callers of a target, among whom a miss is explained

_AGE = frozenset({b"age"})
_NEVER_STALE = frozenset({b"must-revalidate", b"proxy-revalidate", b"s-maxage"})
_CHANGE_NOTHING = frozenset({"HEAD", "OPTIONS", "TRACE"})
_PARTS = (206, 304)  # they say nothing against the whole response that we have


class Key(NamedTuple):
    """What must be the same in two requests, for one to get the other's response."""

    target: bytes  # a digest, as `caller` is
    caller: bytes
    fields: frozenset[tuple[bytes, int]]  # the caller's names and hashes, only to explain a miss


class CachedResponse(NamedTuple):
    """A kept response, and which requests may be given it."""

    response: Response  # with its whole body
    endpoint: Endpoint
    at: float
    variant: bytes
    size: int

    def is_for(self, request: Request) -> bool:
        return self.variant == _variant(request, self.endpoint, self.response)

    def age(self, now: float) -> float:
        return (heads.number(self.response.header("age")) or 0) + now - self.at

    def is_allowed(self, request: Request, now: float) -> bool:
        """By its origin (RFC 9111, 4.2.4), and by either side's stale-if-error (RFC 5861, 4)."""
        given, asked = _directives(self.response), _directives(request)
        expires, date = (heads.http_date(self.response.header(n)) for n in ("expires", "date"))
        by_dates = max(0, expires - date) if expires and date else 0
        fresh_for = given.get(b"s-maxage", given.get(b"max-age", by_dates))
        stale_for = min(each.get(b"stale-if-error", inf) for each in (given, asked))
        lasts = fresh_for + (stale_for if _NEVER_STALE.isdisjoint(given) else 0)
        return b"no-cache" not in given and self.age(now) < lasts

    def replay(self, now: float) -> Response:
        old = self.response
        fields = [*heads.without(old.fields, _AGE), (b"Age", b"%d" % self.age(now))]
        response = Response(old.status, fields, old.body, old.length, old.phrase)
        response.has_links = old.has_links
        return response


class LastGoodCache:
    """The kept responses of all routes. When it is full, the oldest make room.

    A quarter of the memory is for bodies that are still arriving, which thus evict nothing.
    """

    def __init__(self, memory: Quota) -> None:
        self._memory, self._arriving = memory, Quota()
        self._retired = False
        self._kept: OrderedDict[Key, list[CachedResponse]] = OrderedDict()
        self._keys: dict[bytes, dict[Key, None]] = {}  # of each target, the oldest first

    def find(self, key: Key, request: Request) -> CachedResponse | None:
        return next((each for each in self._kept.get(key, ()) if each.is_for(request)), None)

    def differences(self, key: Key) -> list[str]:
        """The names in which a caller differs from the nearest that has a response kept."""
        others = islice(reversed(self._keys.get(key.target, {})), COMPARED)
        apart = min((key.fields ^ each.fields for each in others), key=len, default=frozenset())
        return sorted({name.decode("latin-1") for name, _ in apart})

    def keep(self, key: Key, request: Request, newest: CachedResponse) -> None:
        others = (each for each in self.forget(key) if each.variant != newest.variant)
        variants = [newest, *(each for each in others if not each.is_for(request))][:VARIANTS]
        size, room = sum(each.size for each in variants), self._memory.limit - self.arriving().limit
        if not self._retired and size <= room:
            while self._kept and self._memory.used + size > room:
                self.forget(next(iter(self._kept)))
            self._memory.reserve(size)
            self._kept[key] = variants
            self._keys.setdefault(key.target, {})[key] = None

    def forget(self, key: Key) -> list[CachedResponse]:
        if variants := self._kept.pop(key, []):
            del self._keys[key.target][key]
            if not self._keys[key.target]:
                del self._keys[key.target]
            self._memory.release(sum(each.size for each in variants))
        return variants

    def forget_target(self, key: Key) -> None:
        """For every caller."""
        for each in list(self._keys.get(key.target, ())):
            self.forget(each)

    def close(self) -> None:
        """Forget everything. Requests that are still under way add nothing more."""
        self._retired = True
        for key in list(self._kept):
            self.forget(key)

    def arriving(self) -> Quota:
        self._arriving.limit = self._memory.limit // 4  # a reload may have changed it
        return self._arriving


class LastGood:
    """One route's use of the cache. A request works out its `key` once, for all of its calls."""

    def __init__(self, cache: LastGoodCache, config: RouteConfig) -> None:
        assert config.fallback is not None
        self.cache = cache
        self._config = config
        self._max_age = config.fallback.max_age or 0.0
        # A reload that changes who is who, or where the route leads, finds none of the old keys.
        urls = ((each.url, *each.forwarding.added) for each in config.upstream.entries)
        self._setup = heads.encode(f"{config.name} {hash((config.policy.identity.ignored, *urls))}")

    def key_of(self, request: Request) -> Key:
        identity, forwarding = self._config.policy.identity, self._config.upstream.forwarding
        fields = identity.distinguishing(request)
        if forwarding.mode != "keep" and "x-forwarded-for" not in identity.ignored:
            fields.append((b"x-forwarded-for", request.peer()))  # the upstream is told of it
        hashed = frozenset([(name, hash(value)) for name, value in fields])
        where = self._setup, heads.encode(f"{request.host}\n{request.target}")
        return Key(digest(where), digest_of(fields), hashed)

    def find(self, key: Key, state: RequestState, explain: bool = False) -> CachedResponse | None:
        if not _is_plain_get(state):
            return None
        request, found, now = state.request, self.cache.find(key, state.request), state.clock.now()
        if found and now - found.at <= self._max_age and found.is_allowed(request, now):
            return found
        if explain and (names := self.cache.differences(key)):
            why = f"the response that is kept was for a request with another {', '.join(names)}"
            state.events.warn(request, "fallback_skipped", fallback="last_good", error=why)
        return None

    def keep(self, key: Key, result: Result) -> Result:
        """For a success at the route's own upstream. Its body is kept once all of it has come."""
        state, response = result.state, result.response
        assert response is not None
        is_plain = _is_plain_get(state) and not (response.synthetic or response.trailers)
        if not (is_plain and _may_keep(state.request, response)):
            self.invalidate(key, result)
        elif isinstance(response.body, bytes):
            self.store(key, result, response.body)
        else:
            return _Copied(self, key, result)
        return result

    def store(self, key: Key, result: Result, body: bytes) -> None:
        request, endpoint, head = result.state.request, result.state.responder, result.response
        assert head is not None
        assert endpoint is not None
        length = b"\r\nContent-Length: %d" % len(body) if head.length is None else b""
        whole = Response(head.status, head.lines + length, body, len(body), head.phrase)
        whole.has_links = head.has_links
        size = ENTRY_COST + len(whole.lines) + len(body)
        size += sum([FIELD_COST + len(name) for name, _ in key.fields])
        now, variant = result.state.clock.now(), _variant(request, endpoint, whole)
        self.cache.keep(key, request, CachedResponse(whole, endpoint, now, variant, size))

    def invalidate(self, key: Key, result: Result) -> None:
        """A write that has succeeded drops everyone's responses (RFC 9111, 4.4). An error, or a
        response that may not be kept, drops only the caller's own."""
        response, method = result.response, result.state.request.method
        assert response is not None
        if method in _CHANGE_NOTHING or response.status in _PARTS or response.synthetic:
            return
        if method != "GET" and response.status < 400:
            self.cache.forget_target(key)
        else:
            self.cache.forget(key)


class _Copied(Result):
    """A result whose body is kept once all of it has been relayed."""

    def __init__(self, last_good: LastGood, key: Key, result: Result) -> None:
        vars(self).update(vars(result))
        self._last_good, self._key = last_good, key

    async def pipe_to(self, sink: Sink) -> End:
        tee: Tee = Tee(sink, self._last_good.cache.arriving(), LARGEST, lambda: tee.close())
        try:
            end = await super().pipe_to(tee)
        finally:
            copy = tee.copy
            tee.close()
        if copy is None or end.trailers:
            self._last_good.cache.forget(self._key)
        else:
            self._last_good.store(self._key, self, bytes(copy))
        return end


def _is_plain_get(state: RequestState) -> bool:
    return state.request.method == "GET" and state.body is None


def _may_keep(request: Request, response: Response) -> bool:
    directives = heads.listed(request.lines + response.lines, b"cache-control")
    return (
        response.status == 200
        and (response.length or 0) <= LARGEST
        and response.header("set-cookie") is None
        and "text/event-stream" not in (response.header("content-type") or "").lower()
        and b"*" not in heads.listed(response.lines, b"vary")
        and not any(each.startswith((b"no-store", b"private")) for each in directives)
    )


def _directives(message: Request | Response) -> dict[bytes, float]:
    """Those of Cache-Control, with their seconds. A value that is no number counts as 0."""
    pairs = (each.partition(b"=") for each in sorted(heads.listed(message.lines, b"cache-control")))
    return {name: heads.number(text.strip(b'"').decode("latin-1")) or 0 for name, _, text in pairs}


def _variant(request: Request, endpoint: Endpoint, response: Response) -> bytes:
    """By the headers as they are sent, since some are ours: X-Forwarded-For, for one."""
    # A server that compresses does not always say that it varies by that.
    names = heads.listed(response.lines, b"vary") | {b"accept-encoding"}
    sent = heads.to_fields(endpoint.forwarding.lines(request))
    return digest_of([(name.lower(), value) for name, value in sent if name.lower() in names])
