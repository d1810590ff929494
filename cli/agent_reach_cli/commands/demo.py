"""`agent-reach demo`: both services, three agents and one task, in one process."""

import contextlib
import os
import signal
import time
from pathlib import Path

import click

import agent_reach
from agent_reach import AgentReachError, Client, Task
from agent_reach.testing import Cluster
from agent_reach_cli import demo_agents, demo_model, views
from agent_reach_cli.screen import Screen
from agent_reach_hosting.settings import Settings


@click.command()
@click.argument(
    "folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--once", is_flag=True, help="Exit after the task, and use free ports.")
@click.option("--free-ports", is_flag=True, help="Stay up on free ports, not on 8700 and 8701.")
def demo(folder: Path | None, once: bool, free_ports: bool) -> None:
    """Have three agents write a report on the text files in FOLDER.

    The default is Agent-Reach's own source. The task goes back once for data that was missing.
    The writer asks a stand-in for a model, and its second attempt gets a reply replayed.
    """
    root = (folder or Path(agent_reach.__file__).parent).resolve()
    os.environ.pop("AGENT_REACH_ENDPOINT", None)  # it names one agent, and not one of these
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            cluster = _start(stack, on_usual_ports=not (once or free_ports))
            for agent in demo_agents.build(root, cluster.registry_url, cluster.router_url):
                stack.enter_context(agent)
            _show(cluster.client(token=""), root, Screen())
        except AgentReachError as error:
            raise click.ClickException(error.detail) from None
        click.echo(f"\nStatus page: {cluster.registry_url}/\nRouter:      {cluster.router_url}\n")
        if once:
            click.echo("Both stop now. Leave out --once to keep them up.")
            return
        variables = " ".join(f"{name}={url}" for name, url in cluster.env.items())
        click.echo(f"To connect your own agents and callers:\n  export {variables}")
        click.echo("Then try:\n  agent-reach agents\n  agent-reach submit gather")
        click.echo("  agent-reach usage --by agent,model")
        click.echo("Press Ctrl-C to stop.")
        while True:
            time.sleep(3600)


def _start(stack: contextlib.ExitStack, on_usual_ports: bool) -> Cluster:
    """On the usual ports, if they are free, a reader's own scripts find the demo unaided."""
    usual, targets = Settings(), {"targets": [stack.enter_context(demo_model.serving())]}
    listen = {
        "registry": {"listen": usual.registry.listen},
        "router": {"listen": usual.router.listen},
    }
    if on_usual_ports:
        with contextlib.suppress(AgentReachError):
            return stack.enter_context(Cluster(listen | targets))
    return stack.enter_context(Cluster(targets))


def _show(client: Client, root: Path, screen: Screen) -> None:
    goal = f"What is in {root.name}?".encode(errors="replace").decode()
    result = client.submit_task(
        Task(tags=["gather"], payload={"folder": "."}, context={"goal": goal})
    )
    screen.heading("Timeline")
    for event in client.events(result.task_id):
        views.event(screen, event, result.created_at)
    screen.heading("Hops")
    views.attempts(screen, result.attempts)
    hops = len({attempt.hop for attempt in result.attempts})
    screen.heading(f"Task {result.task_id} {result.state} after {hops} hops.")
    screen.fields(views.usage_fields(result))
    if result.state != "succeeded":
        raise click.ClickException("the demo's task did not succeed")
    screen.flow(f"\n{result.output}\n")
