"""The registry's parts, put together for the launcher."""

from collections.abc import Sequence

from aiohttp import web

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import Unavailable
from agent_reach_hosting.config import Config
from agent_reach_hosting.routes import Route
from agent_reach_registry import metrics
from agent_reach_registry.api import RegistryApi
from agent_reach_registry.console.views import Console
from agent_reach_registry.peers import Peers
from agent_reach_registry.registry import Registry


class RegistryService:
    def __init__(self, config: Config, router_urls: Sequence[str]) -> None:
        self.app = web.Application()
        self.metrics = metrics.ALL
        self._registry = Registry(config)
        self._peers = Peers(self._registry, config)
        self._console = Console(self._registry, self.app, config, router_urls)
        self._jobs = Jobs()
        self._stopping = False

    def routes(self) -> list[Route]:
        return RegistryApi(self._registry, self._peers).routes() + self._console.routes()

    def check_ready(self) -> None:
        if self._stopping:
            raise Unavailable("stopping", "the registry is stopping")

    async def measure(self) -> None:
        self._registry.measure()
        self._peers.measure()

    async def start(self) -> None:
        self._registry.restore()
        self._peers.start()
        self._console.start()
        self._jobs.supervise(self._registry.keep_sweeping)
        self._jobs.supervise(self._registry.checkpoint.keep_saved)

    async def drain(self) -> None:
        self._stopping = True
        self._registry.publish()

    async def close(self) -> None:
        await self._console.close()
        await self._peers.close()
        await self._jobs.stop()
        await self._registry.checkpoint.save()
