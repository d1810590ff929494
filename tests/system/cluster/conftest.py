import contextlib
from itertools import count

import pytest
import yaml

from agent_reach_cli import launcher
from agent_reach_hosting import settings_file
from agent_reach_router.journal.journal import Journal, open_database
from benchmarks.ports import free_port
from benchmarks.wire import Wire
from tests.router.tasks.stage import Api, PlainAgents


class Service:
    """A registry or a router on the test's own loop, which keeps its port and its files."""

    def __init__(self, name, data_dir, settings):
        self.name, self.data_dir, self.settings = name, data_dir, settings
        self.port = free_port()
        scheme = "https" if "cert_file" in settings.get("tls", {}) else "http"
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self._exits = contextlib.AsyncExitStack()

    async def start(self, **own):
        """`own` is added to its section of the settings."""
        section = self.settings.setdefault(self.name, {})
        section |= own | {"listen": f"127.0.0.1:{self.port}"}
        text = yaml.safe_dump(self.settings | {"data_dir": str(self.data_dir)})
        settings = settings_file.parse(text.encode(), "settings", {})
        await self._exits.enter_async_context(launcher.running(settings, self.name))
        return self

    async def stop(self):
        await self._exits.aclose()


class Site:
    """Makes the parts of a cluster, and ends them with the test."""

    def __init__(self, folder, http, exits):
        self._folders = (folder / str(number) for number in count())
        self.http, self.enter, self._exits = http, exits.enter_async_context, exits

    def service(self, name, **settings):
        """Not started yet."""
        service = Service(name, next(self._folders), settings)
        self._exits.push_async_callback(service.stop)
        return service

    async def registry(self, **settings):
        return await self.service("registry", **settings).start()

    async def router(self, *registries, **settings):
        own = {"registry_urls": [each.url for each in registries], "stop_timeout_sec": 0}
        router = self.service("router", **settings | {"router": own | settings.get("router", {})})
        router.api = Api(self.http, router.url)
        return await router.start()

    def agents(self, registry):
        agents = PlainAgents(self.http, registry.url)
        self._exits.push_async_callback(agents.close)
        return agents

    async def wire(self, to_port):
        return await self.enter(Wire(to_port))

    async def status(self, url):
        async with self.http.get(url) as reply:
            return reply.status

    async def catalog(self, registry):
        """What it tells routers: each instance by its id."""
        async with self.http.get(f"{registry.url}/v1/snapshot") as reply:
            return {each["instance_id"]: each for each in (await reply.json())["instances"]}

    async def post(self, url, body=None):
        async with self.http.post(url, json=body) as reply:
            assert reply.status < 300, await reply.text()


@pytest.fixture
async def site(tmp_path, http):
    async with contextlib.AsyncExitStack() as exits:
        yield Site(tmp_path, http, exits)


@pytest.fixture
def url(postgres):
    return postgres.new_journal()


@pytest.fixture
async def registry(site):
    return await site.registry()


@pytest.fixture
def agents(site, registry):
    return site.agents(registry)


@pytest.fixture
def router(site, registry, url):
    async def start(journal=url, **settings):
        return (await site.router(registry, router={"journal": journal, **settings})).api

    return start


@pytest.fixture
async def wire(site, postgres, url):
    wire = await site.wire(postgres.port)
    wire.journal = url.replace(f":{postgres.port}/", f":{wire.port}/")
    return wire


@pytest.fixture
def opened(site, tmp_path):
    @contextlib.asynccontextmanager
    async def open_journal(url):
        journal = Journal(open_database(url, tmp_path, lease_sec=1))
        try:
            await journal.open()
            yield journal
        finally:
            await journal.close()

    return lambda url: site.enter(open_journal(url))
