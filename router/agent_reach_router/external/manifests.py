"""The manifest of an external agent: what it says of itself, overridden by the settings."""

from typing import Any

import msgspec
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.manifest import HANDS_OFF, JsonSchema, Manifest, Runtime, Skill
from agent_reach.protocol.names import Name, Tag
from agent_reach_hosting.protocol.snapshot import MAX_MESSAGE, MAX_WARNINGS
from agent_reach_hosting.settings import Limits
from agent_reach_hosting.settings.external import ExternalAgent
from agent_reach_router.transports.connector import Connector

_MAX_TAGS = 64
_MAX_DISPLAY_NAME = 256


def bare(entry: ExternalAgent) -> Manifest[JsonSchema]:
    runtime = Runtime(
        entry.connection.shown,
        entry.connection.protocol,
        max_concurrency=entry.max_concurrency,
        zone=entry.zone,
    )
    return Manifest(entry.agent_id, runtime, tags=list(entry.tags[:_MAX_TAGS]))


def build(
    entry: ExternalAgent, connector: Connector, limits: Limits
) -> tuple[Manifest[JsonSchema], list[str]]:
    """Also returns warnings, for what was left out and for settings that name nothing."""
    listing, redact = connector.listing, connector.redact
    names = {skill.skill_id for skill in listing.skills}
    unknown = sorted({*entry.only, *entry.skills} - names)
    warnings = [f"the settings name {name}, which it does not offer" for name in unknown]
    skills: dict[str, Skill[JsonSchema]] = {}
    for theirs in (skill for skill in listing.skills if entry.offers(skill.skill_id)):
        name, skill = theirs.skill_id, _with_settings(theirs, entry)
        if not _fits(skill.skill_id, Name):
            warnings.append(f"{name!r} is left out: that cannot be a skill_id, so give it another")
        elif skill.skill_id in skills or entry.name_of(skill.skill_id) != name:
            warnings.append(f"{name} is left out: another skill has that id")
        elif _is_too_deep(skill, limits.max_nesting):
            warnings.append(f"{name} is left out: a schema is deeper than limits.max_nesting")
        else:
            skills[skill.skill_id] = replace(skill, description=redact.text(skill.description))
    display_name = redact.text(listing.display_name or "")[:_MAX_DISPLAY_NAME] or None
    manifest = replace(bare(entry), skills=list(skills.values()), display_name=display_name)
    remarks = [redact.text(each)[:MAX_MESSAGE] for each in warnings + listing.warnings]
    return redact.schemas(manifest), remarks[:MAX_WARNINGS]


def _with_settings(skill: Skill[JsonSchema], entry: ExternalAgent) -> Skill[JsonSchema]:
    settings = entry.skill_settings(skill.skill_id)
    tags = dict.fromkeys(tag for tag in (*settings.tags, *skill.tags) if _fits(tag, Tag))
    output = skill.output_schema
    if settings.next and isinstance(output, dict):
        output = output | {HANDS_OFF: True}
    return replace(
        skill,
        output_schema=output,
        skill_id=settings.skill_id or "",
        tags=list(tags)[:_MAX_TAGS],
        timeout_sec=settings.timeout_sec,
        at_most_once=skill.at_most_once if settings.at_most_once is None else settings.at_most_once,
        approval_required=bool(settings.approval_required),
    )


def _is_too_deep(skill: Skill[JsonSchema], max_nesting: int) -> bool:
    """Where it will stand in a probe, all of which the registry would refuse."""
    try:
        codec.parse(codec.to_json({"manifest": {"skills": [skill]}}), object, max_nesting)
    except InvalidRequest:
        return True
    return False


def _fits(value: str, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True
