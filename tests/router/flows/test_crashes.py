import asyncio
import sys

import yaml

from agent_reach import AsyncClient, Task
from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from benchmarks.processes import Process
from tests.router.flows.stage import requests, step, ticket


async def test_a_kill_after_every_commit_repeats_no_step_and_skips_no_compensation(
    outside, journal_url, tmp_path, exits
):
    system, port, effects = await outside(), free_port(), []
    cluster = await exits.enter_async_context(Cluster())
    agent = await asyncio.to_thread(cluster.agent)
    for name in ("book", "unbook"):
        agent.skill(name)(lambda name=name: effects.append(name))
    steps = [
        ticket("open", for_each="input", max_concurrency=1),
        step("book", "open", payload="`{}`", compensate={"skill_id": "unbook", "payload": "`{}`"}),
        step("nobody", "book"),
    ]
    router = {
        "listen": f"127.0.0.1:{port}",
        "registry_urls": [cluster.registry_url],
        "journal": journal_url,
        "lease_sec": 0.1,
    }
    flows, path = [{"id": "plan", "steps": steps}], tmp_path / "server.yaml"
    path.write_text(
        yaml.safe_dump({"router": router, "targets": [system.target()], "flows": flows})
    )
    args = [sys.executable, "-m", "tests.router.flows.dying_router", path]
    process = Process(args, tmp_path / "log", None).start()
    exits.callback(lambda: print(process.log))
    exits.callback(process.terminate)

    async with AsyncClient(f"http://127.0.0.1:{port}") as client:
        record = await client.submit_task(Task(flow="plan", payload=[1, 2]))

    assert [each.state for each in record.steps] == ["compensated", "compensated", "failed"]
    assert effects == ["book", "unbook"]
    assert requests(system) == [*["POST /tickets"] * 2, "DELETE /tickets/2", "DELETE /tickets/1"]
    assert process.log.count("a life ended: -9") >= 14
