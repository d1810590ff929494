"""The rules of the hop loop: what comes before an attempt, and while it runs."""

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.manifest import Skill
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Attempt, Error, HoldKind, Reason, Waiting
from agent_reach_hosting.settings import Settings
from agent_reach_router.placement.member import Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.tasks import outcomes, routing, waiting
from agent_reach_router.tasks.execution import ActiveAttempt
from agent_reach_router.tasks.hop_tokens import new_hop_token
from agent_reach_router.tasks.stored_task import PAUSE, StoredTask

_VISITS_THAT_MAKE_A_LOOP = 3


def advance(task: StoredTask, settings: Settings, now: float) -> None:
    waiting.follow(task, now)
    execution = task.execution
    is_open = not task.record.finished_at and (not task.at_rest or execution.is_held_indirectly)
    if execution.has_returned and not execution.suspended_on and is_open:
        if not task.at_rest:
            task.move("dispatch")
        outcomes.succeed_unless_promised(task, now)
    if execution.suspended_on and not task.record.finished_at:
        follow_subtasks(False, task, settings, now)
        time_out(task, settings, now)
    if (
        execution.pause_requested
        and not execution.attempt
        and (not task.at_rest or execution.is_held_indirectly)
    ):
        task.open_hold(
            PAUSE, "pause", "paused by request", outcomes.to_be_decided(task), settings, now
        )


def reason_to_hold(
    task: StoredTask, request: PlacementRequest, offer: Offer
) -> tuple[HoldKind, str] | None:
    """Why this hop needs a person before it goes to this offer, if it does."""
    execution, skill, approval = task.execution, offer.skill, task.approval
    if execution.visits:
        visits = execution.visits.count(outcomes.visit(skill.skill_id, request.payload)) + 1
        if visits >= _VISITS_THAT_MAKE_A_LOOP:
            return "human", f"a loop: {skill.skill_id} would get the same payload a third time"
    if task.record.context["approval_required"]:
        return "approval", "the context asks for approval"
    if skill.approval_required and not (
        approval
        and (approval.ref, approval.content) == (skill.skill_id, codec.digest(request.payload))
    ):
        return "approval", f"the skill {skill.skill_id} asks for approval"
    return None


def dispatch(
    request: PlacementRequest, offer: Offer, task: StoredTask, settings: Settings, now: float
) -> None:
    """Start an attempt at the offer, unless it needs a person first."""
    record, execution, skill = task.record, task.execution, offer.skill
    if request.matched_by != "fallback_tags" and not request.suggested:
        _fit(skill, task, now)
    if why := reason_to_hold(task, request, offer):
        pending = routing.to_be_sent(task, request.payload)
        if why[0] == "approval":  # as the agent will get it, once the flag is cleared
            pending["context"] = record.context | {"approval_required": False}
        pending |= {"agent_id": offer.agent_id, "skill_id": skill.skill_id}
        kind, reason = why
        key = task.approval_key if kind == "approval" else outcomes.QUESTION
        shown = skill.skill_id, codec.digest(request.payload)
        task.open_hold(key, kind, reason, pending, settings, now, *shown)
        return
    task.move("dispatch")
    if task.waits.wake_count:  # the last attempt's signals and timers are withdrawn
        task.waits = replace(task.waits, waiting_for=None, blocked=())
    if execution.clock_stopped_at and task.has_yet_to_start_clock:
        task.start_clock(now)
    last = record.attempts[-1] if record.attempts else None
    number = last.attempt + 1 if last and last.hop == execution.hop else 1
    who = offer.agent_id, offer.instance_id, skill.skill_id
    record.attempts.append(Attempt(execution.hop, number, *who, request.matched_by, moment(now)))
    execution.attempt = ActiveAttempt(
        new_hop_token(record.task_id),
        skill.at_most_once,
        _hop_timeout_sec(skill, task, settings),
        request.payload if request.suggested else UNSET,
        is_estimate=skill.timeout_sec is None,
    )
    placement = {
        "agent_id": offer.agent_id,
        "instance_id": offer.instance_id,
        "skill_id": skill.skill_id,
        "matched_by": request.matched_by,
        "score": request.score_at(offer),
    }
    if version := offer.version:
        record.attempts[-1].version = placement["version"] = version
    if request.preference:
        placement |= {"policy": record.request.policy, "affinity_key": record.request.affinity_key}
    task.add_event("attempt_started", placement, now)


