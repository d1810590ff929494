"""`agent-reach erase`."""

import sys
import time

import click

from agent_reach.net.remote import pace
from agent_reach.protocol.erasure import Erasure, ErasureRequest
from agent_reach_cli import exits, inputs, render
from agent_reach_cli.escapes import one_line
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Screen
from agent_reach_cli.session import Session, client_command

_POLL_SEC = 5


@click.command()
@client_command("router")
@click.argument("task_id", metavar="[ID]", required=False)
@click.option("--on-behalf-of", metavar="NAME", help="All of this end user's work.")
@click.option("--identity", metavar="ID", help="Whose end user that is. An operator must say.")
@click.option(
    "--wait",
    type=click.FloatRange(min=0),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="After that, the router goes on by itself.",
)
@click.option("--yes", "-y", is_flag=True, help="At a terminal, do not ask first.")
async def erase(
    session: Session,
    task_id: str | None,
    on_behalf_of: str | None,
    identity: str | None,
    wait: float,
    yes: bool,
) -> Exit:
    """Erase a task's tree, or all of one end user's work. This cannot be undone.

    What is open is cancelled first. Ids, states and sums remain, so that nothing is done twice.

    \b
      agent-reach erase TASK_ID
      agent-reach erase --on-behalf-of kim --identity shop
    """
    if (task_id is None) == (on_behalf_of is None):
        raise CommandError(Exit.USAGE, "give either a task's ID or --on-behalf-of")
    if task_id is not None and identity is not None:
        raise CommandError(Exit.USAGE, "--identity goes only with --on-behalf-of")
    what = f"all the work for {on_behalf_of}" if task_id is None else f"the tree of {task_id}"
    if not yes and sys.stdin.isatty() and not click.confirm(one_line(f"Erase {what}?"), err=True):
        raise CommandError(Exit.FAILED, "nothing was erased")
    exits.if_cut_short("the erasure may go on; to be sure of it, run the command again")
    if task_id is None:
        fields = {"on_behalf_of": on_behalf_of, "identity_id": identity}
        body = inputs.shaped(fields, ErasureRequest, "the erasure")
        erasure = await session.post(Erasure, "erasures", body=body, wait=0)
    else:
        erasure = await session.delete(Erasure, "tasks", task_id, wait=0)
    deadline = time.monotonic() + wait
    while not erasure.finished_at and (began := time.monotonic()) < deadline:
        wait_sec = round(min(deadline - began, _POLL_SEC), 3)
        erasure = await session.get(Erasure, "erasures", erasure.erasure_id, wait=wait_sec)
        if not erasure.finished_at:
            await pace(began, wait_sec)
    if task_id is None and erasure.finished_at and not (erasure.tasks or erasure.calls):
        raise CommandError(
            Exit.FAILED,
            f"{erasure.identity_id} has no task or call under exactly the name {on_behalf_of!r}: "
            "check its spelling and case; a repeat of a finished erasure also ends like this",
        )
    session.answer(erasure, _show)
    return Exit.OK if erasure.finished_at else Exit.PENDING


def _show(screen: Screen, erasure: Erasure) -> None:
    done = f"{render.count(erasure.tasks, 'task')} and {render.count(erasure.calls, 'call')}"
    if erasure.finished_at:
        return screen.line(f"Erased {done}.")
    screen.line(f"Erased {done} so far. The router goes on by itself.")
    for task_id in erasure.open_task_ids:
        screen.line(f"It waits for the task {task_id} to end.")
