"""An answer's schema as an elicitation form: one flat object of texts, numbers and choices.

A form may leave out a rule, such as a `pattern`, since the answer is checked against the schema.
"""

from typing import Any, NamedTuple

from agent_reach.protocol.manifest import JsonSchema
from agent_reach_router.api.answers import WRAPPER, resolved
from agent_reach_router.api.schema_types import SchemaTypes, type_of

_FORMATS = "date", "date-time", "email", "uri"
_BOUNDS = {
    "string": ("minLength", "maxLength"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
    "array": ("minItems", "maxItems"),
}


class Form(NamedTuple):
    schema: dict[str, Any]
    is_wrapped: bool  # the answer is its one field

    @property
    def has_lists(self) -> bool:
        return any(each["type"] == "array" for each in self.schema["properties"].values())

    def answer_in(self, content: dict[str, Any]) -> Any:
        return content.get(WRAPPER) if self.is_wrapped else content


def form_of(root: JsonSchema) -> Form | None:
    """None if no form can express it."""
    schema = resolved(root, root)
    if is_wrapped := not schema.get("properties"):
        schema = {"properties": {WRAPPER: root}, "required": [WRAPPER]}
    fields = {name: _field(each, root) for name, each in schema["properties"].items()}
    required = schema.get("required", [])
    if not all(fields.values()) or not isinstance(required, list) or set(required) - set(fields):
        return None
    return Form({"type": "object", "properties": fields, "required": required}, is_wrapped)


def _field(given: Any, root: JsonSchema) -> dict[str, Any] | None:
    schema, allowed = resolved(given, root), SchemaTypes(root).allowed_by(given) - {"null"}
    field: dict[str, Any]
    if choices := _choices(schema):
        field = {"type": "string", "enum": choices}
    elif allowed == {"array"} and (choices := _choices(resolved(schema.get("items"), root))):
        field = {"type": "array", "items": {"type": "string", "enum": choices}}
    elif "string" in allowed:
        field = {"type": "string"}
        field |= {"format": schema["format"]} if schema.get("format") in _FORMATS else {}
    elif allowed == {"number"}:
        is_whole = schema.get("type") in ("integer", ["integer", "null"])
        field = {"type": "integer" if is_whole else "number"}
    elif allowed == {"boolean"}:
        field = {"type": "boolean"}
    else:
        return None
    kept = ["title", "description", *_BOUNDS.get(field["type"], ())]
    if type_of(schema.get("default")) == field["type"].replace("integer", "number"):
        kept.append("default")
    return field | {key: schema[key] for key in kept if key in schema}


def _choices(schema: dict[str, Any]) -> list[str]:
    values = [each for each in schema.get("enum", [schema.get("const")]) if each is not None]
    return values if all(isinstance(each, str) for each in values) else []
