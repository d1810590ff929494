import pytest

from agent_reach import Task


@pytest.fixture
def agent(cluster):
    return cluster.agent("agent")


@pytest.fixture(params=["link", "http", "connect"])
def transport(request):
    return request.param


@pytest.fixture
def run(client):
    """Runs a skill. The timeout turns a hop that is never answered into a failed test."""

    def run_skill(skill_id, /, **payload):
        return client.submit_task(Task(skill_id=skill_id, payload=payload, timeout_sec=30))

    return run_skill
