"""A request's body on the wire: JSON, a form, multipart, a file, or the caller's own text."""

from collections.abc import Callable
from typing import Any

from aiohttp import MultipartWriter
from aiohttp.abc import AbstractStreamWriter
from aiohttp.payload import BytesPayload, Payload

from agent_reach.net.stalls import OnProgress
from agent_reach.protocol import codec
from agent_reach.protocol.files import File, is_reference
from agent_reach_router.gateway import styles
from agent_reach_router.gateway.files import CallFiles
from agent_reach_router.gateway.rules import Plan

_FORM = "application/x-www-form-urlencoded"
_IN_QUOTES = {code: f"%{code:02X}" for code in (*range(32), 127, *b'"\\')}


class _FilePayload(Payload):
    """Unlike aiohttp's own for a stream, it has a size, and many servers want a Content-Length."""

    _autoclose = True

    def __init__(self, file: File, files: CallFiles, on_progress: OnProgress) -> None:
        super().__init__(file, content_type=file.media_type)
        self._size, self._files, self._on_progress = file.size, files, on_progress
        self.file_name = file.name

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("a file is never whole in memory")

    async def write(self, writer: AbstractStreamWriter) -> None:
        async for chunk in await self._files.open(self._value):
            await writer.write(chunk)
            self._on_progress(len(chunk))


def payload_of(plan: Plan, files: CallFiles, on_progress: OnProgress) -> Payload | None:
    """A new one for each request."""

    def file_payload(reference: dict[str, Any]) -> _FilePayload:
        return _FilePayload(files.described(reference), files, on_progress)

    media_type = (plan.layout and plan.layout.media_type) or codec.JSON
    if plan.body is None:
        return None
    if plan.encoding == "multipart":
        return _multipart(plan, file_payload)
    if plan.encoding == "binary":
        stated = plan.layout and plan.layout.media_type
        return file_payload(plan.body | {"media_type": stated} if stated else plan.body)
    if plan.encoding == "form":
        found = [pair for each in plan.body.items() for pair in _form_pairs(plan, *each)]
        return BytesPayload(styles.joined(found).encode(), content_type=_FORM)
    is_written = "json" not in media_type.lower() and isinstance(plan.body, str)
    data = plan.body.encode() if is_written else codec.to_json(plan.body)
    return BytesPayload(data, content_type=media_type)


def _form_pairs(plan: Plan, name: str, value: Any) -> list[styles.Pair]:
    """With no description to go by, nested values take the brackets that most servers read."""
    if plan.layout:
        return [*styles.pairs(name, value, plan.layout.field_styles.get(name, styles.PLAIN))]
    is_nested = any(isinstance(each, dict | list) for each in _items(value))
    return [*styles.pairs(name, value, styles.BRACKETS if is_nested else styles.PLAIN)]


def _multipart(
    plan: Plan, file_payload: Callable[[dict[str, Any]], _FilePayload]
) -> MultipartWriter:
    writer = MultipartWriter("form-data")
    for name, value in plan.body.items():
        is_file = plan.layout is not None and name in plan.layout.file_fields
        for each in _items(value):
            if is_reference(each):
                content = file_payload(each)
                _add_part(writer, content, name, content.file_name)
                continue
            kind = codec.JSON if isinstance(each, dict | list) else "text/plain; charset=utf-8"
            part = BytesPayload(styles.text_of(each).encode(), content_type=kind)
            _add_part(writer, part, name, name if is_file else None)
    return writer


def _add_part(writer: MultipartWriter, part: Payload, name: str, filename: str | None) -> None:
    """Names are quoted as browsers do it, so `files[0]` and `résumé.pdf` arrive as they are."""
    named = {"name": name} | ({"filename": filename} if filename else {})
    fields = (f'{key}="{text.translate(_IN_QUOTES)}"' for key, text in named.items())
    part.headers["Content-Disposition"] = "; ".join(["form-data", *fields])
    writer.append_payload(part)


def _items(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if each is not None]
