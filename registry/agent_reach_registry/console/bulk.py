"""Acting on many tasks or calls: the count, the start, and the job's progress.

A count's address holds the id that its job will have. So a second click, a reload and Back all
meet the job that the first click started.
"""

import contextlib
from datetime import UTC, datetime
from typing import Any, NamedTuple

from aiohttp import web

from agent_reach.protocol.bulk import BulkItem, BulkJob, Outcome
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.errors import InvalidRequest, NotFound, invalid_field
from agent_reach.protocol.names import Id, Page, new_id
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.exchange import Query
from agent_reach_registry.console import formats
from agent_reach_registry.console.bulk_actions import ACTIONS, RESULTS
from agent_reach_registry.console.filters import Kind, ListQuery
from agent_reach_registry.console.page_request import PageRequest, address


class CountQuery(Query):
    do: str
    ticked: list[str] = []
    job_id: Id | None = None


class JobsQuery(Query):
    cursor: str | None = None


class JobQuery(Query):
    outcome: Outcome | None = None
    cursor: str | None = None


class Row(NamedTuple):
    item: BulkItem
    record: TaskRecord | CallRecord | None  # as it is now; for a retried task, its retry

    @property
    def state(self) -> str | None:
        if isinstance(self.record, CallRecord):
            return formats.outcome(self.record)
        return self.record.state if self.record else None

    @property
    def is_in_trouble_again(self) -> bool:
        is_trouble = formats.tone(self.state) == "bad" or self.state in ("unknown", "needs_human")
        return self.item.outcome == "done" and is_trouble


async def count(query_type: type[ListQuery], page_request: PageRequest) -> web.Response:
    own = CountQuery.__struct_fields__
    asked, query = page_request.query(CountQuery, only=own), page_request.query(query_type, but=own)
    if (action := ACTIONS[query.kind].get(asked.do)) is None:
        raise invalid_field("/do", f"choose one of {', '.join(ACTIONS[query.kind])}")
    if asked.job_id is None:
        return page_request.redirect(f"{page_request.here}&job_id={new_id()}")
    with contextlib.suppress(NotFound):
        job = await page_request.get(BulkJob, "bulk", asked.job_id)
        return page_request.render("bulk_started.html", job=job, section=job.kind)

    # A row that was ticked is meant, even if it has since left the list that it was on.
    search: dict[str, Any] = {"id": asked.ticked}
    if not asked.ticked:
        search = {"state": action.usual_states} | query.search(datetime.now(UTC))
    body = {"action": action.name, "filter": search, "dry_run": True}
    counted = await page_request.post(BulkJob, query.kind, "bulk", body=body)
    until = formats.as_moment(search["until"]) if "until" in search else counted.created_at
    return page_request.render(
        "bulk_count.html",
        section=query.kind,
        job=counted,
        job_id=asked.job_id,
        search=search,
        is_selection=bool(asked.ticked),
        counted_search=search | {"until": min(until, counted.created_at)},  # nothing made later
    )


async def start(kind: Kind, page_request: PageRequest) -> web.Response:
    form = page_request.form
    body = {
        "action": form.get("do"),
        "filter": page_request.json_field("filter"),
        "at_most": page_request.json_field("at_most"),
        "job_id": form.get("job_id", ""),
        "note": form.get("note", ""),
    }
    if tags := page_request.list_field("tags"):
        body["tags"] = tags
    try:
        await page_request.post(BulkJob, kind, "bulk", body=body)
    except InvalidRequest as error:
        if error.code != "job_id_reused":  # as from a second tab, with another note
            raise
        return page_request.redirect(address("bulk", form["job_id"], done="started_before"))
    return page_request.redirect(address("bulk", form["job_id"], done="start"))


async def list_jobs(page_request: PageRequest) -> web.Response:
    query = page_request.query(JobsQuery)
    page = await page_request.get(Page[BulkJob], "bulk", cursor=query.cursor)
    return page_request.render(
        "bulk_jobs.html", section="tasks", query=query, page=page, results=RESULTS
    )


async def show_job(page_request: PageRequest) -> web.Response:
    query, job_id = page_request.query(JobQuery), page_request.subject
    job = await page_request.get(BulkJob, "bulk", job_id)
    page = await page_request.get(
        Page[BulkItem], "bulk", job_id, "items", outcome=query.outcome, cursor=query.cursor
    )
    records = await _records(page_request, job, [each.retried_as or each.id for each in page.items])
    rows = [Row(each, records.get(each.retried_as or each.id)) for each in page.items]
    return page_request.render(
        "bulk_job.html",
        section=job.kind,
        job=job,
        query=query,
        page=page,
        results=RESULTS,
        rows=sorted(rows, key=lambda row: (not row.is_in_trouble_again, not row.item.reason)),
        in_trouble=sum(each.is_in_trouble_again for each in rows),
    )


async def stop(page_request: PageRequest) -> web.Response:
    job = await page_request.post(BulkJob, "bulk", page_request.subject, "stop", body={})
    return page_request.go_back("stop" if job.state != "done" else "stop_too_late")


async def _records(
    page_request: PageRequest, job: BulkJob, ids: list[str]
) -> dict[str, TaskRecord | CallRecord]:
    if not ids:
        return {}
    if job.kind == "tasks":
        tasks = await page_request.get(Page[TaskRecord], "tasks", id=ids)
        return {each.task_id: each for each in tasks.items}
    calls = await page_request.get(Page[CallRecord], "calls", id=ids)
    return {each.call_id: each for each in calls.items}
