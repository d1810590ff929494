"""A shape is a compiled hint. One object gives the schema and the conversions, so they agree."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec
from msgspec import ValidationError

from agent_reach.protocol import codec
from agent_reach.protocol.hints.constraints import Constraint
from agent_reach.protocol.hints.definitions import Definitions, Mode, Schema
from agent_reach.protocol.hints.metadata import Metadata

ARRAYS = list, tuple, set, frozenset


class NoJsonForm(TypeError):
    """A class that neither msgspec nor pydantic can make from JSON."""


class Omitted(Exception):
    """The hint is to be left out of the schema, with the field or the member that has it."""


class Shape:
    def schema(self, defs: Definitions) -> Schema:
        raise NotImplementedError

    def read(self, value: Any, strict: bool = False) -> Any:
        """From JSON. Not strict by default, because JSON Schema lets `1.0` pass as an integer."""
        raise NotImplementedError

    def write(self, value: Any, strict: bool = False) -> Any:
        """To what the codec can encode, with only the fields that the hint names.

        A value of another type is left for the schema to judge, unless `strict`.
        """
        raise NotImplementedError

    def document(self, mode: Mode = "validation") -> Schema:
        defs = Definitions(mode)
        try:
            return defs.document(self.schema(defs))
        except Omitted:
            return {}


class Plain(Shape):
    """A hint that msgspec understands throughout. Most are."""

    def __init__(self, hint: Any) -> None:
        self._hint = hint
        self.document()  # raises TypeError if it does not

    def schema(self, defs: Definitions) -> Schema:
        def generate(start: str) -> Schema:
            [schema], components = msgspec.json.schema_components(
                [self._hint], ref_template=start + "{name}"
            )
            return schema | {"$defs": components}

        return defs.adopt(generate)

    def read(self, value: Any, strict: bool = False) -> Any:
        return msgspec.convert(value, self._hint, strict=strict, str_keys=True)

    def write(self, value: Any, strict: bool = False) -> Any:
        if strict:
            sent = checked(to_json_value, value)
            if sent is not None or value is None:  # NaN is sent as null
                self.read(sent, strict)
        return value


@dataclass
class Array(Shape):
    build: Callable[[Iterable[Any]], Any]
    items: Shape | list[Shape]  # a list for a tuple of fixed length

    def schema(self, defs: Definitions) -> Schema:
        if isinstance(self.items, Shape):
            unique = {"uniqueItems": True} if self.build in (set, frozenset) else {}
            return {"type": "array", "items": self.items.schema(defs), **unique}
        items = [each.schema(defs) for each in self.items]
        return array_schema(items, len(items), len(items))

    def read(self, value: Any, strict: bool = False) -> Any:
        items = [at(i, shape.read, item, strict) for i, (shape, item) in self._paired(value)]
        return checked(self.build, items)

    def write(self, value: Any, strict: bool = False) -> Any:
        if not isinstance(value, ARRAYS):
            return other_type(value, strict)
        return [at(i, shape.write, item, strict) for i, (shape, item) in self._paired(value)]

    def _paired(self, value: Any) -> Iterable[tuple[int, tuple[Shape, Any]]]:
        value = msgspec.convert(value, list)
        if isinstance(self.items, Shape):
            return enumerate(zip(repeat(self.items), value))
        if len(value) != len(self.items):
            raise ValidationError(f"Expected `array` of length {len(self.items)}")
        return enumerate(zip(self.items, value, strict=True))


@dataclass
class Dictionary(Shape):
    keys: Shape
    values: Shape

    def schema(self, defs: Definitions) -> Schema:
        schema: Schema = {"type": "object", "additionalProperties": self.values.schema(defs)}
        keys = self.keys.document(defs.mode)
        is_text = keys.get("type") == "string" or set(map(type, keys.get("enum", ()))) == {str}
        if is_text and keys != {"type": "string"}:
            schema["propertyNames"] = self.keys.schema(defs)
        return schema

    def read(self, value: Any, strict: bool = False) -> Any:
        return {
            at(key, self.keys.read, key): at(key, self.values.read, each, strict)
            for key, each in msgspec.convert(value, dict).items()
        }

    def write(self, value: Any, strict: bool = False) -> Any:
        if not isinstance(value, dict):
            return other_type(value, strict)
        return {
            at(key, self.keys.write, key): at(key, self.values.write, each, strict)
            for key, each in value.items()
        }


@dataclass
class Choice(Shape):
    """A union. Of the members that fit, the first of those that ignore the fewest fields wins."""

    members: list[tuple[Shape, tuple[type, ...]]]  # each with the classes of its values
    is_nullable: bool

    def schema(self, defs: Definitions) -> Schema:
        members = []
        for shape, _ in self.members:
            with contextlib.suppress(Omitted):
                members.append(shape.schema(defs))
        members += [{"type": "null"}] if self.is_nullable else []
        if not members:
            raise Omitted
        return {"anyOf": members} if len(members) > 1 else members[0]

    @cached_property
    def properties(self) -> list[Schema]:
        return [shape.document().get("properties", {}) for shape, _ in self.members]

    def read(self, value: Any, strict: bool = False) -> Any:
        if value is None and self.is_nullable:
            return None
        if len(self.members) == 1:
            return self.members[0][0].read(value, strict)
        keys = set(value) if isinstance(value, dict) else set()
        attempts = sorted(
            (len(keys.difference(known)), is_lax, index)
            for index, known in enumerate(self.properties)
            for is_lax in {False, not strict}
        )
        faults = []
        for _, is_lax, index in attempts:
            try:
                return self.members[index][0].read(value, not is_lax)
            except ValidationError as fault:
                faults.append(fault)
        raise faults[0]

    def write(self, value: Any, strict: bool = False) -> Any:
        if value is None and self.is_nullable:
            return None
        shapes = [shape for shape, _ in self.members]
        if not isinstance(value, dict):  # which may stand for any class
            fitting = [shape for shape, classes in self.members if isinstance(value, classes)]
            shapes = fitting or shapes
        if len(shapes) == 1:
            return shapes[0].write(value, strict)
        written, faults = [], []
        for shape in shapes:
            try:
                written.append(shape.write(value, True))
            except ValidationError as fault:
                faults.append(fault)
        if not written:
            raise faults[0]
        if len(written) == 1:
            return written[0]
        return max(written, key=lambda each: _fields_kept(value, checked(to_json_value, each)))


def _fields_kept(value: Any, written: Any) -> int:
    if isinstance(written, list) and isinstance(value, ARRAYS):
        return sum(map(_fields_kept, value, written))
    if not isinstance(written, dict):
        return 0
    if not isinstance(value, dict):
        return len(written)
    return sum(1 + _fields_kept(value[key], written[key]) for key in written if key in value)


@dataclass
class Discriminated(Shape):
    """A union whose members are told apart by the literal in one field, which must be given."""

    choice: Choice
    key: str

    def schema(self, defs: Definitions) -> Schema:
        for properties in self.choice.properties:
            if not properties.get(self.key, {}).keys() & {"enum", "const", "$ref"}:
                raise TypeError(
                    f"each member needs a Literal field {self.key!r} to discriminate by"
                )
        tag = {"required": [self.key], "discriminator": {"propertyName": self.key}}
        return self.choice.schema(defs) | tag

    def read(self, value: Any, strict: bool = False) -> Any:
        if isinstance(value, dict) and self.key not in value:
            raise missing(self.key)
        return self.choice.read(value, strict)

    def write(self, value: Any, strict: bool = False) -> Any:
        return self.choice.write(value, strict)


@dataclass
class Checked(Shape):
    inner: Shape
    constraint: Constraint

    def schema(self, defs: Definitions) -> Schema:
        return self.inner.schema(defs)

    def read(self, value: Any, strict: bool = False) -> Any:
        return self.constraint.check(self.inner.read(value, strict))

    def write(self, value: Any, strict: bool = False) -> Any:
        return self.inner.write(self.constraint.check(value), strict)


@dataclass
class Described(Shape):
    """An `Annotated` hint. `inner` makes the checks, and this publishes them."""

    inner: Shape
    metadata: Metadata

    def schema(self, defs: Definitions) -> Schema:
        schema = self.inner.schema(defs) | to_json_value(self.metadata.keywords)
        for constraint in self.metadata.constraints:
            constraint.publish(schema)
        for edit in self.metadata.schema_editors:
            edit(schema)
        return dict(schema)

    def read(self, value: Any, strict: bool = False) -> Any:
        return self.inner.read(value, strict or self.metadata.strict)

    def write(self, value: Any, strict: bool = False) -> Any:
        return self.inner.write(value, strict)


def array_schema(items: list[Schema], least: int, most: int | None) -> Schema:
    schema = {"type": "array", "prefixItems": items, "minItems": least}
    return schema if most is None else schema | {"maxItems": most}


def to_json_value(value: Any) -> Any:
    """Sorted, so that replicas publish a set alike."""
    return msgspec.json.decode(codec.to_sorted_json(value))


def other_type(value: Any, strict: bool) -> Any:
    if strict:
        raise ValidationError(f"Did not expect `{type(value).__name__}`")
    return value


def missing(key: str) -> ValidationError:
    return ValidationError(f"Object missing required field `{key}`")


def checked(function: Callable[[Any], Any], value: Any) -> Any:
    """As in msgspec, a class refuses a value by raising one of these."""
    try:
        return function(value)
    except (TypeError, ValueError) as error:
        raise ValidationError(str(error)) from None


def at(step: str | int, convert: Callable[..., Any], *arguments: Any) -> Any:
    """Convert a part of a value. A fault's path, in msgspec's form, gains this step."""
    try:
        return convert(*arguments)
    except ValidationError as fault:
        raise located(str(fault), step) from None


def located(message: str, *steps: str | int) -> ValidationError:
    message, _, rest = message.partition(" - at `$")
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return ValidationError(f"{message} - at `${path}{rest or '`'}" if path else message)
