"""`agent-reach inbox`."""

import click
from msgspec import Struct

from agent_reach.protocol.calls import DEAD_LETTERS, CallRecord
from agent_reach.protocol.tasks import HELD, TaskRecord
from agent_reach_cli import inputs, render, views
from agent_reach_cli.screen import Screen
from agent_reach_cli.session import Session, client_command, unless_role_lacking
from agent_reach_hosting.protocol import holds


class Inbox(Struct):
    task_approvals: list[TaskRecord]
    call_approvals: list[CallRecord]
    needs_human: list[TaskRecord]
    dead_letters: list[CallRecord]
    questions: list[TaskRecord]


@click.command()
@client_command("router")
@inputs.limit_option(20, "The most to show of each kind.")
async def inbox(session: Session, limit: int) -> None:
    """Show what waits for a person, with exactly what would be sent.

    That is questions, approvals of tasks and calls, tasks that need a human, and dead letters.
    An approver gets the calls that wait for them.
    """

    async def tasks(state: str) -> list[TaskRecord]:
        found = await session.items(TaskRecord, "tasks", state=state, limit=limit + 1)
        return session.first(limit, found, f"{state} tasks")

    async def calls(state: str) -> list[CallRecord]:
        found = await session.items(CallRecord, "calls", state=state, limit=limit + 1)
        return session.first(limit, found, f"{state} calls")

    held_tasks = []
    with unless_role_lacking():
        held_tasks = [task for state in sorted(HELD) for task in await tasks(state)]
    held_calls = await calls("awaiting_approval")
    undecided = holds.undecided(held_tasks, held_calls)
    dead = [call for state in sorted(DEAD_LETTERS) for call in await calls(state)]
    found = Inbox(
        undecided.approvals,
        held_calls,
        undecided.needs_human,
        sorted(dead, key=lambda call: call.created_at, reverse=True),
        undecided.questions,
    )
    session.answer(found, _show)


def _show(screen: Screen, found: Inbox) -> None:
    approvals: list[TaskRecord | CallRecord] = [*found.task_approvals, *found.call_approvals]
    records = [*found.questions, *approvals, *found.needs_human, *found.dead_letters]
    if not records:
        return screen.line("Nothing is waiting for a person.")
    for record in records:
        views.case(screen, record, record.hold)
        screen.gap()
        views.choices(screen, record, record.hold)
        screen.rule()
    return screen.line(
        f"{len(found.questions)} to answer, {len(approvals)} to approve, "
        f"{len(found.needs_human)} to resolve, "
        f"{render.count(len(found.dead_letters), 'dead letter')}."
    )
