"""The fleet as one MCP server and one A2A agent.

Neither keeps any state. Each turns a request into a task or a call, and reads the answer off
the journal, so any router can serve any request.
"""

import asyncio
import importlib
from functools import cached_property, partial
from typing import TYPE_CHECKING

from aiohttp import web

from agent_reach.protocol.errors import missing_extra
from agent_reach_hosting.access import ANY_IDENTITY, CALLER, admit
from agent_reach_hosting.config import Config
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.origins import refuse_foreign
from agent_reach_hosting.routes import Route, Signature
from agent_reach_router.api import hop_access
from agent_reach_router.api.submissions import Submissions
from agent_reach_router.api.tool_catalog import ToolCatalog
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.registry_watcher import RegistryWatcher
from agent_reach_router.tasks.engine import Engine

if TYPE_CHECKING:
    from agent_reach_router.api.a2a.server import A2aServer
    from agent_reach_router.api.mcp.server import McpServer


class ProtocolApi:
    def __init__(
        self, engine: Engine, gateway: Gateway, registry: RegistryWatcher, config: Config
    ) -> None:
        self._tasks = Submissions(engine)
        self._catalog = ToolCatalog(registry, config)
        self._gateway = gateway
        self._config = config
        self._imported: set[str] = set()

    def routes(self) -> list[Route]:
        json_rpc = Route(
            "POST",
            "/mcp",
            ANY_IDENTITY,
            self.mcp,
            "The fleet as an MCP server",
            (200, 202, 400, 413),
            other_media=("text/event-stream",),
            shown=Signature(None, dict, dict),
        )
        a2a = json_rpc._replace(
            path="/a2a", audience=CALLER, handler=self.a2a, summary="The fleet as an A2A agent"
        )
        json_rpc = json_rpc._replace(admit=partial(hop_access.admit, self._tasks.engine.store))
        return [
            json_rpc,
            a2a,
            # Clients add a slash to a base URL, and many follow no redirect.
            *(each._replace(path=f"{each.path}/", summary="") for each in (json_rpc, a2a)),
            Route(
                "GET",
                "/.well-known/agent-card.json",
                "public",
                self.card,
                "The fleet's A2A card. With identities, it has skills only for a caller's token",
                shown=Signature(None, None, dict),
            ),
        ]

    async def mcp(self, exchange: Exchange) -> web.StreamResponse:
        await self._import("mcp")
        return await self._mcp_server.answer(exchange)

    async def a2a(self, exchange: Exchange) -> web.StreamResponse:
        await self._import("a2a")
        return await self._a2a_server.answer(exchange)

    async def card(self, exchange: Exchange) -> web.Response:
        """Anyone may learn how to sign in. A wrong token is refused, not taken for none."""
        request, settings = exchange.request, exchange.settings
        refuse_foreign(request, settings)
        if is_signed_in := not settings.agents or "Authorization" in request.headers:
            exchange = Exchange(request, await admit(request, CALLER, self._config), settings)
        await self._import("a2a")
        return await self._a2a_server.card(exchange, is_signed_in=is_signed_in)

    async def close(self) -> None:
        await self._tasks.close()

    async def _import(self, extra: str) -> None:
        """An SDK takes about a second to import, so that waits for its first use, in a thread."""
        if extra not in self._imported:
            try:
                await asyncio.to_thread(importlib.import_module, f"{__package__}.{extra}.server")
            except ImportError:
                raise missing_extra(extra) from None
            self._imported.add(extra)

    @cached_property
    def _mcp_server(self) -> "McpServer":
        from agent_reach_router.api.mcp.server import McpServer

        return McpServer(self._tasks, self._catalog, self._gateway)

    @cached_property
    def _a2a_server(self) -> "A2aServer":
        from agent_reach_router.api.a2a.server import A2aServer

        return A2aServer(self._tasks, self._catalog)
