"""The rules for what people ask of tasks: new ones, and decisions on those that exist."""

import math

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict, InvalidRequest, invalid_field
from agent_reach.protocol.hops import Next
from agent_reach.protocol.names import moment, new_id
from agent_reach.protocol.schedules import TASK_ID_PREFIX
from agent_reach.protocol.tasks import (
    FINAL,
    Denial,
    Error,
    Hold,
    Resolution,
    Task,
    TaskRecord,
    Verdict,
)
from agent_reach_hosting.protocol.context import check_context
from agent_reach_hosting.settings import Settings
from agent_reach_router.journal.side_effects import Level
from agent_reach_router.placement import policies
from agent_reach_router.tasks import context, hops
from agent_reach_router.tasks.stored_task import Approval, Entry, Progress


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
) -> Entry:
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
    return Entry(record, Progress(deadline, identity_id, traceparent))


def check_id(task_id: str | None, pointer: str = "/task_id") -> None:
    """A firing's id ends with a time. Those of its sub-tasks only start as it does."""
    if task_id and task_id.startswith(TASK_ID_PREFIX) and task_id.endswith("Z"):
        raise invalid_field(pointer, f"ids such as {TASK_ID_PREFIX}…Z are for schedules")


def new_child(
    task: Task,
    parent: Entry,
    under: Level,
    scope: str | None,
    acting_id: str | None,
    left_sec: float,
    settings: Settings,
    now: float,
) -> Entry:
    """It belongs to the parent's caller, so whichever agent takes the parent's hop can join it.

    With a `scope` from `child_scope`, it repeats no call when it is run again under a new id.
    `left_sec` is infinite unless the parent's deadline is firm.
    """
    above, zone = parent.progress, parent.record.request.zone
    if above.depth >= (limit := settings.router.max_delegation_depth):
        detail = f"sub-tasks are nested deeper than router.max_delegation_depth ({limit})"
        raise InvalidRequest("delegation_too_deep", detail)
    if zone is not None and task.zone not in (None, zone):
        raise invalid_field("/task/zone", f"a sub-task must stay in its parent's zone, {zone}")
    task = replace(
        task, zone=zone or task.zone, priority=task.priority or parent.record.request.priority
    )
    traceparent = parent.traceparent if above.flow else parent.attempt_traceparent
    entry = new_task(task, parent.record.identity_id, traceparent, settings, now)
    record, progress = entry.record, entry.progress
    record.parent_task_id, record.root_task_id = parent.record.task_id, parent.record.root_task_id
    progress.acting_id, progress.depth, progress.mask = acting_id, above.depth + 1, above.mask
    progress.call_scope, progress.tree = scope, parent.tree
    progress.levels = (*above.levels, replace(under, branch=entry.call_scope))
    if left_sec < math.inf:
        progress.deadline = now + min(task.timeout_sec or left_sec, left_sec)
        progress.inherits_deadline = True
    elif not task.timeout_sec and not task.flow:  # until its first attempt
        entry.stop_clock(record.created_at.timestamp())
    return entry


def child_scope(parent: Entry, key: str) -> str:
    name = codec.digest([parent.call_scope, parent.progress.hop, key])
    return f"{parent.call_scope[:16]} {name}"


def check_repeat(known: TaskRecord, repeat: TaskRecord) -> None:
    """A task_id that is sent again joins its task, if it is the same request."""
    if (known.identity_id, known.parent_task_id) != (repeat.identity_id, repeat.parent_task_id):
        raise Conflict("task_id_taken", "this task_id belongs to someone else's task")
    if (content_of(known), known.retry_of) != (content_of(repeat), repeat.retry_of):
        detail = "was used before, for a task with other content"
        raise invalid_field("/task_id", detail, "task_id_reused")


def content_of(record: TaskRecord) -> str:
    return codec.digest(replace(record.request, task_id=None))


def cancel(why: str, entry: Entry, settings: Settings, now: float) -> None:
    if entry.record.state != "cancelled":
        entry.stop("cancel", Error("cancelled", why), now)


