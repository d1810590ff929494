import contextlib
import tempfile

import pytest
import yaml

from agent_reach import AsyncClient, Task
from agent_reach.protocol.errors import NotFound
from agent_reach_cli import launcher
from agent_reach_hosting import http_server, settings_file
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Address
from benchmarks.ports import free_port
from tests.conftest import QUICK_RETRIES
from tests.router.external.servers import Planner, Site, a2a_app, card_of, until

SERVICE_TOKEN = "between-the-services"


class Service:
    """One service on the test's own loop, with a server.yaml that the test can rewrite."""

    def __init__(self, name, path, settings):
        self.name, self._path, self._settings = name, path, settings
        self._stack = contextlib.AsyncExitStack()
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def _write(self):
        self._path.write_text(yaml.safe_dump(self._settings))

    async def start(self, other_url):
        self._write()
        self._config = Config(settings_file.load(self._path), self._path)
        listener = http_server.bind(self.name, Address("127.0.0.1", self._port))
        self._stack.enter_context(listener)
        urls = {"registry": other_url, "router": other_url}
        await self._stack.enter_async_context(
            launcher._serving(self.name, self._config, listener, urls)
        )
        return self

    async def reload(self, *external_agents):
        self._settings = self._settings | {"external_agents": list(external_agents)}
        self._write()
        await self._config.reload("a test")

    async def stop(self):
        await self._stack.aclose()


class Fleet:
    def __init__(self, folder, http):
        self._folder, self._http = folder, http
        self._services = []
        self.registry = self.token = None

    async def add_registry(self, **settings):
        own = tempfile.mkdtemp(dir=self._folder)
        return await self._add("registry", {**settings, "data_dir": own}, "http://127.0.0.1:1")

    async def add_router(self, *external_agents, **settings):
        """The first starts the registry too. All share a journal."""
        self.registry = self.registry or await self.add_registry(**settings)
        own = {"stop_timeout_sec": 0, "route_timeout_grace": 0.1, **QUICK_RETRIES}
        own |= settings.get("router", {})
        settings |= {"data_dir": ".", "router": own, "external_agents": list(external_agents)}
        router = await self._add("router", settings, self.registry.url)
        self.client = AsyncClient(router.url, token=self.token)
        return router

    async def _add(self, name, settings, other_url):
        path = self._folder / f"server-{len(self._services)}.yaml"
        self._services.append(Service(name, path, {"service_token": SERVICE_TOKEN, **settings}))
        return await self._services[-1].start(other_url)

    async def ask(self, method, path, body=None, token=None):
        headers = {"Authorization": f"Bearer {token or self.token}"}
        url = self.registry.url + path
        async with self._http.request(method, url, json=body, headers=headers) as reply:
            return reply.status, await reply.json(content_type=None)

    async def listed(self):
        return (await self.ask("GET", "/v1/agents"))[1]["items"]

    async def agent(self, agent_id, condition=lambda agent: agent["state"] == "alive"):
        """Its listing, once the condition holds."""

        async def found():
            own = [each for each in await self.listed() if each["agent_id"] == agent_id]
            return next((each for each in own if each["report"] and condition(each)), None)

        return await until(found)

    async def run(self, skill_id, payload=None, **fields):
        payload = {} if payload is None else payload
        return await self.client.submit_task(Task(skill_id=skill_id, payload=payload, **fields))

    async def first_attempt(self, task_id):
        """Of a task that may not have been submitted yet, once that attempt has ended."""

        async def ended():
            with contextlib.suppress(NotFound):
                attempts = (await self.client.get_task(task_id)).attempts
                return attempts and attempts[0].status != "running" and attempts[0]

        return await until(ended)

    async def notes(self, task_id, kind):
        return [each.data for each in await self.client.events(task_id) if each.type == kind]

    async def aclose(self):
        for service in reversed(self._services):
            await service.stop()


@pytest.fixture
async def new_site():
    sites = []
    yield lambda: sites.append(Site()) or sites[-1]
    for site in sites:
        await site.stop()


@pytest.fixture
async def fleet(new_site, tmp_path, http):
    """It stops before the sites do."""
    async with contextlib.aclosing(Fleet(tmp_path, http)) as running:
        yield running


@pytest.fixture
def start_planner(new_site):
    async def start(**options):
        planner = Planner()
        planner.site = site = new_site()
        planner.card = card_of(site.url, **options)
        planner.entry = {"agent_id": "planner", "a2a": site.url}
        await site.start(a2a_app(planner, planner.card))
        return planner

    return start


@pytest.fixture
async def planner(start_planner):
    return await start_planner()
