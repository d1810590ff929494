"""Arguments as models write them: often a list, a number or an object as its JSON, in a string."""

from typing import Any

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.manifest import JsonSchema
from agent_reach_router.api.schema_types import ALL_TYPES, SchemaTypes, type_of

_NO_TEXT = {
    "type": sorted(ALL_TYPES - {"string"}),
    "additionalProperties": {"$ref": "#"},
    "items": {"$ref": "#"},
}


def has_quoted(payload: Any, max_nesting: int) -> bool:
    return bool(unquoted(payload, _NO_TEXT, max_nesting) != payload)


def unquoted(payload: Any, schema: JsonSchema, max_nesting: int) -> Any:
    """Text is read as JSON only where the schema refuses it, so what fitted stays as it is."""
    types = SchemaTypes(schema)

    def read(value: Any, its_schema: Any, levels: int) -> Any:
        if not isinstance(its_schema, dict):
            return value
        if isinstance(value, str):
            if types.allowed_by(its_schema) in (ALL_TYPES, {"string"}):
                return value
            try:
                parsed = codec.parse(value.encode(), object, levels)
            except InvalidRequest:
                return value
            allowed = types.allowed_by(its_schema, value)
            if "string" in allowed or type_of(parsed) not in allowed:
                return value
            value = parsed

        def inner(key: str | int, each: Any) -> Any:
            may_hold_text = isinstance(each, str | list | dict)
            return read(each, types.below(its_schema, key), levels - 1) if may_hold_text else each

        if isinstance(value, dict):
            return {key: inner(key, each) for key, each in value.items()}
        if isinstance(value, list):
            return [inner(index, each) for index, each in enumerate(value)]
        return value

    return read(payload, schema, max_nesting - 1)  # a payload is one level down in its task
