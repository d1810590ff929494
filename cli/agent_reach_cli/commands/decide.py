"""`agent-reach approve`, `deny` and `resolve`.

A decision names its hold. Looking the hold up at the moment of deciding would be easier to type,
and would approve whatever had come to wait there since the operator looked.
"""

import contextlib
import sys
from typing import Any

import click
from msgspec import UNSET

from agent_reach.protocol.calls import DEAD_LETTERS, CallRecord, CallResolution
from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.tasks import Denial, Resolution, TaskRecord, Verdict
from agent_reach_cli import following, inputs, views
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.session import Session, client_command

Held = TaskRecord | CallRecord

_which_hold = inputs.together(
    click.argument("name", metavar="ID"),
    click.argument("hold_id", required=False),
    inputs.note_option,
)
_HOW = """ID is a task's or a call's, and HOLD_ID is as `agent-reach inbox` shows it. At a terminal
it may be left out: the hold is then shown, and you are asked."""
_KINDS_OF_HOLD = {
    "approve": ("approval", "possible_repeat"),
    "deny": ("approval", "possible_repeat"),
    "resolve": ("human", "possible_repeat"),
}


@click.command(epilog=_HOW)
@client_command("router")
@_which_hold
async def approve(session: Session, name: str, hold_id: str | None, note: str) -> Exit:
    """Let a held task or call go ahead.

    For a call, this waits for the reply, and the exit code is 1 unless the target takes it.
    """
    record, hold_id = await _seen(session, "approve", name, hold_id)
    record = await _send(session, "approve", record, Verdict(hold_id, note))
    if isinstance(record, CallRecord):
        return await following.call(session, record)
    session.answer(record, views.title)
    return Exit.OK


@click.command(epilog=_HOW)
@client_command("router")
@_which_hold
@click.option("--reason", metavar="TEXT", default="", help="What the caller is told.")
async def deny(session: Session, name: str, hold_id: str | None, note: str, reason: str) -> None:
    """Refuse a held task or call."""
    record, hold_id = await _seen(session, "deny", name, hold_id)
    session.answer(await _send(session, "deny", record, Denial(hold_id, note, reason)), views.title)


@click.command(epilog=_HOW)
@client_command("router")
@_which_hold
@click.option("--output", metavar="JSON", help="Succeed with this: JSON, @FILE, or - for stdin.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Route it again, to this tag.")
@click.option("--error", metavar="TEXT", help="Fail it, for this reason.")
@inputs.finding_options
async def resolve(
    session: Session,
    name: str,
    hold_id: str | None,
    note: str,
    output: str | None,
    tags: tuple[str, ...],
    error: str | None,
    applied: bool | None,
    result: str | None,
    same_as: str | None,
) -> None:
    """Answer, route again or fail a task that needs a human; or settle a call."""
    is_finding = applied is not None or same_as is not None
    if sum(each is not None for each in (output, tags or None, error, applied, same_as)) != 1:
        options = "--output, --tag and --error, or for a call --applied, --not-applied or --same-as"
        raise click.UsageError(f"give exactly one of {options}")
    value: Any = UNSET if output is None else inputs.json_argument(output, "--output")
    reply: Any = UNSET if result is None else inputs.json_argument(result, "--result")
    record = await _find(session, name, hold_id)
    answer: Resolution | CallResolution
    if isinstance(record, CallRecord) and is_finding:
        answer = CallResolution(note, applied, reply, same_as, hold_id)
    else:
        record, hold_id = await _seen(session, "resolve", name, hold_id)
        answer = Resolution(hold_id, note, value, [*tags] or None, error, applied, reply, same_as)
    session.answer(await _send(session, "resolve", record, answer), views.title)


async def _seen(session: Session, verb: str, name: str, hold_id: str | None) -> tuple[Held, str]:
    """What is held, and the hold that the operator has seen."""
    record = await _find(session, name, hold_id)
    if record.hold is None or record.hold.kind not in _KINDS_OF_HOLD[verb]:
        raise CommandError(
            Exit.REFUSED, f"cannot {verb} {name}: it is {record.state}{_hint(record)}"
        )
    if hold_id is not None:
        return record, hold_id
    views.case(session.err, record)
    session.err.gap()
    if not sys.stdin.isatty():
        detail = f"to {verb} what is shown above, put {record.hold.hold_id} after the id"
        raise CommandError(Exit.USAGE, detail)
    await session.remote.close()  # the connection would go stale while the person thinks
    if not click.confirm(f"{verb.capitalize()} this?", err=True):
        raise CommandError(Exit.FAILED, "nothing was decided")
    return record, record.hold.hold_id


async def _find(session: Session, name: str, hold_id: str | None) -> Held:
    """Callers choose their tasks' ids, so one may be a call's too. The hold tells them apart."""
    found: list[Held] = []
    with contextlib.suppress(NotFound):
        found.append(await session.get(CallRecord, "calls", name))
    with contextlib.suppress(NotFound):
        found.append(await session.get(TaskRecord, "tasks", name))
    if not found:
        raise CommandError(Exit.REFUSED, f"there is no task or call {name} that this token can see")
    held = (each for each in found if each.hold and hold_id in (None, each.hold.hold_id))
    return next(held, found[0])


def _hint(record: Held) -> str:
    if isinstance(record, CallRecord) and record.state in DEAD_LETTERS:
        return "; use `calls retry`, `calls resolve` or `calls discard`"
    return {
        "awaiting_approval": "; use `approve` or `deny`",
        "needs_human": "; use `resolve`",
        "paused": "; use `tasks resume`",
    }.get(record.state, "")


async def _send(
    session: Session, verb: str, record: Held, verdict: Verdict | CallResolution
) -> Held:
    if isinstance(record, CallRecord):
        return await session.post(CallRecord, "calls", record.call_id, verb, body=verdict, wait=0)
    return await session.post(TaskRecord, "tasks", record.task_id, verb, body=verdict)
