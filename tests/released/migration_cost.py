"""Time and memory for migrating format 1: `python -m tests.released.migration_cost TASKS…`

The journal is many copies of the one that was killed in mid-work, so most of its tasks are open.
"""

import asyncio
import contextlib
import re
import sqlite3
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from agent_reach_router.journal.journal import open_database
from agent_reach_router.journal.migrations import migrate

FIXTURE = Path(__file__).with_name("formats") / "killed" / "1.zip"
IDS = re.compile(rb'("(?:\w*task_id|call_id|hold_id|\w*scope)":")')
LARGE = re.compile("(?:摘要)+".encode())


def multiply(path, tasks):
    with contextlib.closing(sqlite3.connect(path)) as journal, journal:
        [(each,)] = journal.execute("SELECT count(*) FROM tasks")
        for table in ("tasks", "events", "task_labels", "calls"):
            found = journal.execute(f"SELECT * FROM {table}")
            columns = [column[0] for column in found.description]
            rows = [
                [LARGE.sub(b"x" * 500, it) if type(it) is bytes else it for it in row]
                for row in found
            ]
            copies = (
                [renamed(f"{number:06}-", *pair) for pair in zip(columns, row, strict=True)]
                for number in range(1, -(-tasks // each))
                for row in rows
            )
            marks = ",".join("?" * len(columns))
            journal.executemany(f"INSERT INTO {table} VALUES ({marks})", copies)
        # Whatever the size, routers own little more than `limits.max_queued_tasks`.
        journal.execute("UPDATE tasks SET owner = NULL WHERE rowid > 10000")
        return [
            journal.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
            for table in ("tasks", "calls")
        ]


def renamed(prefix, column, value):
    if type(value) is bytes:
        return IDS.sub(lambda it: it[1] + prefix.encode(), value)
    return prefix + value if value and column.endswith(("task_id", "call_id")) else value


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(folder):
    database, before, began = open_database("sqlite", folder, 5), peak_mib(), time.monotonic()
    asyncio.run(database.write(migrate(), []))
    wal_mib = (folder / "journal.sqlite-wal").stat().st_size / 2**20
    took = f"{time.monotonic() - began:.1f} s ({time.process_time():.1f} of CPU)"
    return f"{took}, {peak_mib() - before:.1f} MiB of memory, {wal_mib:.0f} MiB of log"


if __name__ == "__main__":
    for size in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(FIXTURE) as archive:
            path = Path(archive.extract("journal.sqlite", name))
            tasks, calls = multiply(path, size)
            print(f"{tasks} tasks, {calls} calls, {path.stat().st_size / 2**20:.0f} MiB:", end=" ")
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                print(fresh.submit(measure, path.parent).result(), flush=True)
