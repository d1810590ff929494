"""Both services inside a test's own process.

They are imported only when a `Cluster` is made, because `agent-reach-sdk` comes without them.
"""

import asyncio
import contextlib
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Self

from msgspec.structs import replace

from agent_reach.agent.runtime import AgentRuntime
from agent_reach.caller.blocking import Client
from agent_reach.caller.client import AsyncClient
from agent_reach.net.threads import LoopThread
from agent_reach.net.tokens import Token
from agent_reach.protocol.errors import missing_services


class Cluster:
    """A real registry and router, on free loopback ports and a temporary journal.

    `settings` has the shape of server.yaml. Use it with `with` or `async with`; leaving the block
    stops the agents that `agent` made, then the services.
    """

    registry_url: str
    router_url: str

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        if find_spec("agent_reach_cli") is None:
            raise missing_services()
        from agent_reach_cli import launcher

        given = dict(settings or {})
        given["registry"] = {"listen": "127.0.0.1:0", **given.get("registry", {})}
        given["router"] = {
            "listen": "127.0.0.1:0",
            "stop_timeout_sec": 0,
            **given.get("router", {}),
        }
        self._settings = launcher.settings_from(given)
        self._running = launcher.running
        self._keeps_data = "data_dir" in given
        self._exits = contextlib.ExitStack()

    @property
    def env(self) -> dict[str, str]:
        """The variables that point a plain `AgentRuntime()` or `Client()` at this cluster."""
        return {"AGENT_REACH_REGISTRY": self.registry_url, "AGENT_REACH_ROUTER": self.router_url}

    def agent(self, agent_id: str | None = None, **options: Any) -> AgentRuntime:
        """A started runtime, so each skill is routable once it is declared."""
        runtime = AgentRuntime(
            agent_id, registry=self.registry_url, router=self.router_url, **options
        )
        self._exits.callback(runtime.stop, 0)
        return runtime.start()

    def client(self, token: Token | None = None) -> Client:
        return self._exits.enter_context(Client(self.router_url, token=token))

    def async_client(self, token: Token | None = None) -> AsyncClient:
        return AsyncClient(self.router_url, token=token)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as exits:
            settings = self._settings
            if not self._keeps_data:
                settings = replace(
                    settings, data_dir=exits.enter_context(tempfile.TemporaryDirectory())
                )
            thread = exits.enter_context(contextlib.closing(LoopThread("agent-reach cluster")))
            services = self._running(settings)
            urls = thread.call(services.__aenter__())
            exits.callback(lambda: thread.call(services.__aexit__(None, None, None)))
            self.registry_url, self.router_url = urls["registry"], urls["router"]
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exits.close()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.__exit__)
