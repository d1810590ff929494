"""`agent-reach drain`."""

import click

from agent_reach.protocol.errors import NotFound
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import print_json
from agent_reach_cli.session import Session, client_command


@click.command()
@client_command("registry")
@click.argument("name", metavar="ID")
@click.option("--undo", is_flag=True, help="Send it hops again.")
@click.option("--instance", is_flag=True, help="ID is an instance's, even if an agent has it too.")
async def drain(session: Session, name: str, undo: bool, instance: bool) -> None:
    """Send an agent, or one instance, no new hops. Running hops finish.

    An agent's drain covers its future instances too, and an instance's its successors at the
    same endpoint. Each lasts until it is itself undone.
    """
    kinds = ["instance"] if instance else ["agent", "instance"]
    for kind in kinds:
        try:
            reply = await session.post(
                dict[str, object], f"{kind}s", name, "undrain" if undo else "drain"
            )
        except NotFound:
            continue
        if session.as_json:
            return print_json(reply)
        if undo and reply["drained"]:
            return session.out.line(
                f"The instance {name} stays drained until its agent is undrained."
            )
        return session.out.line(
            f"The {kind} {name} gets {'hops again' if undo else 'no new hops'}."
        )
    raise CommandError(Exit.REFUSED, f"there is no {' or '.join(kinds)} {name}")
