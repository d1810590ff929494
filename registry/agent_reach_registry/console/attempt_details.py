"""What a task's page unfolds under an attempt. No I/O."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from agent_reach.protocol.tasks import Attempt, Event
from agent_reach_registry.console.context_changes import ContextChange, changes_in

_SHOWN_ELSEWHERE = {
    *("attempt_started", "attempt_finished", "handoff", "busy", "text", "call", "delegated"),
    *("queued", "held", "released", "finished", "step_run", "step_replayed", "wait_started"),
    *("wait_ended", "waiting", "woken", "answered", "signal", "model_call", "usage"),
    *("approved", "denied", "resolved", "pause_requested", "resumed", "cancel_requested"),
}
_WHO = ("agent_id", "instance_id", "skill_id")
_MAX_NOTES = {"warning": 100, "line": 100, "progress": 10}
_WARNINGS = ("warn", "error", "critical")


@dataclass
class AttemptDetails:
    """An attempt, and the events that belong to it."""

    attempt: Attempt
    events: list[Event]
    is_resumption: bool

    @property
    def why(self) -> dict[str, Any]:
        """Whatever the router recorded about its choice."""
        started = self._last("attempt_started")
        why = {key: value for key, value in started.items() if key not in _WHO}
        return {"matched_by": self.attempt.matched_by} | why

    @property
    def traceback(self) -> str | None:
        return self._last("attempt_finished").get("traceback")

    @property
    def text(self) -> str:
        return "".join(str(each.data) for each in self.events if each.type == "text")

    @property
    def notes(self) -> list[Event]:
        return [each for each in self.events if each.type not in _SHOWN_ELSEWHERE]

    @property
    def chief_notes(self) -> list[Event]:
        """The latest of each kind, so that no kind pushes out another."""
        notes, chief = self.notes, []
        for kind, most in _MAX_NOTES.items():
            chief += [each for each in notes if _kind_of(each) == kind][-most:]
        return sorted(chief, key=lambda each: each.seq)

    @property
    def handoff_seq(self) -> int:
        return next(each.seq for each in reversed(self.events) if each.type == "handoff")

    @property
    def handoff(self) -> dict[str, Any]:
        return self._last("handoff")

    @cached_property
    def context_changes(self) -> list[ContextChange]:
        """Losses first."""
        changes = changes_in(self.handoff.get("context_change", {}))
        return sorted(changes, key=lambda each: not each.is_loss)

    @property
    def has_lost_context(self) -> bool:
        return any(each.is_loss for each in self.context_changes)

    def _last(self, kind: str) -> dict[str, Any]:
        return next((each.data for each in reversed(self.events) if each.type == kind), {})


def _kind_of(note: Event) -> str:
    level = note.data.get("level") if note.type == "log" and isinstance(note.data, dict) else ""
    is_warning = note.type == "truncated" or str(level).lower().startswith(_WARNINGS)
    return "warning" if is_warning else "progress" if note.type == "progress" else "line"
