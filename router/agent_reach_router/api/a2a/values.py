"""JSON values on their way through A2A, whose data parts are protobuf's: every number a double."""

from typing import Any

from a2a.types import Part
from google.protobuf.json_format import ParseDict  # type: ignore[import-untyped, unused-ignore]

from agent_reach.protocol import codec
from agent_reach_router.api.content import content_of

_LARGEST_EXACT = 2**53
# Protobuf reads 100 levels of messages, and a level of JSON takes up to three.
_MAX_DEPTH = 28


def parts_of(output: Any) -> list[Part]:
    if not (content := content_of(output)):
        return [part_of(output)]
    files = (
        Part(filename=it.name, media_type=it.media_type, raw=it.raw, url=it.url, text=it.text)
        for it in content.files
    )
    text = [Part(text=content.text)] if content.text else []
    return [*text, *map(part_of, content.data), *files]


def part_of(value: Any) -> Part:
    """What a data part would spoil goes as JSON text."""
    if isinstance(value, str):
        return Part(text=value)
    if _fits(value, _MAX_DEPTH):
        part = Part(media_type=codec.JSON)
        ParseDict(value, part.data)
        return part
    return Part(text=codec.to_json(value).decode(), media_type=codec.JSON)


def with_integers(value: Any) -> Any:
    """3.0 was most likely 3, and more programs take 3 for a float than 3.0 for an integer."""
    if isinstance(value, dict):
        return {key: with_integers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_integers(each) for each in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT
    return int(value) if is_whole else value


def _fits(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_fits(each, depth - 1) for each in inner)
    return not isinstance(value, int) or abs(value) <= _LARGEST_EXACT
