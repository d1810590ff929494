"""A payload's schema as a tool's, which must be of an object or it spoils the whole list."""

from typing import Any
from urllib.parse import unquote

from agent_reach.protocol.manifest import JsonSchema

# The one argument of a tool whose payload cannot be an object.
_WRAPPER = "payload"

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
_MAX_STEPS = 100


def for_tool(schema: JsonSchema) -> dict[str, Any]:
    root = _spelt_out(schema)
    if not _may_be_object(root):
        inner = _republished(root, f"#/properties/{_WRAPPER}")
        dialect = {"$schema": inner.pop("$schema")} if "$schema" in inner else {}
        return {
            **dialect,
            "type": "object",
            "properties": {_WRAPPER: inner},
            "required": [_WRAPPER],
        }
    root = dict(_republished(root, "#"))
    if "properties" not in root and isinstance(referred := _referred(root, root), dict):
        # Models are shown the root's own properties, and schemas made from a class have none.
        root |= {key: referred[key] for key in ("properties", "required") if key in referred}
    properties = {name: _spelt_out(each) for name, each in root.get("properties", {}).items()}
    return root | {"type": "object", "properties": properties}


def payload_of(arguments: dict[str, Any], schema: JsonSchema) -> Any:
    is_wrapped = not _may_be_object(_spelt_out(schema))
    return arguments.get(_WRAPPER, arguments) if is_wrapped else arguments


def _spelt_out(schema: JsonSchema) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {} if schema else {"not": {}}


def _may_be_object(root: dict[str, Any]) -> bool:
    """Yes, unless the types that it names show otherwise."""
    pending: list[Any] = [root]
    for _ in range(_MAX_STEPS):
        if not pending:
            return False
        match pending.pop():
            case {"type": kinds}:
                if "object" in kinds:
                    return True
            case {"enum": list(values)}:
                pending += ({"const": value} for value in values if isinstance(value, dict))
            case {"const": value} if not isinstance(value, dict):
                pass
            case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
                pending += choices
            case {"$ref": _} as schema:
                pending.append(_referred(schema, root))
            case _:
                return True
    return True


def _referred(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """What its `$ref` names, if that is a path of keys from the root."""
    start, *steps = unquote(schema.get("$ref", "")).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _republished(schema: Any, base: str) -> Any:
    """A copy whose references start at `base`, and that asks for no argument in a header."""
    if isinstance(schema, list):
        return [_republished(each, base) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if not str(schema.get("$id", "#")).startswith("#"):
        base = "#"  # references below it start there, wherever it stands
    copy: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            copy[key] = base + value[1:]
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: _republished(each, base) for name, each in value.items()}
        elif key != "x-mcp-header":
            copy[key] = value if key in _HOLD_VALUES else _republished(value, base)
    return copy
