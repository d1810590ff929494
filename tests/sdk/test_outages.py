"""Callers and handlers whose router is away."""

import asyncio
import pickle

import pytest
import yaml

from agent_reach import AccessDenied, AgentReachError, AgentRuntime, AsyncClient, Hop, Task
from agent_reach.net import remote
from agent_reach.testing import Cluster
from agent_reach_cli import launcher
from agent_reach_hosting import settings_file
from agent_reach_hosting.config import Config
from benchmarks.wire import Wire
from tests.router.gateway.stage import Outside
from tests.router.tasks.stage import identities, until


@pytest.fixture
async def system():
    outside = Outside([])
    async with outside.server:
        yield outside


def port_of(url):
    return int(url.rpartition(":")[2])


@pytest.mark.parametrize("way", ["reach", "delegate"])
async def test_a_handlers_first_request_outlasts_a_router_that_is_away(
    system, monkeypatch, caplog, way
):
    async def work(hop: Hop):
        if way == "reach":
            return (await hop.areach("tickets", "create")).state
        return (await hop.adelegate(Task(tags=["nobody"]))).state

    monkeypatch.setattr(remote, "_FIRST_CONTACT_SEC", 0)
    async with Cluster({"targets": [system.target()]}) as cluster:
        wire, client = Wire(port_of(cluster.router_url)), cluster.async_client()
        agent = AgentRuntime(registry=cluster.registry_url, router=wire.url)
        agent.skill(at_most_once=True)(work)
        async with agent:
            submitted = asyncio.create_task(client.submit_task(Task(tags=["work"])))
            await until(
                lambda: f"no router has answered at {wire.url}" in caplog.text or submitted.done()
            )
            async with wire:
                assert (await submitted).output == ("delivered" if way == "reach" else "unrouted")


async def test_an_error_after_a_lost_reply_names_what_to_rejoin(system):
    async def error_of(request, last_words):
        wire.trap("reply lost", last_words)
        with pytest.raises(AgentReachError, match="to rejoin it") as caught:
            await request
        return pickle.loads(pickle.dumps(caught.value))

    async def has_come(count, listing):
        return len(await listing()) == count

    async with (
        Cluster({"targets": [system.target()]}) as cluster,
        Wire(port_of(cluster.router_url)) as wire,
        AsyncClient(wire.url, retry_sec=0) as cut_off,
        cluster.async_client() as client,
    ):
        task = Task(tags=["nobody"])
        for count, options in enumerate([{}, {"on_event": id}], 1):
            error = await error_of(cut_off.submit_task(task, **options), b"nobody")
            await until(lambda count=count: has_come(count, client.list_tasks))
            assert f"task_id={error.task_id!r}" in str(error)
            await client.submit_task(Task(task_id=error.task_id, tags=["nobody"]))
            assert len(await client.list_tasks()) == count

        retry = await error_of(cut_off.retry(error.task_id), b'"task_id"')
        await until(lambda: has_come(3, client.list_tasks))
        assert (await client.wait(retry.task_id)).retry_of == error.task_id

        error = await error_of(cut_off.reach("tickets", "create"), b'"create"')
        await system.has_seen(1)
        assert f"request_id={error.request_id!r}" in str(error)
        assert (await client.reach("tickets", "create", request_id=error.request_id)).deduplicated


async def test_a_token_revoked_in_mid_wait_leaves_the_id_in_the_error(tmp_path):
    def write(token):
        listen = {"listen": "127.0.0.1:0"}
        agents = [{"id": "ann", "token": token}, *identities(worker={})]
        router = listen | {"stop_timeout_sec": 0}
        path.write_text(yaml.safe_dump({"registry": listen, "router": router, "agents": agents}))

    async def slow():
        began.set()
        await release.wait()

    path, began, release = tmp_path / "server.yaml", asyncio.Event(), asyncio.Event()
    write("old")
    config = Config(settings_file.load(path), path, "between")
    async with launcher._running(config, None, None) as urls:
        agent = AgentRuntime("worker", token="worker", **urls)
        agent.skill(slow)
        async with agent:
            client = AsyncClient(urls["router"], token="old")
            submitted = asyncio.create_task(client.submit_task(Task(tags=["slow"])))
            await began.wait()
            write("new")
            await config.reload("the test")
            with pytest.raises(AccessDenied, match="to rejoin it") as caught:
                await submitted
            release.set()
            client = AsyncClient(urls["router"], token="new")
            assert (await client.wait(caught.value.task_id)).state == "succeeded"
