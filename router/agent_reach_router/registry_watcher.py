"""Keeps the fleet in step with the registry, and tells the registry how attempts went."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import get_args

from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote, path
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, Unavailable
from agent_reach.protocol.manifest import Transport
from agent_reach_hosting import log
from agent_reach_hosting.fleets import read_fleet
from agent_reach_hosting.protocol.snapshot import Delta, Instance, Outcomes, ReachReport
from agent_reach_hosting.soft_state import SoftStateFile
from agent_reach_router.placement.fleet import Fleet

_SNAPSHOT_FORMAT = 1
_LONG_POLL_SEC = 10
_RETRY_SEC = 0.25
# How long a task that fits nothing waits for a registry that does not answer.
_CATCH_UP_SEC = 1
_REPORT_EVERY_SEC = 0.5
_MAX_OUTCOMES_PER_REQUEST = 5000


class RegistryWatcher:
    def __init__(self, registry: Remote, data_dir: Path, on_change: Callable[[], None]) -> None:
        self.fleet = Fleet()
        self.outcomes: defaultdict[str, Outcomes] = defaultdict(Outcomes)  # not yet reported
        self.heard_at = time.monotonic()  # from a registry
        self._registry = registry
        self._on_change = on_change
        self._file = SoftStateFile(
            data_dir / "router.snapshot", _SNAPSHOT_FORMAT, _read_delta, self.fleet.to_snapshot
        )
        self._jobs = Jobs()
        self._last_error: str | None = None
        self._next_catch_up: asyncio.Task[None] | None = None
        self._catching_up = asyncio.Lock()

    async def start(self) -> None:
        if saved := self._file.load():
            self.fleet.apply(saved, time.monotonic())
        await self.catch_up()
        for loop in (self._keep_following, self._keep_reporting, self._file.keep_saved):
            self._jobs.supervise(loop)

    async def close(self) -> None:
        await self._jobs.stop()
        await self._file.save()
        await self._registry.close()

    def check_ready(self) -> None:
        if self.fleet.epoch is None:
            raise Unavailable("no_snapshot", f"the router knows no agents yet: {self._last_error}")

    async def catch_up(self) -> None:
        """Learn all that the registry knew when this was called. Callers share one request."""
        if self._next_catch_up is None:
            self._next_catch_up = self._jobs.spawn(self._catch_up())
        await asyncio.shield(self._next_catch_up)

    async def report(self, report: ReachReport) -> None:
        """One that cannot be delivered is dropped, as the next says it all again."""
        with contextlib.suppress(AgentReachError):
            await self._registry.call("POST", path("reachability"), report, timeout_sec=5)

    async def _catch_up(self) -> None:
        async with self._catching_up:
            self._next_catch_up = None  # whoever asks from now on needs a later answer
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CATCH_UP_SEC):
                    await self._fetch(wait_sec=0)

    async def _keep_following(self) -> None:
        while True:
            if not await self._fetch(min(_LONG_POLL_SEC, self.fleet.ttl_sec / 4)):
                await asyncio.sleep(_RETRY_SEC)

    async def _fetch(self, wait_sec: float) -> bool:
        fleet = self.fleet
        since = fleet.version if fleet.epoch else None
        try:
            body = await self._registry.call(
                "GET",
                path("snapshot", epoch=fleet.epoch, since=since, wait=wait_sec),
                timeout_sec=wait_sec + 5,
                accept=codec.MSGPACK,
            )
            delta = _read_delta(codec.from_msgpack(body, object))
        except (AgentReachError, ValueError) as error:
            if self._last_error is None:
                log.warning("registry_lost", detail=str(error))
            self._last_error = str(error)
            return False
        if self._last_error is not None:
            log.info("registry_found", url=self._registry.url)
            self._last_error = None
        self.heard_at = time.monotonic()
        if fleet.apply(delta, self.heard_at):
            self._file.touch()
            self._on_change()
        return True

    async def _keep_reporting(self) -> None:
        """A batch that cannot be delivered is dropped: scores are about the recent past."""
        while True:
            await asyncio.sleep(_REPORT_EVERY_SEC)
            outcomes, self.outcomes = iter(self.outcomes.items()), defaultdict(Outcomes)
            with contextlib.suppress(AgentReachError):
                while batch := dict(islice(outcomes, _MAX_OUTCOMES_PER_REQUEST)):
                    await self._registry.call("POST", path("outcomes"), batch, timeout_sec=5)


def _read_delta(content: object) -> Delta:
    return read_fleet(Delta, _check_transports, content)


def _check_transports(instances: list[Instance], schemas: object) -> None:
    """A missing schema costs only its own skill, which the fleet sees to."""
    if unknown := {each.manifest.runtime.transport for each in instances} - {*get_args(Transport)}:
        raise ValueError(f"the transport {unknown.pop()} needs a newer router")
