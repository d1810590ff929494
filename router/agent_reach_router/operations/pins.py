"""The version of each agent that a tree or a session keeps.

A pin is an operation of the root task that last used it, so it is removed with that task. Its `key`
is the agent and its `content` the version. A session's has a `ref` that sorts by time.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, get_args

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import FINAL, State
from agent_reach_hosting.protocol.versions import UNVERSIONED
from agent_reach_router.journal.agent_tasks import has_label
from agent_reach_router.journal.script import Row, Script, Sql
from agent_reach_router.operations import table
from agent_reach_router.operations.operation import Operation

_MAX_COUNTED = 100_000
_OPEN_STATES = [each for each in get_args(State) if each not in FINAL]
# From the open tasks, which are few beside the finished ones. A session's pin has a twin for the
# turn's tree, so it is left out here.
_PINNED = """SELECT tasks.task_id, tasks.state, created_at, content FROM tasks CROSS JOIN operations
    WHERE tasks.state IN ? AND tasks.state <> 'succeeded' AND operations.task_id = tasks.task_id
    AND operations.state = 'completed' AND kind = 'version' AND key = ? AND ref <= ''"""
# Work from before the agent had versions has no pin, and keeps its version by its attempts.
_TREE_ID = "coalesce(tasks.tree_id, tasks.task_id)"
_UNPINNED = f"""SELECT task_id, state, created_at, '{UNVERSIONED}' FROM tasks
    WHERE state IN ? AND state <> 'succeeded' AND parent_task_id IS NULL
    AND NOT EXISTS (SELECT 1 FROM operations WHERE key = ?
        AND scope > 'versions ' || {_TREE_ID} || ' ' AND scope < 'versions ' || {_TREE_ID} || '!')
    AND ({has_label("tasks")} OR EXISTS (SELECT 1 FROM tasks AS below
        WHERE below.tree_id = {_TREE_ID} AND below.finished_at IS NULL AND {has_label("below")}))"""
_OPEN_TREES = f"({_PINNED} UNION {_UNPINNED}) AS open_trees"


class Pin(NamedTuple):
    version: str
    root_task_id: str
    made_by: int  # tells the task that chose the version from those that followed it


# By scope and agent_id.
Pinned = dict[tuple[str, str], Pin]


def read(scopes: Collection[str]) -> Script[Pinned]:
    rows = yield Sql(
        "SELECT scope, key, content, task_id, attempt FROM operations WHERE scope IN ?",
        [list(scopes)],
    )
    return {(row[0], row[1]): Pin(*row[2:]) for row in rows}


def put_if(
    scope: str, agent_id: str, expected: Collection[str | None], pins: Sequence[Operation]
) -> Script[bool]:
    """Refused if another task has pinned an unexpected version first."""
    known = yield from table.find(scope, agent_id)
    if (known.content if known else None) not in expected:
        return False
    yield from table.put([*map(table.row_of, pins)])
    return True


def session_ref(agent_id: str, version: str, at: float) -> str:
    return f"pin {codec.digest([agent_id, version])} {at:017.6f}"


def count_open(agent_id: str, label: str) -> Script[dict[str, int]]:
    """The open trees, by version. `label` is that of the agent's tasks."""
    rows = yield Sql(
        f"SELECT content, count(*) FROM {_OPEN_TREES} GROUP BY content",
        _of_agent(agent_id, label),
    )
    return {row[0]: row[1] for row in rows}


def oldest_open(agent_id: str, label: str, version: str, limit: int) -> Script[list[Row]]:
    """The id, the state and the time of creation of each."""
    rows = yield Sql(
        f"""SELECT task_id, state, created_at FROM {_OPEN_TREES}
            WHERE content = ? ORDER BY created_at, task_id LIMIT ?""",
        (*_of_agent(agent_id, label), version, limit),
    )
    return rows


def _of_agent(agent_id: str, label: str) -> Row:
    return _OPEN_STATES, agent_id, _OPEN_STATES, agent_id, label, label


def sessions_since(
    agent_id: str, version: str, since: float, limit: int
) -> Script[tuple[int, list[str]]]:
    """How many there are, up to a bound, and the last turns of the latest."""
    within = session_ref(agent_id, version, since), session_ref(agent_id, version, 9e9)
    recent = "operations WHERE ref > ? AND ref < ?"
    [(count,)] = yield Sql(
        f"SELECT count(*) FROM (SELECT 1 FROM {recent} LIMIT {_MAX_COUNTED}) AS counted", within
    )
    rows = yield Sql(f"SELECT task_id FROM {recent} ORDER BY ref DESC LIMIT ?", (*within, limit))
    return count, [row[0] for row in rows]
