"""The audit log, the targets' standing, and the page of one call."""

from datetime import UTC, datetime

import msgspec
from aiohttp import web

from agent_reach.protocol.calls import DEAD_LETTERS, CallRecord
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.names import Page
from agent_reach.protocol.search import TwoWayPage
from agent_reach_hosting.invisible import escape_invisible
from agent_reach_hosting.protocol.overview import TargetStatus
from agent_reach_registry.console.assets import HEADERS
from agent_reach_registry.console.filters import CallsQuery
from agent_reach_registry.console.lists import render_list
from agent_reach_registry.console.page_request import PageRequest
from agent_reach_registry.console.task_fates import fates_of

_EXPORT_PAGE = 1000
_EXPORT_HEADERS = HEADERS | {
    "Content-Type": "application/jsonl",
    "Content-Disposition": 'attachment; filename="calls.jsonl"',
}


async def list_calls(page_request: PageRequest) -> web.Response:
    query = page_request.query(CallsQuery)
    targets = (await page_request.get(Page[TargetStatus], "targets")).items
    targets.sort(key=_trouble, reverse=True)
    return await render_list(page_request, query, TwoWayPage[CallRecord], targets=targets)


def _trouble(target: TargetStatus) -> tuple[bool, bool]:
    return target.is_failing or target.breaker in ("open", "half_open"), target.recent_errors > 0


async def show_call(page_request: PageRequest) -> web.Response:
    call = await page_request.get(CallRecord, "calls", page_request.subject)
    fates = await fates_of(page_request, [call] if call.state in DEAD_LETTERS else [])
    return page_request.render("call.html", call=call, fates=fates)


async def export(page_request: PageRequest) -> web.StreamResponse:
    """Every matching call, one a line. One page is in memory at a time."""
    filters = page_request.query(CallsQuery).search(datetime.now(UTC))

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
