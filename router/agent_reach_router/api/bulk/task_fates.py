"""Dead letters that their tasks no longer want. Only a person, looking at one, may send those."""

from collections.abc import Mapping, Sequence

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_router.flows.items import is_undo
from agent_reach_router.journal import task_reads
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.script import MAX_BATCH, Row, Script

Tasks = Mapping[str | None, TaskRecord]


async def unwanted(journal: Journal, calls: Sequence[CallRecord]) -> dict[str, str]:
    """The reason for each such call, by its id."""
    tasks: dict[str | None, TaskRecord] = {}
    unread = [*{each.task_id for each in calls if each.task_id}]
    seen = {None, *unread}
    while unread:
        rows = await journal.read(_outlines(unread[:MAX_BATCH]))
        del unread[:MAX_BATCH]
        for task in (codec.from_json(stored, TaskRecord) for stored, _ in rows):
            tasks[task.task_id] = task
            unread += filter(None, {task.parent_task_id, task.retried_as} - seen)
            seen |= {task.parent_task_id, task.retried_as}
    return {each.call_id: why for each in calls if (why := _why_unwanted(each, tasks))}


def _outlines(task_ids: list[str]) -> Script[list[Row]]:
    kept = yield from task_reads.sizes(task_ids)
    return (yield from task_reads.records([*kept], whole=False)) if kept else []


def _why_unwanted(call: CallRecord, tasks: Tasks) -> str | None:
    """By its task and each above that. A task that has been retried has its last retry's fate."""
    name, task = call.request_id or "", tasks.get(call.task_id)
    while task and not (task.steps and is_undo(name)):  # a cancelled flow still wants its undoing
        last = task
        while last.retried_as in tasks:
            last = tasks[last.retried_as]
        is_since = last.finished_at is not None and last.finished_at >= call.created_at
        if last.state in ("cancelled", "denied") or (last.state == "succeeded" and is_since):
            return f"task_{last.state}"
        name, task = task.task_id, tasks.get(task.parent_task_id)
    return None
