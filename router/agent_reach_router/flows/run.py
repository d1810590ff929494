"""Drives one run: commits what the rules decide, and keeps an errand on each step under way."""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from functools import partial
from typing import NamedTuple

from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.errors import Unavailable
from agent_reach.protocol.tasks import Error, StepRecord
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.flows import Step
from agent_reach_router.flows import pieces, rules
from agent_reach_router.flows.call_errand import CallErrand
from agent_reach_router.flows.errands import Parts, Result
from agent_reach_router.flows.pieces import Done, Failure, Piece
from agent_reach_router.flows.task_errand import TaskErrand
from agent_reach_router.journal import task_reads
from agent_reach_router.tasks.flow_state import Ending
from agent_reach_router.tasks.store import RETRY_SEC
from agent_reach_router.tasks.stored_task import Entry, Rule


class _News(NamedTuple):
    """When any of this changes, the workers start again."""

    epoch: int
    ending: Ending | None
    answer_count: int


class FlowRun:
    def __init__(self, parts: Parts, entry: Entry) -> None:
        self.entry = entry
        self._parts = parts
        self._store = parts.engine.store
        self._wakeup = Wakeup()
        self._poked = entry.revision > 0
        self._posted: list[Rule] = []
        self._workers: dict[tuple[str, str], asyncio.Task[None]] = {}  # by step and its state
        self._what_workers_know = _News(-1, None, 0)

    def poke(self) -> None:
        self._poked = True
        self._wakeup.set()

    async def admit(self) -> None:
        self.entry = await self._store.change(self.entry, rules.begin)

    async def drive(self) -> None:
        try:
            while self._poked or self._is_ours:
                if self._poked:
                    await self._catch_up()
                if self._is_ours:
                    await self._commit()
                if self._is_ours:
                    await self._staff()
                    await self._wakeup.wait(self._sleep_sec)
        finally:
            for worker in self._workers.values():
                worker.cancel()

    @property
    def _is_ours(self) -> bool:
        return self.entry.owner == self._store.router_id

    @property
    def _sleep_sec(self) -> float | None:
        if self.entry.flow.ending or self.entry.progress.clock_stopped_at:
            return None
        return self.entry.remaining_sec(time.time())

    def _post(self, rule: Rule) -> None:
        """A worker from before the run changed hands may have misread what another router did."""
        epoch = self._what_workers_know.epoch

        def unless_outdated(entry: Entry, settings: Settings, now: float) -> None:
            if entry.progress.epoch == epoch:
                rule(entry, settings, now)

        self._posted.append(unless_outdated)
        self._wakeup.set()

    async def _catch_up(self) -> None:
        """Every commit of a sub-task pokes the run, which is read again only if it has changed."""
        task_id, journal = self.entry.record.task_id, self._store.journal
        self._poked = False
        try:
            head = await journal.read(task_reads.head(task_id))
            if head != (self.entry.revision, self.entry.owner):
                self.entry = await self._store.load(task_id)
            waits = await journal.read(task_reads.waits(task_id))
        except Unavailable:
            await asyncio.sleep(RETRY_SEC)
            return self.poke()
        hold = codec.from_json(waits.held_call, CallRecord).hold if waits.held_call else None
        self._posted.append(partial(rules.follow_waits, waits.stopped_subtasks > 0, hold))

    async def _commit(self) -> None:
        posted, self._posted, decided = self._posted, [], self.entry
        owner, epoch = decided.owner, decided.progress.epoch

        def if_still_ours(entry: Entry, settings: Settings, now: float) -> None:
            if (entry.owner, entry.progress.epoch) == (owner, epoch):
                for rule in (*posted, rules.advance):
                    rule(entry, settings, now)

        was_held = decided.record.hold is not None
        self.entry = await self._store.change(decided, if_still_ours, patient=True)
        if self.entry is not decided or (was_held and not self.entry.record.hold):
            self.poke()  # another call may be waiting for its turn to hold the run

    async def _staff(self) -> None:
        """Give each step under way a worker."""
        run = self.entry.flow
        known = _News(self.entry.progress.epoch, run.ending, len(run.answers))
        if known != self._what_workers_know and self._workers:
            for worker in self._workers.values():
                worker.cancel()
            await asyncio.wait(self._workers.values())
            self._workers = {}
        self._what_workers_know = known
        for step, shown in zip(run.definition.steps, self.entry.record.steps, strict=True):
            key = step.id, shown.state
            if shown.state in ("running", "compensating") and key not in self._workers:
                self._workers[key] = asyncio.create_task(self._work_on(step, shown))
                self._workers[key].add_done_callback(self._check_on)

    def _work_on(self, step: Step, shown: StepRecord) -> Coroutine[None, None, None]:
        """The pieces are found now, because the run may have moved on when the worker starts."""
        entry, run = self.entry, self.entry.flow
        if shown.state == "running":
            return self._do(step, pieces.to_do(entry, step), is_ending=run.ending is not None)
        return self._undo(step, pieces.to_undo(entry, step, shown.output, run.to_undo[-1].items))

    def _check_on(self, worker: asyncio.Task[None]) -> None:
        if not worker.cancelled() and (error := worker.exception()):
            self._post(partial(_raise, error))

    async def _do(self, step: Step, to_do: list[Piece], *, is_ending: bool) -> None:
        results: list[Done | None] = [None] * len(to_do)
        room = limit = self._parts.config.current.limits.max_body_bytes
        has_failed = False

        async def lane(queue: Iterator[tuple[int, Piece]]) -> None:
            nonlocal room, has_failed
            for index, piece in queue:
                if has_failed and not is_ending:
                    return
                result = await self._errand(piece)
                if isinstance(result, Done):
                    results[index] = result
                    room -= len(codec.to_json(result.output)) if step.for_each else 0
                    result = _too_large(limit) if room < 0 else None
                if result is not None:
                    has_failed = True
                    self._post(partial(rules.fail, step.id, result))

        queue = enumerate(to_do)
        async with asyncio.TaskGroup() as lanes:
            for _ in range(min(step.max_concurrency, len(to_do))):
                lanes.create_task(lane(queue))
        if is_ending or not has_failed:  # else it starts again, and then looks at every piece
            self._post(partial(rules.settle, step.id, results))

    async def _undo(self, step: Step, to_undo: list[Piece]) -> None:
        error = None
        for piece in to_undo:
            if isinstance(result := await self._errand(piece), Failure):
                error = error or result.error
        self._post(partial(rules.settle_undo, step.id, error))

    async def _errand(self, piece: Piece) -> Result:
        kind = CallErrand if piece.work.call else TaskErrand
        return await kind(self._parts, piece, lambda: self.entry, self._post).result()


def _too_large(limit: int) -> Failure:
    detail = f"the outputs of its items are past limits.max_body_bytes ({limit})"
    return Failure("fail", Error("output_too_large", detail))


def _raise(error: BaseException, entry: Entry, settings: Settings, now: float) -> None:
    raise error
