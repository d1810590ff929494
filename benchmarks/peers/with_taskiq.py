"""Redis streams, which are acknowledged. A result is polled for: every 5 ms, not 200 by default."""

import contextlib
import os

from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

URL = os.environ["PEER_URL"]
WORKER = ["-m", "taskiq", "worker", f"{__name__}:broker", "--workers=1", "--log-level=ERROR"]

broker = RedisStreamBroker(URL, consumer_id="0").with_result_backend(RedisAsyncResultBackend(URL))


@broker.task(task_name="echo")
async def echo(text):
    return {"text": text}


@contextlib.asynccontextmanager
async def caller():
    async def call():
        sent = await echo.kiq("hello")
        assert (await sent.wait_result(check_interval=0.005)).return_value == {"text": "hello"}

    await broker.startup()
    yield call
    await broker.shutdown()
