"""Local files on their way to the router and back."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from agent_reach.caller.transfers import Transfers
from agent_reach.protocol.files import File
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.session import Session

file_option = click.option(
    "-F",
    "--file",
    "files",
    metavar="FIELD=PATH",
    multiple=True,
    help="Upload PATH as this field of the payload. FIELD[] makes a list.",
)


@contextlib.contextmanager
def local_errors(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(Exit.USAGE, f"cannot {verb} {path}: {error.strerror or error}") from None


async def upload(
    session: Session, path: str, name: str | None = None, media_type: str | None = None
) -> File:
    source, name = (sys.stdin.buffer, name or "file") if path == "-" else (path, name)
    with local_errors("read", path):
        return await Transfers(session.remote, 0).upload(source, name, media_type)


async def with_files(session: Session, payload: Any, given: Sequence[str]) -> Any:
    """The payload with those of `file_option`."""
    if not given:
        return payload
    if not isinstance(payload, dict | None):
        raise CommandError(Exit.USAGE, "--file needs a payload that is an object")
    fields, lists = dict(payload or {}), dict[str, list[File]]()
    for each in given:
        key, _, path = each.partition("=")
        if not (field := key.removesuffix("[]")) or not path:
            raise CommandError(Exit.USAGE, f"--file takes FIELD=PATH, not {each!r}")
        if field in fields or (key == field and field in lists):
            raise CommandError(
                Exit.USAGE, f"{field} is given twice; for a list, use {field}[]=PATH"
            )
        file = await upload(session, path)
        if key == field:
            fields[field] = file
        else:
            lists.setdefault(field, []).append(file)
    return fields | lists
