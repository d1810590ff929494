"""A task's timeline: as a list, as a stream, and what agents add to it."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Unavailable, invalid_field
from agent_reach.protocol.hops import Note, PostedNote
from agent_reach.protocol.names import Page, moment
from agent_reach.protocol.tasks import Event
from agent_reach_hosting.access import AGENT, CALLER
from agent_reach_hosting.exchange import Exchange, Limit, Query
from agent_reach_hosting.protocol.interventions import TaskIntervention
from agent_reach_hosting.routes import Route
from agent_reach_router.api.tasks import own_attempt, visible_task
from agent_reach_router.journal import task_reads
from agent_reach_router.redaction import without_texts
from agent_reach_router.tasks import interventions, masking
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.store import TaskStore

# A silent stream gets a comment this often, so that neither proxies nor clients give up on it.
# The A2A SDK's client has 5 seconds of patience.
KEEPALIVE_SEC = 2
STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache, no-transform",
    "X-Accel-Buffering": "no",
}
_DECISIONS = ("approved", "denied", "resolved", "call_decided")
_WITH_VALUES = ("progress", "text", "log", "handoff", "answered")


class TimelineQuery(Query):
    limit: Limit = 1000
    cursor: Annotated[int, Meta(ge=0, le=2**53)] = 0  # the last `seq` already seen
    type: Annotated[list[str], Meta(max_length=32)] = []  # any of these; by default, all


class InterventionsQuery(Query):
    limit: Limit = 1000
    cursor: str | None = None


class TimelineApi:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        return [
            Route(
                "GET",
                "/v1/tasks/{id}/events",
                CALLER,
                self.read,
                "The timeline, as a list or a stream",
                other_media=("text/event-stream",),
            ),
            Route("POST", "/v1/tasks/{id}/events", AGENT, self.add, "Add a note to the timeline"),
            Route("GET", "/v1/tasks/{id}/interventions", CALLER, self.who_did_what, "Who did what"),
        ]

    async def read(
        self, exchange: Exchange, query: TimelineQuery
    ) -> Page[Event] | web.StreamResponse:
        headers, store = exchange.request.headers, self._engine.store
        task_id = (await visible_task(self._engine, exchange)).record.task_id
        with_notes = "operator" in exchange.identity.roles
        if "text/event-stream" not in headers.get("Accept", ""):
            events, timeline = await _page(
                store, task_id, query.cursor, query.limit, query.type, with_notes
            )
            return Page(events, str(events[-1].seq) if timeline.more else None)
        seen = headers.get("Last-Event-ID") or str(query.cursor)
        if not seen.isdecimal() or len(seen) > 16:
            raise invalid_field("", "Last-Event-ID must be the `seq` of an event")
        response = web.StreamResponse(headers=STREAM_HEADERS)
        with contextlib.suppress(ConnectionError, Unavailable):  # the client resumes where it was
            await response.prepare(exchange.request)
            pages = follow(
                store, task_id, int(seen), query.limit, types=query.type, with_notes=with_notes
            )
            async with contextlib.aclosing(pages):
                async for events in pages:
                    await response.write(b"".join(map(_frame, events)) or b":\n\n")
        return response

    async def who_did_what(
        self, exchange: Exchange, query: InterventionsQuery
    ) -> Page[TaskIntervention]:
        task = await visible_task(self._engine, exchange)
        script = interventions.page(task, _place_of(query.cursor), query.limit)
        found, last = await self._engine.store.journal.read(script)
        if "operator" not in exchange.identity.roles:
            found = [replace(each, note="") for each in found]
        return Page(found, " ".join(map(str, last)) if last else None)

    async def add(self, exchange: Exchange, body: PostedNote) -> None:
        task = await own_attempt(self._engine, exchange, body.hop_token)
        if body.type != "ping":
            await self._engine.add_note(task, body.hop_token, Note(body.type, body.data))


async def follow(
    store: TaskStore,
    task_id: str,
    seen: int,
    limit: int = 1000,
    *,
    types: Sequence[str] = (),
    with_notes: bool = False,
) -> AsyncGenerator[list[Event], None]:
    """The events after `seen` as they come, until the task ends or the router stops.

    A silence gives an empty list now and then, for the reader to keep its own client alive.
    """
    with store.watchers.watch(task_id, every_event=True) as watch:
        while not store.watchers.closing:
            events, timeline = await _page(store, task_id, seen, limit, types, with_notes)
            yield events
            seen = events[-1].seq if events else seen
            if not timeline.more:
                if timeline.finished:
                    return
                await watch.wakeup.wait(KEEPALIVE_SEC)


async def _page(
    store: TaskStore, task_id: str, seen: int, limit: int, types: Sequence[str], with_notes: bool
) -> tuple[list[Event], task_reads.Timeline]:
    timeline = await store.journal.read(task_reads.timeline(task_id, seen, limit, types))
    mask, events = masking.decode(timeline.mask), []
    for seq, row in timeline.events:
        data: Any = codec.from_json(row.data, object)
        if row.type in _DECISIONS and not with_notes:  # what operators write is for each other
            data["note"] = ""
        if mask:
            data = mask.apply(data) if row.type in _WITH_VALUES else without_texts(data, mask.texts)
        events.append(Event(seq, moment(row.at), row.type, row.hop, row.attempt, data))
    return events, timeline


def _place_of(cursor: str | None) -> interventions.Place | None:
    if not cursor:
        return None
    with contextlib.suppress(ValueError):
        at, task_id, seq = cursor.split(" ")
        if task_id.isprintable() and 0 <= int(seq) < 2**53:
            return float(at), task_id, int(seq)
    raise invalid_field("/cursor", "is not the `next` of an earlier page")


def _frame(event: Event) -> bytes:
    return f"id: {event.seq}\nevent: {event.type}\ndata: ".encode() + codec.to_json(event) + b"\n\n"
