"""The demo's stand-in for a model provider. It speaks OpenAI's protocol, on a loopback port.

It only repeats what follows a prompt's colon, and counts words as tokens. It turns its second
request away, so that the writer is tried again and gets the first reply replayed.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from agent_reach.net.threads import LoopThread

TARGET_ID, MODEL = "stand-in", "parrot"


@contextlib.contextmanager
def serving() -> Iterator[dict[str, Any]]:
    """Yields its entry for `targets`."""
    numbers = itertools.count(1)

    async def complete(request: web.Request) -> web.Response:
        if next(numbers) == 2:
            return web.json_response({"error": {"message": "slow down"}}, status=429)
        prompt = (await request.json())["messages"][-1]["content"]
        reply = prompt.partition(": ")[2]
        message = {"role": "assistant", "content": reply}
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": len(reply.split())}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return web.json_response({"model": MODEL, "choices": [choice], "usage": usage})

    async def start() -> web.AppRunner:
        app = web.Application()
        app.router.add_post("/v1/chat/completions", complete)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    with contextlib.closing(LoopThread("agent-reach demo model")) as thread:
        runner = thread.call(start())
        try:
            yield {
                "id": TARGET_ID,
                "api": "openai",
                "base_url": f"http://127.0.0.1:{runner.addresses[0][1]}/v1",
                "prices": {MODEL: {"input": 50, "output": 200}},
                "record_prompts": True,
            }
        finally:
            thread.call(runner.cleanup())
