import os
import shutil

import aiohttp
import pytest
from hypothesis import settings

from agent_reach.testing import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("AGENT_REACH_"):
            monkeypatch.delenv(name)


@pytest.fixture
def cluster(request):
    """Both services in this process. `@pytest.mark.settings({...})` gives them a server.yaml."""
    marker = request.node.get_closest_marker("settings")
    with Cluster(marker.args[0] if marker else None) as running:
        yield running


@pytest.fixture
def client(cluster):
    return cluster.client()


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture(scope="session")
def program():
    """Finds a program. A missing one skips the test, except in CI."""

    def find(name):
        if path := shutil.which(name):
            return path
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find
