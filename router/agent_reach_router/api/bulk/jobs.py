"""Running bulk jobs: one item at a time and the oldest first, on whichever router owns the job."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.net.jobs import Jobs
from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol.bulk import BulkJob
from agent_reach.protocol.errors import AgentReachError, Unavailable
from agent_reach.protocol.names import moment
from agent_reach_hosting import log
from agent_reach_hosting.access import ANYONE
from agent_reach_hosting.settings import Identity
from agent_reach_router.api.bulk.actions import ACTIONS, Action, Order
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.journal import bulk_jobs
from agent_reach_router.journal.bulk_jobs import SUBJECT, Item, StoredJob
from agent_reach_router.journal.script import Script
from agent_reach_router.tasks.engine import Engine

_SWEEP_SEC = 1
_SAVE_EVERY_SEC = 0.2
_ITEMS_AT_ONCE = 100
_REVOKED = "the loss of its starter's access"


def advanced(job: StoredJob, settled: Sequence[Item], now: float) -> StoredJob:
    """With these items counted. It ends when none is left, or someone has stopped it."""
    record = job.record
    reasons = Counter(each.reason or "" for each in settled if each.outcome == "skipped")
    results = Counter(each.reason for each in settled if each.outcome == "done" and each.reason)
    record = replace(
        record,
        done=record.done + len(settled) - reasons.total(),
        pending=record.pending - len(settled),
        skipped=dict(Counter(record.skipped) + reasons),
        results=dict(Counter(record.results or {}) + results) or UNSET,
    )
    job = job._replace(next_position=settled[-1].position + 1) if settled else job
    if record.pending and not record.stopped_by:
        return job._replace(record=record)
    record.state, record.finished_at = "stopped" if record.pending else "done", moment(now)
    return job._replace(record=record, owner=None, note="", tags=())


def stop(job_id: str, by: str) -> Script[BulkJob | None]:
    """Its router sees this when it next saves its progress."""
    job = yield from bulk_jobs.find(job_id)
    if job and job.record.state == "running":
        job.record.state, job.record.stopped_by = "stopping", by
        yield from bulk_jobs.put(job)
    return job.record if job else None


class BulkJobs:
    def __init__(self, engine: Engine, gateway: Gateway, jobs: Jobs) -> None:
        self.has_new = Wakeup()
        self._engine, self._gateway = engine, gateway
        self._journal, self._router_id = engine.store.journal, engine.store.router_id
        self._jobs = jobs
        self._running: set[str] = set()

    def start(self) -> None:
        self._jobs.repeat(self._take_up)
        self._jobs.repeat(self._remove_old)

    async def _take_up(self) -> float:
        """Also a job of this router's own whose run has met an outage."""
        lease_sec = self._engine.store.config.current.router.lease_sec
        for job_id, owner in (await self._journal.read(bulk_jobs.to_run(self._router_id))).items():
            is_ours = owner == self._router_id or self._journal.has_been_up_for(lease_sec)
            if is_ours and job_id not in self._running and self._engine.may_take_over:
                self._running.add(job_id)
                self._jobs.spawn(self._run(job_id, owner))
        await self.has_new.wait(_SWEEP_SEC)
        return 0

    async def _remove_old(self) -> float:
        keep_sec = self._engine.store.config.current.router.retention_days.tasks * 86400
        script = bulk_jobs.remove_one_before(time.time() - keep_sec)
        return 0.01 if await self._journal.write(script, SUBJECT) else min(max(keep_sec, 1), 600)

    async def _run(self, job_id: str, owner: str | None) -> None:
        try:
            with contextlib.suppress(Unavailable):
                if job := await self._journal.write(self._claim(job_id, owner), SUBJECT):
                    await self._work_off(job_id, job)
        finally:
            self._running.discard(job_id)

    async def _work_off(self, job_id: str, job: StoredJob) -> None:
        record = job.record
        order = Order(job_id, record.started_by, job.note, [*job.tags])
        action = ACTIONS[record.kind, record.action](self._engine, self._gateway, order)
        settled = await self._done_unnoted(action, await self._next_items(job_id, job))
        while saved := await self._journal.write(self._save(job_id, settled), SUBJECT):
            items, until = await self._next_items(job_id, saved), time.monotonic() + _SAVE_EVERY_SEC
            settled = [each for each in settled if _is_running(each)]
            while time.monotonic() < until:
                self._engine.check_ready()
                if settled and _is_running(settled[-1]):
                    settled[-1] = await _with_result(action, settled[-1])
                    continue
                if len(settled) == len(items):
                    break
                if (identity := self._starter_of(saved)) is None:
                    await self._journal.write(stop(job_id, _REVOKED), SUBJECT)
                    break
                if await action.has_room():
                    settled.append(await _settle(action, items[len(settled)], identity))

    async def _next_items(self, job_id: str, job: StoredJob) -> list[Item]:
        script = bulk_jobs.items(job_id, job.next_position, _ITEMS_AT_ONCE, "pending")
        return await self._journal.read(script)

    async def _done_unnoted(self, action: Action[Any], items: list[Item]) -> list[Item]:
        """What an earlier run did after it last saved, as far as the first that it did not do."""
        found = []
        for item in items:
            if not await action.was_done(item):
                break
            found.append(await _with_result(action, item))
            if _is_running(found[-1]):
                break
        return found

    def _starter_of(self, job: StoredJob) -> Identity | None:
        """With the rights that they have now, if those still allow the action."""
        settings = self._engine.store.config.current
        identity = settings.identities.get(job.record.identity_id) if settings.agents else ANYONE
        needs = {"operator"} if job.is_for_anyone else {"caller", "operator"}
        return identity if identity and identity.enabled and needs & {*identity.roles} else None

    def _claim(self, job_id: str, owner: str | None) -> Script[StoredJob | None]:
        job = yield from bulk_jobs.find(job_id)
        if job is None or job.owner != owner:
            return None
        yield from bulk_jobs.put(job := job._replace(owner=self._router_id))
        return job

    def _save(self, job_id: str, settled: list[Item]) -> Script[StoredJob | None]:
        """Gives the job, if it is open and still this router's."""
        job = yield from bulk_jobs.find(job_id)
        if job is None or job.owner != self._router_id:
            return None
        if not job.record.stopped_by:
            settled = [each for each in settled if not _is_running(each)]
        if settled or job.record.stopped_by:
            yield from bulk_jobs.put(job := advanced(job, settled, time.time()), settled)
        return job if job.owner else None


async def _settle(action: Action[Any], item: Item, identity: Identity) -> Item:
    """Raises Unavailable if the item must be tried again."""
    try:
        await action.do(item, identity)
    except AgentReachError as error:
        if isinstance(error, Unavailable) and error.code != "switched_off":
            raise
        if not await action.was_done(item):
            return item._replace(outcome="skipped", reason=error.code)
    except Exception as error:
        log.error("bulk_item_failed", error, id=item.id)
        return item._replace(outcome="skipped", reason="internal_error")
    return await _with_result(action, item)


async def _with_result(action: Action[Any], item: Item) -> Item:
    """An item that is done keeps its result where one that is skipped keeps its reason."""
    return item._replace(outcome="done", reason=await action.result(item))


def _is_running(item: Item) -> bool:
    """The next item waits for it, and it is counted only once it has ended or the job stops."""
    return (item.outcome, item.reason) == ("done", "running")
