"""The first release left what it deleted in the journal's free pages."""

import asyncio
import contextlib
import sqlite3

import pytest

from agent_reach_router.journal.journal import SQLITE_FILE, Journal, open_database
from agent_reach_router.journal.migrations import MIGRATIONS, migrate
from tests.router.erasure.stage import LARGE, PHRASE, files_with


@pytest.mark.parametrize("was_cut_off", [False, True])
async def test_the_upgrade_vacuums_once(tmp_path, was_cut_off):
    def sql(text):
        with contextlib.closing(sqlite3.connect(tmp_path / SQLITE_FILE)) as connection:
            connection.executescript(text)
            return connection.execute("PRAGMA freelist_count").fetchone()[0]

    async def start(routers):
        journals = [Journal(open_database("sqlite", tmp_path, 5)) for _ in range(routers)]
        await asyncio.gather(*(each.open() for each in journals))
        await asyncio.gather(*(each.close() for each in journals))

    litter = f"""PRAGMA secure_delete = OFF; CREATE TABLE old (text);
                 INSERT INTO old VALUES ('{LARGE * 200}'); DROP TABLE old"""
    sql(f"""PRAGMA journal_mode = WAL; {MIGRATIONS[0]}; CREATE TABLE migrations (version BIGINT);
            INSERT INTO migrations VALUES (1); {litter}""")
    if was_cut_off:
        database = open_database("sqlite", tmp_path, 5)
        await database.write(migrate(), [])
        await database.close()
    assert files_with(PHRASE, tmp_path)

    await start(routers=3)
    assert files_with(PHRASE, tmp_path) == []

    free_pages = sql(litter)
    await start(routers=1)
    assert sql("") == free_pages > 0
