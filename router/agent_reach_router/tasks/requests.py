"""The rules for new tasks."""

import math
from itertools import islice

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.context import check_context
from agent_reach.protocol.errors import Conflict, InvalidRequest, invalid_field
from agent_reach.protocol.names import moment, new_id
from agent_reach.protocol.schedules import TASK_ID_PREFIX
from agent_reach.protocol.tasks import (
    MAX_LABELS,
    Task,
    TaskRecord,
)
from agent_reach_hosting.settings import Settings
from agent_reach_router.operations.side_effects import Level
from agent_reach_router.placement import policies
from agent_reach_router.tasks import context
from agent_reach_router.tasks.execution import ExecutionState
from agent_reach_router.tasks.stored_task import StoredTask


def check_task(task: Task, settings: Settings) -> None:
    if bool(task.tags or task.skill_id or task.intent) == bool(task.flow):
        if task.flow:
            raise invalid_field("/flow", "a flow's steps say who does them: give no tags beside it")
        raise invalid_field("/tags", "a task needs tags, a skill_id, an intent or a flow")
    if task.policy != "health":
        policies.check_name(task.policy, settings)
    if task.context:
        check_context(task.context)
        if len(codec.to_json(task.context)) > (limit := settings.limits.max_context_bytes):
            detail = f"is larger than limits.max_context_bytes ({limit})"
            raise invalid_field("/context", detail, "context_too_large")


def new_task(
    task: Task, identity_id: str, traceparent: str, settings: Settings, now: float
) -> StoredTask:
    check_task(task, settings)
    task_id = task.task_id or new_id()
    record = TaskRecord(
        task_id=task_id,
        state="queued",
        context=context.start(task_id, task.context),
        request=task,
        identity_id=identity_id,
        created_at=moment(now),
    )
    deadline = now + (task.timeout_sec or settings.router.task_timeout_sec)
    execution = ExecutionState(deadline, identity_id, traceparent, budget=task.budget)
    if task.session_id:
        whose = codec.digest([identity_id, task.on_behalf_of, task.session_id])
        execution.session, execution.gate = f"session/{whose}", "turn"
    if task.start_at and task.start_at.timestamp() > now:
        execution.gate = "start_at"
    return StoredTask(record, execution)


def check_id(task_id: str | None, pointer: str = "/task_id") -> None:
    """A firing's id ends with a time. Those of its sub-tasks only start as it does."""
    if task_id and task_id.startswith(TASK_ID_PREFIX) and task_id.endswith("Z"):
        raise invalid_field(pointer, f"ids such as {TASK_ID_PREFIX}…Z are for schedules")


def new_child(
    request: Task,
    parent: StoredTask,
    under: Level,
    scope: str | None,
    acting_id: str | None,
    left_sec: float,
    settings: Settings,
    now: float,
) -> StoredTask:
    """It belongs to the parent's caller, so whichever agent takes the parent's hop can join it.

    With a `scope` from `child_scope`, it repeats no call when it is run again under a new id.
    `left_sec` is infinite unless the parent's deadline is firm.
    """
    above, given, zone = parent.execution, parent.record.request, parent.record.request.zone
    if above.depth >= (limit := settings.router.max_delegation_depth):
        detail = f"sub-tasks are nested deeper than router.max_delegation_depth ({limit})"
        raise InvalidRequest("delegation_too_deep", detail)
    if zone is not None and request.zone not in (None, zone):
        raise invalid_field("/task/zone", f"a sub-task must stay in its parent's zone, {zone}")
    if request.budget:
        raise invalid_field("/task/budget", "a sub-task shares the budget of its tree")
    request = replace(
        request,
        zone=zone or request.zone,
        priority=request.priority or given.priority,
        labels=dict(islice((given.labels | request.labels | given.labels).items(), MAX_LABELS)),
        on_behalf_of=given.on_behalf_of,
        session_id=given.session_id,
    )
    if constraints := given.context.get("constraints"):
        check_context(request.context)
        merged = request.context.get("constraints", {}) | constraints
        request.context = request.context | {"constraints": merged}
    traceparent = parent.traceparent if parent.record.steps else parent.attempt_traceparent
    task = new_task(request, parent.record.identity_id, traceparent, settings, now)
    record, execution = task.record, task.execution
    record.parent_task_id, record.root_task_id = parent.record.task_id, parent.record.root_task_id
    execution.acting_id, execution.depth, execution.mask = acting_id, above.depth + 1, above.mask
    execution.call_scope, execution.tree = scope, parent.tree
    execution.session, execution.steps_since = above.session, above.steps_since
    execution.budget, execution.is_undoing = above.budget, above.is_undoing
    execution.above = tuple(parent.lineage[1:-1])
    execution.gate = None if execution.gate == "turn" else execution.gate  # only roots are turns
    execution.levels = (*parent.levels, replace(under, branch=task.call_scope))
    if left_sec < math.inf:
        execution.deadline = now + min(request.timeout_sec or left_sec, left_sec)
        execution.inherits_deadline = True
    elif not request.timeout_sec and not request.flow:  # until its first attempt
        task.stop_clock(record.created_at.timestamp())
    return task


def check_repeat(known: TaskRecord, repeat: TaskRecord) -> None:
    """A task_id that is sent again joins its task, if it is the same request.

    An erased task has no request left to compare, and its record says so.
    """
    if (known.identity_id, known.parent_task_id) != (repeat.identity_id, repeat.parent_task_id):
        raise Conflict("task_id_taken", "this task_id belongs to someone else's task")
    is_same = (content_of(known), known.retry_of) == (content_of(repeat), repeat.retry_of)
    if not is_same and not known.erased:
        detail = "was used before, for a task with other content"
        raise invalid_field("/task_id", detail, "task_id_reused")


def content_of(record: TaskRecord) -> str:
    return codec.digest(replace(record.request, task_id=None))
