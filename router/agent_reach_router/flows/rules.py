"""The rules of a run: which steps start, what follows from their ends, and how it is wound up."""

from itertools import chain
from typing import Any

from agent_reach.protocol.names import moment, new_id
from agent_reach.protocol.tasks import FINAL, Error, Hold, Reason, StepRecord, StepState
from agent_reach_hosting.access import ANYONE
from agent_reach_hosting.settings import Identity, Settings, allows, expressions
from agent_reach_hosting.settings.flows import Flow, Step
from agent_reach_router.flows import pieces
from agent_reach_router.flows.pieces import Done, Failure
from agent_reach_router.gateway import holds
from agent_reach_router.gateway.access import may_call
from agent_reach_router.redaction import Mask, names_at, texts_under
from agent_reach_router.tasks.flow_state import Answer, FlowState, Question, Undo
from agent_reach_router.tasks.stored_task import Entry

_MAX_ITEMS_SHOWN = 100


def submitter(entry: Entry, settings: Settings) -> Identity:
    """Whose permissions the run has. A schedule without `run_as` may make no call."""
    acting_id = entry.progress.acting_id
    if not settings.agents:
        return ANYONE
    if acting_id is None:
        return Identity(id=entry.record.identity_id)
    return settings.identities.get(acting_id) or Identity(id=acting_id, may_use=())


def unfit(flow_id: str, payload: Any, identity: Identity, settings: Settings) -> list[Reason]:
    """Why this flow cannot be run, in the terms of a skill that does not fit."""
    if not allows(identity.may_use, flow_id):
        return [Reason("not_permitted", f"{identity.id} may not use {flow_id} (see may_use)")]
    if (flow := settings.flows_by_id.get(flow_id)) is None:
        return [Reason("unknown_flow", f"there is no flow {flow_id!r}")]
    faults = flow.schema.errors(payload) if flow.schema else []
    return [Reason("schema_mismatch", str(each), pointer=each.pointer) for each in faults]


def begin(entry: Entry, settings: Settings, now: float) -> None:
    record, progress, identity = entry.record, entry.progress, submitter(entry, settings)
    task, flow_id = record.request, record.request.flow or ""
    if reasons := unfit(flow_id, task.payload, identity, settings):
        record.reasons = reasons
        return entry.finish("find_nobody", Error("unrouted", reasons[0].detail), now)
    if progress.flow is None:  # else it is a retry
        progress.flow = FlowState(settings.flows_by_id[flow_id], new_id())
        record.steps = list(map(pending, progress.flow.definition.steps))
    flow = progress.flow.definition
    for call in flow.calls:  # so that nothing is begun that could not be finished, or undone
        if not may_call(identity, call.target, call.action):
            what = ":".join(filter(None, (call.target, call.action)))
            detail = f"{flow.id} calls {what}, which {identity.id} may not (see allowed_targets)"
            return entry.finish("fail", Error("target_not_allowed", detail), now)
    if names := [name for call in flow.calls for name in names_at(call.target, settings)]:
        progress.mask = (progress.mask or Mask()).widened(names).having_seen(task.payload)
    if flow.timeout_sec and not task.timeout_sec:
        inherited = progress.deadline if progress.inherits_deadline else float("inf")
        progress.deadline, progress.inherits_deadline = min(now + flow.timeout_sec, inherited), True
    advance(entry, settings, now)


def pending(step: Step) -> StepRecord:
    return StepRecord(step.id, list(step.needs), step.summary)


