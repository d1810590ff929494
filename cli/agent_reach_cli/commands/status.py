"""`agent-reach status`."""

import click

from agent_reach_cli import render
from agent_reach_cli.exits import Exit
from agent_reach_cli.screen import Screen, styled
from agent_reach_cli.session import Session, client_command
from agent_reach_hosting.protocol.status import Status


@click.command()
@client_command("registry")
async def status(session: Session) -> Exit:
    """Say whether anything is wrong, as the front page does.

    The exit code is 1 if something is, or if that cannot be told.
    """
    found = await session.get(Status, "status")
    session.answer(found, _show)
    return Exit.OK if found.state == "well" else Exit.FAILED


def _show(screen: Screen, found: Status) -> None:
    if found.state == "well":
        screen.line(styled("All is well.", "green"))
    for trouble in found.troubles:
        screen.line(styled(trouble.summary, "red"))
        screen.fields((f"  {each.subject}", each.detail) for each in trouble.causes)
        if trouble.causes and (more := trouble.count - len(trouble.causes)):
            screen.line(styled(f"  and {more:,} more", "dim"))
    for why in found.unknown:
        screen.line(
            styled(
                f"Cannot tell whether all {'else ' * bool(found.troubles)}is well. {why}", "yellow"
            )
        )
    if minutes := found.minutes:
        ended, failed = sum(each.ended for each in minutes), sum(each.failed for each in minutes)
        queued = max(each.queued for each in minutes)
        screen.gap()
        screen.line(
            f"In the last hour {render.count(ended, 'task')} ended, of which {failed:,} failed; "
            f"at most {queued:,} queued."
        )