def pause(by: str, entry: Entry, settings: Settings, now: float) -> None:
    if entry.record.state in FINAL:
        raise Conflict("wrong_state", f"cannot pause a task that is {entry.record.state}")
    if not entry.progress.pause_requested:
        entry.progress.pause_requested = True
        entry.tell("pause_requested", {"by": by}, now)
        hops.pause_if_requested(entry, settings, now)


def resume(by: str, entry: Entry, settings: Settings, now: float) -> None:
    if entry.record.state in FINAL or not entry.progress.pause_requested:
        raise Conflict("wrong_state", f"cannot resume a task that is {entry.record.state}")
    entry.progress.pause_requested = False
    entry.tell("resumed", {"by": by}, now)
    if entry.record.state == "paused":
        entry.move("resume")
        entry.start_clock(now)


def approve(verdict: Verdict, by: str, entry: Entry, settings: Settings, now: float) -> None:
    hold = decide("approved", verdict, by, entry, now)
    entry.move("approve")
    entry.record.context = entry.record.context | {"approval_required": False}
    entry.progress.approval = Approval.of(hold.pending["skill_id"], hold.pending["payload"])
    _carry_on(entry, settings, now)


def deny(verdict: Denial, by: str, entry: Entry, settings: Settings, now: float) -> None:
    decide("denied", verdict, by, entry, now)
    if entry.record.state != "awaiting_approval":
        raise Conflict("wrong_state", f"cannot deny a task that is {entry.record.state}")
    entry.stop("deny", Error("denied", verdict.reason or f"denied by {by}"), now)


def check_resolution(answer: Resolution) -> None:
    if answer.applied is not None or answer.same_as or answer.result is not UNSET:
        raise invalid_field("", "this hold is not about a call; give one of output, tags and error")
    if (answer.output is not UNSET) + bool(answer.tags) + (answer.error is not None) != 1:
        raise invalid_field("", "give exactly one of output, tags and error")


def resolve(answer: Resolution, by: str, entry: Entry, settings: Settings, now: float) -> None:
    check_resolution(answer)
    decide("resolved", answer, by, entry, now)
    record, progress = entry.record, entry.progress
    if answer.tags:
        entry.move("route_again")
        intent = entry.wanted.intent
        progress.next = Next(answer.tags, intent=intent, payload=entry.payload)
        progress.round_start, progress.acting_id = len(record.attempts), by
        progress.suggestion = progress.approval = None
        progress.visits, record.reasons = [], []
        progress.has_fitted, progress.not_before = False, 0.0
        _carry_on(entry, settings, now)
    elif answer.error is not None:
        error, progress.is_final_word = answer.error, True
        entry.finish("fail", Error("resolved", error) if isinstance(error, str) else error, now)
    else:
        record.output = answer.output
        entry.finish("succeed", None, now)


def expire_hold(entry: Entry, settings: Settings, now: float) -> None:
    if (hold := entry.record.hold) and hold.expires_at.timestamp() <= now:
        detail = f"nobody acted within router.hold_timeout_sec ({hold.reason})"
        entry.progress.is_final_word = True
        entry.stop("time_out", Error("hold_expired", detail), now)
        if entry.record.hold:  # of a flow, which has yet to be wound up
            entry.release(now)


def decide(kind: str, verdict: Verdict, by: str, entry: Entry, now: float) -> Hold:
    hold = None if entry.is_held_by_call else entry.record.hold  # that one is the call's
    if hold is None or hold.hold_id != verdict.hold_id or hold.expires_at.timestamp() <= now:
        raise Conflict("hold_over", "this hold has been decided, has expired or is not the task's")
    entry.tell(kind, {"hold_id": hold.hold_id, "by": by, "note": verdict.note}, now)
    return hold


def _carry_on(entry: Entry, settings: Settings, now: float) -> None:
    entry.start_clock(now)
    hops.pause_if_requested(entry, settings, now)
