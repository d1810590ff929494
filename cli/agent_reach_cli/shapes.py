"""Which fields a value will have, as far as schemas and JMESPath say so plainly.

Whatever is in doubt counts as having every field: a false warning teaches people to ignore all.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial, reduce
from typing import Any

import jmespath


class Unstructured(Enum):
    ANYTHING = "anything"
    NOTHING = "nothing"  # a field that is not there


# An object's fields are worked out on demand, because schemas may be recursive.
Shape = Unstructured | Mapping[str, Callable[[], "Shape"]]

_OPEN_ENDED = {"allOf", "anyOf", "oneOf", "if", "patternProperties", "dependentSchemas", "$ref"}


def of_fields(fields: Mapping[str, Shape]) -> Shape:
    return {name: partial(fields.__getitem__, name) for name in fields}


def of_schema(root: Any, part: Any = None) -> Shape:
    schema = _resolved(root, root if part is None else part)
    if (
        not schema.get("properties")
        or schema.keys() & _OPEN_ENDED
        or schema.get("additionalProperties", False) is not False
        or schema.get("unevaluatedProperties", False) is not False
    ):
        return Unstructured.ANYTHING
    fields = dict.fromkeys(schema.get("required", []), True) | schema["properties"]
    return {name: partial(of_schema, root, each) for name, each in fields.items()}


def of_any(shapes: Sequence[Shape]) -> Shape:
    """For a value that may be any of these. It lacks only what they all lack."""
    if not shapes or Unstructured.ANYTHING in shapes:
        return Unstructured.ANYTHING
    names = {name for each in shapes if isinstance(each, Mapping) for name in each}
    if not names:
        return Unstructured.NOTHING
    return {name: partial(_field_of_any, shapes, name) for name in names}


def of_expression(expression: str, scope: Shape) -> Shape:
    return _evaluated(scope, jmespath.compile(expression).parsed)


def field(shape: Shape, name: str) -> Shape:
    if isinstance(shape, Unstructured):
        return shape
    return shape[name]() if name in shape else Unstructured.NOTHING


def lacking(shape: Shape, schema: Any) -> list[str]:
    """The fields that `schema` requires, and that `shape` plainly does not have."""
    required = _resolved(schema, schema).get("required", [])
    return [name for name in required if field(shape, name) is Unstructured.NOTHING]


def _field_of_any(shapes: Sequence[Shape], name: str) -> Shape:
    return of_any([field(each, name) for each in shapes])


def _evaluated(shape: Shape, node: Any) -> Shape:
    match node["type"]:
        case "field":
            return field(shape, node["value"])
        case "subexpression" | "pipe":
            return reduce(_evaluated, node["children"], shape)
        case "multi_select_dict":
            pairs = node["children"]
            return of_fields({p["value"]: _evaluated(shape, p["children"][0]) for p in pairs})
    return Unstructured.ANYTHING


def _resolved(root: Any, schema: Any) -> dict[str, Any]:
    """It follows one `$ref` to a definition, which is how classes come out as schemas."""
    match schema:
        case {"$ref": str(reference), **rest} if "properties" not in rest:
            section, _, name = reference.removeprefix("#/").partition("/")
            if section in ("$defs", "definitions"):
                schema = root.get(section, {}).get(name)
    return schema if isinstance(schema, dict) else {}
