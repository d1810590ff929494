"""The SQLite driver: one thread that writes and flushes, and a few that read."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from agent_reach.protocol.errors import Unavailable
from agent_reach_router.journal.script import Row, Script, SqlValues, marks

T = TypeVar("T")

_BUSY_TIMEOUT_SEC = 5
_MAX_CHUNK = 64


class Sqlite:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = ThreadPoolExecutor(1, "journal-write")
        self._readers = ThreadPoolExecutor(2, "journal-read")
        self._local = threading.local()
        self._connections: list[sqlite3.Connection] = []

    async def run(self, script: Script[T], *, write: bool) -> T:
        threads, begin = (self._writer, "BEGIN IMMEDIATE") if write else (self._readers, "BEGIN")
        try:
            return await asyncio.get_running_loop().run_in_executor(
                threads, self._transact, script, begin
            )
        except (sqlite3.DatabaseError, OSError) as error:
            detail = f"the journal {self._path.name} in the data_dir cannot be used: {error}"
            raise Unavailable("journal_unavailable", detail) from error

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    def _transact(self, script: Script[T], begin: str) -> T:
        connection = self._connection()
        with connection:
            connection.execute(begin)
            rows: Any = None
            try:
                while True:
                    statement = script.send(rows)
                    if isinstance(statement, SqlValues):
                        rows = _in_chunks(connection, statement)
                    else:
                        rows = connection.execute(*statement).fetchall()
            except StopIteration as end:
                result: T = end.value
                return result

    def _connection(self) -> sqlite3.Connection:
        connection: sqlite3.Connection | None = getattr(self._local, "connection", None)
        if connection is None:
            connection = self._local.connection = self._connect()
            self._connections.append(connection)
        return connection

    def _connect(self) -> sqlite3.Connection:
        with contextlib.suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode
        connection = sqlite3.connect(
            self._path,
            timeout=_BUSY_TIMEOUT_SEC,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        connection.create_function("unix_now", 0, time.time)
        try:
            _switch_to_wal(connection)
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA temp_store = MEMORY")
            connection.execute("PRAGMA wal_autocheckpoint = 4000")
            connection.execute("PRAGMA journal_size_limit = 67108864")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()
        for connection in self._connections:
            connection.close()


def _in_chunks(connection: sqlite3.Connection, statement: SqlValues) -> list[Row]:
    """`executemany` would take the GIL back after every row, and wait for the event loop each time.

    Chunks are powers of two, so that few statements need preparing.
    """
    text, rows = statement
    while rows:
        count = min(1 << (len(rows).bit_length() - 1), _MAX_CHUNK)
        connection.execute(_expand(text, count, len(rows[0])), [*chain(*rows[:count])])
        rows = rows[count:]
    return []


@lru_cache(maxsize=256)
def _expand(text: str, rows: int, columns: int) -> str:
    return text.format(values="VALUES " + ",".join([f"({marks(range(columns))})"] * rows))


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    """When routers start together on a new file, this fails at once, whatever the busy timeout."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_SEC
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
