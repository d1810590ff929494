"""File parts as Files, and Files as parts. The router fetches no URL."""

import re
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import msgspec
from a2a import types
from a2a.utils.errors import ContentTypeNotSupportedError

from agent_reach.protocol.files import (
    BINARY,
    FILE_ID,
    MEDIA_TYPE,
    base_name,
    described,
    files_in,
)
from agent_reach_hosting.schemas import Schema
from agent_reach_hosting.settings import Identity
from agent_reach_router.files.store import FileStore, reader_of
from agent_reach_router.journal.files import Owner

_PATH = "/v1/files/"
_OWN_URL = re.compile(f".*{_PATH}({FILE_ID.pattern})")

Reference = dict[str, Any]


async def take(message: types.Message, sender: Identity, store: FileStore) -> list[Reference]:
    """Its file parts, as the sender's files. A message that comes again gives the same ones."""
    files = []
    for part in message.parts:
        if part.WhichOneof("content") == "raw":
            kind = part.media_type if MEDIA_TYPE.fullmatch(part.media_type) else BINARY
            name, owner = base_name(part.filename), Owner(sender.id)
            files.append(await store.add(_whole(part.raw), name, kind, owner))
        elif part.WhichOneof("content") == "url":
            if not (own := _OWN_URL.fullmatch(part.url)):
                raise ContentTypeNotSupportedError(
                    f"no URL is fetched: send the file's bytes, or upload it to {_PATH[:-1]}"
                )
            given = {"name": part.filename, "media_type": part.media_type}
            files.append(described(given, await store.load(own[1], reader_of(sender))))
    references: list[Reference] = msgspec.to_builtins(files)
    return references


def placed(files: list[Reference], value: Any, schemas: Sequence[Schema]) -> Any:
    """The payload or answer with its files: where a schema wants files, or else under `files`."""
    fields = value if isinstance(value, dict) and "files" not in value else {"data": value}
    for schema in schemas:
        for reading in _readings(files, fields, schema):
            if schema.accepts(reading):
                return reading
    return fields | {"files": files}


def parts_in(output: Any) -> list[types.Part]:
    """Their URLs lack the router's own, until `complete` adds that."""
    return [
        types.Part(url=_PATH + each.id, filename=each.name, media_type=each.media_type)
        for each in files_in(output)
    ]


def complete(result: object, router_url: str) -> None:
    match result:
        case types.StreamResponse():
            artifacts = [*result.task.artifacts, result.artifact_update.artifact]
        case types.ListTasksResponse():
            artifacts = [each for task in result.tasks for each in task.artifacts]
        case types.Task():
            artifacts = [*result.artifacts]
        case _:
            return
    for part in (part for each in artifacts for part in each.parts):
        if part.url.startswith(_PATH):
            part.url = router_url + part.url


def _readings(files: list[Reference], fields: dict[str, Any], schema: Schema) -> Iterator[Any]:
    """A place wants files if it would refuse other objects there. Words may be only a request."""
    forms: list[tuple[Any, Any]] = [(files[0], {})] if len(files) == 1 else []
    forms.append((files, [{}]))
    has_only_words = fields.keys() <= {"text"}
    names = schema.document.get("properties", ()) if isinstance(schema.document, dict) else ()
    for given, other in forms:
        if (
            has_only_words
            and not schema.accepts(other)
            and not schema.accepts(fields | {"files": files})
        ):
            yield given
        for rest in (fields, {}) if has_only_words else (fields,):
            for name in names:
                if name not in rest and not schema.accepts(rest | {name: other}):
                    yield rest | {name: given}


async def _whole(content: bytes) -> AsyncIterator[bytes]:
    yield content
