import pytest

from tests.router.tasks.conftest import api, router, routers_journal  # noqa: F401 (fixtures)
from tests.router.versions.rollout import Rollout


@pytest.fixture
def rollout(cluster):
    return Rollout(cluster)
