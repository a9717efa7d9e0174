"""What is known of one idempotency key, the bytes that it is stored as, and what keeps those.

A record is one letter for its stage, 32 hexadecimal digits for its owner, a line of JSON, and the
body of its response. Later releases must read it: they may add members to the JSON, which this one
ignores, but change none.
"""

import json
import re
from collections.abc import Awaitable, Sequence
from enum import Enum
from operator import methodcaller
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec

from retry_proxy.config.values import TOKEN
from retry_proxy.features.dedupe.fingerprint import BodyDigest, Count
from retry_proxy.http import heads
from retry_proxy.http.outcome import Reason
from retry_proxy.store.client import Argument, Script, StoreError
from retry_proxy.store.store import Store

FIRST_BYTES = 16384  # of a record that `put` finds, since thousands of calls may be under way

_LINE = re.compile(r"[^\r\n\0]*")
_REASONS = {reason.value: reason for reason in Reason}
_JSON = json.JSONEncoder(separators=(",", ":"), default=methodcaller("decode", "latin-1"))

# The rule is that of `Records.put`. Proxies of 0.2.0 follow it too.
PUT = Script(
    "claim",
    """
    local head = redis.call('GETRANGE', KEYS[1], 0, 32)
    if head ~= '' then
        local is_own = string.sub(head, 2) == string.sub(ARGV[1], 2, 33)
        if string.sub(head, 1, 1) ~= (is_own and 'R' or 'F') then
            return {redis.call('GETRANGE', KEYS[1], 0, ARGV[3] - 1), redis.call('PTTL', KEYS[1])}
        end
        -- A full store lets a script go on once it has written, so a request that runs can finish.
        if is_own then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
    end
    redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
    """,
)
GET = Script(
    "record",
    """
    local value = redis.call('GET', KEYS[1])
    return value and {value, redis.call('PTTL', KEYS[1])}
    """,
)


class Stage(Enum):
    """How far the request that has a key has got."""

    RUNNING = "R"
    FREE = "F"  # its owner has let go of the key without running the request
    UNKNOWN = "U"  # the request may have run, and there is no response to give
    DONE = "D"


class StoredResponse(msgspec.Struct, weakref=True):
    """The response that a key's duplicates are given."""

    status: Annotated[int, msgspec.Meta(ge=200, le=999)]
    phrase: bytes
    headers: Sequence[heads.Field]  # as the upstream sent them, with no link rewritten
    length: Count | None  # as declared
    size: int
    body: bytes
    trailers: Sequence[heads.Field]
    responder: str  # a digest of the URL that it came from
    reason: Reason | None  # None if it was a success
    from_fallback: bool


class Record(msgspec.Struct, omit_defaults=True):
    """Who has a key, for which request, and what came of it."""

    stage: Stage
    owner: str  # drawn at random for each claim
    lifetime_ms: Count  # what it was written with; less what is left of that, it gives the age
    fingerprint: str
    body: BodyDigest = msgspec.field(name="request_body")
    parts: dict[str, str] | None = None  # take the fingerprint's place, if the record has them
    response: StoredResponse | None = None  # if it is done; last, so that it can be cut off

    def differs_in(self, other: "Record") -> str | None:
        """The part that shows it to be for another request. A body may not have been read whole."""
        if self.parts is None or other.parts is None:
            if self.fingerprint != other.fingerprint:
                return "method, target or caller"
        elif names := [name for name, part in other.parts.items() if self.parts.get(name) != part]:
            return " and ".join(names)
        are_whole = self.body.whole and other.body.whole
        return "body" if are_whole and not self.body.matches(other.body) else None


def encode_record(record: Record) -> bytes:
    head = msgspec.to_builtins(record, builtin_types=[bytes])
    body = head["response"].pop("body") if record.response else b""
    line = head.pop("stage") + head.pop("owner") + _JSON.encode(head)
    return b"%b\n%b" % (line.encode(), body)


def decode_record(value: bytes) -> Record:
    """Raises ValueError."""
    line, _, body = value.partition(b"\n")
    try:
        start = line[:33].decode("ascii")
        head = json.loads(line[33:]) | {"stage": start[:1], "owner": start[1:]}
        head["response"] = _response(head["response"], body) if start[0] == "D" else None
        return msgspec.convert(head, Record)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError("not a record") from error


def _response(head: Any, body: bytes) -> StoredResponse:
    """It will be written to a client, so nothing may be in it that could end a line or a body."""
    head |= {"body": body, "phrase": _bytes(_LINE, head["phrase"])}
    for part in ("headers", "trailers"):
        head[part] = [(_bytes(TOKEN, name), _bytes(_LINE, value)) for name, value in head[part]]
    head["reason"] = head["reason"] and _REASONS.get(head["reason"], Reason.NOT_TRANSIENT)
    it = msgspec.convert(head, StoredResponse, builtin_types=[bytes])
    named = ((name.lower(), value.strip(b" \t").lstrip(b"0")) for name, value in it.headers)
    framing = {field for field in named if field[0] in heads.FRAMING}
    declared = set() if it.length is None else {(b"content-length", b"%d" % it.length)}
    if it.size != len(body) or (body and (framing != declared or it.length not in (None, it.size))):
        raise ValueError("not a whole response")
    return it


def _bytes(pattern: re.Pattern[str], text: str) -> bytes:
    if not pattern.fullmatch(text):
        raise ValueError("not fit for a response's head")
    return text.encode("latin-1")


class Stored(NamedTuple):
    """A record's bytes, as they were found."""

    value: bytes
    left_ms: int  # until it expires, by the clock of whatever holds it


class Unavailable(Exception):
    """The records could not be reached. A write may still take effect, even much later."""


class Refused(Unavailable):
    """A write has had no effect, and will have none."""


class Records(Protocol):
    """Keeps records. Each call is atomic, and ends in bounded time or raises Unavailable."""

    def put(self, name: str, value: bytes, lifetime_ms: int, /) -> Awaitable[Stored | None]:
        """Write the value, unless there is one that it does not replace: then return its start.

        Only its owner replaces a running record, so no key is ever taken over, and only another
        a free one. Any other is final, so a claim or a renewal that arrives late does nothing.
        """

    def get(self, name: str, /) -> Awaitable[Stored | None]: ...


class RedisRecords:
    """Keeps each record in a string. Clients read its errors, so they name no address."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def put(self, name: str, value: bytes, lifetime_ms: int) -> Stored | None:
        return await self._run(PUT, name, [value, lifetime_ms, FIRST_BYTES])

    async def get(self, name: str) -> Stored | None:
        return await self._run(GET, name, [])

    async def _run(self, script: Script, name: str, args: Sequence[Argument]) -> Stored | None:
        if (store := self._store).error is not None:
            raise Refused("the store is down")
        try:
            reply = await store.run(script, [store.key("dedupe", name)], args)
        except StoreError as error:
            if "maxmemory" in str(error):
                raise Refused("the store is full") from None
            raise Unavailable("the store has failed, or was too slow") from None
        return None if reply is None else Stored(*reply)
