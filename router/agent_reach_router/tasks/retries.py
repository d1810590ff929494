"""Running a task again, as a new one that keeps what has succeeded."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from agent_reach.protocol.errors import AccessDenied, Conflict
from agent_reach.protocol.tasks import FINAL
from agent_reach_hosting.settings import Identity, allows
from agent_reach_router.journal import erased, task_writes
from agent_reach_router.journal.records import TASKS, Precondition
from agent_reach_router.journal.script import Script
from agent_reach_router.journal.values import Values
from agent_reach_router.tasks.stored_task import StoredTask


def check_may_retry(old: StoredTask, by: Identity) -> None:
    """A sub-task runs on its parent's permissions and approvals, so only with its parent."""
    record = old.record
    if record.erased:
        raise Conflict("erased", "cannot retry a task that has been erased")
    if record.state not in FINAL or record.state == "succeeded":
        raise Conflict("wrong_state", f"cannot retry a task that is {record.state}")
    if record.parent_task_id:
        detail = f"a sub-task is retried with its tree; retry the task {record.root_task_id}"
        raise Conflict("is_subtask", detail)
    finished = (each.skill_id for each in record.attempts if each.status == "handoff")
    first_skill = next(finished, None)
    if first_skill and "operator" not in by.roles and not allows(by.may_use, first_skill):
        raise AccessDenied("not_permitted", f"{by.id} may not use {first_skill} (see may_use)")


def goes_on_from(chain: Sequence[StoredTask], *, again: bool) -> StoredTask:
    """Of a task and its retries so far, the last that failed: it has got furthest."""
    last = chain[-1].record
    if not again and (last.state not in FINAL or last.state == "succeeded"):
        detail = f"it has been retried as {last.task_id}, which is {last.state}"
        raise Conflict("already_retried", f"{detail}; to retry it all the same, pass again")
    return next(each for each in reversed(chain) if each.record.error)


def is_worth_another_try(old: StoredTask, parent: StoredTask) -> bool:
    """Whether a hop that asks again for this sub-task, which has ended, gets a new one."""
    record = old.record
    if record.state == "succeeded":
        return False
    if record.root_task_id != parent.record.root_task_id:  # a person has retried the tree
        return True
    was_stopped = record.state == "denied" or (
        record.state == "cancelled" and record.parent_task_id == parent.record.task_id
    )
    return not was_stopped and not old.execution.needs_manual_retry


def carry_over(old: StoredTask, task: StoredTask, now: float) -> None:
    """Start the new task at the hop where the old one stopped, with all that it had gathered."""
    was, before, record, execution = old.record, old.execution, task.record, task.execution
    record.retry_of, execution.call_scope = was.task_id, old.call_scope
    record.attempts = [attempt for attempt in was.attempts if attempt.status == "handoff"]
    # A sub-task that has nothing to keep starts from its parent's new words, which may be better.
    if record.attempts or was.steps or not record.parent_task_id:
        record.request = replace(was.request, task_id=record.request.task_id)
        record.output, record.context = was.output, was.context | {"task_id": record.task_id}
        execution.hop, execution.next = before.hop, before.next
        execution.round_start = len(record.attempts)
    if not record.parent_task_id:
        execution.steps_since = before.steps_since
        task.precondition = Precondition(partial(erased.is_intact, old.id), old.subjects)
    if record.attempts:
        execution.acting_id = record.attempts[-1].agent_id
    if old.approval:  # which was for one run of this hop
        record.context = record.context | {"approval_required": True}
    task.add_event("retried", {"retry_of": was.task_id}, now)


def link(earlier: Sequence[StoredTask], retry_id: str) -> Script[bool]:
    """Point the earlier tasks at their retry, unless another retry has come first."""
    revisions = {each.record.task_id: each.revision for each in earlier}
    if not (yield from task_writes.are_unchanged(revisions)):
        return False
    for task in {each.id: each for each in earlier}.values():
        encoder, holder = Values(), TASKS.subject(task.tree_id)
        record = encoder.encode(replace(task.record, retried_as=retry_id))
        yield from task_writes.amend(task.id, record, encoder.take_unsaved(holder))
    return True
