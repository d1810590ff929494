"""The rules of the hop loop: what comes before an attempt, and what follows from its outcome."""

from itertools import takewhile
from random import Random
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.hops import Deferred, Done, Failed, HandedOff, Rejected
from agent_reach.protocol.manifest import Skill
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Attempt, AttemptStatus, Error, Hold, Reason, Waiting
from agent_reach_hosting.protocol.context import check_context
from agent_reach_hosting.schemas import Schema
from agent_reach_hosting.settings import Settings
from agent_reach_router.placement.member import Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.tasks import backoff, context, routing
from agent_reach_router.tasks.hop_tokens import new_hop_token
from agent_reach_router.tasks.lifecycle import Move
from agent_reach_router.tasks.stored_task import Approval, Entry, Flight
from agent_reach_router.transports.channel import Outcome, TransportError

_VISITS_THAT_MAKE_A_LOOP = 3
# The record keeps this many of a hop's attempts that cost nothing. The timeline has them all.
_MAX_FREE_ATTEMPTS = 20


class Excuses(NamedTuple):
    """Why an attempt's failure may be no fault of its task."""

    is_outage: bool = False  # its skill is failing for everyone
    had_company: bool = False  # other hops were on its instance
    was_waiting: bool = False  # its handler was not at work


_NO_EXCUSES = Excuses()


def reason_to_hold(entry: Entry, demand: PlacementRequest, offer: Offer) -> tuple[Move, str] | None:
    """Why a person must look before this hop goes to this offer, if one must."""
    progress, skill = entry.progress, offer.skill
    if progress.visits:
        visits = progress.visits.count(_visit(skill.skill_id, demand.payload)) + 1
        if visits >= _VISITS_THAT_MAKE_A_LOOP:
            return "ask_person", f"a loop: {skill.skill_id} would get the same payload a third time"
    if entry.record.context["approval_required"]:
        return "ask_approval", "the context asks for approval"
    if skill.approval_required and progress.approval != Approval.of(skill.skill_id, demand.payload):
        return "ask_approval", f"the skill {skill.skill_id} asks for approval"
    return None


def dispatch(
    demand: PlacementRequest, offer: Offer, entry: Entry, settings: Settings, now: float
) -> None:
    """Start an attempt at the offer, unless a person must look first."""
    record, progress, skill = entry.record, entry.progress, offer.skill
    if demand.matched_by != "fallback_tags" and not demand.suggested:
        _fit(skill, entry, now)
    if why := reason_to_hold(entry, demand, offer):
        pending = routing.to_be_sent(entry, demand.payload)
        if why[0] == "ask_approval":  # as the agent will get it, once the flag is cleared
            pending["context"] = record.context | {"approval_required": False}
        pending |= {"agent_id": offer.agent_id, "skill_id": skill.skill_id}
        entry.hold(*why, pending, settings, now)
        return
    entry.move("dispatch")
    if progress.clock_stopped_at and entry.has_yet_to_start_clock:
        entry.start_clock(now)
    last = record.attempts[-1] if record.attempts else None
    number = last.attempt + 1 if last and last.hop == progress.hop else 1
    who = offer.agent_id, offer.instance_id, skill.skill_id
    record.attempts.append(Attempt(progress.hop, number, *who, demand.matched_by, moment(now)))
    progress.flight = Flight(
        new_hop_token(record.task_id),
        skill.at_most_once,
        _hop_timeout_sec(skill, entry, settings),
        demand.payload if demand.suggested else UNSET,
        is_estimate=skill.timeout_sec is None,
    )
    placement = {
        "agent_id": offer.agent_id,
        "instance_id": offer.instance_id,
        "skill_id": skill.skill_id,
        "matched_by": demand.matched_by,
        "score": demand.score_at(offer),
    }
    if demand.preference:
        placement |= {"policy": record.request.policy, "affinity_key": record.request.affinity_key}
    entry.tell("attempt_started", placement, now)


def wait(why: Waiting, fitting: Offer | None, entry: Entry, settings: Settings, now: float) -> None:
    said = entry.record.waiting_for
    if not said or (said.reason, said.wanted) != (why.reason, why.wanted):
        entry.move("wait")
        entry.record.waiting_for = why
        if fitting:
            _fit(fitting.skill, entry, now)
        data = {"reason": why.detail, "code": why.reason, "agent_id": why.agent_id}
        entry.tell("queued", data, now)


