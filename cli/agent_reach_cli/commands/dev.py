"""`agent-reach dev`."""

import asyncio
import contextlib
import signal
from pathlib import Path

import click

from agent_reach.protocol.errors import AgentReachError
from agent_reach_cli import launcher
from agent_reach_cli.development import services
from agent_reach_cli.development.supervisor import Supervisor
from agent_reach_cli.screen import Screen

_DEFAULT_FILE = Path("server.yaml")


@click.command()
@click.argument("target", metavar="MODULE:AGENT")
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="The services' settings file.  [default: server.yaml, if there is one]",
)
def dev(target: str, config: Path | None) -> None:
    """Run an agent, and restart it when a file that it has read changes.

    MODULE is a module's name or a file's path. :AGENT may be left out if it has only one.
    The registry and the router are run too, unless they answer already.
    """
    if config is None and _DEFAULT_FILE.exists():
        config = _DEFAULT_FILE
    try:
        launcher.check_platform()
        asyncio.run(_until_signalled(target, config))
    except AgentReachError as error:
        raise click.ClickException(error.detail) from None


async def _until_signalled(target: str, config: Path | None) -> None:
    work = asyncio.create_task(_develop(target, config))
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        # A second signal would cut the cleaning up short.
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: work.cancelling() or work.cancel()
        )
    with contextlib.suppress(asyncio.CancelledError):
        await work


async def _develop(target: str, config: Path | None) -> None:
    screen = Screen()
    async with services.found_or_started(config) as (urls, are_own):
        screen.line("Running the services." if are_own else "Using the services that are running.")
        screen.fields([("Status page", urls["registry"]), ("Router", urls["router"])])
        env = {variable: urls[name] for name, variable in services.VARIABLES.items()}
        await Supervisor(target, env, screen).run()
