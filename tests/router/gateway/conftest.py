import contextlib

import pytest

from agent_reach.testing import Cluster
from tests.conftest import QUICK_RETRIES
from tests.router.gateway.stage import Calls, Outside
from tests.router.tasks.stage import PlainAgents


@pytest.fixture
async def exits():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def outside(exits):
    """Starts an outside system with these answers. With none, it numbers its requests."""

    async def start(*answers, **server_options):
        system = Outside(answers)
        await system.server.start_server(**server_options)
        exits.push_async_callback(system.close)
        return system

    return start


@pytest.fixture
def gateway(exits, http, journal_url):
    """Starts both services with these targets. Gives `Calls`, with its `cluster` and `agents`."""

    async def start(*targets, **settings):
        settings["router"] = {"journal": journal_url, **QUICK_RETRIES, **settings.get("router", {})}
        cluster = await exits.enter_async_context(Cluster({"targets": list(targets), **settings}))
        api = Calls(http, cluster.router_url)
        api.cluster, api.agents = cluster, PlainAgents(http, cluster.registry_url)
        exits.push_async_callback(api.agents.close)
        return api

    return start
