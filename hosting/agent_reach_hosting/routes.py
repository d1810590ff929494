"""Routes. A handler's signature says what it takes and what it answers.

The same hints parse each request and make the OpenAPI description, so the two cannot drift apart.
"""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from types import NoneType, UnionType
from typing import Any, Generic, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from aiohttp import web

from agent_reach_hosting.access import Audience
from agent_reach_hosting.settings import Identity

T = TypeVar("T")


class Reply(NamedTuple, Generic[T]):
    """For a handler whose status varies. A bare value gets its route's first, and None 204."""

    value: T
    status: int
    headers: dict[str, str] | None = None


class Route(NamedTuple):
    method: str
    path: str
    audience: Audience
    # Takes an Exchange, and then `query` and `body` if it has parameters of those names.
    handler: Callable[..., Awaitable[Any]]
    summary: str = ""  # a route without one is no part of the API: a page, or one of its files
    statuses: tuple[int, ...] = (200,)  # that come with the handler's own type
    other_media: tuple[str, ...] = ()  # of responses that the handler builds itself
    shown: "Signature | None" = None  # for a handler that reads the request itself
    # For a route that takes other credentials too. It answers for the `audience` itself.
    admit: Callable[[web.Request], Awaitable[Identity]] | None = None


class Signature(NamedTuple):
    query: Any
    body: Any
    reply: Any  # None if the handler answers with no body, or builds the response itself

    @classmethod
    def of(cls, handler: Callable[..., Any]) -> "Signature":
        function = handler.func if isinstance(handler, partial) else handler
        hints = get_type_hints(function, include_extras=True)
        returned = hints["return"]
        kinds = get_args(returned) if get_origin(returned) in (Union, UnionType) else [returned]
        reply = next(
            (each for each in kinds if not _is_one_of(each, NoneType, web.StreamResponse)), None
        )
        if get_origin(reply) is Reply:
            [reply] = get_args(reply)
        return cls(hints.get("query"), hints.get("body"), reply)


def _is_one_of(kind: Any, *classes: type) -> bool:
    return inspect.isclass(kind) and not get_origin(kind) and issubclass(kind, classes)
