"""One request and its reply, as a handler sees them."""

import contextlib
import re
from datetime import datetime
from functools import cache
from typing import Annotated, Any, TypeVar, cast

import msgspec
from aiohttp import web
from msgspec import inspect

from agent_reach.net import tracing
from agent_reach.net.http import TooLarge, describe, read_bounded
from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest, invalid_field
from agent_reach_hosting.grants import GRANT
from agent_reach_hosting.settings import Identity, Settings

T = TypeVar("T")

Wait = Annotated[float, msgspec.Meta(ge=0, le=86400)]
Limit = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class Query(msgspec.Struct, forbid_unknown_fields=True):
    """A route's query parameters. A misspelt filter is refused, not ignored."""


@cache
def _lists_in(kind: type[msgspec.Struct]) -> set[str]:
    info = cast(inspect.StructType, inspect.type_info(kind))
    return {
        field.name
        for field in info.fields
        for each in getattr(field.type, "types", [field.type])
        if isinstance(each, inspect.ListType)
    }


class Exchange:
    __slots__ = ("identity", "request", "settings")

    def __init__(self, request: web.Request, identity: Identity, settings: Settings) -> None:
        self.request = request
        self.identity = identity
        self.settings = settings

    @property
    def actor(self) -> str:
        """Under whom a decision is recorded."""
        grant = self.request.get(GRANT)
        return grant.actor if grant else self.identity.id

    def path(self, name: str) -> str:
        return self.request.match_info[name]

    def traceparent(self) -> str:
        """The W3C trace that the request belongs to, or a new one."""
        return tracing.continued(self.request.headers.get("traceparent"))

    def query(self, kind: type[T]) -> T:
        """A parameter whose type is a list may repeat."""
        if not self.request.rel_url.raw_query_string:
            return kind()
        given, repeating = self.request.query, _lists_in(kind)  # type: ignore[arg-type]  # hashable
        values = {key: given.getall(key) if key in repeating else given[key] for key in given}
        try:
            query = msgspec.convert(values, kind, strict=False)
        except msgspec.ValidationError as error:
            [fault] = codec.refusal(error).errors  # a query has no indexes to point at
            raise invalid_field(re.sub(r"(?<=.)/\d+$", "", fault.pointer), fault.detail) from None
        for key in values.keys() - repeating:  # msgspec also takes `null`, or a number as a time
            value = getattr(query, key, "")
            if len(given.getall(key)) > 1 or value is None:
                raise invalid_field(f"/{key}", "give it one value, or leave it out")
            if isinstance(value, datetime) and ":" not in given[key]:
                raise invalid_field(f"/{key}", "expected a time such as 2030-01-31T09:00:00Z")
        return query

    async def body(self, kind: type[T]) -> T:
        """An empty body counts as `{}`."""
        request, limits = self.request, self.settings.limits
        try:
            if (request.content_length or 0) > limits.max_body_bytes:
                raise TooLarge
            data = await read_bounded(request.content, limits.max_body_bytes)
        except TooLarge:
            detail = f"the body is larger than limits.max_body_bytes ({limits.max_body_bytes})"
            raise InvalidRequest("body_too_large", detail, status=413) from None
        except (web.RequestPayloadError, ConnectionError) as error:
            detail = f"the body cannot be read: {' '.join(describe(error).split())}"
            raise InvalidRequest("malformed_body", detail, status=400) from None
        packed = bool(data) and "msgpack" in request.headers.get("Content-Type", "")
        return codec.parse(data or b"{}", kind, limits.max_nesting, packed=packed)

    def reply(
        self, value: Any, status: int = 200, headers: dict[str, str] | None = None
    ) -> web.Response:
        body, kind = None, codec.JSON
        if "msgpack" in self.request.headers.get("Accept", ""):
            with contextlib.suppress(OverflowError):  # an integer that only JSON can hold
                body, kind = codec.to_msgpack(value), codec.MSGPACK
        return web.Response(
            body=body or codec.to_json(value), status=status, headers=headers, content_type=kind
        )