def start_clock(entry: Entry, settings: Settings, now: float) -> None:
    entry.set_clock(now, stopped=False)


def give_back(waited_sec: float, stops: bool, entry: Entry, settings: Settings, now: float) -> None:
    """The time for which a parent has waited for sub-tasks, and may go on waiting."""
    if entry.progress.flight:
        entry.progress.deadline += waited_sec
        entry.tell("deadline_extended", {"sec": round(waited_sec, 3)}, now)
        if stops:
            entry.set_clock(now, stopped=True)


def find_nobody(reasons: list[Reason], entry: Entry, settings: Settings, now: float) -> None:
    entry.record.reasons = reasons
    last = entry.round[-1] if entry.round else None
    if last and last.status == "rejected":
        _ask_person("rejected, and no other candidate is left", entry, settings, now)
    elif last and last.status != "handed_back" and last.counts:
        entry.finish("fail", last.error, now)
    elif entry.record.request.on_unrouted == "needs_human":
        _ask_person("no agent fits", entry, settings, now)
    else:
        detail = f"no agent fits hop {entry.progress.hop}"
        if reasons:
            detail += ": " + ": ".join(filter(None, (reasons[0].skill_id, reasons[0].detail)))
        entry.finish("find_nobody", Error("unrouted", detail), now)


def cannot_place(error: Error, entry: Entry, settings: Settings, now: float) -> None:
    entry.finish("fail", error, now)


def time_out(entry: Entry, settings: Settings, now: float, seen: Error | None = None) -> None:
    """`seen` is the last error that others have met at the skill that it waits for."""
    if entry.time_left_sec(now) > 0:
        return
    record, why = entry.record, entry.record.waiting_for
    detail = f"the task's time ran out while hop {entry.progress.hop} was {record.state}"
    detail += f": {why.detail}" if why else ""
    own = next((each.error for each in reversed(entry.round) if each.error), None)
    if last := own or (seen if why and why.reason == "skill_failing" else None):
        detail += f"; the last error was {last.code}" + (f": {last.detail}" if own else "")
    entry.finish("time_out", Error("task_timeout", detail), now)


def follow_waits(
    stops_clock: bool, call_hold: Hold | None, entry: Entry, settings: Settings, now: float
) -> None:
    """A held call holds its task. The clock stops for that, and for some waits on sub-tasks."""
    if entry.at_rest and not entry.is_held_by_call:
        return
    if entry.record.hold and entry.record.hold != call_hold:
        carry_on(entry.record.hold.hold_id, entry, settings, now)
    if call_hold is not None:
        if not entry.at_rest:
            entry.take_hold("ask_approval", call_hold, now)
    elif not entry.at_rest:
        entry.set_clock(now, stopped=stops_clock)


def carry_on(hold_id: str, entry: Entry, settings: Settings, now: float) -> None:
    """The call that held the task has been decided."""
    if entry.is_held_by_call and entry.record.hold and entry.record.hold.hold_id == hold_id:
        entry.release(now)
        pause_if_requested(entry, settings, now)


def checked(outcome: Outcome, output_schema: Schema) -> Outcome:
    """An answer that breaks the skill's promises is a failed attempt."""
    if isinstance(outcome, HandedOff):
        try:
            check_context(outcome.context)
        except InvalidRequest as error:
            return Failed(Error("invalid_context", error.detail), retryable=True)
        if not outcome.next.names_someone:
            detail = "a handoff's `next` needs tags, a skill_id or an intent"
            return Failed(Error("invalid_handoff", detail), retryable=True)
        if outcome.output is UNSET and outcome.next.payload is UNSET:
            detail = "a handoff needs an `output`, or a `payload` in `next`"
            return Failed(Error("invalid_handoff", detail), retryable=True)
    if isinstance(outcome, Done | HandedOff):
        output = outcome.output
        if output is not UNSET and not output_schema.accepts(output):
            faults = "; ".join(map(str, output_schema.errors(output)))
            detail = f"the output does not fit the skill's schema: {faults}"
            return Failed(Error("invalid_output", detail), retryable=True)
    return outcome


