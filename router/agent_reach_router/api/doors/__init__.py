"""The fleet as one MCP server and one A2A agent."""

from agent_reach.server.config import Config
from agent_reach.server.routes import Route
from agent_reach_router.follower import Follower
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.tasks.engine import Engine


class FrontDoors:
    def __init__(
        self, engine: Engine, gateway: Gateway, follower: Follower, config: Config
    ) -> None:
        pass

    def routes(self) -> list[Route]:
        return []

    async def close(self) -> None:
        pass
