"""`agent-reach journal`."""

import asyncio
from pathlib import Path

import click

from agent_reach.protocol.errors import AgentReachError
from agent_reach_cli import inputs, launcher, render
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Screen, print_json
from agent_reach_hosting import settings_file
from agent_reach_hosting.settings import Settings

_DEFAULT_FILE = Path("server.yaml")


@click.group()
def journal() -> None:
    """Work on the journal itself, with the routers stopped."""


@journal.command()
@click.argument("url", required=False)
@click.option("--config", type=click.Path(path_type=Path), help="As for `serve`.")
@inputs.json_option
def copy(url: str | None, config: Path | None, as_json: bool) -> None:
    """Copy the SQLite journal into an empty one in PostgreSQL.

    URL defaults to router.journal. All is copied or nothing, and the SQLite file is kept.
    """
    settings = _settings(config)
    url = settings.router.journal if url is None else url
    if not url.startswith(("postgresql://", "postgres://")):
        raise CommandError(Exit.USAGE, "give a postgresql:// URL, here or as router.journal")
    try:
        rows = asyncio.run(launcher.copy_journal(settings, url))
    except AgentReachError as error:
        raise CommandError(Exit.FAILED, f"the copy failed: {error.detail}") from None
    if as_json:
        return print_json({"rows": rows})
    tasks, calls = render.count(rows["tasks"], "task"), render.count(rows["calls"], "call")
    step = "Start" if url == settings.router.journal else "Set router.journal to the URL, and start"
    return Screen().line(f"Copied {tasks} and {calls}. {step} the routers.")


def _settings(config: Path | None) -> Settings:
    if config is None and not _DEFAULT_FILE.exists():
        return Settings()
    try:
        return settings_file.load(config or _DEFAULT_FILE)
    except settings_file.SettingsError as error:
        raise CommandError(Exit.USAGE, error.detail) from None
