"""Reading what a later version has written, into the types that this one knows.

A task or a manifest is the same type in a request, where a misspelt field must be refused, and in
a reply, where a new field must not be. Two families of types would drift apart. So the types are
strict, and only where msgspec refuses a value is it taken apart here. What needs nothing new is
decoded at full speed.
"""

import contextlib
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta, Struct, ValidationError


def convert(value: Any, kind: Any) -> Any:
    """As `msgspec.convert`, but it drops unknown fields, and keeps unknown words and large values.

    Raises ValidationError for a value of another shape, or one that lacks a required field.
    """
    try:
        return msgspec.convert(value, kind)
    except ValidationError as refusal:
        try:
            return _by_parts(value, kind)
        except (TypeError, ValueError):
            raise refusal from None


def _by_parts(value: Any, kind: Any) -> Any:
    base, members = get_origin(kind) or kind, get_args(kind)
    if base is Annotated:
        for meta in members[1:]:  # a later version may allow more, but readers rely on these
            least = {key: getattr(meta, key) for key in ("gt", "ge", "min_length")}
            msgspec.convert(value, Annotated[type(value), Meta(**least)])
        return convert(value, members[0])
    if base is Literal and isinstance(value, str):
        return value
    if base in (Union, UnionType):
        for member in members:
            with contextlib.suppress(ValidationError):
                return convert(value, member)
    elif isinstance(value, dict):
        if base is dict:
            return {convert(k, members[0]): convert(v, members[1]) for k, v in value.items()}
        if issubclass(base, Struct) and base.__struct_config__.tag is None:
            fields = _fields(kind)
            return base(**{k: convert(v, fields[k]) for k, v in value.items() if k in fields})
    elif isinstance(value, list):
        if base is list or Ellipsis in members:
            return base(convert(each, members[0]) for each in value)
        if hasattr(base, "_fields"):  # a named tuple, which gains fields at its end
            return base(*map(convert, value, _fields(kind).values()))
    raise TypeError


@cache
def _fields(kind: Any) -> dict[str, Any]:
    if issubclass(get_origin(kind) or kind, Struct):
        return {field.name: field.type for field in msgspec.structs.fields(kind)}
    return get_type_hints(kind, include_extras=True)
