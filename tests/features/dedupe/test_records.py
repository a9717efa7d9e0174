"""The stored form of a record, and the one rule for writing it, in a file and in a store."""

import asyncio
import contextlib
import itertools
import time

import pytest

from retry_proxy.features.dedupe.records import (
    FIRST_BYTES,
    RedisRecords,
    Refused,
    Stage,
    Unavailable,
    decode_record,
    encode_record,
)
from retry_proxy.features.dedupe.sqlite_records import SqliteRecords
from tests.features.dedupe import frozen

MINUTE = 60_000


def value(stage, owner, rest=b""):
    return stage.encode() + owner.encode() * 32 + rest


def test_this_release_writes_what_is_frozen():
    assert encode_record(decode_record(frozen.VALUE)) == frozen.VALUE
    assert {stage.name: stage.value.encode() for stage in Stage} == frozen.LETTERS


def test_members_and_reasons_of_a_later_release_do_not_stop_a_replay():
    later = frozen.VALUE.replace(b'{"', b'{"new":[],"').replace(b"not_idempotent", b"new")
    response = decode_record(later).response
    assert (response.body, response.reason) == (b"two\nlines\xff", "not_transient")


def test_a_record_that_is_cut_anywhere_is_refused():
    for size in range(len(frozen.VALUE)):
        with pytest.raises(ValueError):  # noqa: PT011
            decode_record(frozen.VALUE[:size])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"Busy"', b'"Busy\\r\\nA: b"'),
        (b"X-Name", b"X Name"),
        (b'"1"]', b'"1\\n"]'),
        (b"503", b"101"),
        (b'"length":null', b'"length":10'),
        (b'["X-Name","caf\\u00e9"]', b'["Content-Length","3"]'),
        (b'["X-Name","caf\\u00e9"]', b'["Transfer-Encoding","chunked"]'),
        (b"86400000", b"[" * 100_000),
    ],
    ids=lambda text: text[:20],
)
def test_a_record_that_would_not_make_one_sound_response_is_refused(old, new):
    with pytest.raises(ValueError):  # noqa: PT011
        decode_record(frozen.VALUE.replace(old, new))


@pytest.fixture
def on_both(any_server, tmp_path):
    """Runs an async function on the records of a file, and then on those of a store."""

    async def main(test):
        file = SqliteRecords(tmp_path / "records", time.time, print)
        with contextlib.closing(file):
            file.limit = 2**30
            await test(file)
        async with any_server.store() as store:
            await test(RedisRecords(store))

    return lambda test: asyncio.run(main(test))


def test_of_many_claims_at_once_exactly_one_gets_each_key(on_both):
    async def claims(records):
        calls = [(str(name), value("R", owner)) for name in range(200) for owner in "abc"]
        found = await asyncio.gather(*(records.put(*each, MINUTE) for each in calls))
        won = [call for call, stored in zip(calls, found, strict=True) if stored is None]
        assert len(won) == len(owners := dict(won)) == 200
        for (name, _), stored in zip(calls, found, strict=True):
            assert stored is None or stored.value == owners[name]

    on_both(claims)


def test_a_renewal_prolongs_and_restores_but_undoes_no_outcome(on_both):
    async def renewals(records):
        running, done = value("R", "a"), value("D", "a")
        for name in ("runs", "ends"):
            await records.put(name, running, MINUTE)
        writes = [(name, running, 2 * MINUTE) for name in ("runs", "ends", "lost")]
        await asyncio.gather(records.put("ends", done, MINUTE), *(records.put(*w) for w in writes))
        found = [await records.get(name) for name, *_ in writes]
        expected = [(running, True), (done, False), (running, True)]
        assert [(each.value, each.left_ms > MINUTE) for each in found] == expected

    on_both(renewals)


def test_a_record_that_has_expired_is_as_none(on_both):
    async def expiry(records):
        await records.put("k", value("D", "a"), 1)
        await asyncio.sleep(0.02)
        assert await records.get("k") is None
        assert await records.put("k", value("R", "b"), MINUTE) is None

    on_both(expiry)


def test_only_its_owner_changes_a_running_record_and_only_another_takes_a_free_one(on_both):
    async def taken(records):
        found = set()
        for old, new, owner in itertools.product("RFUD?", "RFUD", "ab"):
            name, first, second = old + new + owner, value(old, "a"), value(new, owner, b"\0\xff")
            assert await records.get(name) is None
            assert await records.put(name, first, MINUTE) is None
            refused = await records.put(name, second, 2 * MINUTE)
            stored = await records.get(name)
            if refused is None:
                assert (stored.value, MINUTE < stored.left_ms <= 2 * MINUTE) == (second, True)
                found.add(name)
            else:
                assert (refused.value, stored.value) == (first, first)
                assert 0 < stored.left_ms <= refused.left_ms <= MINUTE
        assert found == {f"R{new}a" for new in "RFUD"} | {f"F{new}b" for new in "RFUD"}

    on_both(taken)


def test_a_full_store_refuses_new_keys_but_lets_a_running_request_finish(any_server):
    def limit(size):
        for node in getattr(any_server, "nodes", [any_server]):
            node.client.config_set("maxmemory", size)

    async def main():
        async with any_server.store() as store:
            records = RedisRecords(store)
            await records.put("running", value("R", "a"), MINUTE)
            limit(1)
            with pytest.raises(Refused, match="full"):
                await records.put("new", value("R", "b"), MINUTE)
            assert await records.put("running", value("D", "a"), MINUTE) is None
            assert (await records.put("running", value("R", "b"), MINUTE)).value == value("D", "a")

    try:
        asyncio.run(main())
    finally:
        limit(0)


def test_a_write_that_timed_out_is_not_taken_for_one_that_was_refused(server):
    async def main():
        async with server.store(timeout=0.3) as store:
            records = RedisRecords(store)
            server.hang()
            with pytest.raises(Unavailable) as raised:
                await records.put("k", value("R", "a"), MINUTE)
            server.resume()
            assert not isinstance(raised.value, Refused)

    asyncio.run(main())


def test_a_claim_finds_only_the_start_of_a_large_record(on_both):
    async def large(records):
        await records.put("k", done := value("D", "a", bytes(range(256)) * 1000), MINUTE)
        assert (await records.put("k", value("R", "b"), MINUTE)).value == done[:FIRST_BYTES]
        assert (await records.get("k")).value == done

    on_both(large)
