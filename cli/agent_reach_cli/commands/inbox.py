"""`agent-reach inbox`."""

from typing import get_args

import click
from msgspec import Struct

from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_cli import inputs, render, views
from agent_reach_cli.screen import Screen
from agent_reach_cli.session import Session, client_command
from agent_reach_hosting.protocol.inbox import InboxItem, InboxPage, InboxQueue


class Inbox(Struct):
    task_approvals: list[TaskRecord]
    call_approvals: list[CallRecord]
    needs_human: list[TaskRecord]
    dead_letters: list[CallRecord]
    questions: list[TaskRecord]
    paused: list[TaskRecord]
    totals: dict[str, int]  # by queue, with those that are not shown


@click.command()
@client_command("router")
@inputs.limit_option(20, "The most to show of each kind.")
async def inbox(session: Session, limit: int) -> None:
    """Show what waits for a person, most urgent first, with exactly what would be sent.

    That is questions, approvals of tasks and calls, tasks that need a human or are paused, and
    dead letters. An approver gets the calls that wait for them.
    """
    tasks, calls, totals = {}, {}, {}
    for queue in get_args(InboxQueue):
        totals[queue] = (await session.get(InboxPage, "inbox", queue, limit=1)).total
        items = await session.items(InboxItem, "inbox", queue, limit=limit + 1)
        items = session.first(limit, items, f"in {queue}", "most urgent")
        tasks[queue] = [each.task for each in items if each.task]
        calls[queue] = [each.call for each in items if each.call]
    found = Inbox(
        tasks["approvals"],
        calls["approvals"],
        tasks["needs_human"],
        calls["dead_letters"],
        tasks["questions"],
        tasks["paused"],
        totals,
    )
    session.answer(found, _show)


def _show(screen: Screen, found: Inbox) -> None:
    approvals: list[TaskRecord | CallRecord] = [*found.task_approvals, *found.call_approvals]
    records = [*found.questions, *approvals, *found.needs_human, *found.paused, *found.dead_letters]
    if not records:
        return screen.line("Nothing is waiting for a person.")
    for record in records:
        views.case(screen, record, record.hold)
        screen.gap()
        views.choices(screen, record, record.hold)
        screen.rule()
    totals = found.totals
    return screen.line(
        f"{totals['questions']} to answer, {totals['approvals']} to approve, "
        f"{totals['needs_human']} to resolve, {totals['paused']} paused, "
        f"{render.count(totals['dead_letters'], 'dead letter')}."
    )
