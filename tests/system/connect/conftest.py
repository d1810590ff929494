import asyncio
from collections import Counter

import pytest

from agent_reach import AgentRuntime, AsyncClient, Hop
from tests.system.cluster.conftest import site
from tests.system.crashes.conftest import deploy

__all__ = ["deploy", "site"]


class Pair:
    """A registry and two routers on one journal, with agents whose handlers a test can hold up."""

    def __init__(self, site, journal, settings):
        self.site, self._journal, self._settings = site, journal, settings
        self.starts, self.gate = Counter(), asyncio.Event()
        self.cancelled = []

    async def start(self):
        self.registry = await self.site.registry(**self._settings)
        own = {"registry_urls": [self.registry.url], "stop_timeout_sec": 0}
        self.routers = [self.site.service("router", **self._settings) for _ in range(2)]
        for router in self.routers:
            router.data_dir = self.routers[0].data_dir
            await router.start(**own, journal=self._journal, lease_sec=1)
        self.near, self.far = [await self.client(each) for each in self.routers]
        return self

    async def client(self, router):
        return await self.site.enter(AsyncClient(router.url, token="ann"))

    def runtime(self, *routers, agent_id="worker", **options):
        """It dials the first router, the near one, unless it is given others."""
        urls = [each.url for each in routers or self.routers[:1]]
        options = {"token": agent_id, "registry": self.registry.url} | options
        runtime = AgentRuntime(agent_id, router=urls, transport="connect", **options)

        @runtime.skill("once", at_most_once=True)
        @runtime.skill
        async def work(hop: Hop, held: bool = False) -> str:
            self.starts[hop.task_id] += 1
            hop.stream("begun")
            try:
                await (self.gate.wait() if held else asyncio.sleep(0))
            except asyncio.CancelledError:
                self.cancelled.append(hop.task_id)
                raise
            return runtime.instance_id

        return runtime

    async def agent(self, *routers, **options):
        runtime = await self.site.enter(self.runtime(*routers, **options))
        self.site._exits.push_async_callback(asyncio.to_thread, runtime.stop, 0)
        return runtime


@pytest.fixture
async def pair(request, site, journal_url):
    marker = request.node.get_closest_marker("settings")
    return await Pair(site, journal_url, marker.args[0] if marker else {}).start()
