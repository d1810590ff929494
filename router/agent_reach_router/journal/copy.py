"""Moving an SQLite journal into PostgreSQL, whole or not at all."""

import contextlib
import sqlite3
import time
from pathlib import Path

from agent_reach.protocol.errors import Conflict, NotFound
from agent_reach_router.journal import full_text
from agent_reach_router.journal.journal import SQLITE_FILE, Journal, open_database
from agent_reach_router.journal.migrations import TABLES
from agent_reach_router.journal.script import Script, Sql, SqlValues

_ROWS_AT_ONCE = 200
_PATIENCE_SEC = 600
# These are about routers that run, and none may.
_LEFT_BEHIND = {"migrations", "routers", "wakeups", "reservations", "file_stores"}
_LEFT_BEHIND |= {"connections", "connection_marks", "activity", "router_queues"}


async def copy(data_dir: Path, url: str) -> dict[str, int]:
    """Returns how many rows each table had. The SQLite file keeps them too."""
    path = data_dir / SQLITE_FILE
    if not path.exists():
        raise NotFound("no_journal", f"there is no journal at {path}")
    async with contextlib.AsyncExitStack() as stack:
        for where in ("sqlite", url):  # opening brings both to the present format
            journal = Journal(open_database(where, data_dir, _PATIENCE_SEC))
            stack.push_async_callback(journal.close)
            await journal.open()
        source = stack.enter_context(contextlib.closing(sqlite3.connect(path)))
        source.execute("BEGIN IMMEDIATE")  # no router can write from here on
        if source.execute("SELECT 1 FROM routers WHERE expires_at > ?", [time.time()]).fetchall():
            raise Conflict("journal_in_use", f"a router is using {path}; stop it first")
        return await journal.database.write(_fill(source), ["migrations"])


def _fill(source: sqlite3.Connection) -> Script[dict[str, int]]:
    names = source.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    ours = {*TABLES} - _LEFT_BEHIND  # SQLite has tables of its own, as for its full-text index
    counts = {name: 0 for (name,) in names if name in ours}
    for table in counts:
        if (yield Sql(f"SELECT 1 FROM {table} LIMIT 1")):
            raise Conflict("journal_not_empty", f"the PostgreSQL journal has {table} already")
    for table in counts:
        is_split = table in full_text.TABLES
        select = full_text.all_rows_in_sqlite(table) if is_split else f"SELECT * FROM {table}"
        cursor = source.execute(select)
        while rows := cursor.fetchmany(_ROWS_AT_ONCE):
            yield SqlValues(f"INSERT INTO {table} {{values}}", rows)
            counts[table] += len(rows)
    return counts
