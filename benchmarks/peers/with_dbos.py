"""A workflow in the caller's own process, which is its quickest form: no queue and no worker."""

import contextlib
import os

from dbos import DBOS

from benchmarks.steps import STEPS

WORKER = None


@DBOS.workflow()
async def echo(text):
    return {"text": text}


@DBOS.step()
async def add_one(number):
    return number + 1


@DBOS.workflow()
async def count(steps):
    total = 0
    for _ in range(steps):
        total = await add_one(total)
    return total


@contextlib.contextmanager
def launched():
    url = os.environ["PEER_URL"]
    config = {"system_database_url": url, "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "peer", **config})
    DBOS.launch()
    yield
    DBOS.destroy()


@contextlib.asynccontextmanager
async def caller():
    async def call():
        assert await echo("hello") == {"text": "hello"}

    with launched():
        yield call


@contextlib.asynccontextmanager
async def steps_caller():
    async def call():
        assert await count(STEPS) == STEPS

    with launched():
        yield call
