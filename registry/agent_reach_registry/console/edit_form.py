"""The fields of a held call that an approver may change, and what was typed in them. No I/O."""

from collections.abc import Mapping
from typing import Any

from msgspec import UNSET

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.tasks import Hold
from agent_reach_hosting.settings.targets import REDACTED
from agent_reach_registry.console.answer_form import Control, controls
from agent_reach_registry.console.formats import json_text

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def edit_controls(hold: Hold) -> list[Control]:
    """Each starts with the call's own value. One that is partly masked cannot be typed again."""
    params, editable = hold.pending.get("params"), hold.pending.get("editable", {})
    if not isinstance(params, dict):
        return []
    fields = {
        name: _starting_with(params.get(name), schema)
        for name, schema in editable.items()
        if REDACTED not in json_text(params.get(name))
    }
    required = [name for name in fields if params.get(name) not in (None, "")]
    return controls({"properties": fields, "required": required}) if fields else []


def edit_layout(hold: Hold) -> str:
    """Goes into the form, so that a value is never dropped, or taken for another field's."""
    return codec.digest([(each.key, each.kind) for each in edit_controls(hold)])


def changes_in(form: Mapping[str, str], hold: Hold, max_nesting: int) -> dict[str, Any]:
    if form["edit_layout"] != edit_layout(hold):
        raise Conflict("form_outdated", "the fields that may be edited have changed; look again")
    changes = {}
    for control in edit_controls(hold):
        typed = form.get(control.name, "")
        is_untouched = typed.splitlines() == control.initial.splitlines()  # a browser rewrites them
        if not is_untouched and (value := control.read(typed, max_nesting)) is not UNSET:
            changes[control.key or ""] = value
    return changes


def _starting_with(value: Any, schema: Any) -> dict[str, Any]:
    """Where the schema names no type, the value's own picks the control."""
    node = (
        {key: each for key, each in schema.items() if key != "default"}
        if isinstance(schema, dict)
        else {}
    )
    if value is None:
        return node
    implied = {"type": _TYPES[type(value)]} if type(value) in _TYPES else {}
    return implied | node | {"default": value}
