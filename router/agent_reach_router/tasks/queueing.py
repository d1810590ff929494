"""A task that no agent has yet: whether it waits, for whom, and what its record says of that."""

import math
from typing import NamedTuple

from agent_reach.protocol.tasks import WaitReason
from agent_reach_hosting.settings import Settings
from agent_reach_router.placement.fleet import REMEMBERED_SEC, Fleet
from agent_reach_router.placement.member import Offer
from agent_reach_router.placement.place import PlacementRequest, awaited_offer, last_seen_at
from agent_reach_router.tasks import backoff
from agent_reach_router.tasks.stored_task import StoredTask

_DETAILS: dict[WaitReason, str] = {
    "agents_busy": "every agent for {wanted} is busy",
    "agent_away": "the agent for {wanted} has left or is drained, and no live one fits this hop",
    "agent_unreachable": "no agent for {wanted} is answering",
    "skill_failing": "{wanted} is failing on every instance, so single tasks probe it",
    "no_agent": "no agent fits {wanted} yet",
    "backoff": "an attempt at {wanted} has failed, and the next is not due yet",
    "retry_later": "the agent for {wanted} has asked to be tried again later",
    "matching": "its intent is being matched",
    "settings_incomplete": "server.yaml has just lost the identity that asked for {wanted}",
}
_MAX_INTENT_CHARS = 60


class Wait(NamedTuple):
    reason: WaitReason
    offer: Offer | None = None  # one of those that are waited for
    until: float = math.inf  # monotonic
    cause: str = ""  # what its reason leaves unsaid


def for_agent(
    task: StoredTask,
    alternatives: list[PlacementRequest],
    fleet: Fleet,
    settings: Settings,
    now: float,
) -> Wait | None:
    """None if the hop is to be given up, as no live skill fits it."""
    for request in alternatives:
        if task.is_accepted:
            if offer := awaited_offer(fleet, request, now - REMEMBERED_SEC, now):
                return Wait("agent_away", offer)
            # This router may be too new to remember who it was.
            is_own = request.matched_by != "fallback_tags" and not request.suggested
            if (
                is_own
                and task.execution.has_fitted
                and not fleet.lookup(request.tags, request.skill_id)
            ):
                return Wait("agent_away")
        else:
            grace_sec = settings.router.route_timeout_grace
            if (left_at := last_seen_at(fleet, request, since=now - grace_sec)) is not None:
                return Wait("agent_away", until=left_at + grace_sec)
    was_rejected = any(each.status == "rejected" for each in task.round[-1:])
    if alternatives and task.record.request.on_unrouted == "wait" and not was_rejected:
        return Wait("no_agent")
    return None


def for_backoff(
    task: StoredTask, request: PlacementRequest, offer: Offer, now: float
) -> WaitReason | None:
    """While the next attempt is not due. The first move to another healthy instance always is."""
    last = task.record.attempts[-1]
    if backoff.was_deferred(last) and last.error and last.error.code == "retry_later":
        return "retry_later"
    failed = backoff.failures(task.round, on_fallback=request.matched_by == "fallback_tags")
    is_fresh = offer.instance_id not in request.tried and not offer.is_doubtful(now)
    return None if is_fresh and len(failed) <= 1 else "backoff"


def patience_sec(task: StoredTask, now: float) -> float:
    """Until a sub-task's clock starts without an attempt, as it must if none will ever be made."""
    told = task.record.waiting_for
    if not task.has_yet_to_start_clock or told is None or told.reason == "agents_busy":
        return math.inf
    return told.since.timestamp() + REMEMBERED_SEC - now


def wanted_in_words(task: StoredTask, offer: Offer | None) -> str:
    if offer:
        return offer.skill.skill_id
    wanted = task.wanted
    return wanted.skill_id or ", ".join(wanted.tags) or (wanted.intent or "")[:_MAX_INTENT_CHARS]


def detail(wait: Wait, wanted: str) -> str:
    said = _DETAILS[wait.reason].format(wanted=wanted)
    return f"{said}; {wait.cause}" if wait.cause else said


def rank(task: StoredTask) -> tuple[float, ...]:
    """Within a priority, work that has begun goes first, the deepest first: it frees others."""
    record, execution = task.record, task.execution
    return (
        -record.request.priority,
        -execution.depth,
        execution.hop == 1,
        record.created_at.timestamp(),
    )
