"""What the log, the metrics and the traces learn of a change, once it is committed."""

from agent_reach.net import tracing
from agent_reach.protocol.tasks import Attempt, TaskRecord
from agent_reach_hosting import log
from agent_reach_router import metrics
from agent_reach_router.tasks.stored_task import Entry


def report(entry: Entry) -> None:
    record = entry.record
    if not entry.revision:
        metrics.tasks_accepted.inc()
    for event in entry.events:
        if event.type == "attempt_finished":
            _attempt_ended(entry, record.attempts[-1])
        elif event.type == "finished":
            _task_ended(entry, event.at)
            _log("task_finished", record)
        elif event.type == "held":
            _log("task_held", record)
        elif event.type == "taken_over":
            metrics.takeovers.inc()


def _attempt_ended(entry: Entry, attempt: Attempt) -> None:
    took_sec = (attempt.duration_ms or 0) / 1000
    metrics.attempt_seconds[attempt.skill_id, attempt.status].observe(took_sec)
    if tracing.is_on():
        began = attempt.started_at.timestamp()
        keys = "hop", "attempt", "agent_id", "instance_id", "matched_by", "status"
        tracing.record(
            f"hop {attempt.skill_id}",
            "client",
            entry.traceparent,
            entry.attempt_name,
            (began, began + took_sec),
            {key: getattr(attempt, key) for key in keys},
            attempt.error.code if attempt.error and attempt.status != "rejected" else None,
        )


def _task_ended(entry: Entry, now: float) -> None:
    record, began = entry.record, entry.record.created_at.timestamp()
    metrics.task_seconds[record.state,].observe(max(now - began, 0))
    if tracing.is_on():
        facts = {key: getattr(record, key) for key in ("task_id", "identity_id", "state")}
        error = record.error.code if record.error else None
        parent = entry.progress.traceparent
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
