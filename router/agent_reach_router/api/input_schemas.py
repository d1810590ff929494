"""A payload's schema as a tool's.

That must be of an object, or it spoils the whole list. And for a union at its root, some model
APIs refuse every request that offers the tool.
"""

from typing import Any
from urllib.parse import unquote

from agent_reach.protocol.manifest import JsonSchema
from agent_reach_router.api.schema_types import DEFINITIONS, SchemaTypes, referred

# The one argument of a tool whose payload is not plainly an object.
_WRAPPER = "payload"
_REFUSED_AT_ROOT = {"anyOf", "oneOf", "allOf", "enum", "const", "not"}
_ANNOTATIONS = "default", "description", "examples", "title"

_HOLD_VALUES = {"const", "default", "enum", "examples"}
_HOLD_NAMED_SCHEMAS = {
    "$defs",
    "definitions",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "patternProperties",
    "properties",
}


def for_tool(schema: JsonSchema) -> dict[str, Any]:
    root = _spelt_out(schema)
    if _needs_wrapper(root):
        return _wrapped(root)
    root = dict(_republished(root, "#"))
    if "properties" not in root and isinstance(target := referred(root, root), dict):
        # Models are shown the root's own properties, and schemas made from a class have none.
        root |= {key: target[key] for key in ("properties", "required") if key in target}
    properties = {name: _spelt_out(each) for name, each in root.get("properties", {}).items()}
    return root | {"type": "object", "properties": properties}


def payload_of(arguments: dict[str, Any], schema: JsonSchema) -> Any:
    """An object that could have been wrapped is also taken as it is."""
    root = _spelt_out(schema)
    if _WRAPPER not in arguments or not _needs_wrapper(root):
        return arguments
    return arguments if len(arguments) > 1 and _may_be_object(root) else arguments[_WRAPPER]


def without_annotations(schema: JsonSchema) -> Any:
    """What it accepts, whatever it says."""
    return _republished(_spelt_out(schema), "#", _ANNOTATIONS)


def _spelt_out(schema: JsonSchema) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {} if schema else {"not": {}}


def _needs_wrapper(root: dict[str, Any]) -> bool:
    target = referred(root, root)
    keywords = root.keys() | (target.keys() if isinstance(target, dict) else set())
    return bool(keywords & _REFUSED_AT_ROOT) or not _may_be_object(root)


def _may_be_object(root: dict[str, Any]) -> bool:
    return "object" in SchemaTypes(root).allowed_by(root)


def _wrapped(root: dict[str, Any]) -> dict[str, Any]:
    """Definitions stay at the root, which is the one place where some clients look for them."""
    inner = _republished(root, f"#/properties/{_WRAPPER}")
    lifted = ["$schema"] if _has_own_base(root) else ["$schema", *DEFINITIONS]
    outer = {key: inner.pop(key) for key in lifted if key in inner}
    return outer | {"type": "object", "properties": {_WRAPPER: inner}, "required": [_WRAPPER]}


def _has_own_base(schema: dict[str, Any]) -> bool:
    """Then references below it start there, wherever it stands."""
    return not str(schema.get("$id", "#")).startswith("#")


def _republished(schema: Any, base: str, dropped: tuple[str, ...] = ()) -> Any:
    """A copy that asks for no argument in a header, and finds all but its definitions at `base`."""
    if isinstance(schema, list):
        return [_republished(each, base, dropped) for each in schema]
    if not isinstance(schema, dict):
        return schema
    base = "#" if _has_own_base(schema) else base
    copy: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            is_definition = unquote(value)[2:].partition("/")[0] in DEFINITIONS
            copy[key] = value if is_definition else base + value[1:]
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: _republished(each, base, dropped) for name, each in value.items()}
        elif key != "x-mcp-header" and key not in dropped:
            copy[key] = value if key in _HOLD_VALUES else _republished(value, base, dropped)
    return copy
