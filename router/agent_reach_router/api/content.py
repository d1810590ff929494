"""An output that holds files, in either of the shapes that external agents' answers have."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from agent_reach.protocol.hops import ATTACHED


class File(Struct, forbid_unknown_fields=True):
    name: str | None = None
    media_type: str | None = None
    raw: bytes | None = field(default=None, name="base64")
    url: str | None = None
    text: str | None = None

    def __post_init__(self) -> None:
        if [self.raw, self.url, self.text].count(None) != 2:
            raise ValueError("a file has one of base64, url and text")


class Content(Struct, forbid_unknown_fields=True):
    text: str
    files: Annotated[list[File], Meta(min_length=1)]
    data: list[Any] = []


def without_files(output: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in output.items() if key != ATTACHED}


def content_of(output: Any) -> Content | None:
    if isinstance(output, dict) and ATTACHED in output:
        output = {"text": "", "data": [without_files(output)], "files": output[ATTACHED]}
    try:
        return msgspec.convert(output, Content)
    except msgspec.ValidationError:
        return None
