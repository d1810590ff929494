"""Who did what to a task and all below it, read off their timelines.

Those events are never dropped, and go only with their task. A list in the record would have to be
bounded, and its notes kept from every caller, agent and webhook that is given a record.
"""

from typing import Any

from msgspec import UNSET

from agent_reach.protocol import codec
from agent_reach.protocol.names import moment
from agent_reach_hosting.protocol.interventions import Action, TaskIntervention
from agent_reach_router.journal import values
from agent_reach_router.journal.pages import within_page
from agent_reach_router.journal.records import TASKS
from agent_reach_router.journal.script import Script, Sql
from agent_reach_router.redaction import Mask
from agent_reach_router.tasks import masking
from agent_reach_router.tasks.stored_task import StoredTask

# The place of one in a listing: its time, its task and its `seq`.
Place = tuple[float, str, int]

# An event may name a more exact `action`.
_ACTIONS: dict[str, Action] = {
    "approved": "approve",
    "denied": "deny",
    "answered": "answer",
    "resolved": "resolve",
    "call_decided": "resolve",
    "pause_requested": "pause",
    "resumed": "resume",
    "cancel_requested": "cancel",
    "retry_requested": "retry",
    "run_requested": "run_schedule",
}
_EVENTS = """
    WITH RECURSIVE tree (task_id) AS (
        SELECT task_id FROM tasks WHERE task_id = ? UNION ALL
        SELECT tasks.task_id FROM tree CROSS JOIN tasks WHERE parent_task_id = tree.task_id),
    told AS (
        SELECT events.* FROM tree CROSS JOIN events
        WHERE events.task_id = tree.task_id AND type IN ?
        UNION ALL
        SELECT events.* FROM tasks CROSS JOIN events
        WHERE tree_id = ? AND parent_task_id IS NULL AND created_at > ?
        AND events.task_id = tasks.task_id AND type = 'retry_requested')
    SELECT length(data), at, told.task_id, seq, type, data, coalesce(tree_id, told.task_id), mask
    FROM told CROSS JOIN tasks
    WHERE tasks.task_id = told.task_id AND (at, told.task_id, seq) > (?, ?, ?)
    ORDER BY at, told.task_id, seq LIMIT ?"""


def page(
    task: StoredTask, after: Place | None, limit: int
) -> Script[tuple[list[TaskIntervention], Place | None]]:
    """The oldest first, and where the next page starts."""
    record, start = task.record, after or (0.0, "", 0)
    retries = None if record.parent_task_id else task.tree_id, record.created_at.timestamp()
    rows = yield Sql(_EVENTS, [task.id, [*_ACTIONS], *retries, *start, limit + 1])
    found, shown = [], within_page(rows, limit)
    for _, at, task_id, _, kind, stored, tree_id, mask in shown:
        whole = yield from values.read_one(TASKS.subject(tree_id), stored)
        data = codec.from_json(whole, dict[str, Any])
        if kind == "retry_requested" and task_id != task.id:
            found.append(
                TaskIntervention(moment(at), data["by"], "retry", task.id, retried_as=task_id)
            )
        elif "call_id" not in data or kind == "call_decided":  # which tells the same
            found.append(_told_by(kind, data, at, task_id, masking.decode(mask) or Mask()))
    last = shown[-1] if len(rows) > len(shown) else None
    return found, (last[1], last[2], last[3]) if last else None


def _told_by(
    kind: str, data: dict[str, Any], at: float, task_id: str, mask: Mask
) -> TaskIntervention:
    return TaskIntervention(
        moment(at),
        data["by"],
        data.get("action", _ACTIONS[kind]),
        task_id,
        data.get("call_id"),
        data.get("subject"),
        answer=mask.apply(data["answer"]) if "answer" in data else UNSET,
        note=mask.apply(data.get("note", "")),
    )
