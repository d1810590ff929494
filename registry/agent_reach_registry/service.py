"""The registry's parts, put together for the launcher."""

from aiohttp import web

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import Unavailable
from agent_reach.server.hosting import Route
from agent_reach.server.settings import Config
from agent_reach_registry.api import RegistryApi
from agent_reach_registry.console.views import Console
from agent_reach_registry.registry import Registry


class RegistryService:
    def __init__(self, config: Config) -> None:
        self.app = web.Application()
        self._registry = Registry(config)
        self._jobs = Jobs()
        self._stopping = False

    def routes(self) -> list[Route]:
        return RegistryApi(self._registry).routes() + Console(self._registry, self.app).routes()

    def check_ready(self) -> None:
        if self._stopping:
            raise Unavailable("stopping", "the registry is stopping")

    async def start(self) -> None:
        self._registry.restore()
        self._jobs.spawn(self._registry.keep_sweeping())
        self._jobs.spawn(self._registry.checkpoint.keep_saved())

    async def drain(self) -> None:
        self._stopping = True
        self._registry.publish()

    async def close(self) -> None:
        await self._jobs.stop()
        await self._registry.checkpoint.save()
