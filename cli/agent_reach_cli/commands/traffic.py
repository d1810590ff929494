"""`agent-reach traffic`."""

import shlex

import click

from agent_reach.protocol.errors import InvalidRequest
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Screen, styled
from agent_reach_cli.session import Session, client_command
from agent_reach_hosting.protocol.versions import Traffic, shares_from


@click.command()
@client_command("registry")
@click.argument("agent_id", metavar="ID")
@click.argument("pairs", metavar="[VERSION=PERCENT]...", nargs=-1)
@click.option("--clear", is_flag=True, help="Let new work go to any version.")
async def traffic(session: Session, agent_id: str, pairs: tuple[str, ...], clear: bool) -> None:
    """Show how an agent's new work is shared among its versions, or set that, as in 1=90 2=10.

    Open work keeps its version. Instances that name no version count as `none`.
    """
    if pairs and clear:
        raise CommandError(Exit.USAGE, "give either shares or --clear")
    if lone := next((each for each in pairs if "=" not in each), None):
        raise CommandError(Exit.USAGE, f"{lone!r} is not VERSION=PERCENT, such as 2=10")
    try:
        shares = shares_from(each.partition("=")[::2] for each in pairs)
    except InvalidRequest as error:
        raise CommandError(Exit.USAGE, error.detail) from None
    method, where = "PUT" if shares else "DELETE" if clear else "GET", ("agents", agent_id)
    session.answer(
        await session.ask(Traffic, method, (*where, "traffic"), {}, shares or None), _show
    )


def _show(screen: Screen, found: Traffic) -> None:
    screen.table(
        ["version", "instances", "share", "gets now"],
        (
            (it.version, str(it.instances), _percent(it.share), _percent(it.effective_share))
            for it in found.versions
        ),
        cut=False,
        figures=3,
    )
    for each in found.versions:
        if each.share and not each.instances:
            warning = f"Version {each.version} has no live instance, so others get its share."
            screen.line(styled(warning, "yellow"))
        if each.instances and each.effective_share == 0:
            screen.line(f"Tasks and sessions that have used version {each.version} stay on it.")
            move = ["agent-reach", "drain", found.agent_id, "--version", each.version]
            screen.line(f"To move them, stop it, or run: {shlex.join(move)}")
    if not found.shares:
        screen.line("No shares are set, so new work goes to any version.")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:g}%"
