"""What the log, the metrics and the traces learn of a change, once it is committed."""

from agent_reach.net import tracing
from agent_reach.protocol.tasks import Attempt, TaskRecord
from agent_reach_hosting import log
from agent_reach_router import metrics
from agent_reach_router.tasks.stored_task import StoredTask


def report(task: StoredTask) -> None:
    record = task.record
    if not task.revision:
        metrics.tasks_accepted.inc()
    for event in task.events:
        if event.type == "attempt_finished":
            _attempt_ended(task, record.attempts[-1])
        elif event.type == "finished":
            _task_ended(task, event.at)
            _log("task_finished", record)
        elif event.type == "held":
            _log("task_held", record)
        elif event.type == "taken_over":
            metrics.takeovers.inc()


def _attempt_ended(task: StoredTask, attempt: Attempt) -> None:
    took_sec = (attempt.duration_ms or 0) / 1000
    metrics.attempt_seconds[attempt.skill_id, attempt.status].observe(took_sec)
    if tracing.is_on():
        began = attempt.started_at.timestamp()
        keys = "hop", "attempt", "agent_id", "instance_id", "matched_by", "status"
        tracing.record(
            f"hop {attempt.skill_id}",
            "client",
            task.traceparent,
            task.attempt_name,
            (began, began + took_sec),
            {key: getattr(attempt, key) for key in keys},
            attempt.error.code if attempt.error and attempt.status != "rejected" else None,
        )


def _task_ended(task: StoredTask, now: float) -> None:
    record, began = task.record, task.record.created_at.timestamp()
    metrics.task_seconds[record.state,].observe(max(now - began, 0))
    if tracing.is_on():
        facts = {key: getattr(record, key) for key in ("task_id", "identity_id", "state")}
        error = record.error.code if record.error else None
        parent = task.execution.traceparent
        tracing.record("task", "server", parent, record.task_id, (began, now), facts, error)


def _log(event: str, record: TaskRecord) -> None:
    log.info(
        event,
        task_id=record.task_id,
        state=record.state,
        identity_id=record.identity_id,
        attempts=len(record.attempts),
        error=record.error and record.error.code,
    )
