"""The one point at which tests make a router slow, deaf or unlucky: its journal."""

import asyncio
import threading

import pytest

from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.task_writes import TaskChange
from tests.router.tasks.stage import PATIENCE_SEC, resolved


class Freeze:
    """From the first access that `starts_at` picks, a router's journal answers nothing."""

    def __init__(self, starts_at, *, only_that):
        self.journal = None
        self._starts_at, self._only_that = starts_at, only_that
        self._over = threading.Event()  # routers run on other threads

    def thaw(self):
        self._over.set()

    async def __call__(self, journal, access):
        is_first = self.journal is None and self._starts_at(access)
        self.journal = journal if is_first else self.journal
        if is_first or (journal is self.journal and not self._only_that):
            async with asyncio.timeout(PATIENCE_SEC):
                while not self._over.is_set():  # noqa: ASYNC110 (a thread for each would run out)
                    await asyncio.sleep(0.005)


class JournalFaults:
    """Each hook is given the journal and the access: a batched write, or else a script.

    It may wait, or raise Unavailable.
    """

    def __init__(self):
        self.before = []
        self.after = []

    def freeze(self, starts_at, *, only_that=False, after=False):
        (self.after if after else self.before).append(it := Freeze(starts_at, only_that=only_that))
        return it

    def around(self, method, position):
        async def call(journal, *args):
            for hook in self.before:
                await resolved(hook, journal, args[position])
            result = await method(journal, *args)
            for hook in self.after:
                await resolved(hook, journal, args[position])
            return result

        return call


def has_event(kind):
    return lambda access: isinstance(access, TaskChange) and kind in [e.type for e in access.events]


@pytest.fixture
def faults(monkeypatch):
    it = JournalFaults()
    for name, position in (("read", 0), ("write", 0), ("write_batched", 1)):
        monkeypatch.setattr(Journal, name, it.around(getattr(Journal, name), position))
    yield it
    for hook in (*it.before, *it.after):
        if isinstance(hook, Freeze):
            hook.thaw()
