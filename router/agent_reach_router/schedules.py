"""Fires schedules. Every router does, and the journal sees to it that each firing happens once."""

import math
from collections import deque
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from agent_reach.net import tracing
from agent_reach.protocol.errors import AgentReachError, Unavailable
from agent_reach.protocol.names import moment
from agent_reach.protocol.schedules import TASK_ID_PREFIX
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.schedules import Schedule
from agent_reach_router.journal import firings
from agent_reach_router.journal.firings import FiringRow
from agent_reach_router.journal.script import Script
from agent_reach_router.tasks import requests
from agent_reach_router.tasks.engine import Engine

_LOOK_EVERY_SEC = 0.5
# A cursor this far in the future was set by a clock that has since been put right.
_CLOCK_WAS_WRONG_SEC = 3600
_IDENTITY_WITHOUT_RUN_AS = "scheduler"


def due_between(schedule: Schedule, after: float, until: float) -> list[float]:
    """The latest due times in (after, until]. A long outage costs no more than a short one."""
    span_sec = 60.0
    while True:
        start = max(after, until - span_sec)
        times = deque(takewhile(lambda at: at <= until, schedule.due_after(start)), firings.KEPT)
        if start == after or len(times) == firings.KEPT:
            return list(times)
        span_sec *= 4


def decide(
    schedule: Schedule, times: list[float], open_task_id: str | None, now: float
) -> list[FiringRow]:
    """Of due times that have piled up, only the last may fire."""
    why = "no router could fire it in time"
    rows = [FiringRow(schedule.id, at, "missed", why, None) for at in times]
    if times and (schedule.misfire == "run_once" or now - times[-1] <= schedule.misfire_after_sec):
        why = "the task of an earlier firing has not ended"
        overlaps = open_task_id and schedule.overlap == "skip"
        skipped = FiringRow(schedule.id, times[-1], "skipped", why, open_task_id)
        rows[-1] = skipped if overlaps else _to_fire(schedule, times[-1])
    return rows


class _Look(NamedTuple):
    at: float
    next_due_at: float


class Scheduler:
    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine = engine
        self._journal = engine.store.journal
        self._config = config
        self._known: tuple[tuple[Schedule, ...], bool] | None = None
        self._looks: dict[tuple[str, str], _Look] = {}  # by schedule and timing

    async def tick(self, now: float) -> float:
        """Handle all that is due by `now`. Returns the seconds until it should be called again."""
        settings = self._config.current
        enabled = {(each.id, _timing(each)): each for each in settings.schedules if each.enabled}
        keeps_absent = self._config.omissions.may_lack_schedules(now)
        if (settings.schedules, keeps_absent) != self._known:
            kept = list(enabled), list(settings.schedules_by_id)
            script = firings.forget_all_but(*kept, keeps_absent=keeps_absent)
            await self._journal.write(script, "retention")
            self._known = settings.schedules, keeps_absent
            self._looks = {key: look for key, look in self._looks.items() if key in enabled}
        if enabled:
            self._engine.check_ready()
        for key, schedule in enabled.items():
            look = self._looks.get(key, _Look(now, now))
            if not look.at <= now < look.next_due_at:
                script = _catch_up(schedule, min(look.at, now), now)
                await self._journal.write(script, firings.subject(schedule.id))
                self._looks[key] = _Look(now, next(schedule.due_after(now), math.inf))
        for firing in await self._journal.read(firings.due()) if settings.schedules else ():
            if firing.schedule_id in settings.schedules_by_id:
                await self._submit(firing, settings, now)
        return min([_LOOK_EVERY_SEC, *(look.next_due_at - now for look in self._looks.values())])

    async def fire_now(self, schedule: Schedule, by: str, now: float) -> TaskRecord:
        """Whatever is running, and even if the schedule is switched off."""
        self._engine.check_ready()
        firing = _to_fire(schedule, round(now, 3))
        await self._start(firing, self._config.current, now, by)
        script = firings.add(schedule.id, [firing._replace(outcome="fired", reason=f"run by {by}")])
        await self._journal.write(script, firings.subject(schedule.id))
        return (await self._engine.store.load(firing.task_id or "")).record

    async def _submit(self, firing: FiringRow, settings: Settings, now: float) -> None:
        try:
            await self._start(firing, settings, now)
            firing = firing._replace(outcome="fired")
        except Unavailable:
            return  # it stays due
        except AgentReachError as refusal:
            if refusal.code in ("task_id_reused", "task_id_taken"):  # under the last settings
                firing = firing._replace(outcome="fired")
            else:
                firing = firing._replace(outcome="skipped", reason=refusal.detail, task_id=None)
                log.warning("firing_refused", schedule_id=firing.schedule_id, detail=refusal.detail)
        await self._journal.write(firings.settle(firing), firings.subject(firing.schedule_id))

    async def _start(
        self, firing: FiringRow, settings: Settings, now: float, by: str | None = None
    ) -> None:
        schedule = settings.schedules_by_id[firing.schedule_id]
        if schedule.run_as and not settings.identities[schedule.run_as].enabled:
            detail = f"the identity {schedule.run_as} is switched off"
            raise AgentReachError("identity_disabled", detail, status=409)
        context = schedule.request.context | {"scheduled_at": _rfc3339(moment(firing.due_at))}
        request = replace(schedule.request, task_id=firing.task_id, context=context)
        identity_id = schedule.run_as or _IDENTITY_WITHOUT_RUN_AS
        task = requests.new_task(request, identity_id, tracing.continued(None), settings, now)
        task.record.schedule_id, task.execution.acting_id = schedule.id, schedule.run_as
        if by:
            task.add_event("run_requested", {"by": by, "subject": schedule.id}, now)
        await self._engine.submit(task)


def _catch_up(schedule: Schedule, looked_at: float, now: float) -> Script[None]:
    """A router with another file may have removed the cursor. Our own last look then stands in."""
    handled_until = (yield from firings.cursor(schedule.id, _timing(schedule))) or looked_at
    if handled_until > now + _CLOCK_WAS_WRONG_SEC:
        handled_until = now
        yield from firings.forget_after(schedule.id, now)
    if times := due_between(schedule, handled_until, now):
        open_task_id = yield from firings.open_task_id(schedule.id)
        yield from firings.add(schedule.id, decide(schedule, times, open_task_id, now))
    yield from firings.move_cursor(schedule.id, _timing(schedule), max(handled_until, now))


def _to_fire(schedule: Schedule, due_at: float) -> FiringRow:
    task_id = f"{TASK_ID_PREFIX}{schedule.id}:{_rfc3339(moment(due_at))}"
    return FiringRow(schedule.id, due_at, "due", None, task_id)


def _timing(schedule: Schedule) -> str:
    return f"{schedule.cron} {schedule.zone}"


def _rfc3339(at: datetime) -> str:
    return at.isoformat().replace("+00:00", "Z")
