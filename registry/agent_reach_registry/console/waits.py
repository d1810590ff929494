"""A task's waits for an answer, a signal or a time, as its timeline tells them. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from agent_reach.protocol.tasks import Event

_COMPLETED = {"input": "answered", "signal": "received", "timer": "slept"}
# The kinds of wait that these events withdraw with no `wait_ended`. Questions outlast attempts.
_WITHDRAWN_BY = {
    "attempt_started": {"signal", "timer"},
    "handoff": set(_COMPLETED),
    "finished": set(_COMPLETED),
}


@dataclass
class Wait:
    wait_id: str
    kind: str
    subject: str  # the question, or the signal's name
    began_at: datetime
    until: datetime | None
    step_id: str | None  # of a flow
    state: str = "waiting"
    ended_at: datetime | None = None
    answered_by: str | None = None
    answer: Any = None


def waits_in(events: Iterable[Event]) -> list[Wait]:
    """Of one task, in the order in which they began."""
    found: list[Wait] = []
    pending: dict[str, Wait] = {}
    for event in events:
        match event.type, event.data:
            case "wait_started", {"wait_id": wait_id, "kind": kind}:
                data = event.data
                subject = data.get("question") or data.get("signal") or ""
                found.append(
                    Wait(wait_id, kind, subject, event.at, due_time(event), data.get("step_id"))
                )
                pending[wait_id] = found[-1]
            case "answered", {"hold_id": wait_id, "by": by, "answer": answer} if wait_id in pending:
                pending[wait_id].answered_by, pending[wait_id].answer = by, answer
            case "wait_ended", {"wait_id": wait_id, "outcome": outcome} if wait_id in pending:
                wait = pending.pop(wait_id)
                wait.state = (
                    _COMPLETED.get(wait.kind, outcome) if outcome == "completed" else outcome
                )
                wait.ended_at = event.at
            case name, _ if kinds := _WITHDRAWN_BY.get(name):
                for wait in [each for each in pending.values() if each.kind in kinds]:
                    wait.state, wait.ended_at = "withdrawn", event.at
                    del pending[wait.wait_id]
    return found


def due_time(event: Event) -> datetime | None:
    try:
        return datetime.fromisoformat(event.data.get("until") or "")
    except ValueError:  # it has none, or a part of it is redacted
        return None
