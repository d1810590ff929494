"""A skill's output schema as a tool's, and its output as structured content.

Clients enforce that schema, and then throw away the result of work that has been done. They keep it
across a redeploy, so any rule in it may refuse a good result. It therefore describes the result as
one choice, beside one that allows any object. In some clients one keyword that does not compile
spoils the whole list, so it has only what all validators read alike.
"""

import re
from typing import Any

from agent_reach.protocol.hops import ATTACHED
from agent_reach.protocol.manifest import HANDS_OFF, JsonSchema
from agent_reach_router.api.content import without_files
from agent_reach_router.api.schema_types import DEFINITIONS, SchemaTypes, referred

_WRAPPER = "result"
_ANY_OTHER = {"description": "From a later version of the skill, or from one that it hands off to."}

_WORDS = {"title", "description"}
_KEPT = _WORDS | {"type", "enum", "const", "required", "minItems", "maxItems", "minimum", "maximum"}
_DEFINITION = re.compile(r"#/(\$defs|definitions)/[\w.-]+", re.ASCII)
_MAX_DEPTH = 24


def for_tool(schema: JsonSchema) -> dict[str, Any] | None:
    """None if it says nothing about the result, or if the result comes as content blocks."""
    if not isinstance(schema, dict) or schema.get(HANDS_OFF):
        return None
    definitions = {
        key: {name: _portable(each, schema) for name, each in schema[key].items()}
        for key in DEFINITIONS
        if isinstance(schema.get(key), dict)
    }
    own = _portable(schema, schema)
    if "$ref" in own:  # as a schema that was made from a class has
        own = referred(own, definitions)
    said = {key: each for key, each in own.items() if key not in _WORDS and each != {}}
    if said in ({}, {"type": "object"}) or {"text", "files"} <= own.get("properties", {}).keys():
        return None
    wrapped = {"type": "object", "properties": {_WRAPPER: own}, "required": [_WRAPPER]}
    allowed = SchemaTypes(definitions).allowed_by(own)
    choices = (
        [own] if allowed == {"object"} else [own, wrapped] if "object" in allowed else [wrapped]
    )
    return {"type": "object", "anyOf": [*choices, _ANY_OTHER]} | definitions


def structured(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {_WRAPPER: value}


def _portable(schema: Any, root: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Also without the key for files, which leave as content blocks."""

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
        fields = without_files(schema["properties"])
        copy["properties"] = {name: inner(each) for name, each in fields.items()}
    if isinstance(required := copy.get("required"), list):
        copy["required"] = [name for name in required if name != ATTACHED]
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
