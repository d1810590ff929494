"""A file as it travels in payloads: a small reference to bytes that the router keeps."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeGuard

import msgspec
from msgspec import Meta, Struct, field

from agent_reach.protocol import codec

FILE_KEY = "$file"
BINARY = "application/octet-stream"
MAX_NAME_CHARS = 255

# Narrow, so that other programs' uses of the key `$file` remain plain data.
FILE_ID = re.compile(r"file-[0-9a-f]{32}")
MEDIA_TYPE = re.compile(r"[\w!#$&^.+-]{1,127}/[\w!#$&^.+-]{1,127}( ?;[ -~]{0,200})?", re.ASCII)

FileName = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]+$(?!\n)", max_length=MAX_NAME_CHARS)]


class File(Struct, frozen=True):
    """A file that has been uploaded to Agent-Reach."""

    id: Annotated[str, Meta(pattern=f"^{FILE_ID.pattern}$")] = field(name=FILE_KEY)
    name: str
    media_type: str
    size: int

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """So that it can be a field of a model."""
        from pydantic_core import core_schema as core

        text, its_id = core.str_schema(), core.str_schema(pattern=f"^{FILE_ID.pattern}$")
        fields = {FILE_KEY: its_id, "name": text, "media_type": text, "size": core.int_schema()}
        shape = core.typed_dict_schema({key: core.typed_dict_field(fields[key]) for key in fields})
        return core.no_info_wrap_validator_function(
            lambda it, check: it if isinstance(it, cls) else msgspec.convert(check(it), cls),
            shape,
            serialization=core.plain_serializer_function_ser_schema(
                lambda it: msgspec.to_builtins(it), return_schema=shape
            ),
        )


def is_reference(value: Any) -> TypeGuard[dict[str, Any]]:
    its_id = value.get(FILE_KEY) if type(value) is dict else None
    return type(its_id) is str and FILE_ID.fullmatch(its_id) is not None


def references_in(value: Any) -> list[dict[str, Any]]:
    """In the order of the document. A value that has none costs one encoding, and no walk."""
    if b'"$file":' not in (document := codec.to_json(value)):
        return []
    return list(_walk(msgspec.json.decode(document)))


def files_in(value: Any) -> list[File]:
    """Each once, for showing them. What a reference leaves out is filled with a stand-in."""
    found = (
        described(each, File(each[FILE_KEY], "file", BINARY, 0)) for each in references_in(value)
    )
    return list({each.id: each for each in found}.values())


def described(reference: dict[str, Any], stored: File) -> File:
    """Whoever passes a file on may give it another name or type. Its bytes never change."""
    name, kind, size = map(reference.get, ("name", "media_type", "size"))
    return File(
        stored.id,
        name[:MAX_NAME_CHARS] if isinstance(name, str) and name else stored.name,
        kind if isinstance(kind, str) and MEDIA_TYPE.fullmatch(kind) else stored.media_type,
        stored.size or (size if type(size) is int and 0 < size <= 2**53 else 0),
    )


def base_name(name: str) -> str:
    """For a name from outside: one that can be made in a folder, and is not hidden there."""
    last = re.split(r"[/\\:]", name)[-1]
    kept = "".join(filter(str.isprintable, last)).lstrip(". ")
    return kept.encode()[-200:].decode(errors="ignore") or "file"


def _walk(value: Any) -> Iterator[dict[str, Any]]:
    if is_reference(value):
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _walk(each)
