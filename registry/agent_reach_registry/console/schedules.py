"""The schedules, with their firings."""

from aiohttp import web

from agent_reach.protocol.names import Page
from agent_reach.protocol.schedules import ScheduleRecord
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.exchange import Query
from agent_reach_registry.console.page_request import PageRequest, address

_PAGE = 20


class SchedulesQuery(Query):
    cursor: str | None = None


async def list_schedules(page_request: PageRequest) -> web.Response:
    query = page_request.query(SchedulesQuery)
    page = await page_request.get(
        Page[ScheduleRecord], "schedules", cursor=query.cursor, limit=_PAGE
    )
    return page_request.render("schedules.html", query=query, page=page)


async def run_now(page_request: PageRequest) -> web.Response:
    task = await page_request.post(
        TaskRecord, "schedules", page_request.subject, "run", body=None, wait=0
    )
    return page_request.redirect(address("tasks", task.task_id, done="fire"))
