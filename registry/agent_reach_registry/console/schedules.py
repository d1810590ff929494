"""The schedules, with their firings."""

from aiohttp import web

from agent_reach.protocol.names import Page
from agent_reach.protocol.schedules import ScheduleRecord
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.exchange import Query
from agent_reach_registry.console.visit import Visit, address

_PAGE = 20


class SchedulesQuery(Query):
    cursor: str | None = None


async def list_schedules(visit: Visit) -> web.Response:
    query = visit.query(SchedulesQuery)
    page = await visit.get(Page[ScheduleRecord], "schedules", cursor=query.cursor, limit=_PAGE)
    return visit.render("schedules.html", query=query, page=page)


async def run_now(visit: Visit) -> web.Response:
    task = await visit.post(TaskRecord, "schedules", visit.subject, "run", body=None, wait=0)
    return visit.redirect(address("tasks", task.task_id, done="fire"))
