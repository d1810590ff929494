"""Where an imported action's parameters go in its request, in OpenAPI's terms."""

from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

from agent_reach.protocol.files import FILE_ID, FILE_KEY
from agent_reach_hosting.schemas import Schema

Encoding = Literal["json", "form", "multipart", "binary"]
# What a reply becomes. `data` is a file too, if it is binary and past `max_reply_bytes`.
ReplyForm = Literal["data", "file"]
Place = Literal["path", "query", "header", "form"]

# The parameter for a body that is not an object.
BODY = "body"
FILE_SCHEMA = {
    "type": "object",
    "description": "A file that has been uploaded to Agent-Reach",
    "properties": {FILE_KEY: {"type": "string", "pattern": f"^{FILE_ID.pattern}$"}},
    "required": [FILE_KEY],
}


class Style(Struct, frozen=True):
    name: str  # one of OpenAPI's, or `json`
    explode: bool = False


class Parameter(Struct, frozen=True):
    key: str  # in the call's `params`
    name: str  # in the request
    place: Place
    style: Style


class Layout(Struct, frozen=True, dict=True):
    parameters: tuple[Parameter, ...] = ()
    # The body is made of the other parameters, or is the one called `body`.
    body: Literal["fields", "whole"] | None = None
    is_body_required: bool = False
    media_type: str | None = None
    field_styles: dict[str, Style] = {}  # of a form
    file_fields: tuple[str, ...] = ()
    # Only if it says more than the action's own schema, which lists the fields of all branches.
    body_schema: Any = None

    @cached_property
    def body_validator(self) -> Schema | None:
        return None if self.body_schema is None else Schema(self.body_schema)
