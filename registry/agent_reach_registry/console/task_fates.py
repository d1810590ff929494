"""What has become of the tasks that made some dead letters, for whoever decides on those."""

from collections.abc import Sequence
from typing import NamedTuple

from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.names import Page
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_registry.console.page_request import PageRequest

_MAX_READS = 20


class Fate(NamedTuple):
    role: str
    task: TaskRecord

    @property
    def warns(self) -> bool:
        """Sending the call now may do what nobody wants any more."""
        return self.task.state in ("cancelled", "denied", "succeeded") and not self.task.retried_as


async def fates_of(page_request: PageRequest, calls: Sequence[CallRecord]) -> dict[str, list[Fate]]:
    """By the call's id: its task, that task's root, and the root's latest retry."""
    tasks: dict[str | None, TaskRecord] = {}
    wanted = {each for call in calls for each in (call.task_id, call.root_task_id) if each}
    for _ in range(_MAX_READS):
        if not wanted:
            break
        page = await page_request.get(Page[TaskRecord], "tasks", id=sorted(wanted))
        tasks |= {each.task_id: each for each in page.items}
        retries = {each.retried_as for each in page.items if each.retried_as}
        wanted = {each for each in retries | (wanted if page.next else set()) if each not in tasks}

    def of(call: CallRecord) -> list[Fate]:
        own, root = tasks.get(call.task_id), tasks.get(call.root_task_id)
        last = root or own
        while last and last.retried_as in tasks:
            last = tasks[last.retried_as]
        roles = ("Its task", own), ("Its root task", root), ("The latest retry", last)
        found: dict[str, Fate] = {}
        for role, task in roles:
            if task:
                found.setdefault(task.task_id, Fate(role, task))
        return [*found.values()]

    return {each.call_id: of(each) for each in calls}
