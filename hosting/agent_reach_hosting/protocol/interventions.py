"""Who did what to a task, and the words that the pages and the command line have for it."""

from datetime import datetime
from typing import Any, Literal

from msgspec import UNSET, Struct

Action = Literal[
    "approve",
    "deny",
    "answer",
    "resolve",
    "route_again",
    "fail",
    "pause",
    "resume",
    "cancel",
    "retry",
    "run_schedule",
    "discard",
    "found_applied",
    "found_not_applied",
    "found_repeat",
]

_TO_A_TASK = {
    "approve": "approved",
    "deny": "denied",
    "answer": "answered a question",
    "resolve": "resolved it",
    "route_again": "routed it again",
    "fail": "chose to fail it",
    "pause": "asked it to pause",
    "resume": "resumed it",
    "cancel": "cancelled it",
    "retry": "started it as a retry",
    "run_schedule": "ran its schedule",
}
_TO_A_CALL = {
    "approve": "approved a call",
    "deny": "denied a call",
    "retry": "retried a call",
    "discard": "discarded a call",
    "found_applied": "found that a call did arrive",
    "found_not_applied": "found that a call did not arrive",
    "found_repeat": "found that a call repeats another",
}


class TaskIntervention(Struct, frozen=True, omit_defaults=True):
    at: datetime
    by: str
    action: Action
    task_id: str  # the task that was asked about, or one below it
    call_id: str | None = None  # if it was done to one of that task's calls
    subject: str | None = None  # that call's name, a flow's step, the schedule or the new tags
    retried_as: str | None = None
    answer: Any = UNSET
    note: str = ""  # for operators only

    @property
    def summary(self) -> str:
        """To follow the name of whoever did it."""
        if self.retried_as:
            return "retried it"
        said = (_TO_A_CALL if self.call_id else _TO_A_TASK).get(self.action, self.action)
        return f"{said}: {self.subject}" if self.subject else said
