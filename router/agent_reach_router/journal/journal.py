"""Group commit. Whatever asks to be written during one flush to disk shares the next.

There is no timer: a lone write goes at once, and groups grow by themselves under load.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from agent_reach.protocol.errors import Unavailable, missing_extra
from agent_reach_hosting import log
from agent_reach_router import metrics
from agent_reach_router.journal.migrations import migrate
from agent_reach_router.journal.script import MAX_BATCH, Database, InDoubt, Misconfigured, Script
from agent_reach_router.journal.sqlite import Sqlite

T = TypeVar("T")
W = TypeVar("W", bound="Write")

# Writes many things of one kind with a few statements, and gives a result for each.
Batcher = Callable[[list[W]], Script[list[T]]]

SQLITE_FILE = "journal.sqlite"

_TURNS_FROM_SOCKET_TO_WRITE = 3
_SLOW_FAILURE_SEC = 1
_ASK_AGAIN_SEC = 0.1
_SHORTEST_LULL_SEC = 0.1
_MAX_LULLS = 64


class Write(Protocol):
    @property
    def subjects(self) -> Iterable[str]:
        """What it reads in order to change it. See `Database`."""


class _Pending(Struct):
    batcher: Batcher[Any, Any]
    item: Write
    result: asyncio.Future[Any]


class _Transaction(NamedTuple):
    script: Script[Any]
    subjects: Iterable[str]


def open_database(journal: str, data_dir: Path, lease_sec: float) -> Database:
    if journal == "sqlite":
        return Sqlite(data_dir / SQLITE_FILE)
    try:
        from agent_reach_router.journal.postgres import Postgres
    except ImportError:
        raise missing_extra("postgres") from None
    return Postgres(journal, lease_sec)


class Journal:
    """Every method raises Unavailable while the database cannot be used."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.fault: str | None = None  # why the last write failed, if it did
        self._recovered_at = -math.inf  # monotonic, like the rest
        self._written_at: float | None = None
        self._lulls: deque[tuple[float, float]] = deque(maxlen=_MAX_LULLS)  # from, to
        self._pending: deque[_Pending] = deque()
        self._committer: asyncio.Task[None] | None = None
        self._is_open = self._closing = False

    async def open(self) -> None:
        """Until this has worked, the tables may be of any format, so nothing else touches them."""
        try:
            await self.database.open()
            await self.database.write(migrate(), ["migrations"])
            if isinstance(self.database, Sqlite):
                await self.database.vacuum_if_asked()
        except Misconfigured:
            raise
        except Unavailable as error:
            self._failed(error)
            raise
        self._is_open = True
        self._worked()

    async def close(self) -> None:
        self._closing = True
        if self._committer is not None:
            await self._committer
        await self.database.close()

    def has_been_up_for(self, lease_sec: float) -> bool:
        """An outage lapses every lease. Until all can have renewed, none is taken for dead.

        A stall does the same without an error. A router renews four times a lease, so half a lease
        with no commit is one.
        """
        now = time.monotonic()
        lulls = [*self._lulls, (self._written_at or now, now)]
        stall_ends = [to for since, to in lulls if to - since > lease_sec / 2]
        return self.fault is None and now - max([self._recovered_at, *stall_ends]) >= lease_sec

    async def read(self, script: Script[T]) -> T:
        self._check_open()
        return await self.database.read(script)

    async def write(self, script: Script[T], *subjects: str) -> T:
        """For upkeep that is safe to repeat. In a transaction of its own, it waits for no group."""
        self._check_open()
        try:
            result = await self.database.write(script, subjects)
        except Unavailable as error:
            self._failed(error)
            raise
        self._worked()
        return result

    def write_batched(self, batcher: Batcher[W, T], item: W) -> asyncio.Future[T]:
        """The batcher shares its transaction, so it reports a refusal and does not raise it."""
        loop = asyncio.get_running_loop()
        result = loop.create_future()
        self._pending.append(_Pending(batcher, item, result))
        if self._committer is None:
            self._committer = loop.create_task(self._commit_all())
        return result

    def transact(self, script: Script[T], subjects: Iterable[str]) -> asyncio.Future[T]:
        """A script of its own in the next group. Like a batcher, it must not raise."""
        return self.write_batched(_in_turn, _Transaction(script, subjects))

    async def _commit_all(self) -> None:
        while self._pending:
            await self._gather()
            groups: dict[Batcher[Any, Any], list[_Pending]] = {}
            for _ in range(min(len(self._pending), MAX_BATCH)):
                pending = self._pending.popleft()
                groups.setdefault(pending.batcher, []).append(pending)
            await self._commit(groups)
        self._committer = None

    async def _gather(self) -> None:
        """Let work that is under way reach its write. In an idle loop this takes no time."""
        count = 0
        while count < len(self._pending) < MAX_BATCH:
            count = len(self._pending)
            for _ in range(_TURNS_FROM_SOCKET_TO_WRITE):
                await asyncio.sleep(0)

    async def _commit(self, groups: dict[Batcher[Any, Any], list[_Pending]]) -> None:
        writes, began = [each for group in groups.values() for each in group], time.monotonic()
        subjects = (subject for each in writes for subject in each.item.subjects)
        try:
            self._check_open()
            try:
                results = await self.database.write_group(_together(groups), subjects)
            except InDoubt as doubt:
                results = await self._settle(doubt)
        except Exception as error:
            self._failed(error)
            self._refuse(writes)
            if time.monotonic() - began > _SLOW_FAILURE_SEC:  # these have waited long enough
                self._refuse_pending()
            return
        self._worked()
        metrics.commit_seconds.observe(time.monotonic() - began)
        metrics.journal_writes.inc(len(writes))
        for each, result in zip(writes, results, strict=True):
            if not each.result.done():
                each.result.set_result(result)

    async def _settle(self, doubt: InDoubt) -> Any:
        """Nobody may be told that a write has failed when it has not, so its writers wait."""
        while not self._closing:
            try:
                if await self.database.was_committed():
                    return doubt.result
                break
            except Unavailable as error:
                self._failed(error)
                self._refuse_pending()
                await asyncio.sleep(_ASK_AGAIN_SEC)
        raise Unavailable("journal_unavailable", str(doubt))

    def _check_open(self) -> None:
        if not self._is_open:
            raise Unavailable("journal_unavailable", self.fault or "the journal is not open yet")

    def _refuse_pending(self) -> None:
        self._refuse(self._pending)
        self._pending.clear()

    def _refuse(self, writes: Iterable[_Pending]) -> None:
        for each in writes:
            if not each.result.done():
                each.result.set_exception(Unavailable("journal_unavailable", self.fault or ""))

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, Unavailable):
            log.error("commit_failed", error)
        elif self.fault is None:
            log.warning("journal_lost", detail=error.detail)
        self.fault = str(error)

    def _worked(self) -> None:
        now = time.monotonic()
        if self._written_at and now - self._written_at > _SHORTEST_LULL_SEC:
            self._lulls.append((self._written_at, now))
        self._written_at = now
        if self.fault is not None:
            log.info("journal_found")
            self.fault, self._recovered_at = None, now


def _in_turn(transactions: list[_Transaction]) -> Script[list[Any]]:
    results = []
    for each in transactions:
        results.append((yield from each.script))
    return results


def _together(groups: dict[Batcher[Any, Any], list[_Pending]]) -> Script[list[Any]]:
    results = []
    for batcher, group in groups.items():
        results += yield from batcher([pending.item for pending in group])
    return results
