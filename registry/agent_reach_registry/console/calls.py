"""The audit log, the targets' standing, and the page of one call."""

import asyncio
from typing import get_args

import msgspec
from aiohttp import web

from agent_reach.protocol.calls import CallRecord, CallState
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.names import Page
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.invisible import escape_invisible
from agent_reach_hosting.protocol.overview import TargetStatus
from agent_reach_registry.console.assets import HEADERS
from agent_reach_registry.console.tasks import PERIODS, Period, start_of
from agent_reach_registry.console.visit import Visit

_EXPORT_PAGE = 1000
_EXPORT_HEADERS = HEADERS | {
    "Content-Type": "application/jsonl",
    "Content-Disposition": 'attachment; filename="calls.jsonl"',
}


class CallsQuery(Query):
    state: CallState | None = None
    identity_id: str | None = None
    target_id: str | None = None
    task_id: str | None = None
    last: Period | None = None
    cursor: str | None = None

    def for_router(self) -> dict[str, str | None]:
        filters = msgspec.structs.asdict(self)
        filters["since"] = start_of(filters.pop("last"))
        return filters


async def list_calls(visit: Visit) -> web.Response:
    query = visit.query(CallsQuery)
    page, targets = await asyncio.gather(
        visit.get(Page[CallRecord], "calls", **query.for_router()),
        visit.get(Page[TargetStatus], "targets"),
    )
    return visit.render(
        "calls.html",
        query=query,
        page=page,
        targets=targets.items,
        is_filtered=query != CallsQuery(),
        states=get_args(CallState),
        periods=PERIODS,
    )


async def show_call(visit: Visit) -> web.Response:
    return visit.render("call.html", call=await visit.get(CallRecord, "calls", visit.subject))


async def export(visit: Visit) -> web.StreamResponse:
    """Every matching call, one a line. One page is in memory at a time."""
    filters = visit.query(CallsQuery).for_router()

    async def fetch(cursor: str | None) -> Page[msgspec.Raw]:
        query = filters | {"cursor": cursor, "limit": _EXPORT_PAGE}
        return await visit.get(Page[msgspec.Raw], "calls", **query)

    page, response = await fetch(None), web.StreamResponse(headers=_EXPORT_HEADERS)
    try:
        await response.prepare(visit.request)
        while True:
            lines = b"".join(bytes(each) + b"\n" for each in page.items)
            await response.write(escape_invisible(lines.decode()).encode())
            if page.next is None:
                break
            page = await fetch(page.next)
    except (AgentReachError, ConnectionError):
        if transport := visit.request.transport:
            transport.abort()  # so that half a log is a failed download, not a short file
    return response
