"""The command behind both `agent-reach serve` and `python -m agent_reach.server`."""

from pathlib import Path

import click

from agent_reach.protocol.errors import AgentReachError
from agent_reach.server import launcher

_DEFAULT_FILE = Path("server.yaml")


@click.command()
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="The settings file.  [default: server.yaml, if there is one]",
)
@click.option("--only", type=click.Choice(["registry", "router"]), help="Run one service alone.")
def serve(config: Path | None, only: launcher.Only) -> None:
    """Run the registry and the router until SIGTERM or Ctrl-C."""
    import uvloop  # here, because Windows has none, and can still run the other commands

    if config is None and _DEFAULT_FILE.exists():
        config = _DEFAULT_FILE
    try:
        uvloop.run(launcher.run_until_signalled(config, only))
    except AgentReachError as error:
        raise click.ClickException(error.detail) from None
