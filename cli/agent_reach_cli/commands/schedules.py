"""`agent-reach schedules`."""

import click

from agent_reach.protocol.schedules import Firing, ScheduleRecord
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_cli import exits, following, inputs, render
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Cell, Screen, command_line
from agent_reach_cli.session import Session, client_command


@click.group(cls=inputs.ListsByDefault)
def schedules() -> None:
    """Look at schedules and fire them. With no command, list them."""


@schedules.command("list")
@client_command("router")
async def list_schedules(session: Session) -> None:
    """List schedules, with their last and next firing."""
    session.answer(await session.items(ScheduleRecord, "schedules"), _table)


@schedules.command()
@client_command("router")
@click.argument("schedule_id")
async def show(session: Session, schedule_id: str) -> None:
    """Show a schedule's firings, skipped and missed ones too."""
    for each in await session.items(ScheduleRecord, "schedules"):
        if each.schedule_id == schedule_id:
            return session.answer(each, _describe)
    raise CommandError(Exit.REFUSED, f"there is no schedule {schedule_id!r}")


@schedules.command()
@client_command("router")
@click.argument("schedule_id")
@following.options
async def run(session: Session, schedule_id: str, wait_sec: float | None, quiet: bool) -> Exit:
    """Fire a schedule now, and follow its task."""
    exits.if_cut_short(f"it may have fired: {command_line('schedules', 'show', schedule_id)}")
    task = await session.post(TaskRecord, "schedules", schedule_id, "run", wait=0)
    return await following.task(session, task, wait_sec, quiet)


def _table(screen: Screen, found: list[ScheduleRecord]) -> None:
    if not found:
        return screen.line("No schedules. Add them under `schedules` in server.yaml.")
    return screen.table(
        ["schedule", "cron", "next", "last", "result", "what"],
        (
            (
                each.schedule_id,
                f"{each.cron} {each.timezone}",
                f"in {render.age(each.next_at)}" if each.next_at else _why_never(each),
                f"{render.age(each.firings[0].due_at)} ago" if each.firings else "never",
                _result(each.firings[0]) if each.firings else "",
                render.wanted(each.task),
            )
            for each in found
        ),
    )


def _describe(screen: Screen, schedule: ScheduleRecord) -> None:
    screen.heading(f"Schedule {schedule.schedule_id}")
    screen.fields(
        [
            ("cron", f"{schedule.cron} {schedule.timezone}"),
            ("asks for", render.wanted(schedule.task)),
            ("run as", schedule.run_as),
            ("next", render.local(schedule.next_at) if schedule.next_at else _why_never(schedule)),
        ]
    )
    screen.gap()
    if not schedule.firings:
        return screen.line("It has not fired yet.")
    return screen.table(
        ["due", "result", "task, or why not"],
        ((render.local(f.due_at), _result(f), _story(f)) for f in schedule.firings),
        cut=False,
    )


def _story(firing: Firing) -> str:
    return ": ".join(filter(None, (firing.task_id, firing.reason, firing.blocked_by)))


def _result(firing: Firing) -> Cell:
    return render.state(firing.state or firing.outcome)


def _why_never(schedule: ScheduleRecord) -> str:
    return "never" if schedule.enabled else "disabled"
