"""Which instances this router cannot reach, for the registry and for `/v1/route`.

Heartbeats go the other way, so they prove nothing here. Hops prove it, but an instance that has no
work must be found out too, and must be seen to recover. So each one that hops say nothing good of
is dialled now and then.
"""

import asyncio
import heapq
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.manifest import Runtime
from agent_reach.protocol.tasks import Decision, Reason
from agent_reach_hosting.protocol.snapshot import (
    MAX_FAULTS,
    MAX_MESSAGE,
    REACH_REPORT_SEC,
    ReachReport,
    address_of,
)
from agent_reach_router.placement.member import Member
from agent_reach_router.registry_watcher import RegistryWatcher

_ROUND_SEC, _SEC_PER_INSTANCE = 0.5, 5e-5  # a large fleet is gone through less often
_DIALS_PER_ROUND, _MAX_DIALS = 25, 100
# A newcomer's first hops usually spare it the check, and one that dials in needs a moment.
_GRACE_SEC = 2
_WELL_EVERY_SEC = 60
_SOONEST_AGAIN_SEC, _LATEST_AGAIN_SEC = 1, 10
_DIALS_PER_DECISION = 3
_DECIDE_WITHIN_SEC = 6
_NOT_CONNECTED = "it has no link to any router"
_SILENT = "it has stopped answering"


@dataclass(slots=True)
class _Watch:
    """Times are monotonic."""

    runtime: Runtime
    due_at: float
    dispatches: int = 0  # the member's, when it was last dialled or spared that
    is_known: bool = False  # either has happened
    well_at: float = 0.0  # when it last had no fault
    dial: asyncio.Task[None] | None = None


class Reachability:
    def __init__(
        self,
        registry: RegistryWatcher,
        router_id: str,
        dial: Callable[[Runtime], Awaitable[str | None]],
        jobs: Jobs,
    ) -> None:
        self._registry, self._fleet, self._router_id = registry, registry.fleet, router_id
        self._dial, self._jobs = dial, jobs
        self._watches: dict[str, _Watch] = {}
        self._dialling = 0
        self._faults: dict[str, str] = {}

    def start(self) -> None:
        self._jobs.repeat(self._look)
        self._jobs.supervise(self._keep_reporting)

    async def checked(self, decision: Decision, place_again: Callable[[], Decision]) -> Decision:
        """A decision, with a reason if the task would only wait there.

        An instance that nobody has tried yet is dialled first, which may change the choice.
        """
        deadline = time.monotonic() + _DECIDE_WITHIN_SEC
        for _ in range(_DIALS_PER_DECISION):
            member = self._fleet.members.get(decision.instance_id or "")
            if member is None or not _is_dialled(member):
                break
            watch, now = self._watch(member, time.monotonic()), time.monotonic()
            if watch.is_known or (member.dispatches and not member.is_down):
                break
            await asyncio.wait([self._begin_dial(member, watch)], timeout=deadline - now)
            if not member.dial_fault:
                break
            decision = place_again()
        member = self._fleet.members.get(decision.instance_id or "")
        if member is None or not (fault := _fault_of(member)):
            return decision
        runtime = member.instance.manifest.runtime
        if runtime.dials_in:
            code, detail = "not_connected", fault
        else:
            code, detail = "unreachable", f"{address_of(runtime)}: {fault}"
        reason = Reason(code, detail, decision.agent_id, decision.skill_id)
        return replace(decision, reasons=[reason])

    async def _look(self) -> float:
        """Another region's instances are left to its own routers, until one shows a fault."""
        now, members, faults = time.monotonic(), self._fleet.members, {}
        due: list[tuple[float, str]] = []
        for instance_id in self._watches.keys() - members.keys():
            del self._watches[instance_id]
        for instance_id, member in members.items():
            is_near = self._fleet.region in (None, member.instance.region)
            if member.instance.manifest.runtime.is_external or not (is_near or member.dial_fault):
                continue
            watch = self._watch(member, now)
            if not (fault := _fault_of(member)):
                watch.well_at = now
            elif is_near and (member.dial_fault or now - watch.well_at >= _GRACE_SEC):
                faults[instance_id] = fault[:MAX_MESSAGE]
            if _is_dialled(member) and not watch.dial and _is_due(member, watch, now):
                due.append((watch.due_at, instance_id))
        for _, key in heapq.nsmallest(min(_DIALS_PER_ROUND, _MAX_DIALS - self._dialling), due):
            self._begin_dial(members[key], self._watches[key])
        self._faults = dict(islice(faults.items(), MAX_FAULTS))
        return _ROUND_SEC + _SEC_PER_INSTANCE * len(members)

    async def _keep_reporting(self) -> None:
        """All of it each time, so a lost report or a new registry needs no care."""
        told, told_at = None, 0.0
        while True:
            await asyncio.sleep(_ROUND_SEC)
            if told != self._faults or time.monotonic() - told_at >= REACH_REPORT_SEC:
                told, told_at = self._faults, time.monotonic()
                await self._registry.report(ReachReport(self._router_id, self._fleet.region, told))

    def _watch(self, member: Member, now: float) -> _Watch:
        instance_id, runtime = member.instance.instance_id, member.instance.manifest.runtime
        watch = self._watches.get(instance_id)
        if watch is None or (watch.runtime is not runtime and watch.runtime != runtime):
            watch = _Watch(runtime, now + _GRACE_SEC, well_at=now)
            self._watches[instance_id], member.dial_fault = watch, None
        return watch

    def _begin_dial(self, member: Member, watch: _Watch) -> asyncio.Task[None]:
        if watch.dial is None:
            self._dialling += 1
            watch.dispatches = member.dispatches
            watch.dial = self._jobs.spawn(self._check(member, watch))
        return watch.dial

    async def _check(self, member: Member, watch: _Watch) -> None:
        try:
            fault = await self._dial(watch.runtime)
        finally:
            self._dialling -= 1
            watch.dial = None
        now = time.monotonic()
        again_sec = min(max((now - watch.well_at) / 4, _SOONEST_AGAIN_SEC), _LATEST_AGAIN_SEC)
        watch.is_known, watch.due_at = True, now + (again_sec if fault else _well_pause_sec())
        if member.instance.manifest.runtime == watch.runtime:
            member.dial_fault = fault


def _is_due(member: Member, watch: _Watch, now: float) -> bool:
    """Hops that get through put a dial off, and one that does not brings it on."""
    if member.dial_fault:
        return now >= watch.due_at
    if member.dispatches == watch.dispatches:
        return now >= watch.due_at and not member.in_flight
    if not member.is_down and not member.in_flight:
        watch.is_known, watch.dispatches = True, member.dispatches
        watch.due_at = now + _well_pause_sec()
    return member.is_down


def _well_pause_sec() -> float:
    return _WELL_EVERY_SEC * random.uniform(0.7, 1)


def _is_dialled(member: Member) -> bool:
    return member.instance.manifest.runtime.transport in ("http", "link")


def _fault_of(member: Member) -> str | None:
    if member.instance.manifest.runtime.dials_in:
        return _NOT_CONNECTED if member.is_silent else None
    return member.dial_fault or (_SILENT if member.is_silent else None)
