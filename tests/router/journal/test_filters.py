import contextlib
import itertools
import sqlite3

import pytest

from agent_reach_router.journal import pages, sqlite, task_reads
from agent_reach_router.journal.journal import SQLITE_FILE
from benchmarks.filling import fill

TASKS = 4000


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    fill(data_dir := tmp_path_factory.mktemp("filled"), TASKS)
    with contextlib.closing(sqlite3.connect(data_dir / SQLITE_FILE)) as connection:
        yield connection


@pytest.fixture(autouse=True)
def _short_probes(monkeypatch):
    monkeypatch.setattr(pages, "_PROBE_ROWS", 20)


def page(connection, where, limit):
    script, rows = task_reads.page(where, limit), None
    try:
        while True:
            rows = connection.execute(*sqlite._with_lists_spread(script.send(rows))).fetchall()
    except StopIteration as end:
        return end.value


def test_filters_together_find_what_a_full_scan_finds(filled):
    every = filled.execute("SELECT task_id, state FROM tasks ORDER BY created_at DESC").fetchall()
    labelled = set(filled.execute("SELECT task_id, label FROM task_labels"))
    for state, *labels in itertools.product(
        (None, "succeeded", "failed"),
        ("agent:mailer", "tag:absent"),
        ("agent:writer", "tag:absent"),
    ):
        where = task_reads.TaskFilter(states=[state] if state else [], labels=labels)
        found, last = page(filled, where, 30)
        found += (
            page(filled, where._replace(window=pages.Window(beyond=last)), 30)[0] if last else []
        )
        fitting = (each for each, its_state in every if state in (None, its_state))
        assert found == [e for e in fitting if all((e, x) in labelled for x in labels)][:60]


@pytest.mark.parametrize(
    "where",
    [
        task_reads.TaskFilter(states=["failed"], labels=["agent:help-desk"]),
        task_reads.TaskFilter(labels=["agent:help-desk", "tag:absent"]),
        task_reads.TaskFilter(identity_id="anonymous", states=["denied"]),
    ],
)
def test_a_common_filter_beside_a_rare_one_is_not_walked(filled, where):
    steps = []
    filled.set_progress_handler(lambda: steps.append(None), 1)
    assert page(filled, where, 50) == ([], None)
    filled.set_progress_handler(None, 1)
    assert len(steps) < TASKS
