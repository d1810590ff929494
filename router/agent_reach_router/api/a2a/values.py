"""JSON values as A2A's parts."""

from typing import Any

from a2a.types import Part
from google.protobuf.json_format import ParseDict  # type: ignore[import-untyped, unused-ignore]

from agent_reach.protocol import codec
from agent_reach_router.api.a2a.files import parts_in
from agent_reach_router.api.content import content_of
from agent_reach_router.transports.a2a_numbers import fits_data_part

# Protobuf reads 100 levels of messages, and a level of JSON takes up to three.
_MAX_DEPTH = 28


def parts_of(output: Any) -> list[Part]:
    if not (content := content_of(output)):
        return [part_of(output), *parts_in(output)]
    files = (
        Part(filename=it.name, media_type=it.media_type, raw=it.raw, url=it.url, text=it.text)
        for it in content.files
    )
    text = [Part(text=content.text)] if content.text else []
    return [*text, *map(part_of, content.data), *files, *parts_in(output)]


def part_of(value: Any) -> Part:
    """What a data part would spoil goes as JSON text."""
    if isinstance(value, str):
        return Part(text=value)
    if fits_data_part(value, _MAX_DEPTH):
        part = Part(media_type=codec.JSON)
        ParseDict(value, part.data)
        return part
    return Part(text=codec.to_json(value).decode(), media_type=codec.JSON)
