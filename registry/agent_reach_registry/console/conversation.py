"""A session as a conversation: what each turn was given, what it asked, and what came of it."""

import asyncio
from typing import NamedTuple

from aiohttp import web

from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.names import Page
from agent_reach.protocol.search import TwoWayPage
from agent_reach.protocol.tasks import Event, Hold, TaskRecord
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.protocol import holds
from agent_reach_registry.console.page_request import PageRequest
from agent_reach_registry.console.waits import Wait, waits_in

_TURNS_PER_PAGE = 20
_MAX_QUESTIONS = 20  # of one turn
_MAX_ASKING_SUBTASKS = 5
_EVENTS = ("wait_started", "answered", "wait_ended", "handoff", "finished", "held")


class ConversationQuery(Query):
    cursor: str | None = None


class Turn(NamedTuple):
    task: TaskRecord
    past_questions: list[Wait]
    is_cut: bool  # it may have asked more than those
    holds: list[Hold]


async def show_session(page_request: PageRequest) -> web.Response:
    """That of the task in the path, since a `session_id` alone is only a part of its key."""
    query, task_id = page_request.query(ConversationQuery), page_request.subject
    task, page = await asyncio.gather(
        page_request.get(TaskRecord, "tasks", task_id),
        page_request.get(
            TwoWayPage[TaskRecord],
            "tasks",
            session_of=task_id,
            limit=_TURNS_PER_PAGE,
            cursor=query.cursor,
        ),
    )
    turns = await asyncio.gather(*(_turn(page_request, each) for each in reversed(page.items)))
    return page_request.render("session.html", task=task, turns=turns, query=query, page=page)


async def _turn(page_request: PageRequest, task: TaskRecord) -> Turn:
    own = await _events(page_request, task.task_id)
    held = (each.data for each in own.items if each.type == "held")
    askers = [*{each.get("task_id"): None for each in held if each.get("kind") == "input"}]
    below = [each for each in askers if each]
    pages = [own, *[await _events(page_request, each) for each in below[-_MAX_ASKING_SUBTASKS:]]]
    waits = (each for page in pages for each in waits_in(page.items))
    past = [each for each in waits if each.kind == "input" and each.ended_at]
    past.sort(key=lambda each: each.began_at)
    is_cut = (
        len(past) > _MAX_QUESTIONS
        or len(below) > _MAX_ASKING_SUBTASKS
        or any(page.next for page in pages)
    )
    undecided = [each for each in holds.open_in(task) if each.kind != "pause"]
    return Turn(task, past[-_MAX_QUESTIONS:], is_cut, undecided)


async def _events(page_request: PageRequest, task_id: str) -> Page[Event]:
    try:
        return await page_request.get(Page[Event], "tasks", task_id, "events", type=_EVENTS)
    except NotFound:  # retention has removed it
        return Page([])
