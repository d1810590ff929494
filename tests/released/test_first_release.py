"""The first release, installed apart, with the present one on the other side of the wire.

`0.1.0.tar.xz` is `git archive 12f0d6a sdk registry router | xz -9`. Never replace it.
"""

import asyncio
import os
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from agent_reach import AgentReachError, AsyncClient, Task
from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from benchmarks.processes import Process
from tests.docs.running import output_of
from tests.router.gateway.stage import Outside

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


async def test_its_agents_and_callers_work_with_the_present_services(released, targets, tmp_path):
    async with Cluster(targets) as cluster:
        sdk = await asyncio.to_thread(output_of, STORY, cluster.env | released)

    assert sdk.startswith(str(tmp_path))


async def test_the_present_sdk_works_with_its_services_and_says_what_they_lack(
    released, targets, tmp_path
):
    listens = {name: f"127.0.0.1:{free_port()}" for name in ("registry", "router")}
    env = {f"AGENT_REACH_{name.upper()}": f"http://{at}" for name, at in listens.items()}
    settings = targets | {name: {"listen": at} for name, at in listens.items()}
    (config := tmp_path / "server.yaml").write_text(yaml.safe_dump(settings))
    command = [sys.executable, "-m", "agent_reach.server", "--config", config]
    services = Process(command, tmp_path / "log", os.environ | released, env["AGENT_REACH_ROUTER"])
    try:
        await asyncio.to_thread(services.start)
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
    finally:
        services.kill()