def advance(entry: Entry, settings: Settings, now: float) -> None:
    """Do whatever can be done without waiting. While the run is held, nothing new starts."""
    record, run = entry.record, entry.flow
    if record.state in FINAL:
        return
    if record.state == "queued":
        entry.move("dispatch")
    if entry.is_held_by_call and not entry.has_steps_under_way:
        entry.release(now)  # the call has ended, sooner than the news of its approval came
    if run.asking and record.state != "needs_human":
        answer(Answer(error=Error("hold_expired", "nobody answered in time")), entry)
        entry.tell("given_up", {}, now)
    if not run.ending and entry.remaining_sec(now) <= 0:
        entry.stop("time_out", Error("task_timeout", "the run's time ran out"), now)
    if record.hold:
        return
    if run.questions:
        run.asking, question = next(iter(run.questions.items()))
        entry.hold("ask_person", question.reason, question.pending, settings, now)
        return
    if not run.ending:
        _go_on(entry, settings, now)
    if run.ending and not entry.has_steps_under_way:
        _wind_up(entry, now)
    if not entry.is_firm and not entry.at_rest:
        entry.set_clock(now, stopped=_waits_for_subtasks(entry))


def fail(step_id: str, failure: Failure, entry: Entry, settings: Settings, now: float) -> None:
    """The step stays `running` until it is known which of its pieces took effect."""
    _, shown = entry.step(step_id)
    if shown.state == "running" and shown.error is None:
        shown.error, error = failure.error, failure.error
        entry.record.reasons = entry.record.reasons or list(failure.reasons)
        entry.tell("step_failed", {"step_id": step_id, "error": error}, now)
        entry.stop(failure.move, Error(error.code, f"step {step_id}: {error.detail}"), now)


def settle(
    step_id: str, results: list[Done | None], entry: Entry, settings: Settings, now: float
) -> None:
    """End a step. A piece's result is None if it failed, was cancelled or was never begun."""
    step, shown = entry.step(step_id)
    if shown.state != "running":
        return None
    outputs = [each.output if each else None for each in results]
    shown.output = outputs if step.for_each else next(iter(outputs), None)
    if mask := entry.progress.mask:
        quoted = (text for each in results if each for text in each.secrets)
        named = (text for each in outputs for text in texts_under(each, mask.names))
        entry.progress.mask = mask.widened(texts=chain(named, quoted))
    took_effect = [index for index, each in enumerate(results) if each and each.took_effect]
    if step.compensate and took_effect:
        entry.flow.to_undo.append(Undo(step_id, took_effect))
    if shown.error or not all(results):
        return _mark(entry, shown, "failed" if shown.error else "cancelled", now)
    entry.record.output = shown.output
    _mark(entry, shown, "succeeded", now)


def settle_undo(
    step_id: str, error: Error | None, entry: Entry, settings: Settings, now: float
) -> None:
    _, shown = entry.step(step_id)
    if shown.state == "compensating":
        entry.flow.to_undo.pop()
        shown.error = error or shown.error
        _mark(entry, shown, "compensation_failed" if error else "compensated", now)


def ask(name: str, question: Question, entry: Entry, settings: Settings, now: float) -> None:
    """The same question keeps its hold, so a takeover costs the person nothing."""
    run, before = entry.flow, entry.flow.questions.get(name)
    if name not in run.answers and (before is None or before.reason != question.reason):
        withdraw(name, entry, settings, now)
        run.questions[name] = question
        entry.tell("question", {"reason": question.reason}, now)


def withdraw(name: str, entry: Entry, settings: Settings, now: float) -> None:
    """A person has dealt with the dead letter itself, so the question about it is moot."""
    run = entry.flow
    if run.questions.pop(name, None):
        entry.tell("question_withdrawn", {}, now)
        if run.asking == name:
            run.asking = None
            if entry.record.state == "needs_human":  # else the hold has just expired
                entry.release(now)


def answer(given: Answer, entry: Entry) -> None:
    run = entry.flow
    assert run.asking is not None
    del run.questions[run.asking]
    run.answers[run.asking], run.asking = given, None


def follow_waits(
    subtask_held: bool, call_hold: Hold | None, entry: Entry, settings: Settings, now: float
) -> None:
    """As for a hop: a held call holds the run, and a held sub-task stops its clock."""
    if entry.is_held_by_call and entry.record.hold != call_hold:
        entry.release(now)
    if entry.at_rest:
        return
    if call_hold and call_hold.expires_at.timestamp() > now:
        entry.take_hold("ask_approval", call_hold, now)
    elif entry.is_firm:
        entry.set_clock(now, stopped=subtask_held)


