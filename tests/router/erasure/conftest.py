import pytest

from agent_reach import AgentRuntime
from agent_reach.testing import Cluster
from tests.conftest import QUICK_RETRIES
from tests.router.erasure.stage import PEOPLE, Site
from tests.router.gateway.conftest import exits, outside  # noqa: F401 (fixtures)
from tests.router.gateway.stage import Calls
from tests.router.models.conftest import provider  # noqa: F401
from tests.router.models.stage import PRICES
from tests.router.tasks.stage import PlainAgents


@pytest.fixture
def site(request, exits, http, provider, journal_url, tmp_path):  # noqa: F811
    """Starts both services, with identities and the model target `llm`. Several share a journal."""

    async def start(*targets, router=None, **settings):
        llm = {"id": "llm", "api": "openai", "base_url": f"{provider.url}/v1", "prices": PRICES}
        settings |= {"agents": PEOPLE, "targets": [llm, *targets], "data_dir": str(tmp_path)}
        settings["router"] = {"journal": journal_url, **QUICK_RETRIES, **(router or {})}
        cluster = await exits.enter_async_context(Cluster(settings))
        postgres = None if journal_url == "sqlite" else request.getfixturevalue("postgres")
        it = Site(cluster, tmp_path, journal_url, postgres)
        for name in ("alice", "bob", "admin"):
            setattr(it, name, await exits.enter_async_context(cluster.async_client(name)))
        urls = {"registry": cluster.registry_url, "router": cluster.router_url}

        async def serve(*handlers, **options):
            agent = AgentRuntime("worker", token="worker", **urls)
            for handler in handlers:
                agent.skill(**options)(handler)
            await exits.enter_async_context(agent)

        it.serve, it.http = serve, Calls(http, cluster.router_url)
        it.agents = PlainAgents(http, cluster.registry_url)
        exits.push_async_callback(it.agents.close)
        return it

    return start
