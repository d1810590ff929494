"""`agent-reach drain`."""

from typing import Any

import click

from agent_reach.protocol.errors import NotFound
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import print_json
from agent_reach_cli.session import Session, client_command
from agent_reach_hosting.protocol.versions import UNVERSIONED


@click.command()
@client_command("registry")
@click.argument("name", metavar="ID")
@click.option("--undo", is_flag=True, help="Send it hops again.")
@click.option("--instance", is_flag=True, help="ID is an instance's, even if an agent has it too.")
@click.option("--version", metavar="V", help="Only the agent's present instances of this version.")
async def drain(
    session: Session, name: str, undo: bool, instance: bool, version: str | None
) -> None:
    """Send an agent, or one instance, no new hops. Running hops finish.

    An agent's drain covers its future instances too, and an instance's its successors at the
    same endpoint. Each lasts until it is itself undone.
    """
    if version is not None:
        if instance:
            raise CommandError(Exit.USAGE, "give either --instance or --version")
        return await _drain_version(session, name, version, undo)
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


async def _drain_version(session: Session, agent_id: str, version: str, undo: bool) -> None:
    instance_ids = [
        each["instance_id"]
        for each in await session.items(dict[str, Any], "agents")
        if (each["agent_id"], each.get("version") or UNVERSIONED) == (agent_id, version)
    ]
    if not instance_ids:
        raise CommandError(Exit.REFUSED, f"{agent_id} has no live instance of version {version}")
    action = "undrain" if undo else "drain"
    replies = [await session.post(dict[str, Any], "instances", it, action) for it in instance_ids]
    if session.as_json:
        return print_json(replies)
    for instance_id, reply in zip(instance_ids, replies, strict=True):
        gets = "no new hops" if reply["drained"] else "hops again"
        session.out.line(f"The instance {instance_id} gets {gets}.")
    return None
