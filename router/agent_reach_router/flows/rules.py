"""The rules of a run: which steps start, what follows from their ends, and how it is wound up."""

from itertools import chain
from typing import Any

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Error, Reason, StepRecord, StepState
from agent_reach_hosting.access import ANYONE
from agent_reach_hosting.settings import Identity, Settings, allows, expressions
from agent_reach_hosting.settings.flows import Flow, Step
from agent_reach_router.flows import items, state
from agent_reach_router.flows.items import ItemFailure, ItemResult, StepItem
from agent_reach_router.flows.state import RunPlan, plan_of, step_of
from agent_reach_router.gateway import holds
from agent_reach_router.gateway.access import may_call
from agent_reach_router.redaction import Mask, names_at, texts_under
from agent_reach_router.tasks import waiting
from agent_reach_router.tasks.stored_task import PAUSE, StoredTask

_MAX_ITEMS_SHOWN = 100


def submitter(task: StoredTask, settings: Settings) -> Identity:
    """Whose permissions the run has. A schedule without `run_as` may make no call."""
    acting_id = task.execution.acting_id
    if not settings.agents:
        return ANYONE
    if acting_id is None:
        return Identity(id=task.record.identity_id)
    return settings.identities.get(acting_id) or Identity(id=acting_id, may_use=())


def unfit(flow_id: str, payload: Any, identity: Identity, settings: Settings) -> list[Reason]:
    """Why this flow cannot be run, in the terms of a skill that does not fit."""
    if not allows(identity.may_use, flow_id):
        return [Reason("not_permitted", f"{identity.id} may not use {flow_id} (see may_use)")]
    if (flow := settings.flows_by_id.get(flow_id)) is None:
        return [Reason("unknown_flow", f"there is no flow {flow_id!r}")]
    faults = flow.schema.errors(payload) if flow.schema else []
    return [Reason("schema_mismatch", str(each), pointer=each.pointer) for each in faults]


def begin(task: StoredTask, settings: Settings, now: float) -> None:
    record, execution, identity = task.record, task.execution, submitter(task, settings)
    request, flow_id = record.request, record.request.flow or ""
    if reasons := unfit(flow_id, request.payload, identity, settings):
        record.reasons = reasons
        return task.finish("find_nobody", Error("unrouted", reasons[0].detail), now)
    if execution.plan is None:  # else it is a retry
        state.set_plan(task, RunPlan(settings.flows_by_id[flow_id]))
        record.steps = list(map(pending, settings.flows_by_id[flow_id].steps))
    flow = plan_of(task).definition
    for call in flow.calls:  # so that nothing is begun that could not be finished, or undone
        if not may_call(identity, call.target, call.action):
            what = ":".join(filter(None, (call.target, call.action)))
            detail = f"{flow.id} calls {what}, which {identity.id} may not (see allowed_targets)"
            return task.finish("fail", Error("target_not_allowed", detail), now)
    if names := [name for call in flow.calls for name in names_at(call.target, settings)]:
        execution.mask = (execution.mask or Mask()).widened(names).having_seen(request.payload)
    if flow.timeout_sec and not request.timeout_sec:
        inherited = execution.deadline if execution.inherits_deadline else float("inf")
        execution.deadline = min(now + flow.timeout_sec, inherited)
        execution.inherits_deadline = True


def pending(step: Step) -> StepRecord:
    return StepRecord(step.id, list(step.needs), step.summary)


def advance(task: StoredTask, settings: Settings, now: float) -> None:
    """Do whatever can be done without waiting."""
    record, execution = task.record, task.execution
    for hold in task.holds:
        if hold.kind == "human" and hold.expires_at.timestamp() <= now:
            task.add_event("given_up", {}, now)
    waiting.take_in(task, now)
    if record.finished_at or (execution.gate and not execution.ending):
        waiting.show(task, now)
        if execution.pause_requested and not task.at_rest:
            task.open_hold(PAUSE, "pause", "paused by request", {"steps": []}, settings, now)
        return
    if record.state == "queued":
        task.move("dispatch")
    if not execution.ending and task.remaining_sec(now) <= 0:
        task.stop("time_out", Error("task_timeout", "the run's time ran out"), now)
    if not execution.ending:
        _go_on(task, settings, now)
    if execution.ending:
        _wind_up(task, now)
    steps = zip(plan_of(task).definition.steps, record.steps, strict=True)
    running = [step for step, shown in steps if shown.state == "running"]
    is_working = bool(execution.ending) or not all(step.wait for step in running)
    waiting.show(task, now, is_working=is_working)
    if record.state == "running":
        has_subtasks = any(step.is_subtask for step in running)
        task.set_clock(now, stopped=task.waits.is_blocked_below if task.is_firm else has_subtasks)


