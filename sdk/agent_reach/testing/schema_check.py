"""The common keywords of JSON Schema, for a FakeHop.

Routers check payloads, answers and outputs, so hints are lenient where a router is strict: they
would take "5" for a number. The SDK has no validator, and a test that passes only because of that
would be worse than none. A keyword that is not known here refuses nothing.
"""

import contextlib
import operator
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from agent_reach.protocol.errors import FieldError
from agent_reach.protocol.manifest import JsonSchema

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Each keyword with the type that it is about. For all but numbers, it bounds the length.
_BOUNDS = {
    "minimum": ("number", operator.ge),
    "maximum": ("number", operator.le),
    "exclusiveMinimum": ("number", operator.gt),
    "exclusiveMaximum": ("number", operator.lt),
    "minLength": ("string", operator.ge),
    "maxLength": ("string", operator.le),
    "minItems": ("array", operator.ge),
    "maxItems": ("array", operator.le),
    "minProperties": ("object", operator.ge),
    "maxProperties": ("object", operator.le),
}


def first_fault(value: Any, schema: JsonSchema) -> FieldError | None:
    """`value` is plain JSON."""
    return next(_faults(value, schema, schema, ""), None)


def _faults(value: Any, schema: Any, root: Any, at: str) -> Iterator[FieldError]:
    if not isinstance(schema, dict):
        yield from [FieldError(at, "it is not allowed")] * (schema is False)
        return
    yield from (FieldError(at, each) for each in _own_faults(value, schema))
    for part in _referred(schema, root), *schema.get("allOf", ()):
        yield from _faults(value, part, root, at)
    for members in filter(None, map(schema.get, ("anyOf", "oneOf"))):
        firsts = [next(_faults(value, each, root, at), None) for each in members]
        if None not in firsts:
            yield max(filter(None, firsts), key=lambda fault: len(fault.pointer))
    if isinstance(value, dict):
        others = "patternProperties" in schema or schema.get("additionalProperties")
        for key, item in value.items():
            yield from _faults(
                item, schema.get("properties", {}).get(key, others), root, f"{at}/{key}"
            )
    elif isinstance(value, list):
        leading = schema.get("prefixItems", [])
        for index, item in enumerate(value):
            part = leading[index] if index < len(leading) else schema.get("items")
            yield from _faults(item, part, root, f"{at}/{index}")


def _own_faults(value: Any, schema: dict[str, Any]) -> Iterator[str]:
    kind = "integer" if type(value) is float and value.is_integer() else _TYPES[type(value)]
    kinds = {kind, "number"} if kind == "integer" else {kind}
    wanted = schema.get("type", kind)
    if kinds.isdisjoint([wanted] if isinstance(wanted, str) else wanted):
        yield f"expected {wanted}, not {kind}"
    allowed = [schema["const"]] if "const" in schema else schema.get("enum", [value])
    if not any(each == value and (type(each) is bool) == (kind == "boolean") for each in allowed):
        yield f"expected one of {allowed}"
    for keyword, (about, holds) in _BOUNDS.items():
        is_bounded = keyword in schema and about in kinds
        if is_bounded and not holds(value if about == "number" else len(value), schema[keyword]):
            yield f"it breaks {keyword}: {schema[keyword]}"
    if kind == "object":
        yield from (f"it lacks {key!r}" for key in schema.get("required", ()) if key not in value)
    with contextlib.suppress(re.error):  # only JSON Schema's dialect has it
        if kind == "string" and not re.search(schema.get("pattern", ""), value):
            yield f"it does not match {schema['pattern']}"


def _referred(schema: dict[str, Any], root: Any) -> Any:
    """None unless `$ref` points into the same document."""
    start, *steps = unquote(schema.get("$ref", "")).split("/")
    found = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found
