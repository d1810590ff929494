"""A skill's output schema as a tool's, and its output as structured content.

Clients enforce that schema, each with its own validator, and then throw away the result of work
that has been done. In some, one keyword that does not compile spoils the whole list. So a tool
promises only what all validators read alike, and has a place for what another skill answers.
"""

import re
from typing import Any

from agent_reach.protocol.manifest import HANDS_OFF, JsonSchema
from agent_reach_hosting.schemas import Schema
from agent_reach_router.api.mcp.schema_types import SchemaTypes, referred

_WRAPPER = "result"
_OTHER = "agent-reach/other_result"
_OTHER_SCHEMA = {"description": "Stands alone, and only if another skill has given the result."}

_WORDS = {"title", "description"}
_KEPT = _WORDS | {"type", "enum", "const", "required", "minItems", "maxItems", "minimum", "maximum"}
_DEFINITIONS = "$defs", "definitions"
_DEFINITION = re.compile(r"#/(\$defs|definitions)/[\w.-]+", re.ASCII)
_OF_PLAIN_OBJECT = _WORDS | {"type", "properties", "required", "additionalProperties"}
_MAX_DEPTH = 24


def for_tool(schema: JsonSchema) -> dict[str, Any] | None:
    """None if it says nothing about the result, or if the result comes as content blocks."""
    if not isinstance(schema, dict) or schema.get(HANDS_OFF):
        return None
    definitions = {
        key: {name: _portable(each, schema) for name, each in schema[key].items()}
        for key in _DEFINITIONS
        if isinstance(schema.get(key), dict)
    }
    own = _portable(schema, schema)
    if "$ref" in own:  # as a schema that was made from a class has
        own = referred(own, definitions)
    said = {key: each for key, each in own.items() if key not in _WORDS and each != {}}
    if said in ({}, {"type": "object"}) or {"text", "files"} <= own.get("properties", {}).keys():
        return None
    wrapped = {"type": "object", "properties": {_WRAPPER: own}, "required": [_WRAPPER]}
    if "object" not in SchemaTypes(definitions).allowed_by(own):
        return _or_other(wrapped) | definitions
    if own.get("type") == "object" and own.keys() <= _OF_PLAIN_OBJECT:
        return _or_other(own) | definitions
    other = {"properties": {_OTHER: _OTHER_SCHEMA}, "required": [_OTHER]}
    return {"type": "object", "anyOf": [own, wrapped, other]} | definitions


def structured(value: Any, promised: Schema | None) -> dict[str, Any]:
    """`promised` is the skill's output schema, if the tool has one."""
    if promised and not promised.accepts(value):
        return {_OTHER: value}
    return value if isinstance(value, dict) else {_WRAPPER: value}


def _or_other(schema: dict[str, Any]) -> dict[str, Any]:
    shown = schema | {"properties": schema.get("properties", {}) | {_OTHER: _OTHER_SCHEMA}}
    if required := shown.pop("required", None):
        shown |= {"if": {"required": [_OTHER]}, "else": {"required": required}}
    return shown


def _portable(schema: Any, root: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """It allows all that the schema does: what is left out could only have refused more."""

    def inner(each: Any) -> dict[str, Any]:
        return _portable(each, root, depth + 1)

    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return {}
    if schema is not root and schema.keys() & {"$id", "id"}:  # its references start anew
        return {}
    if "$ref" in schema:  # older drafts ignore what stands beside it
        target = referred(schema, root) if _DEFINITION.fullmatch(str(schema["$ref"])) else None
        kept = _WORDS | ({"$ref"} if isinstance(target, dict) and "$ref" not in target else set())
        return {key: each for key, each in schema.items() if key in kept}
    copy = {key: each for key, each in schema.items() if key in _KEPT and each != []}
    if "properties" in schema:
        copy["properties"] = {name: inner(each) for name, each in schema["properties"].items()}
    if "additionalProperties" in schema and "patternProperties" not in schema:
        others = schema["additionalProperties"]
        copy["additionalProperties"] = False if others is False else inner(others)
    if "items" in schema and "prefixItems" not in schema:
        copy["items"] = inner(schema["items"])
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        copy["anyOf"] = list(map(inner, choices))
    if parts := schema.get("allOf"):
        copy["allOf"] = list(map(inner, parts))
    return copy
