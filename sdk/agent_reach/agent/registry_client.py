"""Registration and heartbeats. They run on the SDK's own thread, which no handler can block."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable

from msgspec.structs import replace

from agent_reach.agent.executions import Executions
from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote, path
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, NotFound
from agent_reach.protocol.manifest import (
    Heartbeat,
    JsonSchema,
    Manifest,
    Registration,
    default_heartbeat_sec,
)

logger = logging.getLogger("agent_reach")

_REPORT_EVERY_HEARTBEATS = 6
_REGISTER_RETRY_SEC = 5
# A registry checks a thousand new schemas in seconds, not minutes.
_REGISTER_TIMEOUT_SEC = 30
_LEAVE_TIMEOUT_SEC = 2


def jittered(interval_sec: float, source: random.Random) -> float:
    """So that a fleet that started together does not beat in step."""
    return interval_sec * source.uniform(0.7, 1.3)


class RegistryClient:
    def __init__(
        self, registry: Remote, manifest: Callable[[], Manifest[JsonSchema]], executions: Executions
    ) -> None:
        self._registry = registry
        self._manifest = manifest
        self._executions = executions
        self._registration: Registration | None = None
        self._outdated = False  # the registry may lack the latest manifest
        self._is_stopping = self._left = False
        self._registering = asyncio.Lock()
        self._jobs = Jobs()

    async def find_registry(self) -> str:
        """The URL of a registry that answers."""
        await self._registry.call("GET", "/healthz", retry_sec=_REGISTER_RETRY_SEC)
        return self._registry.url

    async def register(self, retry_sec: float = _REGISTER_RETRY_SEC) -> None:
        """Send the manifest as it now is. Returns once its skills are routable."""
        async with self._registering:
            if self._left:
                return
            self._outdated, manifest = True, self._manifest()
            reply = await self._registry.call(
                "POST",
                path("agents"),
                replace(manifest, stopping=True) if self._is_stopping else manifest,
                timeout_sec=_REGISTER_TIMEOUT_SEC,
                retry_sec=retry_sec,
            )
            self._outdated = False
            is_first, self._registration = (
                not self._registration,
                codec.from_json(reply, Registration),
            )
            if is_first and not self._left:
                self._jobs.supervise(self._keep_sending_heartbeats, self._registration)

    async def withdraw(self) -> None:
        """Take no new hops, and stay known to the routers until `leave`."""
        self._is_stopping = True
        with contextlib.suppress(AgentReachError, TimeoutError, RuntimeError):  # as in `leave`
            async with asyncio.timeout(_LEAVE_TIMEOUT_SEC):
                await self.register(retry_sec=0)

    async def leave(self) -> None:
        """A registration that is under way ends first, or it could land after the leaving."""
        if self._left:
            return
        self._left = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_TIMEOUT_SEC), self._registering:
                pass
        await self._jobs.stop()
        if self._registration is not None or self._outdated:
            target = path("instances", self._manifest().runtime.instance_id or "")
            # Then the lease will lapse. At exit, looking a name up may raise RuntimeError.
            with contextlib.suppress(AgentReachError, RuntimeError):
                await self._registry.call("DELETE", target, timeout_sec=_LEAVE_TIMEOUT_SEC)
        await self._registry.close()

    async def _keep_sending_heartbeats(self, registration: Registration) -> None:
        chosen_sec, source = self._manifest().runtime.heartbeat_interval_sec, random.Random()
        in_touch, beats = True, 0
        while True:
            registration = self._registration or registration
            interval_sec = chosen_sec or default_heartbeat_sec(registration.ttl_sec)
            await asyncio.sleep(jittered(interval_sec, source))
            beats += 1
            try:
                await self._send_heartbeat(
                    registration, interval_sec, beats % _REPORT_EVERY_HEARTBEATS == 0
                )
            except (AgentReachError, ValueError) as error:
                if in_touch:
                    logger.warning("%s will keep trying: %s", registration.agent_id, error)
                in_touch = False
            else:
                in_touch = True

    async def _send_heartbeat(
        self, registration: Registration, timeout_sec: float, with_report: bool
    ) -> None:
        async def post(what: str, body: object) -> None:
            target = path("instances", registration.instance_id, what)
            await self._registry.call("POST", target, body, timeout_sec=max(timeout_sec, 1))

        try:
            load_level = self._executions.load_level
            await post("heartbeat", Heartbeat(registration.agent_id, time.time(), load_level))
            if with_report:
                await post("report", self._executions.take_report())
        except NotFound:
            self._outdated = True
        if self._outdated and not self._registering.locked():
            await self.register(retry_sec=0)
