import asyncio
import re
import sys

import pytest
import yaml

from agent_reach import AsyncClient, Task
from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from benchmarks.processes import Process
from tests.router.erasure.dying_router import FATAL
from tests.router.erasure.stage import LARGE, PHRASE, Site

pytestmark = pytest.mark.journals("sqlite", "postgres")


async def test_an_erasure_that_is_asked_for_once_is_finished_though_killed_at_every_step(
    request, outside, journal_url, tmp_path, exits
):
    system, port = await outside(), free_port()
    cluster, url = await exits.enter_async_context(Cluster()), f"http://127.0.0.1:{port}"
    router = {"listen": f"127.0.0.1:{port}", "registry_urls": [cluster.registry_url]}
    router |= {"journal": journal_url, "lease_sec": 0.2}
    steps = [{"id": "open", "call": {"target": "tickets", "action": "create"}}]
    settings = {"data_dir": "data", "router": router, "targets": [system.target()]}
    (path := tmp_path / "server.yaml").write_text(
        yaml.safe_dump(settings | {"flows": [{"id": "plan", "steps": steps}]})
    )
    args = [sys.executable, "-m", "tests.router.erasure.dying_router", path]
    process = await asyncio.to_thread(Process(args, tmp_path / "log", None, url).start)
    exits.callback(process.terminate)
    client = await exits.enter_async_context(AsyncClient(url))
    payload = {"text": LARGE, "letter": await client.upload(LARGE.encode())}
    await client.submit_task(Task(flow="plan", payload=payload, on_behalf_of=PHRASE))
    postgres = None if journal_url == "sqlite" else request.getfixturevalue("postgres")
    site = Site(cluster, tmp_path / "data", journal_url, postgres)
    assert site.traces()

    erasure = await client.erase(on_behalf_of=PHRASE, wait=60)

    assert (erasure.state, site.traces(), len(system.seen)) == ("erased", [], 1)
    assert set(re.findall(r"dying after (\w+)", process.log)) == FATAL
