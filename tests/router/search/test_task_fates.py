from datetime import UTC, datetime

import pytest

from agent_reach import Task
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.tasks import StepRecord, TaskRecord
from agent_reach_router.api.bulk.task_fates import _why_unwanted

NOW = datetime(2026, 3, 31, tzinfo=UTC)
COMMON = {"identity_id": "shop", "created_at": NOW}


@pytest.mark.parametrize(
    ("flow_state", "task_id", "request_id", "reason"),
    [
        ("cancelled", "run.1", None, "task_cancelled"),
        ("denied", "run", "run.1", "task_denied"),
        ("succeeded", "run.1", None, "task_succeeded"),
        ("failed", "run.1", None, None),
        ("cancelled", "run", "run.undo1", None),
        ("cancelled", "run.undo1", None, None),
        ("cancelled", "forgotten", None, None),
    ],
)
def test_a_call_shares_the_fate_of_the_flow_above_it_unless_it_undoes_a_step(
    flow_state, task_id, request_id, reason
):
    ended = {"context": {}, "request": Task(), "finished_at": NOW, **COMMON}
    steps = [StepRecord("pay", [], "task pay")]
    tasks = {"run": TaskRecord(task_id="run", state=flow_state, steps=steps, **ended)}
    for each in ("run.1", "run.undo1"):
        tasks[each] = TaskRecord(task_id=each, state="failed", parent_task_id="run", **ended)
    call = CallRecord(
        call_id="c", task_id=task_id, request_id=request_id, target_id="t", state="failed", **COMMON
    )

    assert _why_unwanted(call, tasks) == reason
