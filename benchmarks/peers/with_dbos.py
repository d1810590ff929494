"""A workflow in the caller's own process, which is its quickest form: no queue and no worker."""

import contextlib
import os

from dbos import DBOS

WORKER = None


@DBOS.workflow()
async def echo(text):
    return {"text": text}


@contextlib.asynccontextmanager
async def caller():
    async def call():
        assert await echo("hello") == {"text": "hello"}

    url = os.environ["PEER_URL"]
    config = {"system_database_url": url, "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "echo", **config})
    DBOS.launch()
    yield call
    DBOS.destroy()
