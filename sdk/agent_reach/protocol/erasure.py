"""Erasing a tree, or all of an end user's work."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from agent_reach.protocol.names import Name
from agent_reach.protocol.tasks import Label


class ErasureRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    on_behalf_of: Label
    identity_id: Name | None = None  # whose end user; an operator must say


class Erasure(Struct, frozen=True, kw_only=True):
    """How far an erasure has come. It never names the end user."""

    erasure_id: str
    state: Literal["erasing", "erased"]
    identity_id: str
    task_id: str | None = None  # None if it is an end user's
    by: str
    created_at: datetime
    finished_at: datetime | None = None
    tasks: int = 0  # how many it has emptied so far
    calls: int = 0
    open_task_ids: list[str] = []  # some that it waits for, such as a flow that is being undone