def wait(
    why: Waiting, fitting: Offer | None, task: StoredTask, settings: Settings, now: float
) -> None:
    said = task.record.waiting_for
    if not said or (said.reason, said.wanted) != (why.reason, why.wanted):
        task.move("wait")
        task.record.waiting_for = why
        if fitting:
            _fit(fitting.skill, task, now)
        data = {"reason": why.detail, "code": why.reason, "agent_id": why.agent_id}
        task.add_event("queued", data, now)


def start_clock(task: StoredTask, settings: Settings, now: float) -> None:
    task.set_clock(now, stopped=False)


def give_back(
    waited_sec: float, stops: bool, task: StoredTask, settings: Settings, now: float
) -> None:
    """The time for which a parent has waited for sub-tasks, and may go on waiting."""
    if task.execution.attempt:
        task.execution.deadline += waited_sec
        task.add_event("deadline_extended", {"sec": round(waited_sec, 3)}, now)
        if stops:
            task.set_clock(now, stopped=True)


def find_nobody(reasons: list[Reason], task: StoredTask, settings: Settings, now: float) -> None:
    task.record.reasons = outcomes.rejections(task) + reasons
    last = task.round[-1] if task.round else None
    if last and last.status == "rejected":
        outcomes.ask_person("rejected, and no other candidate is left", task, settings, now)
    elif last and last.status != "handed_back" and last.counts:
        task.finish("fail", last.error, now)
    elif (
        task.record.request.on_unrouted == "needs_human"
        or task.execution.rerouted_hop == task.execution.hop
    ):
        outcomes.ask_person("no agent fits", task, settings, now)
    else:
        detail = f"no agent fits hop {task.execution.hop}"
        if reasons:
            detail += ": " + ": ".join(filter(None, (reasons[0].skill_id, reasons[0].detail)))
        task.finish("find_nobody", Error("unrouted", detail), now)


def cannot_place(error: Error, task: StoredTask, settings: Settings, now: float) -> None:
    task.finish("fail", error, now)


def time_out(task: StoredTask, settings: Settings, now: float, seen: Error | None = None) -> None:
    """`seen` is the last error that others have met at the skill that it waits for."""
    if task.time_left_sec(now) > 0:
        return
    record, why = task.record, task.record.waiting_for
    detail = f"the task's time ran out while hop {task.execution.hop} was {record.state}"
    detail += f": {why.detail}" if why else ""
    own = next((each.error for each in reversed(task.round) if each.error), None)
    if last := own or (seen if why and why.reason == "skill_failing" else None):
        detail += f"; the last error was {last.code}" + (f": {last.detail}" if own else "")
    task.finish("time_out", Error("task_timeout", detail), now)


def follow_subtasks(is_working: bool, task: StoredTask, settings: Settings, now: float) -> None:
    """A firm deadline's clock stops for holds below it, and the default's for any long wait."""
    waiting.follow(task, now)
    waits, execution = task.waits, task.execution
    if task.record.attempts and task.record.state in ("queued", "running") and not execution.gate:
        is_long = execution.clock_stopped_at is not None or not is_working
        is_excused = waits.has_subtasks and is_long and not task.is_firm
        task.set_clock(now, stopped=waits.is_blocked_below or is_excused)


def _fit(skill: Skill[str], task: StoredTask, now: float) -> None:
    """The hop has found its skill. The default deadline lasts as long as that may take."""
    if not task.execution.has_fitted and skill.timeout_sec and not task.is_firm:
        task.execution.deadline += max(skill.timeout_sec - task.remaining_sec(now), 0)
    task.execution.has_fitted = True


def _hop_timeout_sec(skill: Skill[str], task: StoredTask, settings: Settings) -> float | None:
    """One that is only estimated doubles with each attempt that it has cut off."""
    grace_sec = settings.router.route_timeout_grace
    if skill.timeout_sec or not skill.avg_duration_sec:
        return skill.timeout_sec and skill.timeout_sec + grace_sec
    cut_off = sum(each.status == "timed_out" for each in task.round)
    return (2 * skill.avg_duration_sec + grace_sec) * 2.0**cut_off
