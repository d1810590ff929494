"""What the lists of tasks and of calls share: a page of what matches, or its failures by cause."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.search import Causes, TwoWayPage
from agent_reach_registry.console.bulk_actions import offered_for
from agent_reach_registry.console.filters import ListQuery
from agent_reach_registry.console.page_request import PageRequest


async def render_list(
    page_request: PageRequest, query: ListQuery, page_type: type[TwoWayPage[Any]], **context: Any
) -> web.Response:
    """A filter that is refused stays in its form, to be put right."""
    page, causes, refusal = None, None, None
    try:
        search = query.search(datetime.now(UTC))
        if query.view == "causes":
            causes = await page_request.get(Causes, "causes", query.kind, **search)
        else:
            page = await page_request.get(page_type, query.kind, **search, cursor=query.cursor)
    except InvalidRequest as error:
        refusal = error
    return page_request.render(
        f"{query.kind}.html",
        refusal.status if refusal else 200,
        query=query,
        page=page,
        causes=causes,
        refusal=refusal,
        actions=offered_for(query.kind, query.given.get("state", [])),
        **context,
    )
