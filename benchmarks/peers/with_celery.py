"""Late acknowledgement, so that a worker's death loses no task. Its client blocks, in threads."""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

URL = os.environ["PEER_URL"]
WORKER = [
    *("-m", "celery", "-A", __name__, "worker", "--pool=solo", "--loglevel=ERROR"),
    *("--without-gossip", "--without-mingle", "--without-heartbeat"),
]

app = Celery(broker=URL, backend=URL)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64, broker_pool_limit=64)


@app.task(name="echo")
def echo(text):
    return {"text": text}


@contextlib.asynccontextmanager
async def caller():
    def call():
        assert echo.delay("hello").get() == {"text": "hello"}

    with ThreadPoolExecutor(64) as threads:
        yield lambda: asyncio.get_running_loop().run_in_executor(threads, call)
