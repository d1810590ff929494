"""The router's parts, put together for the launcher."""

from collections.abc import Sequence
from pathlib import Path

from aiohttp import web

from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote
from agent_reach.protocol.errors import Unavailable
from agent_reach.server.config import Config
from agent_reach.server.routes import Route
from agent_reach_router.api.calls import CallApi
from agent_reach_router.api.discovery import DiscoveryApi
from agent_reach_router.api.overview import OverviewApi
from agent_reach_router.api.tasks import TaskApi
from agent_reach_router.api.timeline import TimelineApi
from agent_reach_router.follower import Follower
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.upkeep import CallUpkeep
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.sqlite import Sqlite
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.upkeep import Upkeep
from agent_reach_router.transports.channels import Channels
from agent_reach_router.webhooks import Courier


class RouterService:
    def __init__(self, config: Config, registry_urls: Sequence[str]) -> None:
        data_dir = Path(config.current.data_dir)
        registry = Remote("registry", registry_urls, config.service_token or "")
        self.app = web.Application()
        self._config = config
        self._journal = Journal(Sqlite(data_dir / "journal.sqlite"))
        self._follower = Follower(registry, data_dir, self._fleet_changed)
        self._channels = Channels(config)
        self._engine = Engine(config, self._journal, self._follower, self._channels)
        self._upkeep = Upkeep(self._engine, self._follower, config)
        self._gateway = Gateway(self._engine, config)
        self._jobs = Jobs()

    def routes(self) -> list[Route]:
        return [
            *TaskApi(self._engine, self._gateway).routes(),
            *CallApi(self._gateway, self._config).routes(),
            *OverviewApi(self._gateway).routes(),
            *TimelineApi(self._engine).routes(),
            *DiscoveryApi(self._engine, self._follower).routes(),
        ]

    def check_ready(self) -> None:
        self._engine.check_ready()
        if self._journal.fault:
            raise Unavailable("journal_unavailable", self._journal.fault)

    async def start(self) -> None:
        await self._journal.open()
        await self._follower.start()
        await self._upkeep.start()
        CallUpkeep(self._gateway, self._config).start(self._jobs)
        self._jobs.spawn(self._channels.keep_tidy(self._follower.fleet.members.__contains__))
        self._jobs.spawn(Courier(self._journal, self._config).keep_delivering())

    async def drain(self) -> None:
        """Tasks first, because their handlers may still need to make calls."""
        timeout_sec = self._config.current.router.stop_timeout_sec
        await self._engine.drain(timeout_sec)
        await self._gateway.drain(timeout_sec)

    async def close(self) -> None:
        await self._jobs.stop()
        await self._upkeep.close()
        await self._channels.close()
        await self._follower.close()
        await self._journal.close()

    def _fleet_changed(self) -> None:
        self._engine.slots.regroup_soon()
