"""What a hint is made of. Nothing here imports pydantic or attrs."""

import dataclasses
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
from msgspec import NODEFAULT, UNSET

from agent_reach.protocol.files import File

FIELD_SPECIFIERS = type(msgspec.field()), dataclasses.Field
_ABSENT = NODEFAULT, dataclasses.MISSING, inspect.Parameter.empty
# By name, because `typing_extensions` has its own.
_QUALIFIERS = "Final", "NotRequired", "ReadOnly", "Required"


@dataclass(frozen=True)
class Field:
    """A parameter of a function, or a field of a class."""

    name: str
    hint: Any
    required: bool = True
    default: Any = UNSET  # the function or the class applies it, unless it is to be copied
    key: str | None = None  # its name in JSON, if that differs
    init: bool = True
    hides_default: bool = False
    copies_default: bool = False

    @classmethod
    def declared(
        cls, name: str, hint: Any, default: Any, factory: Any = NODEFAULT, **more: Any
    ) -> "Field":
        """`x: int = Field(…)` is taken as `x: Annotated[int, Field(…)]`."""
        if isinstance(default, FIELD_SPECIFIERS) or is_field_info(default):
            return cls(name, Annotated[hint, default], **more)
        if is_given(factory):
            return cls(name, hint, False, constant_of(factory), **more)
        return (
            cls(name, hint, False, default, copies_default=_is_mutable(default), **more)
            if is_given(default)
            else cls(name, hint, **more)
        )


@dataclass(frozen=True)
class Record:
    """A dataclass, TypedDict, struct, NamedTuple or attrs class."""

    cls: type
    fields: list[Field]
    build: Callable[[dict[str, Any]], Any]
    is_array: bool = False
    is_closed: bool = False
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)  # a struct's tag
    omits_defaults: bool = False


def is_given(default: Any) -> bool:
    return all(default is not each for each in _ABSENT)


def _is_mutable(default: Any) -> bool:
    """As pydantic tells it, but also a record that is hashed by its identity."""
    try:
        hash(default)
    except TypeError:
        return True
    cls: Any = type(default)
    is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")
    return is_record and cls.__hash__ is object.__hash__


def constant_of(factory: Any) -> Any:
    """Any other factory may give a new value each time."""
    return factory() if factory in (list, dict, set, frozenset, tuple) else UNSET


def is_pydantic(thing: Any) -> bool:
    """Whether a type, or an item of metadata, is for pydantic to interpret."""
    thing = get_origin(thing) or thing
    hooks = "get_pydantic_core_schema", "get_pydantic_json_schema", "pydantic_validator"
    return (
        "pydantic" in sys.modules
        and thing is not File
        and (
            str(getattr(thing, "__module__", "")).partition(".")[0] in ("pydantic", "pydantic_core")
            or any(hasattr(thing, f"__{hook}__") for hook in (*hooks, "pydantic_config"))
        )
    )


def is_model(hint: Any) -> bool:
    return isinstance(hint, type) and hasattr(hint, "model_dump")


def is_field_info(thing: Any) -> bool:
    return any(each.__name__ == "FieldInfo" and is_pydantic(each) for each in type(thing).__mro__)


def is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, types.UnionType)


