"""The processes of a run. server.yaml has the targets, the flow and the journal, and no tuning."""

import asyncio
import contextlib
import json
import shutil
import signal
from urllib.parse import urlsplit

import aiohttp

from benchmarks.ports import free_port
from benchmarks.processes import Deployment, wait_until
from benchmarks.proof.stories import FLOW
from benchmarks.servers import Postgres, Standby
from benchmarks.wire import Wire

# The transport, the first version, and whether its link can be cut.
AGENTS = [
    ("link", "1", False),
    ("link", "2", True),
    ("connect", "1", True),
    ("connect", "2", False),
    ("http", "1", False),
]
ACTIONS = {
    "create": {},
    "undo": {},
    "pay": {"approval_required": True},
    "update": {"idempotent": True},
}


def settings(outside_url, journal):
    actions = {name: {"path": f"/act?action={name}", **more} for name, more in ACTIONS.items()}
    prices = {"small": {"input": 1, "output": 5}}
    targets = [
        {"id": "target", "base_url": f"{outside_url}/v1", "actions": actions},
        {"id": "provider", "base_url": f"{outside_url}/v1", "api": "openai", "prices": prices},
    ]
    return {"router": {"journal": journal}, "targets": targets, "flows": [FLOW]}


class Database:
    """A primary with a synchronous standby, until it fails over."""

    def __init__(self, exits):
        self.primary = exits.enter_context(Postgres())
        journal = self.primary.new_journal()
        self._standby = exits.enter_context(Standby(self.primary))
        self.primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.primary.sql("SELECT pg_reload_conf()")
        self._wait_for_standby()
        hosts = f":{self.primary.port},127.0.0.1:{self._standby.port}/"
        self.url = journal.replace(f":{self.primary.port}/", hosts)
        self.url += "&target_session_attrs=read-write"

    def start(self):
        self.primary.start()
        if self.primary is not self._standby:
            self._wait_for_standby()

    def fail_over(self):
        self.primary.stop(signal.SIGQUIT)
        self._standby.sql("SELECT pg_promote()")
        self.primary = self._standby

    def _wait_for_standby(self):
        query = "SELECT state, sync_state FROM pg_stat_replication"
        wait_until(lambda: self.primary.sql(query) == "streaming|sync", timeout=120, every=0.2)


class Agent:
    """A process, and the supervisor that starts it again if it finds no service and exits."""

    def __init__(self, deployment, folder, number, options, env):
        self._options, self._ready = options, deployment.dir / f"agent-{number}.ready"
        env = env | {"READY_FILE": str(self._ready)}
        command = "-m", "benchmarks.proof.agent", folder, json.dumps(options)
        self._process = process = deployment.python(*command, env=env)
        self.kill, self.freeze, self.thaw = process.kill, process.freeze, process.thaw
        self.terminate = process.terminate

    def change_version(self):
        self._options["version"] = "2" if self._options["version"] == "1" else "1"
        self._process.args[-1] = json.dumps(self._options)

    async def keep_starting(self):
        async with asyncio.timeout(180):
            while not self._ready.exists():
                if self._process.popen.poll() is not None:
                    self._process.start()
                await asyncio.sleep(0.1)
        self._ready.unlink()


class Site:
    def __init__(self, folder, seed, on_postgres):
        self._folder, self._seed, self._on_postgres = folder, seed, on_postgres
        self.agents, self.links = [], []  # a link is the wires of one agent

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as exits:
            self.database = Database(exits) if self._on_postgres else None
            self._outside_url = url = f"http://127.0.0.1:{(port := free_port())}"
            given = settings(url, self.database.url if self.database else "sqlite")
            self.deployment = exits.enter_context(Deployment(given, routers=2))
            outside = "-m", "benchmarks.proof.outside", port, self._folder, self._seed
            self.deployment.python(*outside, url=url)
            self.http = await exits.enter_async_context(aiohttp.ClientSession())
            for each in AGENTS:
                await self._hire(exits, *each)
            for agent in self.agents:
                await agent.keep_starting()
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *exc_info):
        await self._exits.aclose()

    def copy_to(self, folder):
        """The services end first, so that their files stand still."""
        for process in (*self.deployment.routers, *self.deployment.registries):
            process.kill()
        shutil.copytree(self.deployment.dir, folder)

    async def ask_outside(self, route, **body):
        url = f"{self._outside_url}/v1/{route}"
        async with self.http.post(url, json=body, raise_for_status=True) as reply:
            return await reply.json()

    async def _hire(self, exits, transport, version, can_be_cut):
        options, env = {"transport": transport, "version": version}, {}
        if can_be_cut and transport == "connect":
            wires = [Wire(urlsplit(url).port) for url in self.deployment.router_urls]
            env["AGENT_REACH_ROUTER"] = ",".join(wire.url for wire in wires)
        elif can_be_cut:
            wires = [Wire(port := free_port())]
            options |= {"host": "127.0.0.1", "port": port, "endpoint": wires[0].url}
        if can_be_cut:
            self.links.append([await exits.enter_async_context(wire) for wire in wires])
        self.agents.append(Agent(self.deployment, self._folder, len(self.agents), options, env))
