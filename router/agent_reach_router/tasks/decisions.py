"""What people and time may do to a task that exists."""

from msgspec import UNSET

from agent_reach.protocol.errors import Conflict, invalid_field
from agent_reach.protocol.hops import Next
from agent_reach.protocol.tasks import FINAL, Denial, Error, Hold, HoldKind, Resolution, Verdict
from agent_reach_hosting.settings import Settings
from agent_reach_router.operations.operation import Operation
from agent_reach_router.tasks.stored_task import PAUSE, StoredTask


def touch(task: StoredTask, settings: Settings, now: float) -> None:
    """Commit it even if nothing follows, so that it is due no longer."""
    task.is_touched = not task.record.finished_at


def cancel(why: str, task: StoredTask, settings: Settings, now: float) -> None:
    if task.record.state != "cancelled":
        task.stop("cancel", Error("cancelled", why), now)


def cancel_as(by: str, task: StoredTask, settings: Settings, now: float, why: str = "") -> None:
    """At someone's request, which goes on the record."""
    if task.record.state not in FINAL and not task.execution.ending:
        task.add_event("cancel_requested", {"by": by}, now)
    cancel(f"cancelled by {by}: {why}" if why else f"cancelled by {by}", task, settings, now)


def pause(by: str, task: StoredTask, settings: Settings, now: float) -> None:
    if task.record.state in FINAL:
        raise Conflict("wrong_state", f"cannot pause a task that is {task.record.state}")
    if not task.execution.pause_requested:
        task.execution.pause_requested = task.record.pause_requested = True
        task.add_event("pause_requested", {"by": by}, now)


def resume(by: str, task: StoredTask, settings: Settings, now: float) -> None:
    if task.record.state in FINAL or not task.execution.pause_requested:
        raise Conflict("wrong_state", f"cannot resume a task that is {task.record.state}")
    task.execution.pause_requested, task.record.pause_requested = False, UNSET
    task.add_event("resumed", {"by": by}, now)
    if (paused := task.operations.get(PAUSE)) and paused.hold:
        task.close_hold(paused, "completed", now, then="resume")


def approve(verdict: Verdict, by: str, task: StoredTask, settings: Settings, now: float) -> None:
    held = decide("approved", "approval", verdict, by, task, now)
    task.close_hold(held, "completed", now, then="approve")
    task.record.context = task.record.context | {"approval_required": False}


def deny(verdict: Denial, by: str, task: StoredTask, settings: Settings, now: float) -> None:
    hold = decide("denied", "approval", verdict, by, task, now).hold
    where = f"step {hold.pending['step_id']}: " if hold and task.record.steps else ""
    task.stop("deny", Error("denied", where + (verdict.reason or f"denied by {by}")), now)


def check_resolution(answer: Resolution) -> None:
    if answer.applied is not None or answer.same_as or answer.result is not UNSET:
        raise invalid_field("", "this hold is not about a call; give one of output, tags and error")
    if (answer.output is not UNSET) + bool(answer.tags) + (answer.error is not None) != 1:
        raise invalid_field("", "give exactly one of output, tags and error")


def error_in(answer: Resolution) -> Error | None:
    return Error("resolved", answer.error) if isinstance(answer.error, str) else answer.error


def resolve(answer: Resolution, by: str, task: StoredTask, settings: Settings, now: float) -> None:
    check_resolution(answer)
    held = decide("resolved", "human", answer, by, task, now)
    record, execution = task.record, task.execution
    if answer.tags:
        task.close_hold(held, "completed", now, then="route_again")
        execution.next = Next(answer.tags, intent=task.wanted.intent, payload=task.payload)
        execution.round_start, execution.acting_id = len(record.attempts), by
        execution.suggestion, execution.visits, record.reasons = None, [], []
        execution.has_fitted, execution.not_before = False, 0.0
        execution.rerouted_hop = execution.hop
    elif error := error_in(answer):
        execution.needs_manual_retry = True
        task.finish("fail", error, now)
    else:
        record.output = answer.output
        task.finish("succeed", None, now)


def call_settled(given: Verdict, by: str, task: StoredTask, settings: Settings, now: float) -> None:
    """The call has taken the decision already, and whoever waits for it goes on from there."""
    if task.record.state not in FINAL:
        held = task.operation_held_by(given.hold_id)
        data = {"hold_id": given.hold_id, "by": by, "note": given.note}
        task.add_event("resolved", data | {"call_id": held and held.ref}, now)
        if held:
            task.close_hold(held, "cancelled", now)


def hold_over() -> Conflict:
    return Conflict("hold_over", "this hold has been decided, has expired or is not the task's")


def decide(
    event: str, kind: HoldKind, verdict: Verdict, by: str, task: StoredTask, now: float
) -> Operation:
    held = task.operation_held_by(verdict.hold_id)
    if held is None or held.hold is None or held.hold.expires_at.timestamp() <= now:
        raise hold_over()
    if held.hold.kind != kind:
        raise Conflict("wrong_state", f"a hold of the kind {held.hold.kind} cannot be {event}")
    data = {"hold_id": verdict.hold_id, "by": by, "note": verdict.note}
    task.add_event(event, data | _particulars(verdict, held.hold), now)
    return held


def _particulars(verdict: Verdict, hold: Hold) -> dict[str, str]:
    if isinstance(verdict, Resolution) and verdict.tags:
        return {"action": "route_again", "subject": ", ".join(verdict.tags)}
    about = {"subject": f"step {hold.pending['step_id']}"} if "step_id" in hold.pending else {}
    is_failure = isinstance(verdict, Resolution) and verdict.error is not None
    return about | {"action": "fail"} if is_failure else about
