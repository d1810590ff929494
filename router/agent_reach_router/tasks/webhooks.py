"""The webhooks about a task: one for each hold, committed with it, and one when the task ends.

A task shows only the first of its holds, and a root those of its whole tree. So `held` follows from
the opening of a hold, and not from a change of state.
"""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Hold, TaskRecord
from agent_reach_hosting.settings import Settings
from agent_reach_router import webhooks
from agent_reach_router.journal import outbox, values
from agent_reach_router.journal.outbox import Message
from agent_reach_router.journal.records import TASKS
from agent_reach_router.journal.script import Script
from agent_reach_router.tasks import lifecycle, masking


class _Event(Struct):
    """What the outbox holds. The record is put in when it is sent."""

    type: str
    timestamp: datetime
    hold: Hold | None = None


def finished(task_id: str, settings: Settings, now: float) -> list[Message]:
    body = codec.to_json(_Event("finished", moment(now)))
    return webhooks.messages(webhooks.urls_for("finished", settings), body, task_id)


def add_held(
    task_id: str, tree_id: str, holds: Sequence[Hold], settings: Settings, now: float
) -> Script[None]:
    """For the transaction that opens these holds: the task's own, its calls' or its questions."""
    urls, encoder = webhooks.urls_for("held", settings), values.Values()
    if urls and (revision := (yield from outbox.keep_record(task_id))):
        bodies = [encoder.encode(_Event("held", moment(now), hold)) for hold in holds]
        yield from values.add(encoder.take_unsaved(TASKS.subject(tree_id)))
        yield from outbox.add(
            [each for body in bodies for each in webhooks.messages(urls, body, task_id, revision)]
        )


def render(body: bytes, stored: bytes, mask: bytes | None, settings: Settings) -> bytes:
    """A held task is shown as if this were its only hold."""
    event, record = codec.from_json(body, _Event), codec.from_json(stored, TaskRecord)
    if hold := event.hold:
        state = lifecycle.after("running", lifecycle.move_for(hold.kind))
        record = replace(record, state=state, hold=hold, holds=[hold], waiting_for=None)
    shown = masking.shown(record, masking.decode(mask), settings)
    return webhooks.body_of(event.type, event.timestamp, shown)
