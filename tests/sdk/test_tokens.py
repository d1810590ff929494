"""Renewing a token while a client or an agent runs."""

import asyncio
import time

import jwt
import pytest

from agent_reach import AgentReachError, AsyncClient, Hop, Task
from agent_reach.testing import Cluster
from agent_reach_hosting import jwts
from tests.router.tasks.stage import identities, until

KEY = "a shared key of more than thirty-two characters"


async def test_waits_streams_and_sockets_outlast_the_token_that_opened_them(monkeypatch):
    monkeypatch.setattr(jwts, "_LEEWAY_SEC", 0)
    first_ends = int(time.time()) + 3
    expiry, steps = [first_ends], []

    def token():
        return jwt.encode({"iss": "id", "aud": "reach", "sub": "a", "exp": expiry[0]}, KEY)

    async def slow(hop: Hop) -> str:
        await hop.astep("before", steps.append, 1)
        await asyncio.sleep(first_ends + 0.1 - time.time())
        await hop.astep("after", steps.append, 2)
        return "done"

    settings = {"jwt": {"issuer": "id", "audience": "reach", "key": KEY}, "agents": [{"id": "a"}]}
    async with Cluster(settings) as cluster, cluster.async_client(token) as client:
        first_ends = expiry[0] = int(time.time()) + 2
        await asyncio.to_thread(lambda: cluster.agent("a", token=token).skill(slow))

        async def last_event():
            return [each.type async for each in client.stream("t")][-1]

        submitted = asyncio.create_task(client.submit_task(Task(task_id="t", skill_id="slow")))
        await until(lambda: steps)
        following = asyncio.gather(submitted, client.wait("t"), last_event())
        await asyncio.sleep(0.1)
        expiry[0] += 600
        first, second, event = await following

    assert (first.output, second.output, event, steps) == ("done", "done", "finished", [1, 2])


async def test_a_token_file_is_read_again_for_each_request(tmp_path, monkeypatch):
    file = tmp_path / "token"
    monkeypatch.setenv("AGENT_REACH_TOKEN_FILE", str(file))
    with pytest.raises(AgentReachError, match="AGENT_REACH_TOKEN_FILE"):
        AsyncClient()

    file.write_text("old\n")
    async with Cluster({"agents": identities(old={}, new={})}) as cluster:
        client, senders = cluster.async_client(), []
        for content in ("old\n", "new\n", ""):
            file.write_text(content)
            senders.append((await client.submit_task(Task(tags=["nobody"]), wait=0)).identity_id)
        await client.close()

    assert senders == ["old", "new", "new"]


async def test_a_token_that_is_renewed_late_is_waited_for():
    given = iter(["good", *["lapsed"] * 5, "good"])
    async with Cluster({"agents": identities(good={})}) as cluster:
        async with cluster.async_client(lambda: next(given)) as client:
            assert await client.list_tasks() == await client.list_tasks() == []
        async with cluster.async_client(lambda: "never good") as client:
            with pytest.raises(AgentReachError, match="token"):
                await client.list_tasks()
