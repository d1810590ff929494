"""Headers that are larger, or more, than aiohttp takes by itself."""

import time

import jwt
import pytest

from agent_reach import Task
from agent_reach.testing import Cluster
from tests.hosting.wire import send

KEY = "k" * 32
SETTINGS = {"agents": [{"id": "ann"}], "jwt": {"issuer": "i", "audience": "a", "key": KEY}}


def jwt_of(size):
    claims = {"iss": "i", "aud": "a", "sub": "ann", "exp": time.time() + 3600}
    return jwt.encode(claims | {"groups": "g" * (size * 3 // 4)}, KEY)


@pytest.fixture(scope="module")
def guarded():
    with Cluster(SETTINGS) as cluster:
        yield cluster


@pytest.mark.parametrize("size", [11_000, 32_000])
def test_an_agent_and_a_caller_work_with_a_large_jwt(guarded, size):
    token = jwt_of(size)
    with guarded.agent("ann", token=token) as agent:
        agent.skill("greet")(lambda: "hello")
        assert guarded.client(token).submit_task(Task(skill_id="greet")).output == "hello"


def test_a_header_past_the_bound_is_refused(guarded):
    for url in (guarded.registry_url, guarded.router_url):
        assert send(url, "GET", "/healthz", token=jwt_of(33_000)).status == 400


def test_an_agents_endpoint_takes_a_large_header_from_a_proxy(guarded):
    with guarded.agent("ann", token=jwt_of(0)) as agent:
        statuses = [
            send(agent.endpoint, "POST", "/", {}, headers={"X-Assertion": "a" * size}).status
            for size in (11_000, 33_000)
        ]
    assert statuses == [401, 400]
