import pytest

from tests.router.gateway.conftest import exits, gateway, outside  # noqa: F401 (fixtures)


@pytest.fixture
def site(gateway):  # noqa: F811
    """Starts both services with one flow of these steps. Gives the task API, with `run_flow`."""

    async def start(*steps, targets=(), flow=None, **settings):
        flows = [{"id": "plan", "steps": list(steps), **(flow or {})}]
        calls = await gateway(*targets, flows=flows, **settings)
        api = calls.tasks
        api.calls, api.agents, api.cluster = calls, calls.agents, calls.cluster
        return api

    return start
