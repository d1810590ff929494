"""`agent-reach files`."""

import sys

import click

from agent_reach.caller.transfers import Transfers
from agent_reach_cli import file_transfers
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import print_json
from agent_reach_cli.session import Session, client_command


@click.group()
def files() -> None:
    """Upload and download files."""


@files.command()
@client_command("router")
@click.argument("path")
@click.option("--name", metavar="NAME", help="In place of the path's.")
@click.option("--type", "media_type", metavar="TYPE", help="In place of a guess from the name.")
async def upload(session: Session, path: str, name: str | None, media_type: str | None) -> None:
    """Upload PATH, or stdin for -, and print the JSON that stands for it in a payload.

    \b
      agent-reach answer TASK_ID --data "$(agent-reach files upload signed.pdf)"
    """
    print_json(await file_transfers.upload(session, path, name, media_type))


@files.command()
@client_command("router")
@click.argument("file_id", metavar="ID")
@click.option("-o", "--output", metavar="PATH", default="-", help="Where to; else to stdout.")
async def download(session: Session, file_id: str, output: str) -> None:
    """Download the file that has ID under its "$file"."""
    if output == "-" and sys.stdout.isatty():
        raise CommandError(Exit.USAGE, "a file could upset the terminal; give --output, or a pipe")
    with file_transfers.local_errors("write", output):
        to = sys.stdout.buffer if output == "-" else output
        await Transfers(session.remote, 0).download(file_id, to)
        sys.stdout.buffer.flush()
