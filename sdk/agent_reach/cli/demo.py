"""`agent-reach demo`: both services, three agents and one task, in one process."""

import contextlib
import signal
import time
from pathlib import Path

import click
from rich.console import Console

import agent_reach
from agent_reach import AgentReachError, Client, Task
from agent_reach.cli import demo_agents, render
from agent_reach.server.settings import Settings
from agent_reach.testing import Cluster


@click.command()
@click.argument(
    "folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--once", is_flag=True, help="Exit after the task, and use free ports.")
def demo(folder: Path | None, once: bool) -> None:
    """Have three agents write a report on the text files in FOLDER.

    The default is Agent-Reach's own source. The task goes back once for data that was missing.
    """
    root = (folder or Path(agent_reach.__file__).parent).resolve()
    console = Console(highlight=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            cluster = _start(stack, on_usual_ports=not once)
            for agent in demo_agents.build(root, cluster.registry_url, cluster.router_url):
                stack.enter_context(agent)
            _show(cluster.client(token=""), root, console)
        except AgentReachError as error:
            raise click.ClickException(error.detail) from None
        console.print(f"\nStatus page: {cluster.registry_url}/\nRouter:      {cluster.router_url}")
        if not once:
            console.print("Press Ctrl-C to stop.")
            while True:
                time.sleep(3600)


def _start(stack: contextlib.ExitStack, on_usual_ports: bool) -> Cluster:
    """On the usual ports, if they are free, a reader's own scripts find the demo unaided."""
    usual = Settings()
    listen = {
        "registry": {"listen": usual.registry.listen},
        "router": {"listen": usual.router.listen},
    }
    if on_usual_ports:
        with contextlib.suppress(AgentReachError):
            return stack.enter_context(Cluster(listen))
    return stack.enter_context(Cluster())


def _show(client: Client, root: Path, console: Console) -> None:
    goal = f"What is in {root.name}?".encode(errors="replace").decode()
    result = client.submit_task(
        Task(tags=["gather"], payload={"folder": "."}, context={"goal": goal})
    )
    console.print(render.timeline(client.events(result.task_id)))
    console.print(
        f"\nTask {result.task_id} [bold]{result.state}[/] in {len(result.attempts)} hops.\n"
    )
    if result.state != "succeeded":
        raise click.ClickException("the demo's task did not succeed")
    console.print(render.plain(result.output))
