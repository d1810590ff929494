"""What `/mcp` and `/a2a` both do with tasks, on behalf of their callers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.tasks import HELD, Error, Event, Task, TaskRecord
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.settings import Identity
from agent_reach_router.api import answers, timeline
from agent_reach_router.api.tasks import held_operation, visible_task
from agent_reach_router.journal import records, task_families
from agent_reach_router.journal.pages import Position
from agent_reach_router.journal.records import TASKS
from agent_reach_router.operations.operation import Operation
from agent_reach_router.tasks import decisions, files, requests
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import StoredTask

_MAX_REASONS_IN_TEXT = 10


class Submissions:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._jobs = Jobs()
        self._listing = asyncio.Lock()

    @property
    def is_closing(self) -> bool:
        """Then every wait ends at once, and its task goes on at another router."""
        return self.engine.store.watchers.closing

    async def submit(
        self, task: Task, exchange: Exchange, traceparent: str
    ) -> tuple[TaskRecord, bool]:
        """Also says whether the task is new."""
        who, settings = exchange.identity.id, exchange.settings
        new = requests.new_task(task, who, traceparent, settings, time.time())
        return await self.engine.submit(new)

    async def shown(self, record: TaskRecord, identity: Identity) -> TaskRecord:
        is_own = record.identity_id == identity.id
        return await self.engine.store.shown(record, with_result=is_own)

    async def page(
        self, family: task_families.Family, before: Position | None, size: int
    ) -> task_families.Listing:
        """One at a time: a page can take long, and tasks need the journal's readers too."""
        async with self._listing:
            return await self.engine.store.journal.read(task_families.page(family, before, size))

    async def changed_at(self, record: TaskRecord) -> float:
        if record.finished_at:
            return record.finished_at.timestamp()
        found = await self.engine.store.journal.read(task_families.changed_at(record.task_id))
        return found or record.created_at.timestamp()

    async def answer(
        self,
        task: StoredTask,
        hold_id: str,
        reply: Any,
        exchange: Exchange,
        receipt: Operation | None = None,
    ) -> TaskRecord:
        """Raises InvalidRequest if no reading fits, and Conflict unless it is an open question."""
        held = await held_operation(self.engine, task, hold_id)
        if held.kind == "input" and held.hold:
            max_nesting = exchange.settings.limits.max_nesting
            reply = answers.read(reply, held.hold.pending["schema"], max_nesting)
        await files.admit_from(exchange.identity, reply, self.engine.store, task)
        return await self.engine.answer(task, held, reply, exchange.actor, receipt)

    async def cancel(self, task_id: str, exchange: Exchange, why: str = "") -> TaskRecord:
        rule = partial(decisions.cancel_as, exchange.actor, why=why)
        task = await visible_task(self.engine, exchange, task_id)
        return (await self.engine.change(task, rule)).record

    def cancel_soon(self, task_id: str, exchange: Exchange) -> None:
        """For a client that wants no answer, so it does not matter if the task has ended."""

        async def cancel() -> None:
            with contextlib.suppress(AgentReachError):
                await self.cancel(task_id, exchange)

        self._jobs.spawn(cancel())

    async def last_seq(self, task_id: str) -> int:
        versions = await self.engine.store.journal.read(records.versions(TASKS, [task_id]))
        return versions.get(task_id, 0)

    async def history(self, task_id: str) -> AsyncGenerator[list[Event], None]:
        """The timeline so far, in pages."""
        store, last = self.engine.store, await self.last_seq(task_id)
        async with contextlib.aclosing(timeline.follow(store, task_id, 0)) as pages:
            async for events in pages:
                yield [event for event in events if event.seq <= last]
                if not events or events[-1].seq >= last:
                    return

    async def follow(
        self, task_id: str, seen: int = 0
    ) -> AsyncGenerator[list[Event] | TaskRecord, None]:
        """The timeline until the task next comes to rest, and last its record.

        Silence gives empty lists. If the router stops first, the record is as it stands.
        """
        store = self.engine.store
        async with contextlib.aclosing(timeline.follow(store, task_id, seen)) as pages:
            async for events in pages:
                yield events
                if any(event.type == "held" for event in events):
                    record = (await store.load(task_id)).record
                    if record.state in HELD:  # or it has been decided already
                        yield record
                        return
        yield (await store.load(task_id)).record

    async def close(self) -> None:
        await self._jobs.stop()


def status_text(record: TaskRecord) -> str:
    """Why a task has no result, for a model or a person to act on."""
    lines = [f"The task {record.task_id} is {record.state}"]
    if record.hold:
        lines[0] += f": {record.hold.reason}"
    elif why := record.waiting_for:
        until = f", until {why.until:%Y-%m-%d %H:%M:%S} UTC" if why.until else ""
        lines[0] += f": {why.detail}{until}"
    elif record.error:
        code = "" if record.error.code == record.state else f" ({record.error.code})"
        lines[0] += f"{code}: {record.error.detail}"
    for reason in record.reasons[:_MAX_REASONS_IN_TEXT]:
        who = " of ".join(filter(None, (reason.skill_id, reason.agent_id)))
        lines.append(f"- {who}: {reason.detail}" if who else f"- {reason.detail}")
    return "\n".join(lines)


def status_data(record: TaskRecord, misfit: Error | None = None) -> dict[str, object]:
    """The same for a program. The fields are those of the record, or say why an answer failed."""
    hold: dict[str, object] | None = None
    if record.hold:
        names = "hold_id", "kind", "reason", "expires_at"
        hold = {name: getattr(record.hold, name) for name in names}
        if question := answers.question_of(record):
            hold |= {name: question.pending[name] for name in ("question", "schema")}
    known = {
        "error": misfit or record.error,
        "hold": hold,
        "waiting_for": record.waiting_for,
        "reasons": record.reasons,
    }
    known = {key: value for key, value in known.items() if value}
    return {"task_id": record.task_id, "state": record.state, **known}
