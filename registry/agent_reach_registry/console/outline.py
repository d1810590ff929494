"""A JSON Schema as a list of fields, and as a payload to start from.

Both are reading aids with bounded work, not validators: the page shows the schema itself too.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from agent_reach_registry.console.formats import brief

_MAX_FIELDS = 60
_MAX_DEPTH = 4
_MAX_CHOICES = 6
_NOTED = (
    *("default", "format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)
_BLANKS = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}


class OutlineField(NamedTuple):
    name: str  # such as `lines[].sku`; empty for the value as a whole
    type: str
    required: bool
    description: str
    notes: list[str]


def outline(schema: Any) -> list[OutlineField]:
    """The value as a whole, then its fields. A list that is cut short ends with the name `…`."""
    fields = list(islice(_fields(schema, schema, "", False, 0), _MAX_FIELDS + 1))
    if len(fields) > _MAX_FIELDS:
        fields[-1] = OutlineField("…", "", False, "More fields are in the schema.", [])
    return fields


def starter(schema: Any) -> Any:
    """The required fields, each with an example or a blank."""
    budget = iter(range(_MAX_FIELDS))

    def value(node: Any, depth: int) -> Any:
        node = resolved(node, schema)
        if given := listed(node, "examples") or listed(node, "enum"):
            return given[0]
        if "const" in node or "default" in node:
            return node.get("const", node.get("default"))
        if (fields := properties(node)) and depth < _MAX_DEPTH:
            names = (name for name in listed(node, "required") if name in fields)
            wanted = zip(names, budget, strict=False)
            return {name: value(fields[name], depth + 1) for name, _ in wanted}
        if (places := _places(node)) and depth < _MAX_DEPTH:
            return [value(place, depth + 1) for place, _ in zip(places, budget, strict=False)]
        return _BLANKS.get(str(node.get("type")), None if depth else {})

    return value(schema, 0)


def limits(node: dict[str, Any]) -> list[str]:
    return [f"{key} {brief(node[key], 60) or 'empty'}" for key in _NOTED if key in node]


def _fields(node: Any, root: Any, name: str, required: bool, depth: int) -> Iterator[OutlineField]:
    kind, node = _type(node, root, 0), resolved(node, root)
    yield OutlineField(name, kind, required, brief(node.get("description", "")), limits(node))
    if depth == _MAX_DEPTH:
        return
    for shape in [node, *(resolved(each, root) for each in _branches(node))]:
        prefix = name
        for index, place in enumerate(_places(shape)[:_MAX_CHOICES]):
            if properties(resolved(place, root)):
                yield from _fields(place, root, f"{name}[{index}]", False, depth + 1)
        if "items" in shape:
            shape, prefix = resolved(shape["items"], root), f"{name}[]"
        fields, needed = properties(shape), listed(shape, "required")
        for key in dict.fromkeys([*fields, *map(str, needed)]):
            below = f"{prefix}.{key}" if prefix else key
            yield from _fields(fields.get(key), root, below, key in needed, depth + 1)


def _type(node: Any, root: Any, depth: int) -> str:
    if node is False:
        return "nothing"
    node = resolved(node, root)
    if choices := [node["const"]] if "const" in node else listed(node, "enum"):
        shown = [
            brief([each], 40).removeprefix("[").removesuffix("]") for each in choices[:_MAX_CHOICES]
        ]
        return " | ".join(shown + ["…"] * (len(choices) > _MAX_CHOICES))
    kinds = listed(node, "type") or ([node["type"]] if "type" in node else [])
    if depth < 2 and kinds == ["array"] and (places := _places(node)):
        shown = [_type(each, root, depth + 1) for each in places[:_MAX_CHOICES]]
        has_more = len(places) > _MAX_CHOICES or _is_open_ended(node)
        return f"[{', '.join(shown + ['…'] * has_more)}]"
    if kinds == ["array"] and (node.get("items") is False or node.get("maxItems") == 0):
        return "array" if _places(node) else "[]"
    if depth < 2 and kinds == ["array"] and "items" in node:
        return f"list of {_type(node['items'], root, depth + 1)}"
    if depth < 2 and not kinds and (branches := _branches(node)):
        kinds = [_type(each, root, depth + 1) for each in branches]
    joint = " & " if "allOf" in node else " | "
    return joint.join(dict.fromkeys(map(str, kinds))) or ("object" if properties(node) else "any")


def resolved(node: Any, root: Any) -> dict[str, Any]:
    """The node, with what its local `$ref` points at merged in."""
    if not isinstance(node, dict):
        return {}
    for _ in range(_MAX_DEPTH):
        if not isinstance(ref := node.get("$ref"), str) or not (ref + "/").startswith("#/"):
            break
        target = root
        for step in unquote(ref).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        own = {key: value for key, value in node.items() if key != "$ref"}
        node = target | own if isinstance(target, dict) else own
    return dict(node)


def _branches(node: dict[str, Any]) -> list[Any]:
    return (listed(node, "anyOf") or listed(node, "oneOf") or listed(node, "allOf"))[:_MAX_CHOICES]


def _places(node: dict[str, Any]) -> list[Any]:
    """The schemas of a tuple's items. Drafts before 2020-12 list them under `items`."""
    return listed(node, "prefixItems") or listed(node, "items")


def _is_open_ended(node: dict[str, Any]) -> bool:
    rest = node.get("items" if "prefixItems" in node else "additionalItems")
    return rest is not False and node.get("maxItems") != len(_places(node))


def properties(node: dict[str, Any]) -> dict[str, Any]:
    return found if isinstance(found := node.get("properties"), dict) else {}


def listed(node: dict[str, Any], key: str) -> list[Any]:
    return found if isinstance(found := node.get(key), list) else []
