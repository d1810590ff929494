"""Applies rules to tasks and commits the result. Nobody hears of a change before it is on disk."""

import asyncio
import time
from collections.abc import Callable, Sequence

from agent_reach.protocol import codec
from agent_reach.protocol.errors import NotFound, Unavailable
from agent_reach.protocol.names import fold_tag
from agent_reach.protocol.tasks import TaskRecord
from agent_reach.server.config import Config
from agent_reach_router import webhooks
from agent_reach_router.journal import task_reads, task_writes
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.task_writes import Change, EventRow, Notes, TaskRow
from agent_reach_router.tasks import telemetry
from agent_reach_router.tasks.entry import Entry, Progress, Rule
from agent_reach_router.tasks.watchers import Watchers

RETRY_SEC = 0.25  # between tries while the journal is away


class TaskExists(Exception):
    """A new task's id is in the journal already."""


def tag_label(tag: str) -> str:
    return f"tag:{fold_tag(tag)[:256]}"  # folding can lengthen a tag past what an index takes


def agent_label(agent_id: str) -> str:
    return f"agent:{agent_id}"


def schedule_label(schedule_id: str) -> str:
    return f"schedule:{schedule_id}"


def labels_of(record: TaskRecord) -> set[str]:
    labels = set(map(tag_label, record.request.tags))
    for attempt in record.attempts:
        labels.add(agent_label(attempt.agent_id))
    if record.schedule_id:
        labels.add(schedule_label(record.schedule_id))
    return labels


def no_such_task(task_id: str) -> NotFound:
    return NotFound("unknown_task", f"there is no task {task_id!r}")


class Store:
    def __init__(
        self, journal: Journal, config: Config, router_id: str, on_commit: Callable[[Entry], None]
    ) -> None:
        self.journal = journal
        self.router_id = router_id
        self.watchers = Watchers()
        self._config = config
        self._on_commit = on_commit

    async def load(self, task_id: str) -> Entry:
        row = await self.journal.read(task_reads.one(task_id))
        if row is None:
            raise no_such_task(task_id)
        record = codec.from_json(row.record, TaskRecord)
        progress = codec.from_json(row.progress, Progress)
        return Entry(record, progress, row.revision, row.owner, labels_of(record))

    async def change(self, entry: Entry, rule: Rule, *, patient: bool = False) -> Entry:
        """Returns the entry as committed. The one passed in must not be used again.

        If another change was committed first, the rule is applied afresh on top of it. A `patient`
        change waits for as long as the journal is away.
        """
        while True:
            now = time.time()
            rule(entry, self._config.current, now)
            if not entry.events:
                return entry
            change = self._to_change(entry, now)
            while True:
                try:
                    if await self.journal.write_batched(task_writes.save, change):
                        self._committed(entry)
                        return entry
                    if not entry.revision:
                        raise TaskExists
                    entry = await self.load(entry.record.task_id)
                    break
                except Unavailable:
                    if not patient:
                        raise
                    await asyncio.sleep(RETRY_SEC)

    async def add_notes(self, task_id: str, events: Sequence[EventRow]) -> None:
        notes = Notes(task_id, events, self._config.current.limits.max_events)
        await self.journal.write_batched(task_writes.add_notes, notes)
        self.watchers.moved(task_id)

    def _to_change(self, entry: Entry, now: float) -> Change:
        record, progress = entry.record, entry.progress
        if not entry.needs_driver:
            entry.owner = None
        elif entry.owner is None:
            entry.owner = self.router_id
            progress.epoch += 1
        row = TaskRow(
            record.task_id,
            record.identity_id,
            record.parent_task_id,
            record.created_at.timestamp(),
            entry.revision + 1,
            record.state,
            entry.owner,
            None if progress.clock_stopped_at else progress.deadline,
            record.hold.expires_at.timestamp() if record.hold else None,
            record.finished_at.timestamp() if record.finished_at else None,
            codec.to_json(progress),
            codec.to_json(record),
        )
        messages = []
        if (event := entry.events[-1].type) in ("held", "finished") and record.state != "paused":
            messages = webhooks.messages(self._config.current, event, record, now)
        labels = labels_of(record)
        added, removed = labels - entry.labels, entry.labels - labels
        entry.labels = labels
        return Change(self.router_id, row, entry.events, added, removed, messages)

    def _committed(self, entry: Entry) -> None:
        record = entry.record
        telemetry.report(entry)
        has_come_to_rest = entry.events[-1].type in ("held", "finished")
        entry.revision += 1
        entry.events = []
        if has_come_to_rest:
            # A record that still has a driver may change under those who are handed it.
            self.watchers.look_again(record.task_id, None if entry.owner else record)
        else:
            self.watchers.moved(record.task_id)
        self._on_commit(entry)