def unwrap(hint: Any) -> tuple[Any, list[Any]]:
    """The type behind `Annotated`, aliases and qualifiers, and its metadata, innermost first."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        bare, metadata = unwrap(arguments[0])
        return bare, [*metadata, *arguments[1:]]
    if is_pydantic(hint):
        return hint, []
    if arguments and getattr(origin, "_name", None) in _QUALIFIERS:
        return unwrap(arguments[0])
    if type(origin).__name__ == "TypeAliasType":
        bound = dict(zip(origin.__type_params__, arguments, strict=False))
        return unwrap(_substitute(origin.__value__, bound))
    if isinstance(hint, TypeVar):
        return unwrap(hint.__bound__ or Any)
    if hasattr(hint, "__supertype__"):  # a NewType
        return unwrap(hint.__supertype__)
    return types.NoneType if hint is None else hint, []


def classes_of(hint: Any) -> tuple[type, ...]:
    """The classes that its values have. `object` stands for one that is not known."""
    bare, _ = unwrap(hint)
    origin = get_origin(bare) or bare
    if is_union(bare):
        members = (each for each in get_args(bare) if each is not msgspec.UnsetType)
        return tuple(cls for member in members for cls in classes_of(member))
    if origin is Literal:
        return tuple(map(type, get_args(bare)))
    if _is_typed_dict(origin):
        return (dict,)
    is_known = isinstance(origin, type) and origin is not Any
    return (origin if is_known and (is_model(origin) or not is_pydantic(origin)) else object,)


def parts_of(hint: Any, *, into_models: bool = False) -> Iterator[tuple[Any, list[Any]]]:
    """The hint and every hint within it, each unwrapped."""
    pending, seen = [hint], []
    while pending:
        bare, metadata = unwrap(pending.pop())
        yield bare, metadata
        if bare in seen or bare is File or get_origin(bare) is Literal:
            continue
        seen.append(bare)
        if not is_pydantic(bare):
            record = record_of(bare)
            pending += [each.hint for each in record.fields] if record else get_args(bare)
        elif into_models:
            fields = getattr(bare, "__pydantic_fields__", None) or getattr(bare, "model_fields", {})
            pending += [each.rebuild_annotation() for each in fields.values()]


def record_of(hint: Any) -> Record | None:
    cls: Any = get_origin(hint) or hint
    if not isinstance(cls, type) or cls is msgspec.Struct:
        return None
    if issubclass(cls, msgspec.Struct):
        return _struct(cls, _field_hints(hint))
    if dataclasses.is_dataclass(cls):
        return _dataclass(cls, _field_hints(hint))
    if _is_typed_dict(cls):
        return _typed_dict(cls, _field_hints(hint))
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _named_tuple(cls, _field_hints(hint))
    return _attrs(cls, _field_hints(hint)) if hasattr(cls, "__attrs_attrs__") else None


def _struct(cls: Any, hints: dict[str, Any]) -> Record:
    config = cls.__struct_config__
    fields = [
        Field.declared(
            each.name, hints[each.name], each.default, each.default_factory, key=each.encode_name
        )
        for each in msgspec.structs.fields(cls)
    ]
    tag = {} if config.tag_field is None else {config.tag_field: config.tag}
    fields[:0] = [Field(name, Literal[value]) for name, value in tag.items()]

    def build(values: dict[str, Any]) -> Any:
        return cls(**{name: each for name, each in values.items() if name not in tag})

    is_closed = config.forbid_unknown_fields
    return Record(cls, fields, build, config.array_like, is_closed, tag, config.omit_defaults)


def _dataclass(cls: Any, hints: dict[str, Any]) -> Record:
    if any(isinstance(each, dataclasses.InitVar) for each in hints.values()):
        raise TypeError(f"{cls.__name__} has an InitVar; make it a field")
    fields = [
        Field.declared(
            each.name, hints[each.name], each.default, each.default_factory, init=each.init
        )
        for each in dataclasses.fields(cls)
    ]
    return Record(cls, fields, lambda values: cls(**values))


def _typed_dict(cls: Any, hints: dict[str, Any]) -> Record:
    def is_required(name: str, hint: Any) -> bool:
        # `__required_keys__` misses the qualifiers in hints that are written as text.
        while get_args(hint) and (origin := get_origin(hint)):
            if origin in (Required, NotRequired):
                return origin is Required
            hint = get_args(hint)[0]
        return name in cls.__required_keys__

    return Record(cls, [Field(*each, is_required(*each)) for each in hints.items()], dict)


def _named_tuple(cls: Any, hints: dict[str, Any]) -> Record:
    fields = [
        Field.declared(name, hints.get(name, Any), cls._field_defaults.get(name, NODEFAULT))
        for name in cls._fields
    ]
    return Record(cls, fields, lambda values: cls(**values), is_array=True, is_closed=True)


def _attrs(cls: Any, hints: dict[str, Any]) -> Record:
    attributes = {each.name: each for each in cls.__attrs_attrs__}
    fields = []
    for name, each in attributes.items():
        default = NODEFAULT if each.default is sys.modules["attr"].NOTHING else each.default
        factory = getattr(default, "factory", NODEFAULT)
        field = Field.declared(name, hints.get(name, each.type or Any), default, factory)
        fields.append(replace(field, init=each.init))

    def build(values: dict[str, Any]) -> Any:
        return cls(**{attributes[name].alias: each for name, each in values.items()})

    return Record(cls, fields, build)


def _is_typed_dict(cls: Any) -> bool:
    """`typing.is_typeddict` does not know those of `typing_extensions`."""
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__total__")


def _field_hints(hint: Any) -> dict[str, Any]:
    """With the arguments of a generic class, and of its generic bases, filled in."""
    cls = get_origin(hint) or hint
    variables = {each.__name__: each for each in getattr(cls, "__type_params__", ())}
    hints = get_type_hints(cls, localns=variables or None, include_extras=True)
    for base in getattr(cls, "__orig_bases__", ()):
        if get_args(base) and record_of(base):
            inherited = _field_hints(base)
            declared = _field_hints(get_origin(base))
            hints |= {name: inherited[name] for name in declared if hints[name] == declared[name]}
    bound = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))
    return {name: _substitute(each, bound) for name, each in hints.items()}


def _substitute(hint: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bound.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if get_origin(hint) or is_model(hint) else ()
    return hint[tuple(bound.get(each, each) for each in variables)] if variables and bound else hint