def _waits_for_subtasks(entry: Entry) -> bool:
    return any(each.state == "running" and not each.target_id for each in entry.record.steps)


def _go_on(entry: Entry, settings: Settings, now: float) -> None:
    record, run = entry.record, entry.flow
    if entry.progress.pause_requested:
        if not entry.has_steps_under_way:
            left = [each.step_id for each in record.steps if each.state == "pending"]
            entry.hold("pause", "paused by request", {"steps": left}, settings, now)
        return None
    to_approve: dict[str, Any] | None = None
    for step_id in run.definition.earlier:
        try:
            asks = _start_if_ready(step_id, entry, settings, now)
            to_approve = to_approve or asks
        except ValueError as error:
            shown = entry.step(step_id)[1]
            shown.state = "running"
            fail(step_id, pieces.bad_expression(error), entry, settings, now)
            return settle(step_id, [], entry, settings, now)
    if to_approve:
        reason = f"the step {to_approve['step_id']} of {run.definition.id} asks for approval"
        entry.hold("ask_approval", reason, to_approve, settings, now)
    elif not entry.has_steps_under_way:
        _succeed(entry, run.definition, now)


def _start_if_ready(
    step_id: str, entry: Entry, settings: Settings, now: float
) -> dict[str, Any] | None:
    """Returns what would be sent, if a person must approve that first."""
    step, shown = entry.step(step_id)
    if shown.state != "pending":
        return None
    before = {entry.step(need)[1].state for need in step.needs}
    if not before <= {"succeeded", "skipped"}:
        return None
    if before == {"skipped"} or not pieces.is_wanted(entry, step):
        _mark(entry, shown, "skipped", now)
        return None
    limit = settings.limits.max_for_each_items
    to_do = pieces.to_do(entry, step, at_most=limit + 1)
    if len(to_do) > limit:
        raise ValueError(f"for_each has more than limits.max_for_each_items ({limit}) items")
    asks = step.approval_required or entry.record.context["approval_required"]
    if not asks or not to_do or step_id in entry.flow.approved:
        _mark(entry, shown, "running", now)
        return None
    if call := step.call:
        entry.flow.shown_under[step_id] = holds.rules_digest(call.target, call.action, settings)
    sent = [pieces.shown(entry, piece, settings) for piece in to_do[:_MAX_ITEMS_SHOWN]]
    content = {"item_count": len(to_do), "items": sent} if step.for_each else sent[0]
    return pieces.addressee(step_id, step) | content


def _succeed(entry: Entry, flow: Flow, now: float) -> None:
    scope = pieces.scope_of(entry)
    last = [step.id for step in flow.steps if not any(step.id in each.needs for each in flow.steps)]
    try:
        if flow.output:
            output = expressions.evaluate(flow.output, scope)
        elif len(last) == 1:
            output = scope["steps"][last[0]]
        else:
            output = {step_id: scope["steps"][step_id] for step_id in last}
    except ValueError as error:
        return entry.stop("fail", pieces.bad_expression(error).error, now)
    entry.record.output = output
    entry.finish("succeed", None, now)


def _wind_up(entry: Entry, now: float) -> None:
    run, steps = entry.flow, entry.record.steps
    assert run.ending is not None
    if run.to_undo:
        return _mark(entry, entry.step(run.to_undo[-1].step_id)[1], "compensating", now)
    if left := [each.step_id for each in steps if each.state == "compensation_failed"]:
        detail = f"not undone: {', '.join(left)}; the run had ended with {run.ending.error.detail}"
        return entry.finish("fail", Error("compensation_failed", detail), now)
    entry.finish(run.ending.move, run.ending.error, now)


def _mark(entry: Entry, shown: StepRecord, state: StepState, now: float) -> None:
    shown.state = state
    if state == "running":
        shown.started_at = moment(now)
    elif shown.started_at and not shown.finished_at:
        shown.finished_at = moment(now)
    entry.tell("step", {"step_id": shown.step_id, "state": state}, now)
