"""What waits for a person, in queues."""

from typing import Literal

from msgspec import Struct

from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.tasks import TaskRecord

InboxQueue = Literal["questions", "approvals", "needs_human", "paused", "dead_letters"]


class InboxItem(Struct, frozen=True, omit_defaults=True):
    """One decision. A task is listed once for each of its own holds, which is then its `hold`."""

    task: TaskRecord | None = None
    call: CallRecord | None = None


class InboxPage(Struct, frozen=True):
    items: list[InboxItem]
    next: str | None
    total: int  # in the whole queue
