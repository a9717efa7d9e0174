"""Dedupe's records for tests in virtual time."""

import asyncio
import weakref
from types import SimpleNamespace
from unittest.mock import Mock, patch

from retry_proxy.features.dedupe import sqlite_records


class InMemory(sqlite_records.SqliteRecords):
    """The real SQL, with no disk and no thread. `logged` has the error of each line of the log."""

    def __init__(self, now):
        self.logged = logged = []
        weakref.finalize(self, (db := sqlite_records.connect(":memory:")).close)
        with patch.object(sqlite_records, "connect", lambda _: db):
            super().__init__(Mock(), now, lambda *_, file, error: logged.append(error))
        self.limit, self._thread = 2**30, SimpleNamespace(submit=self.submit)

    @staticmethod
    def submit(work, *arguments):
        """In place of the thread's."""
        done = asyncio.get_running_loop().create_future()
        done.set_result(work(*arguments))
        return done
