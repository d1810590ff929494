import contextlib

import pytest

from agent_reach.testing import Cluster
from tests.conftest import QUICK_RETRIES
from tests.router.gateway.conftest import exits, outside  # noqa: F401
from tests.router.tasks.stage import identities

ANYWHERE = {"allowed_targets": ["*"]}
PEOPLE = identities(
    alice={"roles": ["caller"], **ANYWHERE},
    bob={"roles": ["caller"], **ANYWHERE},
    worker=ANYWHERE,
    finance={"roles": ["approver"]},
    admin={"roles": ["operator"]},
)


@pytest.fixture
def site(tmp_path, journal_url):
    """Starts both services with identities, and the agent `worker`."""
    with contextlib.ExitStack() as stack:

        def start(router=None, data_dir="data", **settings):
            settings |= {"agents": PEOPLE, "data_dir": str(tmp_path / data_dir)}
            settings["router"] = {"journal": journal_url, **QUICK_RETRIES, **(router or {})}
            cluster = stack.enter_context(Cluster(settings))
            cluster.worker = cluster.agent("worker", token="worker")
            cluster.alice, cluster.bob = cluster.client("alice"), cluster.client("bob")
            cluster.stored = lambda: sorted(it.name for it in tmp_path.rglob("file-*"))
            return cluster

        yield start
