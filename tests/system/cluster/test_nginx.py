"""Both services behind a real nginx, under path prefixes, set up as the production guide says."""

import asyncio
import re

import pytest

from agent_reach import AgentRuntime, AsyncClient, Hop, Task
from benchmarks.processes import ROOT
from benchmarks.servers import Server, find_program
from tests.router.tasks.stage import identities

SETTINGS = {"service_token": "between", "agents": identities(ann={}, worker={})}


class Nginx(Server):
    def __init__(self, **services):
        super().__init__()
        guide = (ROOT / "docs/reference/production.md").read_text(encoding="utf-8")
        [location] = re.findall(r"```nginx\n(.*?)```", guide, re.S)
        self._locations = "".join(
            location.replace("/router/", f"/reach/{name}/").replace("8701", str(service.port))
            for name, service in services.items()
        )
        self.url = f"http://127.0.0.1:{self.port}/reach"

    def prepare(self):
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        (self.dir / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid pid; events {{}}
            http {{
                access_log off; {"".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                server {{ listen 127.0.0.1:{self.port}; {self._locations} }}
            }}""")

    def command(self):
        return [find_program("nginx"), "-p", self.dir, "-c", "nginx.conf", "-e", "stderr"]


@pytest.fixture
async def behind(site, program):
    """The router too reaches the registry through the proxy."""
    program("nginx")
    registry, router = await site.registry(**SETTINGS), site.service("router", **SETTINGS)
    with Nginx(registry=registry, router=router) as nginx:
        urls = {name: f"{nginx.url}/{name}" for name in ("registry", "router")}
        await router.start(registry_urls=[urls["registry"]], stop_timeout_sec=0)
        async with AsyncClient(urls["router"], token="ann") as client:
            runtime = AgentRuntime("worker", token="worker", transport="http", **urls)
            yield runtime, client, router


async def test_each_event_passes_before_the_next_is_made(behind):
    runtime, client, _ = behind
    heard = asyncio.Queue()

    @runtime.skill
    async def talk(hop: Hop) -> list[str]:
        replies = []
        for text in ("one", "二" * 50_000, "three"):
            hop.stream(text)
            replies.append(await heard.get())
        return replies

    async with runtime:
        async for event in client.stream(Task(task_id="a:b.c", tags=["talk"], timeout_sec=30)):
            if event.type == "text":
                heard.put_nowait(event.data)
        assert (await client.get_task("a:b.c")).output == ["one", "二" * 50_000, "three"]


async def test_an_agent_dials_in_through_it(behind):
    _, client, router = behind
    urls = {name: client._router.url.replace("router", name) for name in ("registry", "router")}
    runtime = AgentRuntime("worker", token="worker", transport="connect", **urls)
    runtime.skill("work")(lambda: "done")
    async with runtime:
        assert (await client.submit_task(Task(tags=["work"]))).output == "done"
        await router.stop()
        await router.start()
        assert (await client.submit_task(Task(tags=["work"]))).output == "done"


async def test_large_tasks_pass_and_the_proxys_502_is_ridden_out(behind):
    runtime, client, router = behind

    @runtime.skill
    async def measure(text: str) -> int:
        return len(text)

    async with runtime:
        await router.stop()
        task = Task(tags=["measure"], payload={"text": "x" * 3_000_000})
        submitted = asyncio.create_task(client.submit_task(task))
        await asyncio.sleep(0.1)
        await router.start()
        assert (await submitted).output == 3_000_000
        assert len(await client.list_tasks(tag="measure")) == 1
