"""The first release, installed apart, with the present one on the other side of the wire.

`0.1.0.tar.xz` is `git archive 12f0d6a sdk registry router | xz -9`. Never replace it.
"""

import asyncio
import contextlib
import os
import sys
import tarfile
import time
from pathlib import Path
from unittest import mock

import pytest
import yaml

from agent_reach import AgentReachError, AsyncClient, Task
from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from benchmarks.processes import Process
from tests.docs.running import output_of
from tests.router.external.servers import Planner, Site, a2a_app, card_of
from tests.router.gateway.stage import Outside
from tests.router.tasks.stage import Api, PlainAgents, delegate, done, silence, until

HERE = Path(__file__).parent
STORY = [sys.executable, HERE / "story.py"]


@pytest.fixture
def released(tmp_path):
    """The variable that puts its packages before the present ones."""
    with tarfile.open(HERE / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folders = (str(tmp_path / each) for each in ("sdk", "registry", "router"))
    return {"PYTHONPATH": os.pathsep.join(folders)}


@pytest.fixture
async def targets():
    system = Outside([])
    async with system.server:
        yield {"targets": [system.target()]}


@contextlib.asynccontextmanager
async def its_services(released, folder, settings):
    """Gives the process, which is killed afterwards, and the variables that lead to it."""
    listens = {name: f"127.0.0.1:{free_port()}" for name in ("registry", "router")}
    env = {f"AGENT_REACH_{name.upper()}": f"http://{at}" for name, at in listens.items()}
    own = {name: settings.get(name, {}) | {"listen": at} for name, at in listens.items()}
    (config := folder / "server.yaml").write_text(yaml.safe_dump(settings | own))
    command = [sys.executable, "-m", "agent_reach.server", "--config", config]
    services = Process(command, folder / "log", os.environ | released, env["AGENT_REACH_ROUTER"])
    try:
        await asyncio.to_thread(services.start)
        yield services, env
    finally:
        services.kill()


async def test_its_agents_and_callers_work_with_the_present_services(released, targets, tmp_path):
    async with Cluster(targets) as cluster:
        sdk = await asyncio.to_thread(output_of, STORY, cluster.env | released)

    assert sdk.startswith(str(tmp_path))


async def test_the_present_sdk_works_with_its_services_and_says_what_they_lack(
    released, targets, tmp_path
):
    async with its_services(released, tmp_path, targets) as (services, env):
        await asyncio.to_thread(output_of, STORY, env)

        async with AsyncClient(services.url) as client:
            over = await client.submit_task(Task(tags=["nobody"]))
            held = await client.reach("tickets", "pay")
            for name, request in {
                "/resolve": lambda: client.resolve_call(held.call_id, applied=True),
                "`again`": lambda: client.retry(over.task_id, again=True),
                "`reason`": lambda: client.deny_call(held.call_id, held.hold.hold_id, reason="no"),
                "`applied`": lambda: client.resolve(over.task_id, "hold", applied=True),
            }.items():
                with pytest.raises(AgentReachError, match=f"{name}.*router may be older"):
                    await request()
            assert (await client.get_call(held.call_id)).hold == held.hold


async def test_its_tasks_keep_their_time_and_their_remote_work_through_an_upgrade(
    released, tmp_path, http
):
    planner, site = Planner(), Site()
    await site.start(a2a_app(planner, card_of(site.url)))
    settings = {
        "data_dir": str(tmp_path / "data"),
        "external_agents": [{"agent_id": "planner", "a2a": site.url}],
        "router": {"task_timeout_sec": 3000, "lease_sec": 1},
    }

    async def is_adopted(registry_url):
        async with http.get(f"{registry_url}/v1/agents") as reply:
            return '"plan"' in await reply.text()

    timeouts = {"short": 400, "long": 2000, "default": None}
    async with its_services(released, tmp_path, settings) as (services, env):
        api, agents = Api(http, services.url), PlainAgents(http, env["AGENT_REACH_REGISTRY"])
        work = await agents.add("work", silence, runtime={"max_concurrency": 3})
        for state in ("running", "queued", "awaiting_approval"):
            context = {"approval_required": state == "awaiting_approval"}
            for name, sec in timeouts.items():
                await api.start("work", task_id=f"{state}-{name}", timeout_sec=sec, context=context)
                await api.reaches(f"{state}-{name}", state)
        await agents.add("part", silence)
        _, child = await delegate(api, await work.request(2), "part", wait=0)
        await until(lambda: is_adopted(env["AGENT_REACH_REGISTRY"]))
        remote = await api.start(skill_id="plan", payload="wait")
        await until(lambda: api.events(remote, "log"))
    await agents.close()

    async def time_left(task_id):
        if (task := await api.get(task_id))["hold"]:
            await api.decide(task, "approve")
        task = await api.final(task_id)
        return round(task["output"], -2) if task["output"] else task["state"]

    async def answer(hop):
        if hop["task_id"] == "running-long":  # or its end would cancel its sub-task
            await api.final(child["task_id"])
        return done(hop["timeout_sec"])

    with mock.patch("time.time", lambda now=time.time: now() + 500):
        async with Cluster(settings) as cluster:
            api, agents = Api(http, cluster.router_url), PlainAgents(http, cluster.registry_url)
            await agents.add("work", answer)
            await agents.add("part", answer, timeout_sec=5000)  # which its parent's must cut short
            planner.go_on.set()

            for state, left in {
                "running": ["timed_out", 1500, 2500],
                "queued": ["timed_out", 1500, 2500],
                "awaiting_approval": [400, 2000, 3000],
            }.items():
                assert [await time_left(f"{state}-{name}") for name in timeouts] == left, state
            assert await time_left(child["task_id"]) == 1500
            planned = await api.final(remote)
            assert (planned["output"]["text"], len(planner.messages)) == ("heard wait", 1)
            await agents.close()
    await site.stop()
