"""DBOS's blocking form, with a thread for each caller."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

from benchmarks.peers.with_dbos import launched
from benchmarks.steps import STEPS

WORKER = None


@DBOS.step()
def blocking_add_one(number):
    return number + 1


@DBOS.workflow()
def blocking_count(steps):
    total = 0
    for _ in range(steps):
        total = blocking_add_one(total)
    return total


@contextlib.asynccontextmanager
async def steps_caller():
    def call():
        assert blocking_count(STEPS) == STEPS

    with launched(), ThreadPoolExecutor(64) as threads:
        yield lambda: asyncio.get_running_loop().run_in_executor(threads, call)
