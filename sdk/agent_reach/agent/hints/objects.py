"""Shapes with named fields: a handler's parameters, and classes that msgspec cannot do alone."""

import contextlib
import inspect
import math
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import msgspec
from msgspec import UNSET, ValidationError

from agent_reach.agent.hints.definitions import Definitions, Schema
from agent_reach.agent.hints.introspection import Field, Record, classes_of
from agent_reach.agent.hints.metadata import Metadata
from agent_reach.agent.hints.shapes import Shape, array_schema, at, checked, missing, to_json_value
from agent_reach.protocol import codec

# A default may be a whole prompt or table, and a manifest's size is limited.
_MAX_SHOWN_DEFAULT_BYTES = 1024


class Property:
    """A field as JSON has it."""

    def __init__(self, field: Field, shape: Shape, metadata: Metadata) -> None:
        self.name, self.shape = field.name, shape
        key = field.key or field.name
        self.input_keys = (metadata.input_keys or [key]) if field.init else []
        self.output_keys = [] if metadata.excluded else [metadata.output_key or key]
        self.required = field.required and not metadata.make_default
        self._field, self._metadata = field, metadata
        # As in pydantic, a default after `=` wins over one in `Annotated`.
        self._default = metadata.shown_default if field.default is UNSET else field.default

    def schema(self, defs: Definitions) -> Schema:
        schema = self.shape.schema(defs)
        if self._shows_default():
            with contextlib.suppress(TypeError, ValueError, RecursionError):  # it has no JSON form
                if len(codec.to_json(self._default)) <= _MAX_SHOWN_DEFAULT_BYTES:
                    return schema | {"default": to_json_value(self._default)}
        return schema

    def read(self, given: dict[str, Any], earlier: dict[str, Any], strict: bool) -> Any:
        """Gives UNSET where the function's or the class's own default applies."""
        for key in self.input_keys:
            if key in given:
                return at(key, self.shape.read, given[key], strict)
        if self.required:
            raise missing(self.input_keys[0])
        default, make_default = self._field.default, self._metadata.make_default
        if default is UNSET and make_default:
            default = make_default(earlier)
        elif default is UNSET or not self._metadata.validates_default:
            return UNSET
        if self._metadata.validates_default:
            return at(self.input_keys[0], self.shape.read, to_json_value(default))
        return default

    def _shows_default(self) -> bool:
        """Not one that a caller could not send, as in `limit: int = None`."""
        if self._field.hides_default:
            return False
        if self._default is None:
            return not {NoneType, object}.isdisjoint(classes_of(self._field.hint))
        return not isinstance(self._default, float) or math.isfinite(self._default)


@dataclass(eq=False)
class Object(Shape):
    """Reads as a dict, by the fields' names in Python."""

    title: str
    properties: list[Property] = field(default_factory=list)
    rest: Shape | None = None  # of the other fields, which are ignored if there is none
    reserved: set[str] = field(default_factory=set)  # names that the other fields cannot have

    def schema(self, defs: Definitions) -> Schema:
        properties: dict[str, Schema] = {}
        required, one_of_each = [], []
        for each in self.properties:
            keys = each.input_keys if defs.mode == "validation" else each.output_keys
            for key in keys:
                if key in properties:
                    raise TypeError(f"two fields are named {key!r}")
                properties[key] = each.schema(defs)
            if each.required and len(keys) > 1:
                one_of_each.append({"anyOf": [{"required": [key]} for key in keys]})
            elif each.required:
                required += keys
        schema: Schema = {"title": self.title, "type": "object"}
        schema |= {"properties": properties, "required": required}
        if self.rest:
            schema["additionalProperties"] = self.rest.schema(defs) or True
        return schema | {"allOf": one_of_each} if one_of_each else schema

    def read(self, value: Any, strict: bool = False) -> Any:
        given = value if type(value) is dict else msgspec.convert(value, dict)
        values: dict[str, Any] = {}
        for each in self.properties:
            if each.input_keys and (read := each.read(given, values, strict)) is not UNSET:
                values[each.name] = read
        if self.rest:
            for key in self.unknown_keys(given):
                if key not in self.reserved:
                    values[key] = at(key, self.rest.read, given[key], strict)
        return values

    def write(self, value: Any) -> Any:
        known = {each.name: each for each in self.properties}
        written = {}
        for name, item in value.items():
            if name not in known:
                written[name] = item
            elif item is not UNSET:
                for key in known[name].output_keys:
                    written[key] = at(key, known[name].shape.write, item)
        return written

    def unknown_keys(self, given: dict[str, Any]) -> list[str]:
        known = {key for each in self.properties for key in each.input_keys}
        return [key for key in given if key not in known]


@dataclass(eq=False)
class ClassInstance(Shape):
    record: Record
    fields: Object

    def schema(self, defs: Definitions) -> Schema:
        return defs.refer(self, self.fields.title, lambda: self._definition(defs))

    def read(self, value: Any, strict: bool = False) -> Any:
        if self._is_instance(value):  # a validator has made it
            return value
        if self.record.is_array:
            keys = [key for each in self.fields.properties for key in each.input_keys[:1]]
            items = msgspec.convert(value, list)
            value = dict(zip([*keys, f"[{len(keys)}]"], items, strict=False))
        values = self.fields.read(value, strict)
        if self.record.is_closed and (unknown := self.fields.unknown_keys(value)):
            raise ValidationError(f"Object contains unknown field `{unknown[0]}`")
        return checked(self.record.build, values)

    def write(self, value: Any) -> Any:
        if self._is_instance(value):
            names = (each.name for each in self.fields.properties)
            values = {name: getattr(value, name, UNSET) for name in names} | self.record.constants
            written = self.fields.write(values)
            return list(written.values()) if self.record.is_array else written
        is_typed_dict = self.record.build is dict and isinstance(value, dict)
        return self.fields.write(value) if is_typed_dict else value

    def _is_instance(self, value: Any) -> bool:
        return self.record.build is not dict and isinstance(value, self.record.cls)

    def _definition(self, defs: Definitions) -> Schema:
        schema, cls = self.fields.schema(defs), self.record.cls
        if self.record.is_array:
            items = list(schema["properties"].values())
            most = len(items) if self.record.is_closed else None
            schema = {"title": schema["title"]} | array_schema(items, len(schema["required"]), most)
        elif self.record.is_closed:
            schema["additionalProperties"] = False
        if cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}("):  # not a generated one
            schema["description"] = inspect.cleandoc(cls.__doc__)
        return schema
