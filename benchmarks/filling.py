"""A journal with a long past, made in a minute or two.

Real tasks run once. Their rows are then copied with other ids and earlier times, so the copies have
whatever form the router writes today.
"""

import asyncio
import contextlib
import random
import re
import sqlite3
import time
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from agent_reach import Task
from agent_reach_router.journal import reindex
from agent_reach_router.journal.journal import SQLITE_FILE, open_database
from agent_reach_router.journal.records import CALLS, TASKS
from benchmarks.office import Office

_PAST_SEC = 20 * 86400  # within the default retention
_TABLES = ("tasks", "task_labels", "events", "calls")
_SECOND = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
_ROWS_AT_ONCE = 20_000


def fill(data_dir, tasks):
    """Write at least `tasks` finished tasks, with timelines and calls, to a new SQLite journal.

    No router may be using it. Of the tasks, one in seven is a chain of four hops with calls and a
    sub-task, and one in a hundred has failed.
    """
    with Office({"data_dir": str(data_dir)}) as office:
        shares = {
            office.complaint("Where is my parcel?").task_id: 82,
            office.report().task_id: 16,
            office.report("legal").task_id: 1,
            office.client.submit_task(Task(tags=["absent"])).task_id: 1,
        }
    with contextlib.closing(sqlite3.connect(Path(data_dir, SQLITE_FILE))) as journal:
        journal.execute("PRAGMA synchronous = OFF")
        stories = [_TaskRows(journal, task_id) for task_id in shares]
        chance, pending, made = random.Random(0), defaultdict(list), 0
        while made < tasks:
            [story] = chance.choices(stories, shares.values())
            for table, row in story.copy(made, 60 + _PAST_SEC * (tasks - made) // tasks):
                pending[table].append(row)
            made += len(story.rows["tasks"])
            if len(pending["events"]) >= _ROWS_AT_ONCE or made >= tasks:
                with journal:
                    for table, rows in pending.items():
                        marks = ", ".join("?" * len(rows[0]))
                        journal.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)
                pending.clear()
        for table in (TASKS, CALLS):
            journal.executescript(
                f"DELETE FROM {table.noun}_terms; DELETE FROM {table.noun}_terms_index"
            )
    asyncio.run(_index(Path(data_dir)))


async def _index(data_dir):
    database = open_database("sqlite", data_dir, 0)
    for table in (TASKS, CALLS):
        await database.write(reindex.fill(table), [])
    await database.close()


class _TaskRows:
    """The rows of a task, of its sub-tasks, whose ids begin with its own, and of their calls."""

    def __init__(self, journal, task_id):
        self.rows = {
            table: journal.execute(
                f"SELECT * FROM {table} WHERE task_id LIKE ?", [f"{task_id}%"]
            ).fetchall()
            for table in _TABLES
        }
        self._ids = [task_id, *(row[0] for row in self.rows["calls"])]
        stamps = set(_SECOND.findall(repr(self.rows).encode()))
        self._seconds = {
            each.decode(): datetime.fromisoformat(each.decode()).replace(tzinfo=UTC).timestamp()
            for each in stamps
        }

    def copy(self, number, earlier_sec):
        """Ids grow with `number`, as real ones do with time."""
        texts = [(each, f"{number:014x}{each[14:]}") for each in self._ids]
        texts += [
            (stamp, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at - earlier_sec)))
            for stamp, at in self._seconds.items()
        ]
        changes = {str: texts, bytes: [(old.encode(), new.encode()) for old, new in texts]}

        def changed(value):
            if type(value) is float:  # only times are
                return value - earlier_sec
            for old, new in changes.get(type(value), ()):
                value = value.replace(old, new)
            return value

        return ((table, [*map(changed, row)]) for table, rows in self.rows.items() for row in rows)
