"""What finds a keyed request's record, and what tells the same request from another.

Only digests leave this file. All but the record's name are salted with the client's key, which is
not stored, so that a weak password cannot be looked up from a record.
"""

import contextlib
import hashlib
import re
from collections.abc import Collection, Sequence
from typing import Annotated
from urllib.parse import unquote_plus

import msgspec

from retry_proxy.http import heads
from retry_proxy.http.heads import Field, encode
from retry_proxy.http.identity import Identity, digest
from retry_proxy.http.messages import CONTINUE, Body, Request, UploadMeter
from retry_proxy.net.timer import SocketTimeout
from retry_proxy.retry.reading import wait_for_body
from retry_proxy.retry.state import RequestState

# Part of the record's format: see `fingerprints`. They never change.
_FIRST_ENDINGS = tuple(
    b"authorization secret apikey api-key api_key subscriptionkey subscription-key "
    b"subscription_key authtoken auth-token auth_token accesstoken access-token access_token "
    b"securitytoken security-token security_token privatetoken private-token private_token".split()
)
_FIRST_PARAMETERS = ("api_key", "api-key", "apikey", "access_token")
# RFC 2046, 5.1.1
_BOUNDARY = re.compile(r'(?i)multipart/.*?;[ \t]*boundary=(?:"([^"]{1,70})"|([^"; \t]{1,70}))')

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class BodyDigest(msgspec.Struct, omit_defaults=True):
    """A request's body, as far as it was read: an upstream may respond before it has all of it."""

    size: Count
    whole: bool
    digest: str
    form: str = ""  # of a multipart body without its boundary, which clients draw anew each time

    def matches(self, other: "BodyDigest") -> bool:
        is_same_form = self.form != "" and self.form == other.form
        return self.whole == other.whole and (self.digest == other.digest or is_same_form)


class BodyHash:
    """Works out a `BodyDigest` from the pieces of a body."""

    def __init__(self, key: bytes, request: Request) -> None:
        self.size = 0
        self._salt = digest([b"body", key])
        self._hash = hashlib.sha256(self._salt)
        self._form = self._hash.copy()
        found = _BOUNDARY.match(request.header("content-type") or "")
        self._delimiter = encode(f"--{found[1] or found[2]}") if found else b""
        self._tail = b""  # not yet in `_form`, since a delimiter may start in it

    def update(self, data: bytes) -> None:
        self.size += len(data)
        self._hash.update(data)
        if self._delimiter:
            *parts, rest = (self._tail + data).split(self._delimiter)
            self._form.update(self._salt.join([*parts, rest[: -len(self._delimiter)]]))
            self._tail = rest[-len(self._delimiter) :]

    def digest(self, trailers: Sequence[Field] | None) -> BodyDigest:
        """Call it once. `trailers` is None if the body has not ended."""
        ending = [part for name, value in trailers or () for part in (name.lower(), value)]
        self._form.update(self._tail)
        form = digest([self._form.digest(), *ending]).hex() if self._delimiter else ""
        as_sent = digest([self._hash.digest(), *ending]).hex()
        return BodyDigest(self.size, trailers is not None, as_sent, form)


def record_name(route: str, key: bytes, request: Request, key_headers: Sequence[str]) -> str:
    scope = (digest(heads.values(request.lines, name)) for name in sorted(map(encode, key_headers)))
    return digest([encode(route), key, *scope]).hex()


def fingerprints(
    key: bytes, request: Request, identity: Identity, host: str
) -> tuple[str, dict[str, str]]:
    """Digests of the method, the target and who is asking: together, as 0.2.0 writes and reads it,
    and apart, which knows more headers. Of `host`, the port is left out: it names the proxy."""
    name, _, port = host.lower().rpartition(":")
    site = name if port.isdigit() else host.lower()
    method, *target = map(encode, (request.method, site, request.target))
    first = digest([key, method, *target, _first_identity(request, identity.caller_headers)])
    parts = {"method": [method], "target": target, "caller": [identity.caller(request)]}
    return first.hex(), {name: digest([key, *part])[:16].hex() for name, part in parts.items()}


def _first_identity(request: Request, caller_headers: Collection[str]) -> bytes:
    values: dict[bytes, list[bytes]] = {}
    named = {b"cookie", *map(str.encode, caller_headers)}
    for name, value in request.fields:
        if (lower := name.lower()) in named or lower.endswith(_FIRST_ENDINGS):
            values.setdefault(lower, []).append(value.strip(b" \t"))
    if b"cookie" in values:
        values[b"cookie"] = [b"; ".join(values[b"cookie"])]
    headers = (digest([name, *values[name]]) for name in sorted(values))
    parameters = (
        encode(pair)
        for pair in request.target.partition("?")[2].split("&")
        if unquote_plus(pair.partition("=")[0]).lower() in _FIRST_PARAMETERS
    )
    return digest([digest(headers), digest(parameters), request.certificate or b""])


async def digest_ahead(state: RequestState, key: bytes) -> BodyDigest:
    """Wait for a small body and leave it unread, so that an upload that breaks off claims nothing.

    Of a large or slow body, the digest covers nothing. Raises Abort.
    """
    request, hashed = state.request, BodyHash(key, state.request)
    if (body := request.body) is None:
        return hashed.digest(())
    if body.end is None and not request.is_grpc:  # a call may end only once it has had a response
        began = state.clock.now()
        await wait_for_body(state.policy, request)
        state.postpone(state.clock.now() - began)
    if body.end is None:
        return hashed.digest(None)
    if body.end.abort is not None:
        raise body.end.abort
    hashed.update(await body.peek(0))
    return hashed.digest(body.end.trailers)


async def body_matches(state: RequestState, key: bytes, first: BodyDigest) -> bool:
    """Whether the body is the original's, as far as that was read. Consumes it. Raises Abort."""
    body, hashed = state.request.body or Body(whole=b""), BodyHash(key, state.request)
    meter = UploadMeter(state.policy.timeouts.idle, state.request.min_body_rate)
    state.request.inform(CONTINUE)  # if the client waits for one
    while first.whole or hashed.size < first.size:
        if not (data := await _read(state, body, meter)):
            assert body.end is not None
            return hashed.digest(body.end.trailers).matches(first)
        if first.whole and hashed.size + len(data) > first.size and not first.form:
            return False
        hashed.update(data if first.whole else data[: first.size - hashed.size])
    return hashed.digest(None).matches(first)


async def _read(state: RequestState, body: Body, meter: UploadMeter) -> bytes:
    while not body.size and body.end is None:
        if (too_slow := meter.check(meter.waited)) is not None:
            raise too_slow
        began = state.clock.now()
        with contextlib.suppress(TimeoutError):
            async with SocketTimeout.after(meter.next_check() - meter.waited):
                await body.peek(1)
        meter.waited += state.clock.now() - began
        if body.size:
            meter.received(body.size, meter.waited)
    if body.end is not None and body.end.abort is not None:
        raise body.end.abort
    return body.take()
