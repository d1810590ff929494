"""Applies rules to tasks and commits the result. Nobody hears of a change before it is on disk."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from agent_reach.protocol import codec
from agent_reach.protocol.errors import NotFound, Unavailable
from agent_reach.protocol.names import fold_tag
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.config import Config
from agent_reach_router import webhooks
from agent_reach_router.journal import (
    call_writes,
    operations,
    side_effects,
    task_reads,
    task_writes,
)
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.script import Script
from agent_reach_router.journal.task_writes import Change, EventRow, Notes, Rider, TaskRow
from agent_reach_router.tasks import masking, telemetry
from agent_reach_router.tasks.stored_task import Entry, Progress, Rule
from agent_reach_router.tasks.watchers import Watchers

RETRY_SEC = 0.25  # between tries while the journal is away


class TaskExists(Exception):
    """A new task's id is in the journal already, or its precondition does not hold."""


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

    async def find(self, task_id: str | None) -> Entry | None:
        try:
            return await self.load(task_id) if task_id else None
        except NotFound:
            return None

    async def with_retries(self, entry: Entry) -> list[Entry]:
        """The task, its retry, that one's retry, and so on."""
        chain = [entry]
        while retry := await self.find(chain[-1].record.retried_as):
            chain.append(retry)
        return chain

    async def shown(self, record: TaskRecord, *, with_result: bool = False) -> TaskRecord:
        """The record for people to read. `with_result` is for the caller that awaits the output."""
        if not record.steps and not record.parent_task_id:
            return record
        mask = masking.decode(await self.journal.read(task_reads.mask(record.task_id)))
        return masking.shown(record, mask, self._config.current, with_result=with_result)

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
        limits = self._config.current.limits
        notes = Notes(task_id, events, limits.max_events, limits.max_note_bytes)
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
            codec.to_json(progress.mask) if progress.mask else None,
        )
        messages = []
        event, settings = entry.events[-1].type, self._config.current
        if settings.webhooks and event in ("held", "finished") and record.state != "paused":
            shown = masking.shown(record, progress.mask, settings)
            messages = webhooks.messages(settings, event, shown, now)
        labels = labels_of(record)
        added, removed = labels - entry.labels, entry.labels - labels
        entry.labels = labels
        riders = []
        if progress.hop > 1 and any(event.type == "handoff" for event in entry.events):
            riders.append(Rider(partial(_end_hop, entry), [side_effects.subject(entry.tree)]))
        if progress.levels and record.finished_at:
            ending = partial(_end_subtask, entry)
            riders.append(Rider(ending, [side_effects.subject(entry.tree)]))
        first = None if entry.revision else entry.precondition
        return Change(self.router_id, row, entry.events, added, removed, messages, first, riders)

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


def _end_hop(entry: Entry) -> Script[None]:
    hop = entry.progress.hop
    yield from call_writes.end_repeat_holds(entry.record.task_id)
    yield from side_effects.hand_on_doubts(entry.scope_of(hop - 1), entry.scope_of(hop))


def _end_subtask(entry: Entry) -> Script[None]:
    record, succeeded_by = entry.record, None
    if record.state == "succeeded":
        last_of_each_hop = {each.hop: each for each in record.attempts}.values()
        succeeded_by = [entry.level_of(each) for each in last_of_each_hop]
    else:
        yield from operations.mark_failed("subtask", record.task_id)
    yield from side_effects.end_branch(entry.progress.levels[-1], succeeded_by)
