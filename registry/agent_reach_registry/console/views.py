"""Pages for operators. Jinja escapes everything, and the policy below allows no script at all."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files

import aiohttp_jinja2
import jinja2
from aiohttp import web

from agent_reach.server.access import OPERATOR
from agent_reach.server.config import Config
from agent_reach.server.exchange import Exchange
from agent_reach.server.routes import Route
from agent_reach_registry.listing import InstanceQuery, list_instances
from agent_reach_registry.registry import Registry

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Console:
    def __init__(
        self, registry: Registry, app: web.Application, config: Config, router_urls: Sequence[str]
    ) -> None:
        self._registry = registry
        self._style = (files(__package__) / "static" / "console.css").read_bytes()
        aiohttp_jinja2.setup(
            app,
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )

    async def close(self) -> None:
        pass

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/", OPERATOR, self.fleet),
            Route("GET", "/static/console.css", OPERATOR, self.style),
        ]

    async def fleet(self, exchange: Exchange) -> web.Response:
        query, snapshot = exchange.query(InstanceQuery), self._registry.catalog.snapshot
        context = {
            "page": list_instances(
                self._registry, query, exchange.settings.registry.health_weights
            ),
            "tags": query.tag,
            "instance_count": len(snapshot.instances),
            "agent_count": len({each.manifest.agent_id for each in snapshot.instances.values()}),
            "now": datetime.now(UTC),
        }
        response = aiohttp_jinja2.render_template("fleet.html", exchange.request, context)
        response.headers.update(_HEADERS)
        return response

    async def style(self, exchange: Exchange) -> web.Response:
        return web.Response(body=self._style, content_type="text/css", charset="utf-8")
