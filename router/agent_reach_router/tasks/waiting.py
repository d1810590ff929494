"""How a task follows what it waits for: its start, its turn, a signal, a time, its sub-tasks."""

from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Waiting
from agent_reach_router.tasks.stored_task import StoredTask


def follow(task: StoredTask, now: float) -> None:
    """Every driver does this after every change. Nothing starts while `execution.gate` is set."""
    take_in(task, now)
    show(task, now)


def take_in(task: StoredTask, now: float) -> None:
    task.reconcile(now)
    record, execution, waits = task.record, task.execution, task.waits
    if record.finished_at or not (waits.wake_count or execution.gate):
        return
    if execution.is_blocked_below != waits.is_blocked_below:
        execution.is_blocked_below, task.is_touched = waits.is_blocked_below, True
    if waits.pending is not None and not waits.pending.issuperset(execution.suspended_on):
        execution.suspended_on, task.is_touched = [], True
    if execution.gate:
        _open_gate(task, now)


def show(task: StoredTask, now: float, *, is_working: bool = False) -> None:
    """Set its state and its clock. A flow `is_working` if a branch goes on beside its waits."""
    record, execution, waits = task.record, task.execution, task.waits
    if record.finished_at or record.hold:
        return
    is_asking = (execution.attempt or execution.suspended_on or record.steps) and not is_working
    why = _before_start(task, now) if execution.gate else waits.waiting_for if is_asking else None
    if why and (not record.waiting_for or _facts(why) != _facts(record.waiting_for)):
        task.move("wait" if execution.gate == "turn" else "sleep")
        record.waiting_for = why
        task.add_event(
            "waiting", {"reason": why.reason, "detail": why.detail, "until": why.until}, now
        )
    elif not why and record.state == "waiting":
        task.move("wake")
        task.start_clock(now)
        task.add_event("woken", {}, now)
    if why or execution.gate:
        task.stop_clock(now)


def _open_gate(task: StoredTask, now: float) -> None:
    execution, start_at, was = task.execution, task.record.request.start_at, task.execution.gate
    if was == "start_at" and start_at and start_at.timestamp() <= now:
        execution.gate = "turn" if task.is_turn else None
    elif was == "turn" and task.waits.has_turn:
        execution.gate, task.record.waiting_for = None, None
    if not execution.gate and not task.record.hold:
        task.start_clock(now)
    task.is_touched |= execution.gate != was or not task.revision


def _before_start(task: StoredTask, now: float) -> Waiting | None:
    request = task.record.request
    if task.execution.gate == "start_at":
        return Waiting(
            "start_at", "it is not due to start yet", "", None, moment(now), request.start_at
        )
    if task.waits.has_turn is None:  # it has yet to take its place
        return None
    detail = "an earlier turn of its session has yet to end"
    return Waiting("earlier_turn", detail, request.session_id or "", None, moment(now))


def _facts(why: Waiting) -> tuple[object, ...]:
    return why.reason, why.wanted, why.until
