"""Decide who interprets each part of a hint: msgspec, pydantic or a shape of our own."""

import contextlib
from collections import abc
from types import NoneType
from typing import Any, get_args, get_origin

import msgspec

from agent_reach.protocol.hints import shapes
from agent_reach.protocol.hints.introspection import (
    Field,
    Record,
    classes_of,
    is_pydantic,
    is_union,
    parts_of,
    record_of,
    unwrap,
)
from agent_reach.protocol.hints.metadata import Metadata
from agent_reach.protocol.hints.objects import ClassInstance, Object, Property
from agent_reach.protocol.hints.patterns import portable
from agent_reach.protocol.hints.scalars import SCALARS
from agent_reach.protocol.hints.shapes import NoJsonForm, Plain, Shape

_BUILDERS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Iterable, abc.Collection, abc.Sequence, abc.MutableSequence), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
}


class Compiler:
    """`for_writing` keeps records from msgspec, which would write a subclass's fields too."""

    def __init__(self, *, for_writing: bool = False) -> None:
        self._for_writing = for_writing
        self._instances: list[tuple[Any, ClassInstance]] = []  # a hint need not be hashable

    def shape(self, hint: Any) -> Shape:
        metadata = Metadata(unwrap(hint)[1])
        if metadata.needs_field:
            raise TypeError(
                "a default, an alias or `exclude` belongs on the whole hint of a parameter or field"
            )
        return self._shape(hint, metadata)

    def property(self, field: Field) -> Property:
        try:
            metadata = Metadata(unwrap(field.hint)[1])
            return Property(field, self._shape(field.hint, metadata), metadata)
        except TypeError as error:
            refusal = NoJsonForm if isinstance(error, NoJsonForm) else TypeError
            raise refusal(f"{field.name}: {error}") from None

    def _shape(self, hint: Any, metadata: Metadata) -> Shape:
        if all(self._suits_msgspec(*part) for part in parts_of(hint)):
            with contextlib.suppress(TypeError):  # as for a union of two dataclasses
                return Plain(hint)
        bare, items = unwrap(hint)
        return self._annotated(bare, metadata) if items else self._structure(bare)

    def _suits_msgspec(self, bare: Any, items: list[Any]) -> bool:
        if is_pydantic(bare) or _is_scalar(bare):
            return False
        record = record_of(bare)
        if record and (self._for_writing or any(each.copies_default for each in record.fields)):
            return False
        patterns = [each.pattern for each in items if isinstance(each, msgspec.Meta)]
        others = [each for each in items if not isinstance(each, msgspec.Meta)]
        is_portable = all(portable(each) == each for each in patterns if each)
        return is_portable and Metadata(others).is_empty

    def _annotated(self, bare: Any, metadata: Metadata) -> Shape:
        for constraint in metadata.constraints:
            constraint.require_suits(classes_of(bare))
        has_rules = metadata.steps or metadata.discriminator
        members = get_args(bare) if is_union(bare) else [bare]
        if (
            metadata.needs_pydantic
            or metadata.discriminator
            or (has_rules and any(map(is_pydantic, members)))
        ):
            return shapes.Described(self._with_pydantic(bare, metadata), metadata)
        shape = self.shape(bare)
        for constraint in metadata.constraints:
            shape = shapes.Checked(shape, constraint)
        return shapes.Described(shape, metadata)

    def _with_pydantic(self, bare: Any, metadata: Metadata) -> Shape:
        from agent_reach.protocol.hints.pydantic_shape import PydanticShape, is_ignored_by_pydantic

        decodes_itself = any(hasattr(item, "encoder") for _, item in metadata.steps)  # Base64Bytes
        stays_ours = not decodes_itself and any(
            part is bytes
            or (not is_pydantic(part) and record_of(part))
            or any(map(is_ignored_by_pydantic, items))
            for part, items in parts_of(bare)
        )
        if not stays_ours:
            return PydanticShape(bare, metadata)
        key, metadata.discriminator = metadata.discriminator, None
        if key is None:
            return PydanticShape(bare, metadata, self.shape(bare))
        if not (isinstance(key, str) and is_union(bare)):
            raise TypeError("discriminate a union by a field's name, or make its members models")
        return PydanticShape(bare, metadata, shapes.Discriminated(self._choice(bare), key))

    def _structure(self, bare: Any) -> Shape:
        origin, arguments = get_origin(bare) or bare, get_args(bare)
        if is_pydantic(bare):
            from agent_reach.protocol.hints.pydantic_shape import PydanticShape

            return PydanticShape(bare, Metadata(()))
        if _is_scalar(bare):
            return SCALARS[bare]
        if is_union(bare):
            return self._choice(bare)
        if record := record_of(bare):
            return self._instance(bare, record)
        if origin is tuple and arguments and arguments[-1] is not ...:
            return shapes.Array(tuple, [self.shape(each) for each in arguments])
        if build := tuple if origin is tuple else _BUILDERS.get(origin):
            return shapes.Array(build, self.shape(arguments[0] if arguments else Any))
        if origin in (dict, abc.Mapping, abc.MutableMapping) and arguments:
            return shapes.Dictionary(*map(self.shape, arguments))
        try:
            return Plain(Any if bare is object else bare)
        except TypeError:
            name = getattr(bare, "__name__", bare)
            raise NoJsonForm(f"{name} has no JSON form; use a type that has one") from None

    def _choice(self, union: Any) -> shapes.Choice:
        members = [each for each in get_args(union) if each not in (NoneType, msgspec.UnsetType)]
        choices = [(self.shape(each), classes_of(each)) for each in members]
        return shapes.Choice(choices, is_nullable=NoneType in get_args(union))

    def _instance(self, hint: Any, record: Record) -> ClassInstance:
        for known, instance in self._instances:
            if known == hint:
                return instance
        instance = ClassInstance(record, Object(record.cls.__name__))
        self._instances.append((hint, instance))  # first, because a field may refer back to it
        try:
            instance.fields.properties += map(self.property, record.fields)
        except TypeError:
            self._instances.clear()  # some refer to this one, which is half made
            raise
        return instance


def _is_scalar(bare: Any) -> bool:
    return isinstance(bare, type) and bare in SCALARS
