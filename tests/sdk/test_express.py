"""A busy client's tasks share a WebSocket, as do an agent's steps, and nothing else changes."""

import asyncio
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from agent_reach import (
    AccessDenied,
    AgentRuntime,
    AsyncClient,
    Hop,
    InvalidRequest,
    Task,
    Unavailable,
)
from agent_reach_router.api import express
from agent_reach_router.journal.journal import Journal
from benchmarks.processes import Deployment
from benchmarks.wire import Wire
from tests.router.tasks.stage import Gate, PlainAgents, identities, until

MANY = 40


def many(client, **task):
    tasks = (Task(**{"tags": ["work"], "payload": 2**70 + n} | task) for n in range(MANY))
    return asyncio.gather(*map(client.submit_task, tasks), return_exceptions=True)


def outputs(records):
    return [each.output - 2**70 for each in records]


class CountingWire(Wire):
    submissions = steps = 0

    async def _read(self, reader):
        data = await super()._read(reader)
        self.submissions += data.count(b"POST /v1/tasks")
        self.steps += len(re.findall(rb"POST /v1/tasks/\S+/steps", data))
        return data


@pytest.fixture
async def agents(cluster, http):
    agents = PlainAgents(http, cluster.registry_url)
    yield agents
    await agents.close()


async def test_all_but_the_first_few_go_without_a_request(cluster, agents):
    await agents.add("work")

    async with CountingWire(URL(cluster.router_url).port) as wire, AsyncClient(wire.url) as client:
        assert outputs(await many(client)) == list(range(MANY))
        assert wire.submissions == 3
        held = await many(client, context={"approval_required": True})
        assert {each.state for each in held} == {"awaiting_approval"}
        refusals = await many(client, context={"goal": 1})
        assert {(type(e), e.errors[0].pointer) for e in refusals} == {
            (InvalidRequest, "/context/goal")
        }


async def test_steps_go_without_a_request_unless_they_are_large(cluster):
    async def work(size: int, hop: Hop):
        return [len(await hop.astep(name, lambda: "x" * size)) for name in "abc"]

    async with CountingWire(URL(cluster.router_url).port) as wire:
        runtime = AgentRuntime(registry=cluster.registry_url, router=wire.url)
        runtime.skill(work)
        async with runtime, AsyncClient(cluster.router_url) as client:
            for size, requests in (10, 0), (100_000, 3):
                record = await client.submit_task(Task(skill_id="work", payload={"size": size}))
                assert (record.output, wire.steps) == ([size] * 3, requests)


async def test_behind_a_proxy_that_passes_no_websocket_they_go_by_http(cluster, agents, http):
    async def forward(request):
        url, body = cluster.router_url + request.path_qs, await request.read()
        async with http.request(request.method, url, data=body) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    await agents.add("work")
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)

    async with TestServer(app) as proxy, AsyncClient(str(proxy.make_url(""))) as client:
        assert outputs(await many(client)) == list(range(MANY))


async def test_they_outlive_the_router_and_not_their_token(http):
    settings = {
        "agents": identities(old={}, work={}, boss={"roles": ["operator"]}),
        "service_token": "between-us",
        "router": {"lease_sec": 0.3},
    }
    with Deployment(settings) as site:
        agents, gate = PlainAgents(http, site.registry_url), Gate()
        agent = await agents.add("work", gate, runtime={"max_concurrency": MANY})
        async with AsyncClient(site.router_url, token="old") as client:
            under_way = many(client)
            await agent.request(MANY)
            site.router.kill()
            await asyncio.to_thread(site.router.start)
            gate.set()
            assert outputs(await under_way) == list(range(MANY))

        async with AsyncClient(site.router_url, token="old") as client:
            await many(client)
            path = site.router.config_path
            path.write_text(path.read_text().replace("token: old", "token: new"))
            await until(lambda: '"reloaded"' in site.router.log)
            assert {type(each) for each in await many(client)} == {AccessDenied}
        await agents.close()


async def test_a_router_that_has_lost_its_journal_keeps_nobody_waiting(
    agents, cluster, monkeypatch
):
    """Another router has the tasks by then, and this one would never hear of their end."""
    monkeypatch.setattr(express, "_LOOK_AGAIN_SEC", 0.05)
    monkeypatch.setattr("agent_reach.caller.client._POLL_SEC", 0.05)
    gate = Gate()
    agent = await agents.add("work", gate, runtime={"max_concurrency": MANY})

    async def away(*_):
        raise Unavailable("journal_unavailable", "it is away")

    async with AsyncClient(cluster.router_url, retry_sec=0) as client:
        under_way = many(client)
        await agent.request(MANY)
        with monkeypatch.context() as outage:
            outage.setattr(Journal, "read", away)
            errors = await asyncio.wait_for(under_way, 15)
    gate.set()

    assert {each.code for each in errors} == {"journal_unavailable"}
