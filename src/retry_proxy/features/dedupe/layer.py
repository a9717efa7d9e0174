"""Running a request with an idempotency key once, though the upstream knows nothing of keys.

A request is sent only by the holder of its key, and a key passes on only when its holder says that
the request did not run. Silence never frees one: not a store's, and not a dead proxy's.

`claims` takes the key and keeps it taken, or watches the request that has it. `original` serves the
request that got it and stores its response, which is then replayed to the duplicates.
"""

import asyncio
from collections.abc import Sequence
from random import getrandbits
from typing import ClassVar

from msgspec.structs import replace

from retry_proxy.config.compiled import RouteConfig
from retry_proxy.features.dedupe import fingerprint
from retry_proxy.features.dedupe.claims import LEASE, Claim, Claims
from retry_proxy.features.dedupe.original import Original, longest_run, replay
from retry_proxy.features.dedupe.records import Record, Stage, Unavailable
from retry_proxy.http import heads
from retry_proxy.http.outcome import Abort, Cause, Reason
from retry_proxy.protection.admission import Admission
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.live import Turn
from retry_proxy.retry.route import Result, Serve
from retry_proxy.retry.state import RequestState

_NO_RESPONSE = "a request with this idempotency key may have been carried out, and left no response"
_STILL_RUNNING = "a request with this idempotency key is still running"
_UNREADABLE = "this idempotency key has a record that cannot be read"


class Dedupe:
    """The layer that gives `inner` at most one request with each key."""

    series: ClassVar = {"successes_total": ("dedupe",), "requests_waiting": (Cause.DEDUPE,)}

    def __init__(
        self,
        inner: Serve,
        config: RouteConfig,
        claims: Claims,
        admission: Admission,
        endpoints: Sequence[Endpoint],
    ) -> None:
        assert config.dedupe is not None
        self._inner, self._config, self._settings = inner, config, config.dedupe
        self._claims, self._admission, self._endpoints = claims, admission, endpoints
        self._header = config.policy.idempotency_header.lower()
        self._scope = tuple(map(str.lower, config.dedupe.key))
        # The client's Host is part of the target only if the upstream gets to know it.
        forwarding = config.upstream.forwarding
        is_preserved = any(forwarding.fixed_host(url) is None for url in config.upstream.urls)
        self._host_counts = is_preserved or forwarding.mode != "keep"

    async def serve(self, state: RequestState) -> Result:
        # A read must not be frozen at its first response.
        is_read = state.request.method in ("GET", "HEAD", "OPTIONS")
        if is_read or not (key := heads.encode(state.request.header(self._header) or "")):
            return await self._inner(state)
        try:
            found = await self._claim_or_wait(state, key)
        except Unavailable as error:
            words = f"the idempotency key cannot be checked: {error}"
            raise Abort(Reason.STORE_UNAVAILABLE, words, 503) from None
        if isinstance(found, Claim):
            return await Original(self._claims, state, self._settings, found, key).run(self._inner)
        if not await fingerprint.body_matches(state, key, found.body):
            raise _reused("body")
        if found.response is None:
            raise Abort(Reason.DUPLICATE, _NO_RESPONSE, 409)
        return replay(state, found.response, self._endpoints)

    async def _claim_or_wait(self, state: RequestState, key: bytes) -> Claim | Record:
        """Get the key, or the outcome of the request that has it. Raises Abort and Unavailable."""
        request, policy, settings = state.request, state.policy, self._settings
        name = fingerprint.record_name(self._config.name, key, request, self._scope)
        host = request.host if self._host_counts else ""
        first, parts = fingerprint.fingerprints(key, request, policy.identity, host)
        body = await fingerprint.digest_ahead(state, key)
        # If no renewal gets through, the claim must still outlast the attempts, a fallback's too.
        lifetime_ms = round((settings.ttl + 2 * longest_run(policy.timeouts) + LEASE) * 1000)
        unchecked = settings.without_store == "allow"
        while True:
            owner = f"{getrandbits(128):032x}"  # no secret, and so not worth a system call
            mine = Record(Stage.RUNNING, owner, lifetime_ms, first, body, parts)
            found = await self._claims.claim(name, mine, unchecked)
            if isinstance(found, Claim):
                if state.clock.now() < state.deadline:
                    return found
                found.release()  # an attempt with no time left would only make the outcome unknown
                raise Abort(Reason.DEADLINE)
            while found is not None and found.stage is not Stage.FREE:
                if part := found.differs_in(mine):
                    raise _reused(part)
                if found.response is not None:
                    return replace(found, response=self._claims.share(found.owner, found.response))
                if found.stage is not Stage.RUNNING:
                    return found
                found = await self._wait(state, name, found)
            if found is None:
                raise Abort(Reason.DUPLICATE, _UNREADABLE, 409)
            unchecked = False  # other duplicates have been waiting for the key too

    async def _wait(self, state: RequestState, name: str, running: Record) -> Record | None:
        """For news of the request that has the key. The wait ends when an attempt would have to."""
        turn: Turn = state.clock.loop.create_future()
        watch = self._claims.watch(name, running, turn)
        try:
            async with asyncio.timeout_at(state.hard_deadline()):
                await self._admission.live.wait(turn, state, Cause.DEDUPE)
        except TimeoutError:
            raise Abort(Reason.DUPLICATE, _STILL_RUNNING, 409) from None
        finally:
            watch.turns.discard(turn)
        if isinstance(watch.record, Unavailable):
            raise Unavailable(*watch.record.args)
        return watch.record


def _reused(part: str) -> Abort:
    return Abort(Reason.KEY_REUSED, f"this idempotency key was used with another {part}", 422)
