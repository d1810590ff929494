"""The copies that SQLite leaves of rows that it has moved."""

import contextlib
import random
import sqlite3
import subprocess
import sys
import time

import pytest

from agent_reach_router.journal import wipe
from tests.router.erasure.stage import PHRASE, files_with

# In stretches of a few pages, so that the test's writes come between them.
WIPE = f"""import pathlib, runpy, sys
wipe = runpy.run_path({wipe.__file__!r})["wipe"]
wipe.__globals__["_STRETCH_BYTES"] = 16 * 4096
wipe(pathlib.Path(sys.argv[1]))"""


@pytest.mark.parametrize("seed", range(3))
def test_a_wipe_removes_what_secure_delete_has_left_and_harms_no_write_beside_it(tmp_path, seed):
    path, rng, rows = tmp_path / "journal.sqlite", random.Random(seed), {}

    def put(key, word):
        rows[key] = word * rng.randint(1, 60)
        journal.execute("REPLACE INTO t VALUES (?, ?)", (key, rows[key]))

    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as journal:
        for pragma in ("journal_mode = WAL", "secure_delete = ON", "synchronous = OFF"):
            journal.execute(f"PRAGMA {pragma}")
        journal.execute("CREATE TABLE t (key INTEGER PRIMARY KEY, text TEXT)")
        for key in rng.choices(range(2000), k=6000):
            put(key, PHRASE if key % 2 else "harmless")
        for key in range(1, 2000, 2):
            journal.execute("DELETE FROM t WHERE key = ?", (key,))
            rows.pop(key, None)
        journal.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        assert files_with(PHRASE, tmp_path) == [path.name]

        with subprocess.Popen([sys.executable, "-c", WIPE, path]) as wiping:
            while wiping.poll() is None:
                key = rng.choice([*rows])
                rows[key] = rows[key].swapcase()
                journal.execute("UPDATE t SET text = ? WHERE key = ?", (rows[key], key))
                put(2000 + len(rows), "new")
                time.sleep(0.001)
        journal.execute("UPDATE t SET text = upper(text)")  # which writes what it has cached

        assert (wiping.returncode, files_with(PHRASE, tmp_path)) == (0, [])
        assert journal.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert dict(journal.execute("SELECT * FROM t")) == {k: v.upper() for k, v in rows.items()}
