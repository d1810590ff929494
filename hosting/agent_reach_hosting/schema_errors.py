"""A validator's error as the field at fault and words for a person.

Of a union, the validator says only that no member fits. Usually the value's type, its tag or its
fields show which member was meant, and that member's errors are the ones that help.
"""

from collections.abc import Callable
from typing import Any

from jsonschema_rs import ValidationError
from jsonschema_rs import ValidationErrorKind as Kind

from agent_reach.protocol import codec
from agent_reach.protocol.errors import FieldError

Member = list[ValidationError]  # why one member of a union refuses the value
Path = list[str | int]

_MAX_NESTED_UNIONS = 100  # well within Python's stack
_MAX_CHOICES = 5
_UNIONS = Kind.AnyOf, Kind.OneOfNotValid
_TYPES = {
    "string": "text",
    "integer": "an integer",
    "number": "a number",
    "boolean": "a boolean",
    "array": "a list",
    "object": "an object",
    "null": "null",
}


def field_errors(error: ValidationError, depth: int = 0) -> list[FieldError]:
    """At least one."""
    path, kind = list(error.instance_path), error.kind
    if isinstance(kind, _UNIONS):
        if depth < _MAX_NESTED_UNIONS and (members := _members(error)):
            return _of_union(members, path, depth + 1)
        return [_at(path, "fits none of the choices")]
    if isinstance(kind, Kind.OneOfMultipleValid):
        return [_at(path, "fits more than one of the choices, and must fit exactly one")]
    if isinstance(kind, Kind.Type) and len(kind.types) > 1:
        return [_expected(path, [[error]])]
    if isinstance(kind, Kind.Required):
        path.append(kind.property)
    elif isinstance(kind, Kind.AdditionalProperties):
        path.append(kind.unexpected[0])
    return [_at(path, error.message)]


def _of_union(members: list[Member], path: Path, depth: int) -> list[FieldError]:
    meant = [each for each in members if not _wanted(each, path)]
    if not meant:
        return [_expected(path, members)]
    for tag in ([*path, key] for key in _tag_keys(meant, path)):
        if all(_wanted(each, tag) for each in meant):
            return [_expected(tag, meant)]
    meant = _prefer(meant, lambda error: _is_at_field(error, path) and len(_literals(error)) == 1)
    meant = _prefer(meant, lambda error: _is_of_other_fields(error, path))

    first, *others = [
        [fault for error in member for fault in field_errors(error, depth)] for member in meant
    ]
    common = set(first).intersection(*others)
    if shared := [fault for fault in first if fault in common]:
        return shared
    here = codec.pointer(path)
    faults = (each[0] for each in [first, *others][:_MAX_CHOICES])
    choices = (str(FieldError(each.pointer.removeprefix(here), each.detail)) for each in faults)
    return [_at(path, "fits none of the choices: " + "; or ".join(dict.fromkeys(choices)))]


def _members(union: ValidationError) -> list[Member]:
    """A union within a union is opened. A member that takes no value at all is left out."""
    members, pending = [], [[union]]
    while pending:
        member = pending.pop()
        here = [each.kind for each in member if each.instance_path == union.instance_path]
        if len(member) == len(here) == 1 and isinstance(here[0], _UNIONS):
            pending += reversed(here[0].context)
        elif member and not any(isinstance(kind, Kind.FalseSchema) for kind in here):
            members.append(member)
    return members


def _prefer(members: list[Member], rules_out: Callable[[ValidationError], bool]) -> list[Member]:
    return [each for each in members if not any(map(rules_out, each))] or members


def _tag_keys(members: list[Member], path: Path) -> list[str | int]:
    errors = members[0] if len(members) > 1 else []
    return [
        each.instance_path[-1] for each in errors if _is_at_field(each, path) and _literals(each)
    ]


def _is_at_field(error: ValidationError, path: Path) -> bool:
    return len(error.instance_path) == len(path) + 1


def _is_of_other_fields(error: ValidationError, path: Path) -> bool:
    kinds = Kind.Required, Kind.AdditionalProperties
    return isinstance(error.kind, kinds) and error.instance_path == path


def _literals(error: ValidationError) -> list[Any]:
    if isinstance(error.kind, Kind.Constant):
        return [error.kind.expected_value]
    return error.kind.options if isinstance(error.kind, Kind.Enum) else []


def _wanted(member: Member, path: Path) -> list[str]:
    """The values, or else the types, that the member wants there and did not get."""
    errors = [each for each in member if each.instance_path == path]
    literals = [codec.to_json(value).decode() for each in errors for value in _literals(each)]
    types = {
        name for each in errors if isinstance(each.kind, Kind.Type) for name in each.kind.types
    }
    return literals or [words for name, words in _TYPES.items() if name in types]


def _expected(path: Path, members: list[Member]) -> FieldError:
    *most, last = dict.fromkeys(words for each in members for words in _wanted(each, path))
    return _at(path, f"expected {', '.join(most)} or {last}" if most else f"expected {last}")


def _at(path: Path, detail: str) -> FieldError:
    return FieldError(codec.pointer(path), detail)
