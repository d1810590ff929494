"""Staying with a task or a call until it comes to rest, and ending as it did."""

import asyncio
import contextlib

import click

from agent_reach.caller import event_stream
from agent_reach.caller.client import RETRY_SEC
from agent_reach.net.remote import PACE_SEC
from agent_reach.protocol.calls import OPEN, CallRecord, is_in
from agent_reach.protocol.tasks import TaskRecord, has_ended
from agent_reach_cli import exits, inputs, render, views
from agent_reach_cli.escapes import exact_json
from agent_reach_cli.exits import Exit
from agent_reach_cli.screen import Screen, command_line, print_json
from agent_reach_cli.session import Session
from agent_reach_hosting.protocol.waiting import RETURNED, has_returned

_POLL_SEC = 5

options = inputs.together(
    inputs.wait_option,
    click.option("-q", "--quiet", is_flag=True, help="Leave the progress out."),
)


async def task(session: Session, record: TaskRecord, wait_sec: float | None, quiet: bool) -> Exit:
    """Only the result goes to stdout, so that it can be piped while the progress is watched."""
    watch = command_line("tasks", "watch", record.task_id)
    exits.if_cut_short(f"the task goes on: {watch}")
    if wait_sec != 0:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_sec):
                await _until_at_rest(session, record, show=not (quiet or session.as_json))
        record = await session.get(TaskRecord, "tasks", record.task_id)
    if session.as_json:
        print_json(record)
    elif record.state != "succeeded":
        _explain(session.err, record)
    else:
        if not quiet:
            views.title(session.err, record)
            session.err.fields(views.usage_fields(record))
        session.out.flow(record.output if type(record.output) is str else exact_json(record.output))
        session.out.end_flow()
    if not has_ended(record):
        return Exit.PENDING
    return Exit.OK if record.state == "succeeded" else Exit.FAILED


async def _until_at_rest(session: Session, record: TaskRecord, show: bool) -> None:
    events = event_stream.follow(session.remote, record.task_id, 0, RETRY_SEC)
    async with contextlib.aclosing(events):
        async for event in events:
            if show and event.type == "text" and isinstance(event.data, str):
                session.err.stream(event.data)
            elif show:
                views.event(session.err, event, record.created_at, hops=not record.request.flow)
            if event.type == "held":  # perhaps long ago, and since decided
                hold = (await session.get(TaskRecord, "tasks", record.task_id)).hold
                if hold and hold.hold_id == event.data["hold_id"]:
                    return


def _explain(screen: Screen, record: TaskRecord) -> None:
    views.title(screen, record)
    note = RETURNED if has_returned(record) else None
    screen.fields(
        [("error", render.error(record.error)), ("note", note), *views.usage_fields(record)]
    )
    views.reasons(screen, record.reasons)
    views.next_step(screen, record)
    views.waiting(screen, record)
    views.new_budget(screen, record)
    if not record.hold:
        screen.command("tasks", "show" if has_ended(record) else "watch", record.task_id)


async def call(session: Session, record: CallRecord) -> Exit:
    """Success is that the target itself took the call."""
    exits.if_cut_short(f"the call goes on: {command_line('calls', 'show', record.call_id)}")
    while is_in(record, ["running"]):
        if record.state != "running":  # the router may not wait in this state
            await asyncio.sleep(PACE_SEC)
        record = await session.get(CallRecord, "calls", record.call_id, wait=_POLL_SEC)
    session.answer(record, _outcome)
    if record.state in OPEN:
        return Exit.PENDING
    return Exit.OK if record.effect == "applied" else Exit.FAILED


def _outcome(screen: Screen, record: CallRecord) -> None:
    views.title(screen, record)
    screen.fields([("error", render.error(record.error))])
    views.reply(screen, record)
    views.choices(screen, record, record.hold)
