import contextlib

import pytest
from aiohttp.test_utils import TestServer

from agent_reach import AsyncClient
from agent_reach.testing import Cluster
from tests.router.models.provider import Provider
from tests.router.models.stage import KEY, PRICES, Stage

ACTIONS = {
    "pay": {"path": "models", "approval_required": True},
    "refund": {"path": "models"},
    "balance": {"method": "GET", "path": "models"},
}


@pytest.fixture
async def provider():
    provider = Provider()
    async with TestServer(provider.app) as server:
        provider.url = str(server.make_url("")).rstrip("/")
        yield provider
        provider.gate.set()


@pytest.fixture
async def stage(provider, journal_url, tmp_path):
    """Opens a router with the targets `openai` and `anthropic`. Several share one journal."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_stage(target=None, router=None, **settings):
            both = {"secret": KEY, "prices": PRICES, **(target or {})}
            settings["targets"] = [
                {"id": "openai", "api": "openai", "base_url": f"{provider.url}/v1", **both},
                {"id": "anthropic", "api": "anthropic", "base_url": provider.url, **both},
                {"id": "shop", "base_url": f"{provider.url}/v1/models"},
                {"id": "bank", "base_url": f"{provider.url}/v1", "actions": ACTIONS},
            ]
            settings["router"] = {"journal": journal_url, "retry_backoff_sec": 0.01}
            settings["router"] |= router or {}
            cluster = Cluster({"data_dir": str(tmp_path / "data"), **settings})
            await stack.enter_async_context(cluster)
            client = AsyncClient(cluster.router_url, token="caller")
            return Stage(cluster, await stack.enter_async_context(client), stack)

        yield open_stage
