"""Each router probes each external agent in its settings, and reports in place of a heartbeat.

Probing and reporting are two loops. So a silent agent still gets reported on time, and a registry
that has lost its data is told again without a wait for the next probe.
"""

import asyncio
import contextlib
import time

from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote, path
from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, InvalidRequest, NotFound
from agent_reach.protocol.manifest import JsonSchema, Manifest, Registration, default_heartbeat_sec
from agent_reach.protocol.names import new_id
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.protocol.snapshot import MAX_MESSAGE, Probe, ProbeReport
from agent_reach_hosting.settings.external import ExternalAgent
from agent_reach_router.external import manifests
from agent_reach_router.transports.connector import AgentUnavailable, Connector
from agent_reach_router.transports.connectors import Connectors

_PROBE_TIMEOUT_SEC = 10
# A router's start waits this long for the first probes, so that most agents are routable at once.
_START_WAIT_SEC = 5
_FIRST_RETRY_SEC = 0.5
_REPORT_TIMEOUT_SEC = 30
_POLL_EVERY_SEC = 0.1


class Probers:
    def __init__(self, config: Config, connectors: Connectors, registry: Remote) -> None:
        self._config = config
        self._connectors = connectors
        self._registry = registry
        self._probers: dict[str, _Prober] = {}
        self._jobs = Jobs()

    async def start(self) -> None:
        entries = self._config.current.external_agents
        for protocol in {entry.connection.protocol for entry in entries}:
            with contextlib.suppress(AgentUnavailable):  # its probes will say so
                await self._connectors.load(protocol)
        self._follow(entries)
        self._jobs.supervise(self._keep_following)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_WAIT_SEC):
                for prober in list(self._probers.values()):
                    await prober.has_reported.wait()

    async def close(self) -> None:
        """The agents stay listed, for the other routers and for this one's restart."""
        await self._jobs.stop()

    async def _keep_following(self) -> None:
        entries = None
        while True:
            await asyncio.sleep(_POLL_EVERY_SEC)
            if entries is not self._config.current.external_agents:
                entries = self._config.current.external_agents
                self._follow(entries)

    def _follow(self, entries: tuple[ExternalAgent, ...]) -> None:
        for agent_id in self._probers.keys() - {entry.agent_id for entry in entries}:
            self._probers.pop(agent_id).withdraw()
            self._connectors.drop(agent_id)
        for entry in entries:
            if prober := self._probers.get(entry.agent_id):
                prober.change(entry)
            else:
                prober = _Prober(entry, self._config, self._connectors, self._registry, self._jobs)
                self._probers[entry.agent_id] = prober


class _Prober:
    def __init__(
        self,
        entry: ExternalAgent,
        config: Config,
        connectors: Connectors,
        registry: Remote,
        jobs: Jobs,
    ) -> None:
        self.has_reported = asyncio.Event()  # or tried to
        self._id = new_id()
        self._entry = entry
        self._config = config
        self._connectors = connectors
        self._registry = registry
        self._jobs = jobs
        self._ttl_sec: float | None = None  # the registry's
        self._manifest = manifests.bare(entry)
        self._warnings: list[str] = []
        self._fault: str | None = None
        self._up_at = time.monotonic()
        self._sent: Manifest[JsonSchema] | None = None
        self._refused: tuple[Manifest[JsonSchema], str] | None = None
        self._is_withdrawn = False
        self._news = Wakeup()
        self._probing = jobs.supervise(self._keep_probing)
        jobs.supervise(self._keep_reporting)

    def change(self, entry: ExternalAgent) -> None:
        if entry != self._entry:
            self._entry, self._refused = entry, None
            self._probing.cancel()
            self._probing = self._jobs.supervise(self._keep_probing)

    def withdraw(self) -> None:
        """A report that is under way ends first, or it could land after the withdrawal."""
        self._is_withdrawn = True
        self._probing.cancel()
        self._news.set()

    async def _keep_probing(self) -> None:
        retry_sec = _FIRST_RETRY_SEC
        while True:
            was = self._fault
            await self._probe()
            if self._fault and self._fault != was:
                log.warning("external_down", agent_id=self._entry.agent_id, detail=self._fault)
            elif was and not self._fault:
                log.info("external_up", agent_id=self._entry.agent_id)
            self._news.set()
            interval_sec = self._entry.probe_interval_sec
            await asyncio.sleep(min(retry_sec, interval_sec) if self._fault else interval_sec)
            retry_sec = min(2 * retry_sec, interval_sec) if self._fault else _FIRST_RETRY_SEC

    async def _probe(self) -> None:
        try:
            async with self._connectors.use(self._entry.agent_id) as (entry, connector):
                fault = await _refresh(connector)
                manifest, warnings = manifests.build(entry, connector, self._config.current.limits)
        except (AgentUnavailable, ValueError) as error:
            fault, manifest, warnings = str(error), manifests.bare(self._entry), []
        if fault is None:
            self._up_at = time.monotonic()
        elif time.monotonic() - self._up_at > (self._ttl_sec or 0):
            manifest = manifests.bare(self._entry)  # as any agent's skills go, after one TTL
        self._manifest = manifest
        self._fault, self._warnings = (fault[:MAX_MESSAGE], []) if fault else (None, warnings)

    async def _keep_reporting(self) -> None:
        await self._news.wait()
        in_touch = True
        while not self._is_withdrawn:
            try:
                await self._report()
                in_touch = True
            except AgentReachError as error:
                if in_touch and error.code != "unreachable":  # the registry says that already
                    agent_id = self._entry.agent_id
                    log.warning("external_not_listed", agent_id=agent_id, detail=error.detail)
                in_touch = False
            self.has_reported.set()
            ttl_sec = self._ttl_sec if in_touch else None
            await self._news.wait(default_heartbeat_sec(ttl_sec) if ttl_sec else _FIRST_RETRY_SEC)
        with contextlib.suppress(AgentReachError):  # then its lease will lapse
            await self._send(None, None)

    async def _report(self) -> None:
        manifest, fault = self._manifest, self._fault
        if self._refused and self._refused[0] == manifest:
            manifest, fault = manifests.bare(self._entry), self._refused[1]
        hops = self._connectors.running_hops[self._entry.agent_id]
        report = ProbeReport(running_hops=hops, fault=fault, warnings=self._warnings)
        if manifest == self._sent:
            with contextlib.suppress(NotFound):
                return await self._send(report, None)
        self._sent = None
        try:
            await self._send(report, manifest)
        except InvalidRequest as error:
            if not manifest.skills:
                raise
            self._refused = manifest, f"the registry refuses its skills: {error}"[:MAX_MESSAGE]
            log.warning("external_down", agent_id=manifest.agent_id, detail=self._refused[1])
            return await self._report()
        self._sent = manifest
        return None

    async def _send(self, found: ProbeReport | None, manifest: Manifest[JsonSchema] | None) -> None:
        probe = Probe(self._id, self._entry.agent_id, found, manifest)
        reply = await self._registry.call(
            "POST", path("probes"), probe, timeout_sec=_REPORT_TIMEOUT_SEC
        )
        self._ttl_sec = codec.from_json(reply, Registration).ttl_sec


async def _refresh(connector: Connector) -> str | None:
    """Returns the fault, if there is one."""
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_SEC):
            await connector.refresh()
    except TimeoutError:
        return f"no answer within {_PROBE_TIMEOUT_SEC} seconds"
    except Exception as error:  # whatever it sent, this agent alone must suffer for it
        return connector.redact.text(str(error) or repr(error))
    return None