def fail(
    step_id: str, failure: ItemFailure, task: StoredTask, settings: Settings, now: float
) -> None:
    """The step stays `running` until it is known which of its items took effect."""
    _, shown = step_of(task, step_id)
    if shown.state == "running" and shown.error is None:
        shown.error, error = failure.error, failure.error
        task.record.reasons = task.record.reasons or list(failure.reasons)
        task.add_event("step_failed", {"step_id": step_id, "error": error}, now)
        task.stop(failure.move, Error(error.code, f"step {step_id}: {error.detail}"), now)


def check_size(step_id: str, size: int, task: StoredTask, settings: Settings, now: float) -> None:
    if size > (limit := settings.limits.max_step_output_bytes):
        detail = f"the outputs of its items are past limits.max_step_output_bytes ({limit})"
        fail(step_id, ItemFailure("fail", Error("output_too_large", detail)), task, settings, now)


def settle(
    step_id: str, results: list[ItemResult | None], task: StoredTask, settings: Settings, now: float
) -> None:
    """End a step. An item's result is None if it failed, was cancelled or was never begun."""
    step, shown = step_of(task, step_id)
    if shown.state != "running":
        return None
    outputs = [each.output if each else None for each in results]
    shown.output = outputs if step.for_each else next(iter(outputs), None)
    if mask := task.execution.mask:
        quoted = (text for each in results if each for text in each.secrets)
        named = (text for each in outputs for text in texts_under(each, mask.names))
        task.execution.mask = mask.widened(texts=chain(named, quoted))
    took_effect = [index for index, each in enumerate(results) if each and each.took_effect]
    if step.compensate and took_effect:
        done = task.operation("step", f"step {step_id}", state="completed", ref=step_id)
        last = max((each.position for each in state.to_undo(task)), default=0)
        task.put(replace(done, position=last + 1, result=took_effect))
    if shown.error or not all(results):
        return _mark(task, shown, "failed" if shown.error else "cancelled", now)
    task.record.output = shown.output
    _mark(task, shown, "succeeded", now)


def settle_undo(
    step_id: str, error: Error | None, task: StoredTask, settings: Settings, now: float
) -> None:
    _, shown = step_of(task, step_id)
    if shown.state == "compensating":
        task.put(replace(state.to_undo(task)[-1], state="cancelled"))
        shown.error = error or shown.error
        _mark(task, shown, "compensation_failed" if error else "compensated", now)


def ask(
    name: str,
    reason: str,
    pending: dict[str, Any],
    call_id: str,
    task: StoredTask,
    settings: Settings,
    now: float,
) -> None:
    """The same question keeps its hold, so being polled again costs the person nothing.

    A migrated one has no `content`, since the words for a reason differ between versions.
    """
    before, content = task.operations.get(key := state.question_key(name)), codec.digest(reason)
    is_same = before and before.hold and before.content in ("", content)
    if not is_same and not state.answer_to(task, name):
        withdraw(name, task, settings, now)
        task.add_event("question", {"reason": reason}, now)
        task.open_hold(key, "human", reason, pending, settings, now, call_id, content)


def withdraw(name: str, task: StoredTask, settings: Settings, now: float) -> None:
    """A person has dealt with the dead letter itself, so the question about it is moot."""
    if (asked := task.operations.get(state.question_key(name))) and asked.hold:
        task.add_event("question_withdrawn", {}, now)
        task.close_hold(asked, "cancelled", now)


