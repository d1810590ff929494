"""`agent-reach signal`."""

import click

from agent_reach.protocol.names import new_id
from agent_reach.protocol.operations import Signal
from agent_reach_cli import exits, inputs
from agent_reach_cli.session import Session, client_command


@click.command()
@client_command("router")
@click.argument("task_id", metavar="ID")
@click.argument("name")
@inputs.value_options
@click.option("--id", "signal_id", metavar="ID", help="Given again, the signal counts once.")
async def signal(
    session: Session,
    task_id: str,
    name: str,
    text: str | None,
    data: str | None,
    signal_id: str | None,
) -> None:
    """Send a task the signal NAME. It is kept until a handler receives it.

    \b
      agent-reach signal TASK_ID signed --data '{"by": "kim"}'
    """
    signal_id = new_id() if signal_id is None else signal_id
    fields = {"name": name, "data": inputs.value_from(text, data), "signal_id": signal_id}
    body = inputs.shaped(fields, Signal, "the signal")
    exits.if_cut_short(f"to send it again safely, add --id {signal_id}")
    await session.post(type(None), "tasks", task_id, "signals", body=body)
    session.answer(body, lambda screen, _: screen.line(f"Sent {name} to task {task_id}."))
