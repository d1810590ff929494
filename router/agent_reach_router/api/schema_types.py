"""Which JSON types a schema allows, and where. In doubt, it allows them all."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from agent_reach_hosting.schemas import Schema

ALL_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
DEFINITIONS = "$defs", "definitions"

_TYPES: dict[type, str] = {bool: "boolean", str: "string", list: "array", dict: "object"}
_OF_TEXT = {"const", "enum", "pattern", "minLength", "maxLength"}
# No text of these formats is also JSON.
_FORMATS = "date", "date-time", "time", "duration", "email", "uri", "uuid", "ipv4", "ipv6"
# References can form circles, and paths without number.
_MAX_STEPS = 20_000
_MAX_DEPTH = 32


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "number")


def referred(schema: dict[str, Any], root: Any) -> Any:
    """What its `$ref` names, if that is a path of keys from the root."""
    start, *steps = unquote(str(schema.get("$ref"))).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


class SchemaTypes:
    """Answers questions about the parts of one schema, until it has used up its steps."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._steps = 0

    def allowed_by(
        self, schema: Any, json_text: str | None = None, depth: int = 0
    ) -> frozenset[str]:
        """With `json_text`, the type "string" stands for that one string."""
        if not self._can_read(schema, depth):
            return frozenset() if schema is False else ALL_TYPES
        allowed = ALL_TYPES
        if named := schema.get("type"):
            names = [named] if isinstance(named, str) else named
            allowed &= {"number" if each == "integer" else each for each in names}
        if "const" in schema or "enum" in schema:
            allowed &= set(map(type_of, schema.get("enum") or [schema.get("const")]))
        if json_text is not None and "string" in allowed and not _takes(schema, json_text):
            allowed -= {"string"}
        for choices in self._unions(schema):
            allowed &= {
                it for each in choices for it in self.allowed_by(each, json_text, depth + 1)
            }
        return allowed

    def below(self, schema: Any, key: str | int, depth: int = 0) -> Any:
        """A schema for one field of an object, or one item of an array."""
        if not self._can_read(schema, depth):
            return schema is not False
        if ("object" if isinstance(key, str) else "array") not in self.allowed_by(schema):
            return False
        own = _field(schema, key) if isinstance(key, str) else _item(schema, key)
        unions = [
            {"anyOf": [self.below(each, key, depth + 1) for each in choices]}
            for choices in self._unions(schema)
        ]
        return {"allOf": [own, *unions]} if unions else own

    def _can_read(self, schema: Any, depth: int) -> bool:
        self._steps += 1
        return isinstance(schema, dict) and self._steps < _MAX_STEPS and depth < _MAX_DEPTH

    def _unions(self, schema: dict[str, Any]) -> Iterator[list[Any]]:
        """A value must fit one schema of each."""
        yield from (schema[key] for key in ("anyOf", "oneOf") if key in schema)
        yield from ([each] for each in schema.get("allOf", ()))
        if "$ref" in schema:
            yield [referred(schema, self._root)]


def _takes(schema: dict[str, Any], json_text: str) -> bool:
    if schema.get("format") in _FORMATS:
        return False
    rules = {key: schema[key] for key in schema.keys() & _OF_TEXT}
    try:
        return not rules or Schema(rules).accepts(json_text)
    except ValueError:  # only the schema's own draft reads them
        return True


def _field(schema: dict[str, Any], name: str) -> Any:
    others = "patternProperties" in schema or schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, others)


def _item(schema: dict[str, Any], index: int) -> Any:
    first, rest = schema.get("prefixItems", ()), schema.get("items", True)
    if isinstance(rest, list):  # before 2020-12
        first, rest = rest, schema.get("additionalItems", True)
    return first[index] if index < len(first) else rest
