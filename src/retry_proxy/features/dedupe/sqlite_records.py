"""Records in a file of this proxy's own, which outlive it.

Calls queue up while a thread commits the ones before them, so many share one write to disk. A
batch takes a fixed number of statements, since after each the thread must wait for the GIL.
"""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from retry_proxy.config.problems import ConfigError
from retry_proxy.config.settings import Settings
from retry_proxy.features.dedupe.records import FIRST_BYTES, Refused, Stored, Unavailable
from retry_proxy.http.identity import digest

FORMAT = 1  # the file's `user_version`
BATCH = 256  # calls; SQLite before 3.32 takes only 999 parameters
GATHER_TURNS = 8  # of the loop, for requests that have arrived to join a batch
TIMEOUT = 5.0  # for a commit
LOCK_WAIT = 2.0  # for a proxy that is just stopping

# A value starts with its stage and its owner: see records.py. Rows are in the order of claiming.
_SCHEMA = f"""
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8000000;
    PRAGMA temp_store = MEMORY; BEGIN;
    CREATE TABLE IF NOT EXISTS records (name TEXT NOT NULL UNIQUE, value BLOB, expires_ms INTEGER);
    CREATE INDEX IF NOT EXISTS by_expiry ON records (expires_ms);
    CREATE INDEX IF NOT EXISTS done ON records (substr(value, 1, 1))
        WHERE substr(value, 1, 1) = x'44';
    CREATE TEMP TABLE batch (name, value, lifetime_ms);
    PRAGMA user_version = {FORMAT}; COMMIT;
"""
# The rule is that of `Records.put`. In ASCII, 52 is R for running, and 46 is F for free. It
# sees the records as they were before the batch. Where it allows several writes to one name, the
# last stands. So an outcome beats F, F beats R, and of two claims the earlier wins.
_WRITE = """
    INSERT INTO records SELECT name, new.value, :now + lifetime_ms
    FROM batch new LEFT JOIN records old USING (name) WHERE new.value NOTNULL AND CASE
        WHEN old.name ISNULL THEN :has_room
        WHEN old.expires_ms <= :now THEN 1
        WHEN substr(old.value, 2, 32) = substr(new.value, 2, 32)
            THEN substr(old.value, 1, 1) = x'52'
        ELSE substr(old.value, 1, 1) = x'46' END
    ORDER BY instr(x'4652', substr(new.value, 1, 1)) DESC, new.rowid DESC
    ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires_ms = excluded.expires_ms
"""
_READ = f"""
    SELECT new.rowid - 1,
        CASE WHEN new.value ISNULL THEN old.value ELSE substr(old.value, 1, {FIRST_BYTES}) END,
        old.expires_ms - :now
    FROM batch new LEFT JOIN records old ON old.name = new.name AND old.expires_ms > :now
    WHERE old.value IS NOT new.value
"""
_EXPIRE = f"""DELETE FROM records WHERE rowid IN (
    SELECT rowid FROM records WHERE expires_ms <= :now LIMIT {BATCH})"""
_DROP_RESPONSES = """
    REPLACE INTO records SELECT name, CAST(
        'U' || substr(value, 2, instr(value, CAST(',"response":' AS BLOB)) - 2) || '}' AS BLOB
    ), expires_ms FROM records WHERE substr(value, 1, 1) = x'44' ORDER BY rowid LIMIT 32
"""
_SIZE = """SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""

_Call = tuple[str, bytes | None, int]  # a write, or without a value a read


def file_for(settings: Settings) -> Path:
    """Links are not resolved: Kubernetes points a ConfigMap's elsewhere at each change."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    name = digest(map(os.fsencode, (os.path.abspath(settings.config or ""), str(settings.listen))))
    return (settings.state_dir or Path(home, "retry-proxy")) / f"dedupe-{name.hex()[:16]}.sqlite"


