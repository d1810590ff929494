"""Erasing a tree or an end user's work: what will go, the request, and how far it has come."""

from typing import Any, NamedTuple

from aiohttp import web

from agent_reach.protocol.bulk import BulkJob
from agent_reach.protocol.erasure import Erasure
from agent_reach.protocol.errors import InvalidRequest, NotFound
from agent_reach.protocol.names import Page
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.exchange import Query
from agent_reach_registry.console.filters import CallsQuery, ListQuery, TasksQuery
from agent_reach_registry.console.page_request import PageRequest, address

_WAIT_SEC = 2
_MAX_TRIES = 20  # of one task, that are counted


class ErasureQuery(Query):
    task_id: str | None = None
    on_behalf_of: str | None = None
    identity_id: str | None = None


class Extent(NamedTuple):
    tasks: int = 0
    open_tasks: int = 0
    calls: int = 0
    is_whole: bool = True  # or there are more than were counted


async def confirm(page_request: PageRequest) -> web.Response:
    query = page_request.query(ErasureQuery)
    if query.task_id:
        return await _confirm_tree(page_request, query.task_id)
    # As it was given, since with a space at its end it is someone else's name.
    name, whose = page_request.request.query.get("on_behalf_of", ""), query.identity_id
    callers, extent = [], None
    if name and not whose:
        page = await page_request.get(Page[TaskRecord], "tasks", on_behalf_of=name)
        callers = sorted({each.identity_id for each in page.items})
        whose = callers[0] if len(callers) == 1 else None
    if name and whose:
        extent = await _extent(page_request, [{"on_behalf_of": name, "identity_id": whose}], [])
    if callers and extent:  # older tasks than those listed may be another caller's
        of_all = await _extent(page_request, [{"on_behalf_of": name}], [])
        if not of_all.is_whole or of_all.tasks > extent.tasks:
            whose, extent = None, None
    return page_request.render(
        "erase_end_user.html",
        section="tasks",
        name=name,
        whose=whose,
        callers=callers,
        extent=extent,
    )


async def erase(page_request: PageRequest) -> web.Response:
    form = page_request.form
    if "task_id" in form:
        erasure = await page_request.post(
            Erasure, "tasks", form["task_id"], method="DELETE", body=None, wait=_WAIT_SEC
        )
    else:
        body = {name: form.get(name) for name in ("on_behalf_of", "identity_id")}
        erasure = await page_request.post(Erasure, "erasures", body=body, wait=_WAIT_SEC)
    return page_request.redirect(address("erasures", erasure.erasure_id))


async def show_erasure(page_request: PageRequest) -> web.Response:
    erasure = await page_request.get(Erasure, "erasures", page_request.subject)
    return page_request.render("erasure.html", section="tasks", erasure=erasure)


async def _confirm_tree(page_request: PageRequest, task_id: str) -> web.Response:
    asked = await page_request.get(TaskRecord, "tasks", task_id)
    root = await _find(page_request, asked.root_task_id) or asked
    tries = [root]
    for link in ("retry_of", "retried_as"):
        task: TaskRecord | None = root
        while len(tries) < _MAX_TRIES and (task := await _find(page_request, getattr(task, link))):
            tries.append(task)
    trees = [{"root_task_id": each.root_task_id} for each in tries]
    extent = await _extent(page_request, trees, trees)
    return page_request.render(
        "erase_tree.html",
        section="tasks",
        asked=asked,
        task=root,
        tries=tries,
        extent=extent._replace(is_whole=extent.is_whole and len(tries) < _MAX_TRIES),
    )


async def _find(page_request: PageRequest, task_id: str | None) -> TaskRecord | None:
    try:
        return await page_request.get(TaskRecord, "tasks", task_id) if task_id else None
    except NotFound:  # retention has removed it
        return None


async def _extent(
    page_request: PageRequest, of_tasks: list[dict[str, str]], of_calls: list[dict[str, str]]
) -> Extent:
    """By dry runs: a bulk cancel counts all that matches, and what is open among it."""

    async def count(query_type: type[ListQuery], action: str, search: dict[str, Any]) -> BulkJob:
        body = {"action": action, "filter": search | {"state": query_type.states}, "dry_run": True}
        return await page_request.post(BulkJob, query_type.kind, "bulk", body=body)

    try:
        tasks = [await count(TasksQuery, "cancel", each) for each in of_tasks]
        calls = [await count(CallsQuery, "discard", each) for each in of_calls]
    except InvalidRequest as error:
        if error.code != "too_many_matches":
            raise
        return Extent(is_whole=False)
    matched, still_open = sum(each.matched for each in tasks), sum(each.pending for each in tasks)
    return Extent(matched, still_open, sum(each.matched for each in calls))
