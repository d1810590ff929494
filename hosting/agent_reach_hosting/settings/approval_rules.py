"""The approval that an action needs, checked against its fallbacks, schema and approvers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from agent_reach_hosting.settings import expressions
from agent_reach_hosting.settings.approvals import Approval
from agent_reach_hosting.settings.sections import BadValue
from agent_reach_hosting.settings.targets import Action, Target

# With any of these, a schema's `properties` may not be all that it takes.
_OPEN_ENDED = {"$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties", "dependentSchemas"}
_ALWAYS = Approval()


def approval_of(action: Action | None) -> Approval | None:
    """In either of its spellings."""
    if action is None:
        return None
    return action.approval or (_ALWAYS if action.approval_required else None)


def check_approvals(
    key: str, chain: Sequence[Target], roles: Mapping[str, Collection[str]]
) -> None:
    """`chain` is a target and its fallbacks, and `roles` are each identity's."""
    target, *fallbacks = chain
    redacted = {name.casefold() for each in chain for name in each.redact}
    for name, action in (target.actions or {}).items():
        for link in fallbacks:
            if unmet := _unmet_by(action, (link.actions or {}).get(name)):
                detail = f"{name} {unmet} at {link.id}, but not at {target.id}"
                raise BadValue(f"{key}.fallback", detail)
        if action.approval:
            own_key = f"{key}.actions.{name}.approval"
            _check_approvers(f"{own_key}.by", action.approval, roles)
            _check_parameters(own_key, action.approval, action, redacted)


def _unmet_by(action: Action, stand_in: Action | None) -> str | None:
    """What a fallback's action asks for, and a call would escape by falling back to it."""
    own, other = approval_of(action), approval_of(stand_in)
    if other is None:
        return None
    if own is None:
        return "needs approval"
    if own.when not in (None, other.when):
        return "needs approval in other cases"
    if extra := [each for each in own.by if each not in other.by]:
        return f"is closed to the approver {extra[0]}"
    if extra := [each for each in own.editable if each not in other.editable]:
        return f"keeps {extra[0]} from being edited"
    return None


def _check_approvers(key: str, approval: Approval, roles: Mapping[str, Collection[str]]) -> None:
    for name in approval.by:
        if name not in roles:
            raise BadValue(key, f"there is no identity {name!r} under `agents`")
        if not {"approver", "operator"} & {*roles[name]}:
            raise BadValue(key, f"{name} lacks the role approver")


def _check_parameters(key: str, approval: Approval, action: Action, redacted: set[str]) -> None:
    if action.approval_required and approval.when:
        raise BadValue(f"{key}.when", "approval_required holds every call; give one or the other")
    for name in approval.editable:
        if name.casefold() in redacted:
            raise BadValue(f"{key}.editable", f"{name} is in `redact`, so no approver can see it")
    if known := _parameters_of(action.params_schema):
        for field, names in (("when", approval.names_read), ("editable", approval.editable)):
            for name in names:
                if name not in known and f"{{{name}}}" not in action.path:
                    raise BadValue(f"{key}.{field}", expressions.unknown_name(name, known))


def _parameters_of(schema: Any) -> list[str]:
    """Empty, unless the schema lists them all."""
    if not isinstance(schema, Mapping) or not schema.get("properties"):
        return []
    if schema.keys() & _OPEN_ENDED or schema.get("additionalProperties", False) is not False:
        return []
    return list(dict.fromkeys([*schema["properties"], *schema.get("required", ())]))
