"""Why candidates fell out. Built only when nothing fits, so a placed hop never pays for it."""

import difflib
from collections.abc import Iterable, Iterator
from itertools import islice

from agent_reach.protocol.names import fold_tag
from agent_reach.protocol.tasks import Reason
from agent_reach_router.placement.fleet import REMEMBERED_SEC, Fleet
from agent_reach_router.placement.place import PlacementRequest, ruled_out

_MAX_REASONS = 50
_MAX_NAMES_TO_COMPARE = 500

# Rejections are told from the task's attempts, which have the agents' own words.
DETAILS = {
    "not_permitted": "may_use does not allow this skill",
    "wrong_zone": "it does not run in the task's zone",
    "drained": "an operator has drained it",
}


def explain(fleet: Fleet, requests: Iterable[PlacementRequest], now: float) -> list[Reason]:
    reasons = (each for request in requests for each in _reasons(fleet, request, now))
    return list(islice(_distinct(reasons), _MAX_REASONS))


def _reasons(fleet: Fleet, request: PlacementRequest, now: float) -> Iterator[Reason]:
    groups = fleet.lookup(request.tags, request.skill_id)
    if not groups and (request.tags or request.skill_id or not request.doubts):
        has_left = fleet.lost_at(request.tags, request.skill_id, now - REMEMBERED_SEC) is not None
        advice = '; one has left lately, and on_unrouted="wait" would wait for it' * has_left
        yield Reason("no_match", _no_match(fleet, request) + advice)
    yield from request.doubts
    for group in groups:
        errors = group.input_schema.errors(request.payload)
        whose = f"version {group.release.version}: " if group.release else ""
        for offer in group.offers:
            who = offer.agent_id, offer.skill.skill_id
            code = ruled_out(offer, request, now)
            if code in DETAILS:
                yield Reason(code, DETAILS[code], *who)
            if code is None and not errors and request.preference:
                detail = f"the policy {request.preference.task.policy!r} left it out"
                yield Reason("policy", detail, *who)
            if code not in ("not_permitted", "not_meant"):
                for error in errors:
                    yield Reason("schema_mismatch", f"{whose}{error}", *who, error.pointer)


def _no_match(fleet: Fleet, request: PlacementRequest) -> str:
    if not request.tags and not request.skill_id:
        return "there is no skill to match the intent with, or router.intent.matcher is none"
    if request.skill_id and not fleet.lookup([], request.skill_id):
        skill_ids = (key for member in fleet.members.values() for key in member.offers)
        hint = _nearest(request.skill_id, skill_ids)
        return f"no live agent has the skill {request.skill_id!r}{hint}"
    for tag in request.tags:
        if fold_tag(tag) not in fleet.tags:
            return f"no live skill has the tag {tag!r}{_nearest(fold_tag(tag), fleet.tags)}"
    skill = f" and the id {request.skill_id!r}" if request.skill_id else ""
    return f"no one skill has all of the tags {', '.join(request.tags)}{skill}"


def _nearest(name: str, names: Iterable[str]) -> str:
    known = set(islice(names, _MAX_NAMES_TO_COMPARE))
    return "".join(
        f"; did you mean {each!r}?"
        for each in difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    )


def _distinct(reasons: Iterable[Reason]) -> Iterator[Reason]:
    """Replicas fall out for the same reasons."""
    seen = set()
    for reason in reasons:
        if reason not in seen:
            seen.add(reason)
            yield reason
