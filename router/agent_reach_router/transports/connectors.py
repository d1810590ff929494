"""One connector for each external agent. Only this router's own settings can give rise to one."""

import asyncio
import contextlib
import importlib
from collections import Counter
from collections.abc import AsyncIterator

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import missing_extra
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings.external import ExternalAgent
from agent_reach_router.transports.connector import AgentUnavailable, Connector

_CLASSES = {"a2a": "A2aConnector", "mcp": "McpConnector"}


class Connectors:
    def __init__(self, config: Config) -> None:
        self.running_hops = Counter[str]()  # by agent_id
        self._config = config
        self._current: dict[str, Connector] = {}
        self._users = Counter[Connector]()  # holds every connector that is not closed
        self._kinds: dict[str, type[Connector]] = {}
        self._importing = asyncio.Lock()
        self._closing = Jobs()

    def settings_of(self, agent_id: str) -> ExternalAgent | None:
        entries = self._config.current.external_agents
        return next((each for each in entries if each.agent_id == agent_id), None)

    async def load(self, protocol: str) -> type[Connector]:
        """Raises AgentUnavailable. An SDK takes a second to import, so a thread does that."""
        if protocol not in self._kinds:
            try:
                async with self._importing:
                    name = f"{__package__}.{protocol}"
                    module = await asyncio.to_thread(importlib.import_module, name)
            except ImportError:
                raise AgentUnavailable(missing_extra(protocol).detail) from None
            self._kinds[protocol] = getattr(module, _CLASSES[protocol])
        return self._kinds[protocol]

    @contextlib.asynccontextmanager
    async def use(self, agent_id: str) -> AsyncIterator[tuple[ExternalAgent, Connector]]:
        """Raises AgentUnavailable. A reload closes no connector under those who are using it."""
        while (
            entry := self.settings_of(agent_id)
        ) and entry.connection.protocol not in self._kinds:
            await self.load(entry.connection.protocol)
        if entry is None:
            raise AgentUnavailable(f"this router has no {agent_id} in its external_agents")
        connector = self._current.get(agent_id)
        if connector is None or connector.connection != entry.connection:
            self.drop(agent_id)
            connector = self._kinds[entry.connection.protocol](
                agent_id, entry.connection, self._config
            )
            self._current[agent_id] = connector
        self._users[connector] += 1
        try:
            yield entry, connector
        finally:
            self._users[connector] -= 1
            self._close_if_unused(connector)

    def drop(self, agent_id: str) -> None:
        if connector := self._current.pop(agent_id, None):
            self._close_if_unused(connector)

    async def close(self) -> None:
        await asyncio.gather(*(connector.close() for connector in self._users))
        await self._closing.stop()

    def _close_if_unused(self, connector: Connector) -> None:
        if not self._users[connector] and self._current.get(connector.agent_id) is not connector:
            closing = self._closing.spawn(connector.close())
            closing.add_done_callback(lambda _: self._users.pop(connector, None))
