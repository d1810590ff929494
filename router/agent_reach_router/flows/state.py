"""A flow's run, read off its task: a plan that never changes, and the task's own operations."""

from functools import lru_cache
from typing import Any

from msgspec import UNSET, Struct

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Error, StepRecord
from agent_reach_hosting.settings.flows import Flow, Step
from agent_reach_router.operations.operation import Operation
from agent_reach_router.tasks.stored_task import StoredTask


class RunPlan(Struct, frozen=True, omit_defaults=True):
    definition: Flow
    # How often a step has been undone before a retry. Its work must then count as new.
    rounds: dict[str, int] = {}


class ItemAnswer(Struct, frozen=True, omit_defaults=True):
    """A person's: it was done, with this `output`; try these `tags`; or give it up."""

    output: Any = UNSET
    tags: list[str] | None = None
    error: Error | None = None


UNANSWERED = ItemAnswer(error=Error("hold_expired", "nobody answered in time"))


def plan_of(task: StoredTask) -> RunPlan:
    return _decode(task.execution.plan)


def set_plan(task: StoredTask, plan: RunPlan) -> None:
    """As text, which is stored once however large, and which runs of one flow decode once."""
    task.execution.plan = codec.to_json(plan).decode()


def step_of(task: StoredTask, step_id: str) -> tuple[Step, StepRecord]:
    flow = plan_of(task).definition
    return flow.steps[flow.positions[step_id]], task.record.steps[flow.positions[step_id]]


def approval_key(step_id: str) -> str:
    """Its `content` is the digest of the rules under which a call was shown."""
    return f"approval {step_id}"


def question_key(item_name: str) -> str:
    """Its `ref` is the call that it is about, if any, and its `result` an ItemAnswer."""
    return f"question {item_name}"


def answer_to(task: StoredTask, item_name: str) -> ItemAnswer | None:
    asked = task.operations.get(question_key(item_name))
    if asked and asked.state == "failed":
        return UNANSWERED
    return codec.read(asked.result, ItemAnswer) if asked and asked.state == "completed" else None


def to_undo(task: StoredTask) -> list[Operation]:
    """The steps that have taken effect, in order. Each `result` lists its items that did."""
    steps = (each for each in task.operations.values() if each.kind == "step")
    return sorted((each for each in steps if each.state == "completed"), key=lambda it: it.position)


@lru_cache(maxsize=64)
def _decode(text: str) -> RunPlan:
    return codec.from_json(text.encode(), RunPlan)
