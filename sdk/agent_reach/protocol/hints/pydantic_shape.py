"""The part of a hint that only pydantic can interpret. Imported once a hint has such a part."""

import contextlib
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Annotated, Any

import msgspec
import pydantic
from pydantic_core import PydanticOmit, PydanticSerializationError

from agent_reach.protocol import codec
from agent_reach.protocol.hints.definitions import Definitions, Schema, branches
from agent_reach.protocol.hints.introspection import is_model, parts_of
from agent_reach.protocol.hints.metadata import Metadata
from agent_reach.protocol.hints.pydantic_schema import SchemaGenerator
from agent_reach.protocol.hints.shapes import NoJsonForm, Omitted, Shape, located, to_json_value


class PydanticShape(Shape):
    """With `inner`, that shape does the type, and pydantic only runs its validators around it."""

    def __init__(self, hint: Any, metadata: Metadata, inner: Shape | None = None) -> None:
        self._inner = inner
        items = list(_items(metadata, ours=inner is not None))
        self._model = hint if is_model(hint) and not items else None
        within = [] if inner else [item for _, each in parts_of(hint) for item in each]
        self._parses = any(map(_is_parser, items + within))
        if inner is None:
            _refuse_ignored(hint)
            self._reader = self._writer = _adapter(hint, *items)
        else:
            read = pydantic.AfterValidator(lambda value: inner.read(value, metadata.strict))
            write = pydantic.PlainSerializer(lambda value: to_json_value(inner.write(value)))
            self._reader, self._writer = _adapter(Any, read, *items), _adapter(Any, write, *items)

    def schema(self, defs: Definitions) -> Schema:
        adapter = self._reader if defs.mode == "validation" else self._writer
        try:
            schema = defs.adopt(
                lambda start: adapter.json_schema(
                    ref_template=start + "{model}", mode=defs.mode, schema_generator=SchemaGenerator
                )
            )
        except PydanticOmit:
            raise Omitted from None
        except pydantic.PydanticUserError as error:
            raise NoJsonForm(f"pydantic has no schema for it: {error.message}") from None
        for each in branches(schema):
            if "discriminator" in each:  # pydantic wants it, even if the members have a default
                each["required"] = [each["discriminator"]["propertyName"]]
        if self._inner and not schema.keys() & {"type", "anyOf", "oneOf", "$ref"}:
            return self._inner.schema(defs) | schema
        return schema

    def read(self, value: Any, strict: bool = False) -> Any:
        try:
            return self._reader.validate_json(codec.to_json(value), strict=strict or None)
        except (pydantic.ValidationError, TypeError) as error:
            raise _fault(error) from None

    def write(self, value: Any, strict: bool = False) -> Any:
        is_instance = self._model is not None and isinstance(value, self._model)
        if is_instance and self._model in (type(value), pydantic.BaseModel):
            return value  # the codec dumps it
        try:
            if not (is_instance or self._parses):  # an instance was validated when it was made
                by_fields = not strict and _has_fields(value)
                value = self._writer.validate_python(value, from_attributes=by_fields or None)
            return self._writer.dump_python(value, mode="json", by_alias=True, warnings=False)
        except (pydantic.ValidationError, PydanticSerializationError, TypeError) as error:
            raise _fault(error) from None


def is_ignored_by_pydantic(item: Any) -> bool:
    return isinstance(item, msgspec.Meta) or type(item).__name__ == "Timezone"


def _has_fields(value: Any) -> bool:
    return isinstance(value, pydantic.BaseModel | msgspec.Struct) or is_dataclass(value)


def _is_parser(item: Any) -> bool:
    """It wants the form that JSON has. Run on an output, it would decode base64 twice."""
    parsers = "BeforeValidator", "PlainValidator", "Json"
    return hasattr(item, "encoder") or type(item).__name__ in parsers


def _adapter(hint: Any, *items: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return pydantic.TypeAdapter(Annotated[hint, *items] if items else hint)
    except Exception as error:  # pydantic refuses a hint with errors of many classes
        raise TypeError(f"pydantic refuses it: {error}") from None


def _items(metadata: Metadata, ours: bool) -> Iterator[Any]:
    if metadata.discriminator:
        yield pydantic.Field(discriminator=metadata.discriminator)
    for constraint, item in metadata.steps:
        if constraint and (ours or is_ignored_by_pydantic(item)):
            yield pydantic.AfterValidator(constraint.check)
        else:
            yield item


def _refuse_ignored(hint: Any) -> None:
    with contextlib.suppress(NameError):  # pydantic resolves local names too
        for _, metadata in parts_of(hint, into_models=True):
            for item in filter(is_ignored_by_pydantic, metadata):
                raise TypeError(f"pydantic would ignore {item!r}; in its classes, use its Field")


def _fault(error: Exception) -> msgspec.ValidationError:
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        return located(first["msg"], *first["loc"])
    return located(str(error))
