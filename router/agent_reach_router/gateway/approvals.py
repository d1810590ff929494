"""Whether a call needs approval, who may give it, and what they may see and change.

Approvers and editable fields are those of the settings in force, not those of when the call was
held. So taking a name out of `by` also takes away the holds that are already open.
"""

from collections.abc import Collection
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord, Result
from agent_reach.protocol.errors import FieldError, InvalidRequest, invalid_field
from agent_reach_hosting.settings import Settings, conditions
from agent_reach_hosting.settings.approval_rules import approval_of
from agent_reach_hosting.settings.targets import REDACTED, Action
from agent_reach_router.gateway import access, rules
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.redaction import Mask

_TERMS = "by", "editable"


def reason_to_hold(call: StoredCall, settings: Settings) -> str | None:
    """A reload may have parted a call's target from the fallback that has its turn."""
    for target_id in dict.fromkeys([call.record.target_id, call.target_id]):
        if approval := approval_of(_action(target_id, call.record.action, settings)):
            reason = f"the action {call.record.name} asks for approval"
            try:
                if not approval.when or conditions.is_met(approval.when, _params(call)):
                    return reason
            except conditions.Undecidable as error:
                return f"{reason}, as its condition cannot be evaluated: {error}"
    return None


def with_terms(pending: dict[str, Any], record: CallRecord, settings: Settings) -> dict[str, Any]:
    """A hold's `pending`, with its approvers, and the schema of each field that they may edit."""
    action = _action(record.target_id, record.action, settings)
    shown = {key: value for key, value in pending.items() if key not in _TERMS}
    if action and action.approval:
        schema = action.params_schema if isinstance(action.params_schema, dict) else {}
        if action.approval.by and "may_repeat" not in pending:
            shown["by"] = list(action.approval.by)
        if action.approval.editable:
            shown["editable"] = {
                name: _schema_of(name, schema) for name in action.approval.editable
            }
    return shown


def _schema_of(name: str, root: dict[str, Any]) -> Any:
    """It is shown without the definitions, so it takes in the one that it refers to."""
    field = root.get("properties", {}).get(name, {})
    if not isinstance(field, dict) or "$ref" not in field:
        return field
    meant = root.get("$defs", {}).get(field["$ref"].removeprefix("#/$defs/"))
    beside = {key: value for key, value in field.items() if key != "$ref"}
    return meant | beside if isinstance(meant, dict) else beside


def actions_of(approver_ids: Collection[str], settings: Settings) -> list[str]:
    """Those that name one of the approvers, each as `target:action`."""
    return [
        f"{target.id}:{name}"
        for target in settings.targets
        for name, action in (target.actions or {}).items()
        if _names(action, approver_ids)
    ]


def is_put_to(approver_ids: Collection[str], call: StoredCall, settings: Settings) -> bool:
    """It stays so after the decision, so that whoever made that can see what came of it."""
    record = call.record
    action = _action(record.target_id, record.action, settings)
    return call.delivery.asked_for_approval and _names(action, approver_ids)


def for_approver(record: CallRecord) -> CallRecord:
    """The request and its fate, without its task, other calls or the target's data."""
    hold = record.hold if record.hold and record.hold.kind == "approval" else None
    return replace(
        record,
        task_id=None,
        root_task_id=None,
        same_as=None,
        findings=[],
        hold=hold and replace(hold, task_id=None),
        result=record.result and Result(record.result.status, None),
        error=None if record.same_as else record.error,
    )


def edit(given: dict[str, Any], call: StoredCall, mask: Mask, settings: Settings) -> None:
    """Put an approver's values in the request.

    The call keeps the digest of what was asked for, so a retry that asks for that again finds it.
    """
    record, params = call.record, _params(call)
    if not (changes := _changes(given, params, mask, record, settings)):
        return
    body = (call.delivery.body or {}) | {"params": params | changes}
    try:
        rules.plan(access.enabled_target(record.target_id, settings), body)
    except InvalidRequest as refusal:
        raise (_without_values(refusal, changes) if mask.names or mask.texts else refusal) from None
    if record.requested_params is UNSET:
        record.requested_params = record.params
    call.delivery.body, record.params = body, mask.apply(body["params"])


def _changes(
    given: dict[str, Any], params: Any, mask: Mask, record: CallRecord, settings: Settings
) -> dict[str, Any]:
    """A field that comes back as it was shown is no change.

    It is not compared with the value behind a mask, or a guess at that could be tested.
    """
    if not isinstance(params, dict):
        raise invalid_field("/params", "this call has no fields to edit", "not_editable")
    approval = approval_of(_action(record.target_id, record.action, settings))
    editable, shown = approval.editable if approval else (), mask.apply(params)
    changes = {
        name: value
        for name, value in given.items()
        if name not in shown or codec.digest(value) != codec.digest(shown[name])
    }
    for name, value in changes.items():
        where = codec.pointer(["params", name])
        if name not in editable:
            detail = f"may not be changed; the editable fields are: {', '.join(editable) or 'none'}"
            raise invalid_field(where, detail, "not_editable")
        if conditions.has_rival(name, params):
            detail = "is also given in another spelling, which the target may read instead"
            raise invalid_field(where, detail, "not_editable")
        if REDACTED.encode() in codec.to_json(value):
            raise invalid_field(where, f"would be sent with {REDACTED} in it", "not_editable")
    return changes


def _without_values(refusal: InvalidRequest, changes: Collection[str]) -> InvalidRequest:
    """A validator quotes what it refuses, which may be more than the approver has typed."""
    typed = {codec.pointer(["params", name]) for name in changes}
    errors = [
        each if each.pointer in typed else FieldError(each.pointer, "does not fit the schema")
        for each in refusal.errors
    ]
    detail = "; ".join(map(str, errors)) or refusal.detail
    return InvalidRequest(refusal.code, detail, errors=errors)


def _names(action: Action | None, approver_ids: Collection[str]) -> bool:
    by = action.approval.by if action and action.approval else ()
    return any(each in approver_ids for each in by)


def _action(target_id: str, name: str | None, settings: Settings) -> Action | None:
    target = settings.targets_by_id.get(target_id)
    return (target.actions or {}).get(name or "") if target else None


def _params(call: StoredCall) -> Any:
    return (call.delivery.body or {}).get("params", {})
