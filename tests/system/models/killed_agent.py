"""An example of examples/frameworks is killed after six of eight model calls, and started again."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from agent_reach import AsyncClient, Task
from agent_reach.testing import Cluster
from benchmarks.processes import ROOT, Process
from examples.frameworks import shop
from tests.router.models.provider import Provider, events

EXAMPLES = ROOT / "examples" / "frameworks"


def tool_call(turn, text):
    """Its id, name and arguments. The third turn refunds, and the eighth calls no tool."""
    arguments = {"order": "17", "reason": text} if turn == 3 else {"order": str(turn)}
    name = "refund" if turn == 3 else "look_up"
    return (text.replace("reply ", "call_"), name, arguments) if turn < 8 else None


class ToolCaller(Provider):
    """Like a model, it knows how far the loop has come only from the request."""

    def chat_completions(self, body, text):
        whole, stream = super().chat_completions(body, text)
        turn = 1 + sum(each["role"] == "tool" for each in body["messages"])
        delta = {"role": "assistant"}
        if call := tool_call(turn, text):
            function = {"name": call[1], "arguments": json.dumps(call[2])}
            delta["tool_calls"] = [
                {"index": 0, "id": call[0], "type": "function", "function": function}
            ]
        return whole, [*events({"id": text, "choices": [{"index": 0, "delta": delta}]}), *stream]

    def responses(self, body, text):
        whole, _ = super().responses(body, text)
        turn = 1 + sum(each.get("type") == "function_call_output" for each in body["input"])
        whole["output"][0] |= {"id": text, "role": "assistant", "status": "completed"}
        whole["usage"]["total_tokens"] = 1100
        if call := tool_call(turn, text):
            function = {"name": call[1], "arguments": json.dumps(call[2])}
            whole["output"].append({"type": "function_call", "call_id": call[0], **function})
        return whole, None

    def messages(self, body, text):
        whole, stream = super().messages(body, text)
        turn = 1 + sum(each["role"] == "assistant" for each in body["messages"])
        if call := tool_call(turn, text):
            block = {"type": "tool_use", "id": call[0], "name": call[1], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[2])}
            stream[-2:-2] = events(
                {"type": "content_block_stop", "index": 0},
                {"type": "content_block_start", "index": 1, "content_block": block},
                {"type": "content_block_delta", "index": 1, "delta": delta},
                {"type": "content_block_stop", "index": 1},
            )
        return whole, stream


async def main(example, folder):
    provider, deaths = ToolCaller(), []

    @web.middleware
    async def kill_at_the_sixth_tool_call(request, handler):
        if request.path == "/orders/6" and not deaths:
            agent.kill()
            deaths.append({"signal": -agent.popen.returncode, "after": len(provider.requests)})
            agent.start()
        return await handler(request)

    provider.app.add_routes(shop.routes)
    provider.app.middlewares.append(kill_at_the_sixth_tool_call)
    async with TestServer(provider.app) as server:
        settings = yaml.safe_load((EXAMPLES / "server.yaml").read_text())
        for target in settings["targets"]:
            target["base_url"] = str(server.make_url("/v1" if "api" in target else "/"))
            target.pop("secret", None)
        async with Cluster(settings) as cluster, AsyncClient(cluster.router_url) as client:
            args, env = [sys.executable, EXAMPLES / example], os.environ | cluster.env
            agent = Process(args, folder / "agent.log", env).start()
            try:
                payload = {"question": "Where is order 17?"}
                task = Task(skill_id="support", payload=payload, on_unrouted="wait")
                record = await client.submit_task(task)
            finally:
                agent.kill()
                print(agent.log, file=sys.stderr)
    usage = record.usage
    return {
        "state": record.state,
        "output": record.output,
        "deaths": deaths,
        "paid_for": [[it.path, b'"stream":true' in body] for it, body in provider.requests],
        "metered": {
            "calls": usage.model_calls,
            "replayed": usage.replayed_calls,
            "output_tokens": usage.output_tokens,
        },
        "refunds": shop.refunds,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(main(sys.argv[1], Path(folder)))))
