"""The agent-reach command."""

import click

from agent_reach.cli.demo import demo
from agent_reach.server.command import serve


@click.group(commands=[serve, demo])
@click.version_option(package_name="agent-reach")
def main() -> None:
    """Let agents find each other and hand work on, on the record."""
