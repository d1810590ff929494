"""Schedules as operators see them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from agent_reach.protocol.tasks import State, Task

# What the ids of scheduled tasks start with. No caller may take such an id.
TASK_ID_PREFIX = "schedule:"

Outcome = Literal["fired", "skipped", "missed"]


class Firing(Struct, frozen=True, omit_defaults=True):
    due_at: datetime
    outcome: Outcome
    reason: str | None  # why it was skipped or missed, or who ran it by hand
    task_id: str | None
    state: State | None  # of that task, while it is kept
    blocked_by: str | None = None  # the task that had not ended, if it was skipped for that


class ScheduleRecord(Struct, frozen=True):
    schedule_id: str
    cron: str
    timezone: str
    enabled: bool
    run_as: str | None
    task: Task
    next_at: datetime | None
    last: Firing | None  # the latest that started a task
    firings: list[Firing]  # the latest of any outcome, newest first
