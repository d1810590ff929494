"""Every later version must open the data directories in `formats`, and carry their work on.

When a format changes, add one: `python -m tests.released.test_formats NAME`. Replace none.
"""

import asyncio
import json
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from unittest import mock

import aiohttp
import pytest

from agent_reach.testing import Cluster
from tests.router.flows.stage import requests, states, step, ticket
from tests.router.gateway.stage import Calls, Outside, hang_up
from tests.router.tasks.stage import PlainAgents, done, failed, handoff, silence

FORMATS = Path(__file__).with_name("formats")
# The fixtures are made in the year 2100, so that their holds and deadlines stay open.
AHEAD_SEC = 4_102_444_800 - time.time()
LISTS = (
    "/v1/calls",
    "/v1/schedules",
    "/v1/tasks/chain/events",
    "/v1/tasks/chain",
    "/v1/tasks/broken",
)


def cluster_in(data_dir, system):
    steps = [ticket("open"), step("last", "open", approval_required=True)]
    nightly = {"id": "nightly", "cron": "0 2 * * *", "task": {"tags": ["last"]}, "enabled": False}
    return Cluster(
        {
            "data_dir": str(data_dir),
            "targets": [system.target()],
            "flows": [{"id": "plan", "steps": steps}],
            "schedules": [nightly],
        }
    )


def holds_all_of(present, recorded):
    """A later version may add fields."""
    if isinstance(recorded, dict):
        return all(key in present and holds_all_of(present[key], recorded[key]) for key in recorded)
    if isinstance(recorded, list):
        return len(present) == len(recorded) and all(map(holds_all_of, present, recorded))
    return present == recorded


@pytest.mark.parametrize("name", sorted(each.name for each in FORMATS.glob("*.zip")))
async def test_a_released_data_dir_opens_whole_and_its_work_goes_on(name, tmp_path, http):
    with zipfile.ZipFile(FORMATS / name) as archive:
        archive.extractall(tmp_path)
    system = Outside([])
    async with system.server, cluster_in(tmp_path, system) as cluster:
        calls, agents = Calls(http, cluster.router_url), PlainAgents(http, cluster.registry_url)
        api = calls.tasks
        for path, recorded in json.loads((tmp_path / "served.json").read_text()).items():
            assert holds_all_of(await calls.send("GET", path), recorded), path
        [kept] = (await Calls(http, cluster.registry_url).send("GET", "/v1/agents"))["items"]
        assert (kept["agent_id"], kept["state"]) == ("parked", "drained")
        await agents.add("last", done("carried on"))
        await agents.add("slow", done("at last"))

        await api.decide(await api.get("held"), "approve")
        await api.decide(await api.get("run"), "deny")

        assert (await api.final("held"))["output"] == "carried on"
        assert states(await api.final("run")) == {"open": "compensated", "last": "pending"}
        assert (await api.final("cut-off"))["output"] == "at last"
        assert (await calls.reach(request_id="once"))["deduplicated"]
        assert requests(system) == ["DELETE /tickets/7"]
        await agents.close()


async def make(data_dir):
    system = Outside([hang_up, {"number": 7}])
    async with aiohttp.ClientSession() as http, system.server:
        async with cluster_in(data_dir, system) as cluster:
            calls, agents = Calls(http, cluster.router_url), PlainAgents(http, cluster.registry_url)
            api, registry = calls.tasks, Calls(http, cluster.registry_url)
            facts = {"collected": {"key_facts": ["摘要"]}}
            answers = {"first": handoff("last", 2**70, facts), "broken": failed(), "slow": silence}
            leaving = [await agents.add(*each) for each in (*answers.items(), ("last",))]
            await calls.reach(request_id="lost")
            await calls.reach(request_id="once")
            await api.run("first", task_id="chain")
            await api.run("broken", task_id="broken")
            await api.run("last", task_id="held", context={"approval_required": True})
            await api.run(flow="plan", task_id="run")
            await api.start("slow", task_id="cut-off")
            await calls.send("POST", "/v1/schedules/nightly/run")
            await agents.add("parked")
            await http.post(f"{registry.url}/v1/agents/parked/drain")
            for agent in leaving:
                await agents.remove(agent)
            await api.run("slow")  # so that the router's snapshot holds none of them either
            served = {path: await calls.send("GET", path) for path in LISTS}
        await agents.close()
    (data_dir / "served.json").write_text(json.dumps(served))


if __name__ == "__main__":
    real_time = time.time
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch("time.time", lambda: real_time() + AHEAD_SEC):
            asyncio.run(make(Path(folder)))
        with zipfile.ZipFile(FORMATS / f"{sys.argv[1]}.zip", "x", zipfile.ZIP_DEFLATED) as made:
            for file in sorted(Path(folder).iterdir()):
                made.write(file, file.name)