def _go_on(task: StoredTask, settings: Settings, now: float) -> None:
    record, flow = task.record, plan_of(task).definition
    if task.execution.pause_requested:
        if not task.has_steps_under_way and not record.hold:
            left = [each.step_id for each in record.steps if each.state == "pending"]
            task.open_hold(PAUSE, "pause", "paused by request", {"steps": left}, settings, now)
        return None
    # A question holds up only the steps that need its answer.
    was_held = task.waits.has_held_call or any(each.kind != "input" for each in task.holds)
    for step_id in flow.earlier:
        try:
            _start_if_ready(step_id, was_held, task, settings, now)
        except ValueError as error:
            step_of(task, step_id)[1].state = "running"
            fail(step_id, items.bad_expression(error), task, settings, now)
            return settle(step_id, [], task, settings, now)
    if not task.has_steps_under_way and not record.hold:
        _succeed(task, flow, now)


def _start_if_ready(
    step_id: str, is_held: bool, task: StoredTask, settings: Settings, now: float
) -> None:
    """While the run is held, a step starts only if a person has approved it."""
    (step, shown), approval = (
        step_of(task, step_id),
        task.operations.get(state.approval_key(step_id)),
    )
    if shown.state != "pending" or (approval and approval.hold):
        return None
    if approval:
        return _mark(task, shown, "running", now)
    before = {step_of(task, need)[1].state for need in step.needs}
    if not before <= {"succeeded", "skipped"} or (is_held and not step.approval_required):
        return None
    if before == {"skipped"} or not items.is_wanted(task, step):
        needs = f"all that it needs was skipped: {', '.join(step.needs)}"
        shown.reason = needs if before == {"skipped"} else f"its condition is false: {step.when}"
        return _mark(task, shown, "skipped", now)
    limit = settings.limits.max_for_each_items
    to_do = items.to_do(task, step, at_most=limit + 1)
    if len(to_do) > limit:
        raise ValueError(f"for_each has more than limits.max_for_each_items ({limit}) items")
    if not to_do or not (step.approval_required or task.record.context["approval_required"]):
        return _mark(task, shown, "running", now)
    if step.approval_required or not task.record.hold:  # the context asks only once
        _ask_for_approval(step, to_do, task, settings, now)


def _ask_for_approval(
    step: Step, to_do: list[StepItem], task: StoredTask, settings: Settings, now: float
) -> None:
    sent = [items.shown(task, item, settings) for item in to_do[:_MAX_ITEMS_SHOWN]]
    content = {"item_count": len(to_do), "items": sent} if step.for_each else sent[0]
    pending = items.addressee(step.id, step) | content
    reason = f"the step {step.id} of {plan_of(task).definition.id} asks for approval"
    rules = holds.rules_digest(step.call.target, step.call.action, settings) if step.call else ""
    task.open_hold(
        state.approval_key(step.id), "approval", reason, pending, settings, now, content=rules
    )


def _succeed(task: StoredTask, flow: Flow, now: float) -> None:
    scope = items.scope_of(task)
    last = [step.id for step in flow.steps if not any(step.id in each.needs for each in flow.steps)]
    try:
        if flow.output:
            output = expressions.evaluate(flow.output, scope)
        elif len(last) == 1:
            output = scope["steps"][last[0]]
        else:
            output = {step_id: scope["steps"][step_id] for step_id in last}
    except ValueError as error:
        return task.stop("fail", items.bad_expression(error).error, now)
    task.record.output = output
    task.finish("succeed", None, now)


def _wind_up(task: StoredTask, now: float) -> None:
    ending, steps = task.execution.ending, task.record.steps
    for held in [each for each in task.operations.values() if each.hold]:
        if held.hold and held.hold.kind != "human":
            task.close_hold(held, "cancelled", now)
    if ending is None or task.has_steps_under_way:
        return None
    if to_undo := state.to_undo(task):
        return _mark(task, step_of(task, to_undo[-1].ref)[1], "compensating", now)
    if left := [each.step_id for each in steps if each.state == "compensation_failed"]:
        detail = f"not undone: {', '.join(left)}; the run had ended with {ending.error.detail}"
        return task.finish("fail", Error("compensation_failed", detail), now)
    task.finish(ending.move, ending.error, now)


def _mark(task: StoredTask, shown: StepRecord, to: StepState, now: float) -> None:
    shown.state = to
    if to == "running":
        shown.started_at = moment(now)
    elif shown.started_at and not shown.finished_at:
        shown.finished_at = moment(now)
    task.add_event("step", {"step_id": shown.step_id, "state": to}, now)
