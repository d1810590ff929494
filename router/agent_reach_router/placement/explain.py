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

DETAILS = {
    "not_permitted": "may_use does not allow this skill",
    "wrong_zone": "it does not run in the task's zone",
    "drained": "an operator has drained it",
    "rejected": "it rejected this hop",
}


def explain(fleet: Fleet, demands: Iterable[PlacementRequest], now: float) -> list[Reason]:
    reasons = (each for demand in demands for each in _reasons(fleet, demand, now))
    return list(islice(_distinct(reasons), _MAX_REASONS))


def _reasons(fleet: Fleet, demand: PlacementRequest, now: float) -> Iterator[Reason]:
    groups = fleet.lookup(demand.tags, demand.skill_id)
    if not groups and (demand.tags or demand.skill_id or not demand.doubts):
        has_left = fleet.lost_at(demand.tags, demand.skill_id, now - REMEMBERED_SEC) is not None
        advice = '; one has left lately, and on_unrouted="wait" would wait for it' * has_left
        yield Reason("no_match", _no_match(fleet, demand) + advice)
    yield from demand.doubts
    for group in groups:
        errors = group.input_schema.errors(demand.payload)
        for offer in group.offers:
            who = offer.agent_id, offer.skill.skill_id
            code = ruled_out(offer, demand, now)
            if code in DETAILS:
                yield Reason(code, DETAILS[code], *who)
            if code is None and not errors and demand.preference:
                detail = f"the policy {demand.preference.task.policy!r} left it out"
                yield Reason("policy", detail, *who)
            if code not in ("not_permitted", "not_meant"):
                for error in errors:
                    yield Reason("schema_mismatch", str(error), *who, error.pointer)


def _no_match(fleet: Fleet, demand: PlacementRequest) -> str:
    if not demand.tags and not demand.skill_id:
        return "there is no skill to match the intent with, or router.intent.matcher is none"
    if demand.skill_id and not fleet.lookup([], demand.skill_id):
        skill_ids = (key for member in fleet.members.values() for key in member.offers)
        hint = _nearest(demand.skill_id, skill_ids)
        return f"no live agent has the skill {demand.skill_id!r}{hint}"
    for tag in demand.tags:
        if fold_tag(tag) not in fleet.tags:
            return f"no live skill has the tag {tag!r}{_nearest(fold_tag(tag), fleet.tags)}"
    skill = f" and the id {demand.skill_id!r}" if demand.skill_id else ""
    return f"no one skill has all of the tags {', '.join(demand.tags)}{skill}"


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
