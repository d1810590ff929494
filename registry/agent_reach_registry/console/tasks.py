"""The list of tasks, the page of one, and steering it."""

import asyncio
from datetime import UTC, datetime
from typing import Any, Literal

from aiohttp import web

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.names import Page
from agent_reach.protocol.search import TwoWayPage
from agent_reach.protocol.tasks import FINAL, Event, StepRecord, TaskRecord
from agent_reach.protocol.usage import Budget
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.protocol import holds
from agent_reach_hosting.protocol.interventions import TaskIntervention
from agent_reach_registry.console.filters import TasksQuery
from agent_reach_registry.console.formats import json_text
from agent_reach_registry.console.layout import Layout, lay_out
from agent_reach_registry.console.lists import render_list
from agent_reach_registry.console.page_request import PageRequest, address, convert
from agent_reach_registry.console.waterfall import Waterfall

_MAX_CHILDREN = 100  # sub-tasks, and calls, in one waterfall
_MAX_DRAWN_NEEDS = 100
_EVENTS_PER_PAGE = 500
_EVENT_TYPES = {
    None: (),
    "log": ("attempt_started", "attempt_finished", "log", "truncated"),
    "steps": ("attempt_started", "attempt_finished", "step_run", "step_replayed"),
    "waits": ("wait_started", "wait_ended", "answered", "signal", "waiting", "woken", "held"),
    "models": ("attempt_started", "attempt_finished", "model_call", "usage"),
}
_MAX_TIMELINE_BYTES = 16 * 1024 * 1024


class TaskQuery(Query):
    cursor: str | None = None  # in who did what


class TimelineQuery(Query):
    only: Literal["log", "steps", "waits", "models"] | None = None
    cursor: str | None = None


async def list_tasks(page_request: PageRequest) -> web.Response:
    return await render_list(page_request, page_request.query(TasksQuery), TwoWayPage[TaskRecord])


async def show_task(page_request: PageRequest) -> web.Response:
    query = page_request.query(TaskQuery)
    # The record comes first, so the rest is no older, and a final task's page is whole.
    task = await page_request.get(TaskRecord, "tasks", page_request.subject)
    (events, has_more_events), subtasks, calls, done = await asyncio.gather(
        _timeline(page_request, task.task_id),
        page_request.get(
            Page[TaskRecord], "tasks", parent_task_id=task.task_id, limit=_MAX_CHILDREN
        ),
        page_request.get(Page[CallRecord], "calls", task_id=task.task_id, limit=_MAX_CHILDREN),
        page_request.get(
            Page[TaskIntervention], "tasks", task.task_id, "interventions", cursor=query.cursor
        ),
    )
    held = holds.open_in(task)
    return page_request.render(
        "task.html",
        task=task,
        holds=held,
        asked_about={each.pending.get("call_id") for each in held},
        is_final=task.state in FINAL,
        query=query,
        done=done,
        pause=_standing_pause(task, done.items),
        is_half_undone=any(each.state == "compensation_failed" for each in task.steps),
        events=events,
        has_more_events=has_more_events,
        subtasks=subtasks,
        calls=calls,
        graph=_graph(task.steps),
        waterfall=Waterfall(task, events, subtasks.items, calls.items, datetime.now(UTC)),
    )


async def show_timeline(page_request: PageRequest) -> web.Response:
    """Every event, a page at a time, for what a task's own page folds away."""
    query = page_request.query(TimelineQuery)
    task = await page_request.get(TaskRecord, "tasks", page_request.subject)
    page = await page_request.get(
        Page[Event],
        "tasks",
        task.task_id,
        "events",
        type=_EVENT_TYPES[query.only],
        limit=_EVENTS_PER_PAGE,
        cursor=query.cursor,
    )
    return page_request.render("timeline.html", task=task, page=page, query=query)


async def show_record(page_request: PageRequest) -> web.Response:
    """As plain text, because a browser's JSON viewer rounds large integers."""
    return web.Response(
        text=json_text(await page_request.get(object, "tasks", page_request.subject))
    )


async def show_event(page_request: PageRequest) -> web.Response:
    """All of one event, such as a model call with a long prompt."""
    seq = int(page_request.request.match_info["seq"])
    page = await page_request.get(
        Page[Event], "tasks", page_request.subject, "events", cursor=seq - 1, limit=1
    )
    if not page.items:
        raise NotFound("not_found", f"the task has no event {seq}")
    return web.Response(text=json_text(page.items[0]))


async def steer(page_request: PageRequest) -> web.Response:
    action = page_request.request.match_info["action"]
    await page_request.post(TaskRecord, "tasks", page_request.subject, action, body={})
    return page_request.go_back(action)


async def retry(page_request: PageRequest) -> web.Response:
    form = page_request.form
    body: dict[str, Any] = {"task_id": form.get("task_id")}  # so a second click joins the first
    if limits := {name: form[name].strip() for name in Budget.__struct_fields__ if name in form}:
        body["budget"] = convert({name: text for name, text in limits.items() if text}, Budget)
    task = await page_request.post(
        TaskRecord, "tasks", page_request.subject, "retry", body=body, wait=0
    )
    return page_request.redirect(address("tasks", task.task_id, done="retry"))


def _standing_pause(task: TaskRecord, done: list[TaskIntervention]) -> TaskIntervention | None:
    """The request to pause that is in force, whether or not the task has stopped yet."""
    own = (each for each in reversed(done) if each.task_id == task.task_id)
    last = next((each for each in own if each.action in ("pause", "resume")), None)
    return last if last and last.action == "pause" and not task.finished_at else None


def _graph(steps: list[StepRecord]) -> Layout | None:
    links = [(need, step.step_id) for step in steps for need in step.needs]
    if not steps or len(links) > _MAX_DRAWN_NEEDS:
        return None
    return lay_out([step.step_id for step in steps], links)


async def _timeline(page_request: PageRequest, task_id: str) -> tuple[list[Event], bool]:
    """The events, and whether there are more than a page should hold."""
    events: list[Event] = []
    cursor, size = None, 0
    while True:
        body = await page_request.fetch("tasks", task_id, "events", cursor=cursor)
        page = codec.from_json(body, Page[Event])
        events += page.items
        cursor, size = page.next, size + len(body)
        if cursor is None or size > _MAX_TIMELINE_BYTES:
            return events, cursor is not None