def settle(
    outcome: Outcome, entry: Entry, settings: Settings, now: float, excuses: Excuses = _NO_EXCUSES
) -> None:
    """End the attempt in flight with its outcome, and decide what follows."""
    flight = entry.progress.flight
    if flight is None:
        return
    match outcome:
        case Done():
            entry.record.output = entry.record.attempts[-1].output = outcome.output
            entry.land("done", None, now)
            entry.finish("succeed", None, now)
        case HandedOff():
            _hand_off(outcome, flight, entry, settings, now)
        case Rejected():
            _reject(outcome, entry, settings, now)
        case Failed():
            entry.land("failed", outcome.error, now, traceback=outcome.traceback)
            if not outcome.retryable or flight.at_most_once:
                entry.finish("fail", outcome.error, now)
            else:
                counts = not excuses.is_outage and outcome.retry_after_sec is None
                _try_again(flight, entry, settings, now, counts=counts)
                asked_at = now + (outcome.retry_after_sec or 0)
                entry.progress.not_before = max(entry.progress.not_before, asked_at)
        case Deferred():
            _defer(outcome, flight, entry, settings, now)
        case TransportError():
            _recover(outcome, excuses, flight, entry, settings, now)
    if flight.timeout_sec and not (isinstance(outcome, TransportError) and outcome.code == "busy"):
        _make_up_for(entry, settings)
    pause_if_requested(entry, settings, now)


def pause_if_requested(entry: Entry, settings: Settings, now: float) -> None:
    """A flow's driver does this itself, between steps."""
    progress = entry.progress
    is_at_rest = entry.at_rest and not entry.is_held_by_call
    if progress.pause_requested and not (is_at_rest or progress.flight or progress.flow):
        entry.hold("pause", "paused by request", _pending(entry), settings, now)


def _hand_off(
    answer: HandedOff, flight: Flight, entry: Entry, settings: Settings, now: float
) -> None:
    record, progress = entry.record, entry.progress
    attempt = record.attempts[-1]
    merged, change = context.merge(record.context, answer.context, record.request.context)
    size, max_size = len(codec.to_json(merged)), settings.limits.max_context_bytes
    if size > max_size:  # the hop has failed, so a retry does it again and cannot skip its change
        detail = f"{attempt.skill_id} grew the context past limits.max_context_bytes ({max_size})"
        error = Error("context_too_large", detail)
        entry.land("failed", error, now)
        entry.finish("fail", error, now)
        return
    if answer.output is not UNSET:
        record.output = attempt.output = answer.output
    entry.land("handoff", None, now)
    if entry.is_held_by_call:
        entry.release(now)
    data = {"next": answer.next, "context_change": change, "context_bytes": size}
    entry.tell("handoff", data, now)
    progress.visits.append(_visit(attempt.skill_id, entry.payload_of(flight)))
    payload = answer.output if answer.next.payload is UNSET else answer.next.payload
    progress.next = replace(answer.next, payload=payload)
    progress.hop += 1
    progress.round_start = len(record.attempts)
    progress.acting_id = attempt.agent_id
    progress.suggestion = progress.approval = None
    progress.has_fitted, progress.not_before = False, 0.0
    record.context = merged
    if progress.hop > settings.router.max_hops:
        detail = f"the task has used up router.max_hops ({settings.router.max_hops})"
        entry.finish("fail", Error("too_many_hops", detail), now)


def _reject(answer: Rejected, entry: Entry, settings: Settings, now: float) -> None:
    entry.land("rejected", Error("rejected", answer.reason), now)
    entry.progress.suggestion = answer.next if answer.next and answer.next.names_someone else None
    in_a_row = len(list(takewhile(lambda each: each.status == "rejected", reversed(entry.round))))
    if in_a_row >= settings.router.max_rejections:
        _ask_person(f"rejected {in_a_row} times in a row: {answer.reason}", entry, settings, now)


def _defer(answer: Deferred, flight: Flight, entry: Entry, settings: Settings, now: float) -> None:
    entry.land("failed", Error("retry_later", answer.detail), now, is_put_off=True)
    random = Random(flight.hop_token)
    if answer.after_sec is None:
        pause_sec = backoff.pause_sec(entry.round, settings.router.retry_backoff_sec, random)
    else:
        pause_sec = backoff.deferral_sec(answer.after_sec, entry.round, random)
    entry.progress.not_before = now + pause_sec
    _trim_attempts(entry)


