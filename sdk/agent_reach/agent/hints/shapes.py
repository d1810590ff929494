"""A shape is a compiled hint. One object gives the schema and the conversions, so they agree."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec
from msgspec import ValidationError

from agent_reach.agent.hints.constraints import Constraint
from agent_reach.agent.hints.definitions import Definitions, Mode, Schema
from agent_reach.agent.hints.metadata import Metadata
from agent_reach.protocol import codec

ARRAYS = list, tuple, set, frozenset


class NoJsonForm(TypeError):
    """A class that neither msgspec nor pydantic can make from JSON."""


class Shape:
    def schema(self, defs: Definitions) -> Schema:
        raise NotImplementedError

    def read(self, value: Any, strict: bool = False) -> Any:
        """From JSON. Not strict by default, because JSON Schema lets `1.0` pass as an integer."""
        raise NotImplementedError

    def write(self, value: Any) -> Any:
        """To what the codec can encode. A value of another type is left for the schema to judge."""
        return value

    def document(self, mode: Mode = "validation") -> Schema:
        defs = Definitions(mode)
        return defs.document(self.schema(defs))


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

    def write(self, value: Any) -> Any:
        if not isinstance(value, ARRAYS):
            return value
        return [at(i, shape.write, item) for i, (shape, item) in self._paired(value)]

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

    def write(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            at(key, self.keys.write, key): at(key, self.values.write, each)
            for key, each in value.items()
        }


@dataclass
class Choice(Shape):
    """A union. Of the members that fit, the first of those that ignore the fewest fields wins."""

    members: list[tuple[Shape, tuple[type, ...]]]  # each with the classes of its values
    is_nullable: bool

    def schema(self, defs: Definitions) -> Schema:
        null = [{"type": "null"}] if self.is_nullable else []
        members = [shape.schema(defs) for shape, _ in self.members] + null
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

    def write(self, value: Any) -> Any:
        if value is None and self.is_nullable:
            return None
        fitting = [shape for shape, classes in self.members if isinstance(value, classes)]
        faults = []
        for shape in fitting or [shape for shape, _ in self.members]:
            try:
                return shape.write(value)
            except ValidationError as fault:
                faults.append(fault)
        raise faults[0]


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

    def write(self, value: Any) -> Any:
        return self.choice.write(value)


@dataclass
class Checked(Shape):
    inner: Shape
    constraint: Constraint

    def schema(self, defs: Definitions) -> Schema:
        return self.inner.schema(defs)

    def read(self, value: Any, strict: bool = False) -> Any:
        return self.constraint.check(self.inner.read(value, strict))

    def write(self, value: Any) -> Any:
        return self.inner.write(self.constraint.check(value))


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

    def write(self, value: Any) -> Any:
        return self.inner.write(value)


def array_schema(items: list[Schema], least: int, most: int | None) -> Schema:
    schema = {"type": "array", "prefixItems": items, "minItems": least}
    return schema if most is None else schema | {"maxItems": most}


def to_json_value(value: Any) -> Any:
    """Sorted, so that replicas publish a set alike."""
    return msgspec.json.decode(codec.to_sorted_json(value))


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
