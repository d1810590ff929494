"""The command behind both `agent-reach serve` and `python -m agent_reach.server`."""

import contextlib
from pathlib import Path

import click

from agent_reach.protocol.errors import AgentReachError
from agent_reach_cli import launcher

_DEFAULT_FILE = Path("server.yaml")


@click.command()
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="The settings file.  [default: server.yaml, if there is one]",
)
@click.option("--only", type=click.Choice(["registry", "router"]), help="Run one service alone.")
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    default=1,
    help="How many router processes share the router's port.  [default: 1]",
)
def serve(config: Path | None, only: launcher.Only, workers: int) -> None:
    """Run the registry and the router until SIGTERM or Ctrl-C."""
    if workers > 1 and only == "registry":
        raise click.UsageError("--workers is for routers; registries have `peers`")
    if config is None and _DEFAULT_FILE.exists():
        config = _DEFAULT_FILE
    try:
        launcher.check_platform()
        _run(config, only, workers)
    except AgentReachError as error:
        raise click.ClickException(error.detail) from None


def _run(config: Path | None, only: launcher.Only, workers: int) -> None:
    # Here, because Windows has neither, and can still run the other commands.
    import resource

    import uvloop

    # Each agent and caller takes a connection, and the usual soft limit is a thousand.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(launcher.run_until_signalled(config, only, workers))
