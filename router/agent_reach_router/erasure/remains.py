"""What erasure leaves of a task: ids, states, times, sums, and who did what.

Each part is built anew from the fields that stay, so a field that is added later goes by default.
"""

from typing import Any, TypeVar

from msgspec import Struct

from agent_reach.protocol.tasks import Erased, TaskRecord
from agent_reach_router.gateway.erasing import code_of
from agent_reach_router.tasks import context
from agent_reach_router.tasks.execution import ExecutionState

S = TypeVar("S", bound=Struct)

# The events that say who did what, and their fields that are no one's words.
DECISIONS = (
    *("approved", "denied", "answered", "resolved", "call_decided", "pause_requested", "resumed"),
    *("cancel_requested", "retry_requested", "run_requested"),
)
_OF_DECISION = "by", "action", "hold_id", "call_id", "subject"
_BLANKS = {"note": "", "answer": None}
_OF_RECORD = """task_id state identity_id parent_task_id root_task_id retry_of retried_as
    schedule_id created_at finished_at"""
_OF_ATTEMPT = """hop attempt agent_id instance_id skill_id matched_by started_at status duration_ms
    counts version"""
_OF_STEP = "step_id needs work state started_at finished_at"


def of_record(record: TaskRecord, mark: Erased) -> TaskRecord:
    return _only(
        record,
        _OF_RECORD,
        context=context.start(record.task_id, {}),
        error=code_of(record.error),
        request=_only(record.request, "task_id skill_id flow"),
        attempts=[_only(each, _OF_ATTEMPT, error=code_of(each.error)) for each in record.attempts],
        steps=[_only(each, _OF_STEP, error=code_of(each.error)) for each in record.steps],
        erased=mark,
    )


def of_execution(execution: ExecutionState) -> ExecutionState:
    return _only(execution, "deadline acting_id traceparent hop call_scope tree")


def of_decision(data: dict[str, Any]) -> dict[str, Any]:
    blank = {name: _BLANKS[name] for name in _BLANKS if name in data}
    left = {name: data[name] for name in _OF_DECISION if name in data}
    if left.get("action") == "route_again":
        left.pop("subject", None)  # the tags; any other is a name from the settings
    return left | blank


def _only(struct: S, kept: str, **others: Any) -> S:
    return type(struct)(**{name: getattr(struct, name) for name in kept.split()}, **others)
