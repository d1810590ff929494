"""Whom a hop may still go to, and what is sent there. All of it is read off the attempts so far."""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol.hops import HopRequest, Next, Rejection
from agent_reach.protocol.tasks import Attempt, MatchedBy, Task
from agent_reach_hosting.settings import Settings
from agent_reach_router.placement import policies
from agent_reach_router.placement.fleet import REMEMBERED_SEC
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.tasks import backoff, context
from agent_reach_router.tasks.execution import ActiveAttempt
from agent_reach_router.tasks.stored_task import StoredTask


def for_new(task: Task, may_use: tuple[str, ...], settings: Settings) -> list[PlacementRequest]:
    found = _own_and_fallback(task, task.payload, task.zone, may_use)
    found = [replace(each, away_sec=settings.router.route_timeout_grace) for each in found]
    if task.policy != "health" or task.affinity_key:
        task = replace(task, context=context.start(task.task_id or "", task.context))
        found = [_preferring(each, task, settings) for each in found]
    return found


def placement_requests(task: StoredTask, settings: Settings) -> list[PlacementRequest]:
    """The ways to place the present hop, best first. None if its attempts are used up."""
    execution, request, tried = task.execution, task.record.request, task.round
    may_use = _may_use(execution.acting_id, settings)
    found = _own_and_fallback(execution.next or request, task.payload, request.zone, may_use)
    if hint := execution.suggestion:
        payload = task.payload if hint.payload is UNSET else hint.payload
        may_use = _may_use(_last_to_reject(task), settings)
        hinted = _own_and_fallback(hint, payload, request.zone, may_use)
        found = [replace(each, suggested=True) for each in hinted] + found
    if approval := task.approval:  # what a person saw goes before all else
        approved = approval.ref
        could_be = [each for each in found if each.skill_id in (None, approved)]
        found = [replace(each, skill_id=approved) for each in could_be] + found
    if asked := execution.asked:
        its_own = {"agent_id": asked.agent_id, "skill_id": asked.skill_id, "intent": None}
        could_be = [each for each in found if each.skill_id in (None, asked.skill_id)]
        found = [replace(each, **its_own, last_resort=True) for each in could_be]
    if request.policy != "health" or request.affinity_key or execution.session:
        request = replace(request, affinity_key=request.affinity_key or execution.session)
        request = replace(request, task_id=task.record.task_id, context=task.record.context)
        found = [_preferring(each, request, settings) for each in found]
    if execution.depth or settings.agents or any(each.intent for each in found):
        away_sec = REMEMBERED_SEC if task.is_accepted else settings.router.route_timeout_grace
        whose = {"depth": execution.depth, "identity_id": task.record.identity_id}
        found = [replace(each, **whose, away_sec=away_sec) for each in found]
    if not tried:
        return found
    history = {
        "max_suspects": backoff.max_suspects(tried),
        "rejected_by": {
            (each.agent_id, each.skill_id) for each in tried if each.status == "rejected"
        },
        "tried": {each.instance_id for each in tried if _reflects_on_instance(each)},
        "stalled": {each.instance_id for each in tried if each.status == "timed_out"},
    }
    return [
        replace(each, **history)
        for each in found
        if backoff.spent(tried, on_fallback=each.matched_by == "fallback_tags")
        < settings.router.max_attempts
    ]


def to_be_sent(task: StoredTask, payload: Any) -> dict[str, Any]:
    """The part of a hop request that does not depend on the attempt."""
    record, hop = task.record, task.execution.hop
    return {
        "task_id": record.task_id,
        "hop": hop,
        "payload": payload,
        "intent": task.wanted.intent or record.request.intent,
        "context": record.context,
        "task_payload": record.request.payload if hop > 1 else None,
        "previous": [each.output for each in record.attempts if each.status == "handoff"],
        "rejections": [
            Rejection(each.agent_id, each.skill_id, each.error.detail)
            for each in record.attempts
            if each.hop == hop and each.status == "rejected" and each.error
        ],
    }


def hop_request(task: StoredTask, active: ActiveAttempt, now: float) -> HopRequest:
    attempt, remaining_sec = task.record.attempts[-1], max(task.time_left_sec(now), 0)
    record = task.record
    return HopRequest(
        attempt=attempt.attempt,
        instance_id=attempt.instance_id,
        hop_token=active.hop_token,
        skill_id=attempt.skill_id,
        timeout_sec=round(min(active.timeout_sec or remaining_sec, remaining_sec), 3),
        traceparent=task.attempt_traceparent,
        root_task_id=record.root_task_id,
        caller_id=record.identity_id,
        labels=record.request.labels,
        on_behalf_of=record.request.on_behalf_of,
        session_id=record.request.session_id,
        is_repeat=task.is_repeat,
        **to_be_sent(task, task.payload_of(active)),
    )


def _own_and_fallback(
    wanted: Task | Next, payload: Any, zone: str | None, may_use: tuple[str, ...]
) -> list[PlacementRequest]:
    matched_by: MatchedBy = "skill_id" if wanted.skill_id else "tags"
    intent = None if wanted.skill_id else wanted.intent
    own = PlacementRequest(
        wanted.tags, wanted.skill_id, payload, matched_by, zone, may_use, intent=intent
    )
    if not wanted.fallback_tags:
        return [own]
    fallback = PlacementRequest(wanted.fallback_tags, None, payload, "fallback_tags", zone, may_use)
    return [replace(own, last_resort=False), fallback, own]


def _preferring(request: PlacementRequest, task: Task, settings: Settings) -> PlacementRequest:
    """A policy sees the task as if it had been submitted for this hop."""
    at_hop = replace(
        task,
        tags=list(request.tags),
        skill_id=request.skill_id,
        intent=request.intent or task.intent,
        payload=request.payload,
    )
    reference = policies.references(settings).get(task.policy)
    return replace(request, preference=policies.Preference(at_hop, reference))


def _may_use(identity_id: str | None, settings: Settings) -> tuple[str, ...]:
    if not settings.agents or identity_id is None:
        return ("*",)
    identity = settings.identities.get(identity_id)
    if identity is None and any(each.agent_id == identity_id for each in settings.external_agents):
        return ("*",)  # it hands off only where its settings say
    return identity.may_use if identity else ()


def _reflects_on_instance(attempt: Attempt) -> bool:
    """Whether an instance can be reached is its own state, and says nothing of this hop."""
    return attempt.status not in ("rejected", "suspended") and not backoff.was_deferred(attempt)


def _last_to_reject(task: StoredTask) -> str:
    return next(each.agent_id for each in reversed(task.round) if each.status == "rejected")
