"""All that routers know of what is wrong, in one reply. The registry makes the status of it."""

import time
from datetime import datetime
from typing import get_args

from agent_reach_hosting.access import OPERATOR
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.protocol.inbox import InboxQueue
from agent_reach_hosting.protocol.overview import Expiring, Summary
from agent_reach_hosting.routes import Route
from agent_reach_router.api.overview import OverviewApi
from agent_reach_router.api.usage import UsageApi
from agent_reach_router.gateway import claims
from agent_reach_router.journal import inbox
from agent_reach_router.journal.script import Script
from agent_reach_router.operations import table as operations
from agent_reach_router.tasks.activity import Activity
from agent_reach_router.tasks.store import TaskStore

_NEAR_SEC, _NEAR_SHARE = 3600, 0.25  # the shorter; the share is of router.hold_timeout_sec
_MAX_EXPIRING = 20  # that are listed of each queue


class SummaryApi:
    def __init__(self, store: TaskStore, activity: Activity, overview: OverviewApi) -> None:
        self._journal, self._usage = store.journal, UsageApi(store)
        self._activity, self._overview = activity, overview

    def routes(self) -> list[Route]:
        return [Route("GET", "/v1/summary", OPERATOR, self.read, "All routers' troubles and work")]

    async def read(self, exchange: Exchange) -> Summary:
        near_sec = min(_NEAR_SEC, _NEAR_SHARE * exchange.settings.router.hold_timeout_sec)
        minutes, queues = await self._activity.read()
        expiring, more, dead_letters = await self._journal.read(_inbox(time.time() + near_sec))
        targets = (await self._overview.targets(exchange)).items
        budgets = (await self._usage.budgets(exchange)).items
        failing = [each for each in targets if each.is_failing or each.breaker == "open"]
        return Summary(minutes, queues, failing, expiring, dead_letters, budgets, more)


def _inbox(near: float) -> Script[tuple[list[Expiring], int, int]]:
    """Each queue begins with what expires first, so its head is listed and the rest counted."""
    expiring, more = [], 0
    for queue in (each for each in get_args(InboxQueue) if each != "dead_letters"):
        entries, total = yield from inbox.page(queue, None, None, _MAX_EXPIRING)
        for entry in entries:
            if (expires_at := (yield from _expiry(entry))) is None:
                continue
            if expires_at.timestamp() > near:
                break
            call_id = None if entry.task_id else entry.position.id
            expiring.append(Expiring(queue, expires_at, entry.task_id, call_id))
        else:
            more += (yield from _first_beyond(near, queue, len(entries), total)) - len(entries)
    _, dead_letters = yield from inbox.page("dead_letters", None, None, 0)
    return sorted(expiring, key=lambda each: each.expires_at), more, dead_letters


def _first_beyond(near: float, queue: InboxQueue, low: int, high: int) -> Script[int]:
    """By bisection, as a hold's time is in its record and not in a column."""
    while low < high:
        entry = yield from inbox.entry_at(queue, middle := (low + high) // 2)
        expires_at = (yield from _expiry(entry)) if entry else None
        if expires_at and expires_at.timestamp() <= near:
            low = middle + 1
        else:
            high = middle
    return low


def _expiry(entry: inbox.Entry) -> Script[datetime | None]:
    if entry.task_id:
        held = yield from operations.with_hold(entry.position.id)
        return next((each.hold.expires_at for each in held if each.hold), None)
    call = yield from claims.load(entry.position.id)
    return call.record.hold.expires_at if call and call.record.hold else None
