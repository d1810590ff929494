"""Listing schedules, and firing one by hand."""

import time

import msgspec

from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.names import Page, moment
from agent_reach.protocol.schedules import Firing, ScheduleRecord
from agent_reach.protocol.tasks import AT_REST, TaskRecord
from agent_reach_hosting.access import OPERATOR
from agent_reach_hosting.exchange import Exchange, Limit, Query
from agent_reach_hosting.routes import Reply, Route
from agent_reach_hosting.settings.schedules import Schedule
from agent_reach_router.api.paging import WaitQuery
from agent_reach_router.api.tasks import reply_with
from agent_reach_router.journal import firings
from agent_reach_router.schedules import Scheduler
from agent_reach_router.tasks.engine import Engine


class ScheduleQuery(Query):
    limit: Limit = 100
    cursor: str = ""


class ScheduleApi:
    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._engine = engine
        self._scheduler = scheduler

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/schedules", OPERATOR, self.list_schedules, "List schedules"),
            Route("POST", "/v1/schedules/{id}/run", OPERATOR, self.run, "Fire now", (200, 202)),
        ]

    async def list_schedules(
        self, exchange: Exchange, query: ScheduleQuery
    ) -> Page[ScheduleRecord]:
        known = exchange.settings.schedules_by_id
        later = sorted(each for each in known if each > query.cursor)
        items = [await self._record(known[each]) for each in later[: query.limit]]
        return Page(items, items[-1].schedule_id if len(later) > query.limit else None)

    async def run(self, exchange: Exchange, query: WaitQuery) -> Reply[TaskRecord]:
        schedule = exchange.settings.schedules_by_id.get(exchange.path("id"))
        if schedule is None:
            raise NotFound("unknown_schedule", f"there is no schedule {exchange.path('id')!r}")
        record = await self._scheduler.fire_now(schedule, exchange.actor, time.time())
        record = await self._engine.wait(record, AT_REST, query.wait, fresh=False)
        return reply_with(await self._engine.store.shown(record))

    async def _record(self, schedule: Schedule) -> ScheduleRecord:
        latest = [
            _firing(row, state)
            for row, state in await self._engine.store.journal.read(firings.latest(schedule.id))
            if row.outcome != "due"
        ]
        next_at = next(schedule.due_after(time.time()), None) if schedule.enabled else None
        return ScheduleRecord(
            schedule.id,
            schedule.cron,
            str(schedule.zone),
            schedule.enabled,
            schedule.run_as,
            schedule.request,
            moment(next_at) if next_at else None,
            next((each for each in latest if each.task_id), None),
            latest[: firings.KEPT],
        )


def _firing(row: firings.FiringRow, state: str | None) -> Firing:
    fields = row._asdict() | {"due_at": moment(row.due_at), "state": state}
    if row.outcome == "skipped":
        fields |= {"task_id": None, "state": None, "blocked_by": row.task_id}
    return msgspec.convert(fields, Firing)
