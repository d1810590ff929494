"""Group commit. Whatever asks to be written during one flush to disk shares the next.

There is no timer: a lone write goes at once, and groups grow by themselves under load.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from agent_reach.protocol.errors import Unavailable
from agent_reach.server import log
from agent_reach_router.journal.migrations import migrate
from agent_reach_router.journal.script import MAX_BATCH, Script
from agent_reach_router.journal.sqlite import Sqlite

T = TypeVar("T")
W = TypeVar("W")

# Writes many things of one kind with a few statements, and gives a result for each.
Batcher = Callable[[list[W]], Script[list[T]]]

_TURNS_FROM_SOCKET_TO_WRITE = 3


class _Pending(Struct):
    batcher: Batcher[Any, Any]
    item: Any
    result: asyncio.Future[Any]


class Journal:
    """Every method raises Unavailable while the database cannot be used."""

    def __init__(self, database: Sqlite) -> None:
        self.fault: str | None = None  # why the last commit failed, if it did
        self._database = database
        self._pending: deque[_Pending] = deque()
        self._committer: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._database.run(migrate(), write=True)

    async def close(self) -> None:
        if self._committer is not None:
            await self._committer
        await self._database.close()

    async def read(self, script: Script[T]) -> T:
        return await self._database.run(script, write=False)

    def write(self, script: Script[T]) -> asyncio.Future[T]:
        """The script shares its transaction, so it reports a refusal and does not raise it."""
        return self.write_batched(_one_by_one, script)

    def write_batched(self, batcher: Batcher[W, T], item: W) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        result = loop.create_future()
        self._pending.append(_Pending(batcher, item, result))
        if self._committer is None:
            self._committer = loop.create_task(self._commit_all())
        return result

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
        futures = [pending.result for group in groups.values() for pending in group]
        try:
            results = await self._database.run(_together(groups), write=True)
        except Exception as error:
            if self.fault != str(error):
                log.error("commit_failed", error)
            self.fault = str(error)
            for future in futures:
                if not future.done():
                    future.set_exception(Unavailable("journal_unavailable", self.fault))
        else:
            self.fault = None
            for future, result in zip(futures, results, strict=True):
                if not future.done():
                    future.set_result(result)


def _together(groups: dict[Batcher[Any, Any], list[_Pending]]) -> Script[list[Any]]:
    results = []
    for batcher, group in groups.items():
        results += yield from batcher([pending.item for pending in group])
    return results


def _one_by_one(scripts: list[Script[T]]) -> Script[list[T]]:
    results = []
    for script in scripts:
        results.append((yield from script))
    return results
