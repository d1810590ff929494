"""Applies rules to records and commits the result. Nobody hears of a change before it is on disk.

A write names the revision that it was made from, and is refused if the record has moved on. That
one compare-and-swap fences off a router that lost its lease, lets one decision win on a hold, and
keeps a late result from replacing a cancel. There are no locks on records.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol.errors import NotFound, Unavailable
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings
from agent_reach_router.durable.watchers import Watchers
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.records import Table
from agent_reach_router.journal.script import Script

RETRY_SEC = 0.25  # between tries while the journal is away


class Stored(Protocol):
    revision: int  # 0 until the first commit
    owner: str | None  # the router that drives it, while it needs one

    @property
    def id(self) -> str: ...

    @property
    def is_changed(self) -> bool: ...


T = TypeVar("T", bound=Stored)
R = TypeVar("R")

# Changes a record in place, given the settings and the time, or raises Conflict. It is applied
# again, to a fresher record, if another change was committed first.
Rule = Callable[[T, Settings, float], None]


class AlreadyExists(Exception):
    """A new record's id is in the journal already, or its precondition does not hold."""


class Store(ABC, Generic[T]):
    table: Table

    def __init__(self, journal: Journal, config: Config, router_id: str) -> None:
        self.journal = journal
        self.config = config
        self.router_id = router_id
        self.watchers = Watchers[T]()
        self.wakers: dict[str, Callable[[], None]] = {}  # of this router's runs
        self.has_due = Wakeup()

    @abstractmethod
    def read(self, its_id: str) -> Script[T | None]: ...

    @abstractmethod
    def _prepare(self, stored: T, now: float) -> Callable[[], Awaitable[bool]]:
        """Gives the write of its next revision, which says whether it was accepted."""

    @abstractmethod
    async def remove_older_than(self, cutoff: float) -> bool:
        """Remove a few that have ended, and say whether there were any."""

    def not_found(self, its_id: str) -> NotFound:
        return NotFound(f"unknown_{self.table.noun}", f"there is no {self.table.noun} {its_id!r}")

    async def find(self, its_id: str | None) -> T | None:
        return await self.journal.read(self.read(its_id)) if its_id else None

    async def load(self, its_id: str) -> T:
        if (stored := await self.find(its_id)) is None:
            raise self.not_found(its_id)
        return stored

    async def change(self, stored: T, rule: Rule[T], *, forever: bool = False) -> T:
        """Returns the record as committed. The one passed in must not be used again.

        With `forever`, it waits for as long as the journal is away.
        """
        while True:
            now = time.time()
            rule(stored, self.config.current, now)
            if not stored.is_changed:
                return stored
            write = self._prepare(stored, now)
            if await (retry_forever(write) if forever else write()):
                return stored
            if not stored.revision:
                raise AlreadyExists
            its_id = stored.id
            stored = await (retry_forever(self.load, its_id) if forever else self.load(its_id))

    async def wait(
        self, its_id: str, until: Callable[[T], bool], timeout_sec: float | None, *, fresh: bool
    ) -> T:
        """The record once `until` holds, or as it stands when the time is up or the router stops.

        A `fresh` record has just been committed here, so no change can have been missed.
        """
        deadline = None if timeout_sec is None else time.monotonic() + timeout_sec
        with self.watchers.watch(its_id, every_event=False) as watch:
            if not fresh or self.watchers.closing:
                watch.wakeup.set()
            while True:
                await watch.wakeup.wait(deadline and deadline - time.monotonic())
                handed_over, watch.stored = watch.stored, None
                stored = handed_over or await self.load(its_id)
                out_of_time = deadline is not None and time.monotonic() >= deadline
                if until(stored) or out_of_time or self.watchers.closing:
                    return stored

    def wake(self, its_id: str) -> None:
        """The journal holds a wake-up for it. This only saves the time until that is polled."""
        self.wakers.get(its_id, self.has_due.set)()

    def note_due(self, due_at: float) -> None:
        if due_at <= time.time():
            self.has_due.set()

    def _committed(self, stored: T, *, is_news: bool) -> None:
        stored.revision += 1
        if not stored.owner:
            self.watchers.notify(stored.id, stored)
        elif is_news:  # its run may change it under those who are handed it, so they read their own
            self.watchers.notify(stored.id)
        else:
            self.watchers.notify_streams(stored.id)


async def retry_forever(step: Callable[..., Awaitable[R]], *args: object) -> R:
    while True:
        try:
            return await step(*args)
        except Unavailable:
            await asyncio.sleep(RETRY_SEC)
