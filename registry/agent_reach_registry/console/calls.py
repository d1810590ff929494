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
from agent_reach_registry.console.page_request import PageRequest
from agent_reach_registry.console.tasks import PERIODS, Period, start_of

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


async def list_calls(page_request: PageRequest) -> web.Response:
    query = page_request.query(CallsQuery)
    page, targets = await asyncio.gather(
        page_request.get(Page[CallRecord], "calls", **query.for_router()),
        page_request.get(Page[TargetStatus], "targets"),
    )
    return page_request.render(
        "calls.html",
        query=query,
        page=page,
        targets=sorted(targets.items, key=_trouble, reverse=True),
        is_filtered=query != CallsQuery(),
        states=get_args(CallState),
        periods=PERIODS,
    )


def _trouble(target: TargetStatus) -> tuple[bool, bool]:
    return target.is_failing or target.breaker in ("open", "half_open"), target.recent_errors > 0


async def show_call(page_request: PageRequest) -> web.Response:
    return page_request.render(
        "call.html", call=await page_request.get(CallRecord, "calls", page_request.subject)
    )


async def export(page_request: PageRequest) -> web.StreamResponse:
    """Every matching call, one a line. One page is in memory at a time."""
    filters = page_request.query(CallsQuery).for_router()

    async def fetch(cursor: str | None) -> Page[msgspec.Raw]:
        query = filters | {"cursor": cursor, "limit": _EXPORT_PAGE}
        return await page_request.get(Page[msgspec.Raw], "calls", **query)

    page, response = await fetch(None), web.StreamResponse(headers=_EXPORT_HEADERS)
    try:
        await response.prepare(page_request.request)
        while True:
            lines = b"".join(bytes(each) + b"\n" for each in page.items)
            await response.write(escape_invisible(lines.decode()).encode())
            if page.next is None:
                break
            page = await fetch(page.next)
    except (AgentReachError, ConnectionError):
        if transport := page_request.request.transport:
            transport.abort()  # so that half a log is a failed download, not a short file
    return response
