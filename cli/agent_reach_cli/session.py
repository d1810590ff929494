"""What the commands that talk to a service share: its address, `--json`, and an event loop."""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import click
import msgspec

from agent_reach.net.remote import Remote, path
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AccessDenied, AgentReachError, NotFound
from agent_reach.protocol.names import Page
from agent_reach_cli import inputs
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Screen, print_json, styled

T = TypeVar("T")

Service = Literal["registry", "router"]

_MAX_PAGE = 1000


class Session:
    """Each URL is tried once: someone at a prompt would rather hear of an outage than wait."""

    def __init__(self, service: Service, url: str | None, as_json: bool) -> None:
        self.as_json = as_json
        self.out, self.err = Screen(), Screen(stderr=True)
        self._service = service
        if not all("!" <= each <= "~" for each in os.environ.get("AGENT_REACH_TOKEN", "").strip()):
            raise CommandError(Exit.USAGE, "AGENT_REACH_TOKEN must be ASCII without spaces")
        try:
            self.remote = Remote(service, url, None)
        except AgentReachError as error:
            raise CommandError(Exit.USAGE, error.detail) from None

    async def get(self, kind: type[T], *segments: str, **query: Any) -> T:
        return await self.ask(kind, "GET", segments, query, None)

    async def post(self, kind: type[T], *segments: str, body: Any = None, **query: Any) -> T:
        return await self.ask(kind, "POST", segments, query, body)

    async def delete(self, kind: type[T], *segments: str, **query: Any) -> T:
        return await self.ask(kind, "DELETE", segments, query, None)

    async def items(
        self, kind: type[T], *segments: str, limit: int = sys.maxsize, **query: Any
    ) -> list[T]:
        found: list[T] = []
        pages: Any = Page[kind]  # type: ignore[valid-type]  # built at run time
        while len(found) < limit:
            page = await self.get(
                pages, *segments, limit=min(limit - len(found), _MAX_PAGE), **query
            )
            found += page.items
            if page.next is None:
                break
            query["cursor"] = page.next
        return found

    def first(self, limit: int, found: list[T], noun: str, which: str = "newest") -> list[T]:
        """Of a list that was read with one to spare. It says so if that leaves any out."""
        if len(found) > limit:
            self.err.line(styled(f"Only the {which} {limit} {noun}; --limit shows more.", "dim"))
        return found[:limit]

    def answer(self, value: T, for_people: Callable[[Screen, T], None]) -> None:
        if self.as_json:
            print_json(value)
        else:
            for_people(self.out, value)

    async def ask(
        self, kind: type[T], method: str, segments: Sequence[str], query: dict[str, Any], body: Any
    ) -> T:
        for segment in segments:
            if not segment.strip():  # a script's unset variable
                raise CommandError(Exit.USAGE, f"{segment!r} is not an id")
        try:
            reply = await self.remote.call(method, path(*segments, **query), body)
            return codec.from_json(reply or b"null", kind)
        except NotFound as error:
            if error.code not in ("not_found", "unexpected_reply"):
                raise
            fault = error.detail if error.code == "not_found" else "HTTP 404"
        except msgspec.DecodeError as error:
            fault = str(error)
        detail = f"unexpected answer from {self.remote.url} ({fault}); is it the {self._service}?"
        raise CommandError(Exit.UNAVAILABLE, detail)


@contextlib.contextmanager
def unless_role_lacking() -> Iterator[None]:
    """For a look at tasks, of which an approver has none."""
    try:
        yield
    except AccessDenied as error:
        if error.code != "role_required":
            raise


Body = Callable[..., Awaitable[Exit | None]]


def client_command(service: Service) -> Callable[[Body], Callable[..., None]]:
    """Make a click callback of a coroutine that takes a Session and may return an exit code."""

    def decorate(body: Body) -> Callable[..., None]:
        @url_option(service)
        @inputs.json_option
        @functools.wraps(body)
        def callback(url: str | None, as_json: bool, **arguments: Any) -> None:
            run(Session(service, url, as_json), functools.partial(body, **arguments))

        return callback

    return decorate


def url_option(service: Service) -> Callable[[Callable[..., None]], Callable[..., None]]:
    hint = f"In place of AGENT_REACH_{service.upper()}."
    return click.option(f"--{service}", "url", metavar="URL", help=hint)


def run(session: Session, body: Body) -> None:
    """Not `asyncio.run`, under which Ctrl-C does nothing while a command reads the keyboard."""
    with asyncio.Runner() as runner:
        try:
            code = runner.get_loop().run_until_complete(body(session))
        finally:
            session.err.end_flow()
    sys.exit(code or Exit.OK)
