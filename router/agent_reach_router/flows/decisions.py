"""What people may do to a run, where that differs from what they do to other tasks."""

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict, invalid_field
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import Error, Resolution, TaskRecord, Verdict
from agent_reach.server.settings import Settings
from agent_reach_router.flows import rules
from agent_reach_router.tasks import requests
from agent_reach_router.tasks.entry import Entry
from agent_reach_router.tasks.flow_state import Answer, FlowState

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


def new_retry(old: Entry, task_id: str | None, settings: Settings, now: float) -> Entry:
    """A step that was undone is done anew, with all that followed it. Other finished work stands.

    The id comes from the old run, which so has only one retry. A second would take for done what
    the first had done and then undone. The id that was asked for only tells repeats apart.
    """
    before = old.flow
    entry = requests.new_retry(old, codec.digest(before.nonce), settings, now)
    entry.record.request = replace(entry.record.request, task_id=task_id)
    flow, states = before.definition, {each.step_id: each.state for each in old.record.steps}
    if "compensation_failed" in states.values():
        raise Conflict("wrong_state", "cannot retry a run that is only partly undone")
    undone = {step_id for step_id in states if states[step_id] == "compensated"}
    anew = {step_id for step_id in states if undone & {step_id, *flow.earlier[step_id]}}
    entry.progress.flow = FlowState(
        flow,
        new_id(),
        [before.nonce, *before.earlier_nonces][:_MAX_EARLIER_RUNS],
        answers={name: each for name, each in before.answers.items() if each.output is not UNSET},
        rounds=before.rounds | {step_id: before.rounds.get(step_id, 0) + 1 for step_id in anew},
    )
    entry.record.steps = [
        shown if shown.state == "succeeded" and step.id not in anew else rules.pending(step)
        for step, shown in zip(flow.steps, old.record.steps, strict=True)
    ]
    return entry


def check_repeat(retry: TaskRecord, task_id: str | None) -> None:
    if retry.request.task_id != task_id:
        detail = f"this run has been retried already, as {retry.task_id}; go on from that one"
        raise Conflict("wrong_state", detail)
