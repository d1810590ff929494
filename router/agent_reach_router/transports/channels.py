"""One channel for each instance that this router has work for."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

import aiohttp

from agent_reach.net.http import open_session
from agent_reach.net.jobs import Jobs
from agent_reach.protocol.manifest import Runtime
from agent_reach_hosting import networks
from agent_reach_hosting.config import Config
from agent_reach_hosting.protocol.snapshot import Instance
from agent_reach_router.transports.accepted_link import AcceptedChannel
from agent_reach_router.transports.channel import Asked, Channel, TransportError
from agent_reach_router.transports.connector import AgentUnavailable, RemoteAttempt
from agent_reach_router.transports.connectors import Connectors
from agent_reach_router.transports.dial_check import dial_fault
from agent_reach_router.transports.dialled_link import DialledChannel
from agent_reach_router.transports.external import ExternalChannel
from agent_reach_router.transports.http import HttpChannel

_TRANSPORTS: dict[str, type[Channel]] = {"http": HttpChannel, "link": DialledChannel}
_CHECK_EVERY_SEC = 1
# A POST that waits for its answer carries no pings, so the kernel's keep it alive or find it dead.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class Channels:
    def __init__(self, config: Config, connectors: Connectors) -> None:
        self._config = config
        self._connectors = connectors
        self._session = open_session(
            ssl=config.current.tls.trust or True, socket_factory=self._socket
        )
        self._jobs = Jobs()
        self._channels: dict[str, Channel] = {}

    def to(self, instance: Instance, on_silence: Callable[[bool], None]) -> Channel:
        runtime = instance.manifest.runtime
        channel = self._channels.get(instance.instance_id)
        if channel is None or channel.runtime != runtime:
            if channel is not None:
                self._jobs.spawn(self._retire(channel))
            parts = runtime, self._session, self._config, self._jobs
            channel = (
                ExternalChannel(instance.manifest.agent_id, self._connectors, *parts)
                if runtime.is_external
                else _TRANSPORTS[runtime.transport](*parts)
            )
            self._channels[instance.instance_id] = channel
        channel.on_silence = on_silence
        return channel

    def accepting(self, runtime: Runtime) -> AcceptedChannel:
        """For an instance that dials in. Whoever asks for it keeps it, and closes it."""
        return AcceptedChannel(runtime, self._session, self._config, self._jobs)

    async def dial_fault(self, runtime: Runtime) -> str | None:
        return await dial_fault(self._session, runtime)

    def abandon(self, asked: Asked) -> None:
        """Tell an external agent, if it can be reached, that no answer will come."""

        async def cancel() -> None:
            attempt = RemoteAttempt(lambda note: None, lambda named: None, asked.remote_id)
            attempt.is_named.set()
            with contextlib.suppress(AgentUnavailable):
                async with self._connectors.use(asked.agent_id) as (_, connector):
                    await connector.cancel(attempt)

        self._jobs.spawn(cancel())

    async def keep_tidy(self, is_member: Callable[[str], bool]) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY_SEC)
            for instance_id in [each for each in self._channels if not is_member(each)]:
                self._jobs.spawn(self._retire(self._channels.pop(instance_id)))

    async def close(self) -> None:
        await self._jobs.stop()
        await self._session.close()

    def _socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        """The last moment, so that no name and no redirect can lead round the rule."""
        family, kind, protocol, _, (host, *_) = address
        if refusal := networks.refusal(host, self._config.current.agent_networks):
            raise PermissionError(errno.EPERM, refusal)
        made = socket.socket(family, kind, protocol)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):  # macOS has another name for the first
                made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return made

    async def _retire(self, channel: Channel) -> None:
        """An instance that has left the registry may be finishing its hops, or frozen with them."""
        while channel.listeners:
            if await channel.is_frozen():
                detail = "the agent has left the registry and does not answer"
                channel.end_all(TransportError("connection_lost", detail))
            await asyncio.sleep(_CHECK_EVERY_SEC)
        channel.close()