class SqliteRecords:
    """Has its file locked until `close`. Clients read its errors, so only the log names it."""

    def __init__(self, file: Path, now: Callable[[], float], log: Callable[..., None]) -> None:
        """`now` is the Unix time. Blocks, and raises ConfigError."""
        self.limit = 0  # bytes: `limits.dedupe_disk`
        self._file, self._now, self._log = file, now, log
        self._error: str | None = None  # as last logged
        self._queue: list[tuple[_Call, asyncio.Future[Stored | None]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="dedupe")
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            file.touch(0o600)  # SQLite gives its log the same mode
            self._db = connect(file)
        except (OSError, sqlite3.Error) as error:
            message = f"dedupe cannot keep its records here: {_explain(error)}"
            raise ConfigError.at(str(file), message) from None

    def put(self, name: str, value: bytes | None, lifetime: int) -> asyncio.Future[Stored | None]:
        if self._committer is None or self._committer.done():
            self._committer = asyncio.create_task(self._commit_queue())
        self._queue.append(((name, value, lifetime), self._committer.get_loop().create_future()))
        return self._queue[-1][1]

    def get(self, name: str) -> asyncio.Future[Stored | None]:
        return self.put(name, None, 0)

    def close(self) -> None:
        self._thread.submit(self._db.close)

    async def _commit_queue(self) -> None:
        while self._queue:
            for _ in range(GATHER_TURNS if len(self._queue) < BATCH else 0):
                await asyncio.sleep(0)
            batch, self._queue = self._queue[:BATCH], self._queue[BATCH:]
            commit = self._thread.submit(self._commit, [call for call, _ in batch])
            try:
                found, has_room = await asyncio.wait_for(asyncio.wrap_future(commit), TIMEOUT)
                self._note(None if has_room else "keys alone fill limits.dedupe_disk")
            except (sqlite3.Error, TimeoutError) as error:
                self._note(str(error) or f"no commit within {TIMEOUT:.0f}s")
                batch, self._queue, found = batch + self._queue, [], None
            for index, (_, result) in enumerate(batch):
                if result.cancelled():
                    continue
                if found is None:
                    result.set_exception(Unavailable("the disk has failed, or was too slow"))
                elif (stored := found.get(index)) is not None and stored.value is None:
                    result.set_exception(Refused("limits.dedupe_disk is used up"))
                else:
                    result.set_result(stored)

    def _commit(self, calls: list[_Call]) -> tuple[dict[int, Stored], bool]:
        """Returns by position what each call found other than its own value, and whether new keys
        have room. When there is none, the oldest responses go, and their keys stay known."""
        db, now = self._db, {"now": round(self._now() * 1000)}
        with db:
            db.execute("BEGIN")
            db.execute(_EXPIRE, now)
            while not (has_room := db.execute(_SIZE).fetchone()[0] < self.limit):
                if not (db.execute(_EXPIRE, now).rowcount or db.execute(_DROP_RESPONSES).rowcount):
                    break
            rows = ",".join(["(?,?,?)"] * len(calls))
            db.execute(f"INSERT INTO batch VALUES {rows}", list(chain(*calls)))
            db.execute(_WRITE, now | {"has_room": has_room})
            found = {row[0]: Stored(*row[1:]) for row in db.execute(_READ, now)}
            db.execute("DELETE FROM batch")
        return found, has_room

    def _note(self, error: str | None) -> None:
        if error != self._error:
            self._error, level = error, "error" if error else "info"
            self._log(level, "dedupe_disk_changed", file=str(self._file), error=error)


def connect(file: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(
        file, timeout=LOCK_WAIT, isolation_level=None, check_same_thread=False, cached_statements=16
    )
    try:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if (found := db.execute("PRAGMA user_version").fetchone()[0]) not in (0, FORMAT):
            raise sqlite3.NotSupportedError(f"it has format {found}; run the release that wrote it")
        db.executescript(_SCHEMA)
    except sqlite3.Error:
        db.close()
        raise
    return db


def _explain(error: OSError | sqlite3.Error) -> str:
    if isinstance(error, sqlite3.NotSupportedError):
        return str(error)
    if "is locked" in str(error):
        return "another proxy has the file; stop it, or give each a --state-dir of its own"
    if type(error) is sqlite3.DatabaseError:
        return f"{error}; restore the file, or delete it and so forget its keys"
    cause = (error.strerror or "").lower() if isinstance(error, OSError) else error
    return f"{cause}; set --state-dir to a directory that is writable and has room"
