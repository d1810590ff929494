"""OpenAPI's schemas as the JSON Schemas of requests.

Only keywords that are known and well formed are kept. Published files are full of others, and so
every result compiles, which can then wait until an action is first used.
"""

import math
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from agent_reach_hosting.schemas import Schema
from agent_reach_hosting.settings.openapi_import.document import Document

_TYPES = "string", "number", "integer", "boolean", "array", "object", "null"
_TEXTS = "description", "format"
_COUNTS = "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_ONE = "items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"
_MANY = "allOf", "anyOf", "oneOf", "prefixItems"
# Past these, the nearest first, a definition accepts anything. In some files all refer to all.
_MAX_DEFINITIONS = 200


class Schemas:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._names: dict[str, str] = {}  # by reference
        self._references: dict[str, str] = {}
        self._definitions: dict[str, tuple[Any, list[str]]] = {}  # each with those that it uses

    def convert(self, schema: Any, used: list[str], read_only: Collection[str] = ()) -> Any:
        """Adds the names of the definitions that it refers to."""
        if not isinstance(schema, dict):
            return schema is not False
        out = _plain_keywords(schema)
        if "$ref" in schema:
            used.append(name := self._name_of(schema["$ref"]))
            out = {} if self._document.is_3_0 else out
            out["$ref"] = f"#/$defs/{name}"
        if "properties" in schema or "required" in schema or "allOf" in schema:
            read_only = {*read_only, *self.read_only_in(schema)}
        if isinstance(given := schema.get("properties"), dict):
            wanted = (name for name in given if name not in read_only)
            out["properties"] = {name: self.convert(given[name], used) for name in wanted}
        if isinstance(given := schema.get("required"), list):
            out["required"] = [*{each: None for each in map(str, given) if each not in read_only}]
        if isinstance(given := schema.get("patternProperties"), dict):
            sound = filter(_is_pattern, given)
            out["patternProperties"] = {each: self.convert(given[each], used) for each in sound}
        for key in schema.keys() & _ONE:
            out[key] = self.convert(schema[key], used)
        for key in _MANY:
            if isinstance(given := schema.get(key), list) and given:
                # With a discriminator, the branches need not exclude each other.
                kept_as = "anyOf" if key == "oneOf" and "discriminator" in schema else key
                inherited = () if key == "prefixItems" else read_only
                out[kept_as] = [self.convert(each, used, inherited) for each in given]
        if schema.get("nullable") is not True:
            return out
        if "type" in out and not out.keys() & {"$ref", *_MANY}:
            return out | {"type": [*dict.fromkeys([*_as_list(out["type"]), "null"])]}
        return {"anyOf": [out, {"type": "null"}]}

    def with_definitions(self, schema: dict[str, Any], used: list[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        queue = [*dict.fromkeys(used)]
        for name in queue:
            if name not in found:
                is_near = len(found) < _MAX_DEFINITIONS
                found[name], more = self._definition(name) if is_near else (True, [])
                queue += more
        return schema | {"$defs": found} if found else schema

    def parts_of(self, schema: Any) -> list[dict[str, Any]]:
        """The schema and all that it takes in by `allOf` or a reference, as they are written."""
        found: dict[int, dict[str, Any]] = {}
        stack = [schema]
        while stack:
            if isinstance(part := stack.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                stack += reversed(_as_list(part.get("allOf", [])))
                stack += [self._document.at(part["$ref"])] if "$ref" in part else []
        return [*found.values()]

    def read_only_in(self, schema: Any) -> set[str]:
        return {
            name
            for part in self.parts_of(schema)
            if isinstance(properties := part.get("properties"), dict)
            for name, each in properties.items()
            if self._document.resolved(each).get("readOnly") is True
        }

    def _name_of(self, reference: Any) -> str:
        self._document.at(reference)
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rpartition("/")[2])
            name += f"_{len(self._names)}" if name in self._references else ""
            self._names[reference], self._references[name] = name, reference
        return self._names[reference]

    def _definition(self, name: str) -> tuple[Any, list[str]]:
        if name not in self._definitions:
            used: list[str] = []
            converted = self.convert(self._document.at(self._references[name]), used)
            self._definitions[name] = converted, [*dict.fromkeys(used)]
        return self._definitions[name]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


@lru_cache(maxsize=4096)
def _is_pattern(text: str) -> bool:
    try:
        Schema({"pattern": text})
    except ValueError:
        return False
    return True


def _plain_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    out: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "type":
            if value in _TYPES:
                out[key] = value
            elif types := [each for each in _TYPES if each in _as_list(value)]:
                out[key] = types if types[1:] else types[0]
        elif key in _BOUNDS and _is_number(value):  # in 3.0, a flag says that it is exclusive
            out[_BOUNDS[key] if schema.get(_BOUNDS[key]) is True else key] = value
        elif (
            key in ("const", "default")
            or (key in _TEXTS and isinstance(value, str))
            or (key in _COUNTS and type(value) is int and 0 <= value < 2**53)
            or (key in _BOUNDS.values() and _is_number(value))
            or (key == "multipleOf" and _is_number(value) and value > 0)
            or (key == "uniqueItems" and value is True)
            or (key == "enum" and isinstance(value, list) and value)
            or (key == "pattern" and isinstance(value, str) and _is_pattern(value))
        ):
            out[key] = value
    return out
