"""What people may do to a run, where that differs from what they do to other tasks."""

import re

from msgspec import UNSET

from agent_reach.protocol.calls import CallResolution
from agent_reach.protocol.errors import Conflict, invalid_field
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import FINAL, Error, Resolution, Verdict
from agent_reach_hosting.settings import Settings
from agent_reach_router.flows import pieces, rules
from agent_reach_router.gateway.call import Call
from agent_reach_router.tasks import hops, requests, retries
from agent_reach_router.tasks.flow_state import Answer, FlowState
from agent_reach_router.tasks.store import Store
from agent_reach_router.tasks.stored_task import Entry

_MAX_EARLIER_RUNS = 100


def approve(verdict: Verdict, by: str, entry: Entry, settings: Settings, now: float) -> None:
    hold = requests.decide("approved", verdict, by, entry, now)
    entry.move("approve")
    entry.start_clock(now)
    entry.record.context = entry.record.context | {"approval_required": False}
    entry.flow.approved.append(hold.pending["step_id"])
    rules.advance(entry, settings, now)


def resolve(given: Resolution, by: str, entry: Entry, settings: Settings, now: float) -> None:
    """The answer is about one piece of work, and the run goes on from there."""
    requests.check_resolution(given)
    hold = requests.decide("resolved", given, by, entry, now)
    if entry.flow.asking is None:
        raise Conflict("wrong_state", f"cannot resolve a task that is {entry.record.state}")
    if given.tags and "target_id" in hold.pending:
        raise invalid_field("/tags", "this is a call; to send it again, retry its dead letter")
    error = Error("resolved", given.error) if isinstance(given.error, str) else given.error
    rules.answer(Answer(given.output, given.tags, error), entry)
    entry.release(now)


def call_settled(given: Resolution, by: str, entry: Entry, settings: Settings, now: float) -> None:
    """The call has taken the decision already, and whoever waits for it goes on from there."""
    if entry.record.state in FINAL:
        return
    entry.tell("resolved", {"hold_id": given.hold_id, "by": by, "note": given.note}, now)
    run, hold = entry.progress.flow, entry.record.hold
    if run and run.asking and hold and hold.hold_id == given.hold_id:
        rules.withdraw(run.asking, entry, settings, now)
    else:
        hops.carry_on(given.hold_id, entry, settings, now)


def check_not_retried(old: Entry) -> None:
    """A second retry would take for done what the first has done, and then undone."""
    if old.progress.flow and (retry_id := old.record.retried_as):
        detail = f"this run has been retried already, as {retry_id}; go on from that one"
        raise Conflict("wrong_state", detail)


def carry_over(old: Entry, entry: Entry, now: float) -> None:
    """A step that was undone is done anew, with all that followed it. Other work stands."""
    if (before := old.progress.flow) is None:
        return retries.carry_over(old, entry, now)
    flow, states = before.definition, {each.step_id: each.state for each in old.record.steps}
    if "compensation_failed" in states.values():
        raise Conflict("wrong_state", "cannot retry a run that is only partly undone")
    retries.carry_over(old, entry, now)
    undone = {step_id for step_id in states if states[step_id] == "compensated"}
    anew = {step_id for step_id in states if undone & {step_id, *flow.earlier[step_id]}}
    succeeded = {step_id for step_id in states if states[step_id] == "succeeded"}
    entry.progress.mask = old.progress.mask
    entry.progress.flow = FlowState(
        flow,
        new_id(),
        [before.nonce, *before.earlier_nonces][:_MAX_EARLIER_RUNS],
        answers={name: each for name, each in before.answers.items() if each.output is not UNSET},
        rounds=before.rounds | {step_id: before.rounds.get(step_id, 0) + 1 for step_id in anew},
    )
    entry.record.steps = [
        shown if step.id in succeeded - anew else rules.pending(step)
        for step, shown in zip(flow.steps, old.record.steps, strict=True)
    ]
    if old.record.request.context.get("approval_required") and not succeeded - anew:
        entry.record.context = entry.record.context | {"approval_required": True}


async def check_dead_letter(call: Call, store: Store) -> None:
    """A step's call must not take effect after the steps that led to it have been undone."""
    origin, name = call.progress.origin, call.record.request_id or ""
    entry = await store.find(origin.task_id) if origin and origin.scope else None
    while entry:
        if entry.progress.flow and not pieces.is_undo(name):
            for run in await store.with_retries(entry):
                if _is_rolled_back(run, call.record.call_id):
                    detail = f"its flow's run {run.record.task_id} has been rolled back"
                    raise Conflict("rolled_back", f"{detail}; retry the run instead")
        name, entry = entry.record.task_id, await store.find(entry.record.parent_task_id)


async def check_result(call: Call, given: CallResolution, store: Store) -> None:
    """A compensation that is made from a step's reply would undo nothing without one."""
    origin = call.progress.origin
    if not given.applied or given.result is not UNSET or not origin or not origin.step:
        return
    if (entry := await store.find(origin.task_id)) and not pieces.is_undo(origin.step):
        step = entry.flow.definition.steps[int(origin.step.partition("-")[0]) - 1]
        undo = step.compensate
        source = undo and (undo.call.params if undo.call else undo.payload)
        if source and re.search(rf'steps\."?{re.escape(step.id)}\b', source):
            detail = f"give the target's reply, as undoing the step {step.id} reads it: {source}"
            raise invalid_field("/result", detail)


def _is_rolled_back(entry: Entry, call_id: str) -> bool:
    if (run := entry.progress.flow) is None or run.ending is None:
        return False
    if any(each.pending.get("call_id") == call_id for each in run.questions.values()):
        return False  # the rollback waits for it, and will undo it too
    return bool(run.to_undo) or any("compensat" in each.state for each in entry.record.steps)
