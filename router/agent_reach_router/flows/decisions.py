"""What people may do to a run, where that differs from what they do to other tasks."""

import re

import msgspec
from msgspec import UNSET

from agent_reach.protocol.calls import CallResolution
from agent_reach.protocol.errors import Conflict, invalid_field
from agent_reach.protocol.tasks import Resolution
from agent_reach_hosting.settings import Settings
from agent_reach_router.flows import items, rules, state
from agent_reach_router.flows.state import ItemAnswer, RunPlan
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.tasks import decisions, retries
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask


def resolve(given: Resolution, by: str, task: StoredTask, settings: Settings, now: float) -> None:
    """The answer is about one item, and the run goes on from there."""
    decisions.check_resolution(given)
    asked = decisions.decide("resolved", "human", given, by, task, now)
    if given.tags and asked.hold and "target_id" in asked.hold.pending:
        raise invalid_field("/tags", "this is a call; to send it again, retry its dead letter")
    answer = ItemAnswer(given.output, given.tags, decisions.error_in(given))
    task.close_hold(asked, "completed", now, result=msgspec.to_builtins(answer))


def check_not_retried(old: StoredTask) -> None:
    """A second retry would take for done what the first has done, and then undone."""
    if old.record.steps and (retry_id := old.record.retried_as):
        detail = f"this run has been retried already, as {retry_id}; go on from that one"
        raise Conflict("wrong_state", detail)


def carry_over(old: StoredTask, task: StoredTask, now: float) -> None:
    """A step that was undone is done anew, with all that followed it. Other work stands."""
    if not old.record.steps:  # it was refused before it began
        return retries.carry_over(old, task, now)
    before = state.plan_of(old)
    flow, states = before.definition, {each.step_id: each.state for each in old.record.steps}
    if "compensation_failed" in states.values():
        raise Conflict("wrong_state", "cannot retry a run that is only partly undone")
    retries.carry_over(old, task, now)
    undone = {step_id for step_id in states if states[step_id] == "compensated"}
    anew = {step_id for step_id in states if undone & {step_id, *flow.earlier[step_id]}}
    succeeded = {step_id for step_id in states if states[step_id] == "succeeded"}
    task.execution.mask = old.execution.mask
    rounds = before.rounds | {step_id: before.rounds.get(step_id, 0) + 1 for step_id in anew}
    state.set_plan(task, RunPlan(flow, rounds))
    for each in old.operations.values():
        if each.kind == "hold" and "output" in (each.result or ()):
            task.put(task.operation("hold", each.key, state="completed", result=each.result))
    task.record.steps = [
        shown if step.id in succeeded - anew else rules.pending(step)
        for step, shown in zip(flow.steps, old.record.steps, strict=True)
    ]
    if old.record.request.context.get("approval_required") and not succeeded - anew:
        task.record.context = task.record.context | {"approval_required": True}


async def check_dead_letter(call: StoredCall, store: TaskStore) -> None:
    """A step's call must not take effect after the steps that led to it have been undone."""
    origin, name = call.delivery.origin, call.record.request_id or ""
    task = await store.find(origin.task_id) if origin and origin.scope else None
    while task:
        if task.record.steps and not items.is_undo(name):
            for run in await store.with_retries(task):
                if _is_rolled_back(run, call.record.call_id):
                    detail = f"its flow's run {run.record.task_id} has been rolled back"
                    raise Conflict("rolled_back", f"{detail}; retry the run instead")
        name, task = task.record.task_id, await store.find(task.record.parent_task_id)


async def check_result(call: StoredCall, given: CallResolution, store: TaskStore) -> None:
    """A compensation that is made from a step's reply would undo nothing without one."""
    origin = call.delivery.origin
    if not given.applied or given.result is not UNSET or not origin or not origin.step:
        return
    if (task := await store.find(origin.task_id)) and not items.is_undo(origin.step):
        step = state.plan_of(task).definition.steps[int(origin.step.partition("-")[0]) - 1]
        undo = step.compensate
        source = undo and (undo.call.params if undo.call else undo.payload)
        if source and re.search(rf'steps\."?{re.escape(step.id)}\b', source):
            detail = f"give the target's reply, as undoing the step {step.id} reads it: {source}"
            raise invalid_field("/result", detail)


def _is_rolled_back(task: StoredTask, call_id: str) -> bool:
    is_awaited = any(each.hold and each.ref == call_id for each in task.operations.values())
    if task.execution.ending is None or is_awaited:  # then the rollback will undo it too
        return False
    return bool(state.to_undo(task)) or any("compensat" in each.state for each in task.record.steps)
