"""What each hop of a task was given. No record says so outright; its handoffs do."""

from collections.abc import Sequence
from typing import Any

from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.tasks import Event, TaskRecord
from agent_reach_cli.session import Session


async def events(session: Session, task_id: str) -> list[Event]:
    return await session.items(Event, "tasks", task_id, "events")


async def payloads(session: Session, task: TaskRecord, timeline: Sequence[Event]) -> dict[int, Any]:
    """By hop. A retry's earlier handoffs are on the timeline of the task that it retries, and are
    left out if that task is gone.
    """
    found = {1: task.request.payload} | _handed_on(task, timeline)
    last_hop = max((each.hop for each in task.attempts), default=1)
    while task.retry_of and not found.keys() >= set(range(1, last_hop + 1)):
        try:
            task = await session.get(TaskRecord, "tasks", task.retry_of)
            found = _handed_on(task, await events(session, task.task_id)) | found
        except NotFound:
            break
    return found


def _handed_on(task: TaskRecord, timeline: Sequence[Event]) -> dict[int, Any]:
    outputs = {each.hop: each.output for each in task.attempts if each.status == "handoff"}
    return {
        event.hop + 1: event.data["next"].get("payload", outputs[event.hop])
        for event in timeline
        if event.type == "handoff" and event.hop in outputs
    }
