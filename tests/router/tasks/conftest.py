import contextlib

import pytest

from agent_reach.testing import Cluster
from tests.router.tasks.stage import Api, PlainAgents


@pytest.fixture
def api(cluster, http):
    return Api(http, cluster.router_url)


@pytest.fixture
async def agents(cluster, http):
    agents = PlainAgents(http, cluster.registry_url)
    yield agents
    await agents.close()


@pytest.fixture
def routers_journal(journal_url, request):
    """Apart from that of the cluster's own router."""
    return (
        "sqlite" if journal_url == "sqlite" else request.getfixturevalue("postgres").new_journal()
    )


@pytest.fixture
async def router(cluster, http, tmp_path, routers_journal):
    """Opens routers that share one journal and the cluster's registry, for `async with`."""

    @contextlib.asynccontextmanager
    async def open_router(**settings):
        own = {"registry_urls": [cluster.registry_url], "journal": routers_journal}
        own |= settings.pop("router", {})
        async with Cluster({"data_dir": str(tmp_path / "data"), "router": own, **settings}) as it:
            yield Api(http, it.router_url)

    return open_router