def _recover(
    failure: TransportError,
    excuses: Excuses,
    flight: Flight,
    entry: Entry,
    settings: Settings,
    now: float,
) -> None:
    error = Error(failure.code, failure.detail)
    if failure.code == "busy":  # no attempt was made after all
        entry.tell("busy", {"instance_id": entry.record.attempts[-1].instance_id}, now)
        entry.record.attempts.pop()
        return entry.end_flight(now)
    is_isolated = backoff.max_suspects(entry.round) == 1
    if failure.code == "handed_back":
        entry.land("handed_back", error, now)
    else:
        status: AttemptStatus = "timed_out" if failure.code == "hop_timeout" else "failed"
        entry.land(status, error, now, is_put_off=failure.code == "unreachable")
    if flight.at_most_once and failure.code != "unreachable":
        reason = f"an at_most_once hop may have started, and did not finish: {failure.detail}"
        _ask_person(reason, entry, settings, now)
    elif failure.code in ("unreachable", "handed_back"):
        entry.record.attempts[-1].counts = False
        _trim_attempts(entry)
    elif failure.code == "connection_lost":
        is_excused = excuses.was_waiting or (excuses.had_company and not is_isolated)
        _try_again(flight, entry, settings, now, counts=not is_excused)
    else:
        _try_again(flight, entry, settings, now, counts=not excuses.is_outage)


def _try_again(
    flight: Flight, entry: Entry, settings: Settings, now: float, *, counts: bool
) -> None:
    attempt = entry.record.attempts[-1]
    attempt.counts = counts
    if not routing.demands(entry, settings):
        return entry.finish("fail", attempt.error, now)
    failed = backoff.failures(entry.round, on_fallback=attempt.matched_by == "fallback_tags")
    first_sec, random = settings.router.retry_backoff_sec, Random(flight.hop_token)
    entry.progress.not_before = now + backoff.pause_sec(failed, first_sec, random)
    return _trim_attempts(entry)


def _fit(skill: Skill[str], entry: Entry, now: float) -> None:
    """The hop has found its skill. The default deadline lasts as long as that may take."""
    if not entry.progress.has_fitted and skill.timeout_sec and not entry.is_firm:
        entry.progress.deadline += max(skill.timeout_sec - entry.remaining_sec(now), 0)
    entry.progress.has_fitted = True


def _make_up_for(entry: Entry, settings: Settings) -> None:
    """The default deadline does not count an attempt that had a timeout of its own. Attempts that
    cost nothing have no other bound, so it counts those once there have been several.
    """
    free = sum(not each.counts for each in entry.round)
    is_owed = entry.record.attempts[-1].counts or free <= settings.router.max_attempts
    if is_owed and not entry.is_firm:
        entry.progress.deadline += (entry.record.attempts[-1].duration_ms or 0) / 1000


def _trim_attempts(entry: Entry) -> None:
    free = [each for each in entry.round if not each.counts]
    if len(free) > _MAX_FREE_ATTEMPTS:
        entry.record.attempts.remove(free[0])


def _ask_person(reason: str, entry: Entry, settings: Settings, now: float) -> None:
    entry.hold("ask_person", reason, _pending(entry), settings, now)


def _pending(entry: Entry) -> dict[str, Any]:
    wanted = entry.wanted
    return routing.to_be_sent(entry, entry.payload) | {
        "tags": wanted.tags,
        "skill_id": wanted.skill_id,
    }


def _hop_timeout_sec(skill: Skill[str], entry: Entry, settings: Settings) -> float | None:
    """One that is only estimated doubles with each attempt that it has cut off."""
    grace_sec = settings.router.route_timeout_grace
    if skill.timeout_sec or not skill.avg_duration_sec:
        return skill.timeout_sec and skill.timeout_sec + grace_sec
    cut_off = sum(each.status == "timed_out" for each in entry.round)
    return (2 * skill.avg_duration_sec + grace_sec) * 2.0**cut_off


def _visit(skill_id: str, payload: Any) -> str:
    return codec.digest([skill_id, payload])
