"""A handler asks llama.cpp's server in each protocol, streamed and not. Then it is tried again."""

import asyncio
import contextlib
import json
import os
import re
import sys
import urllib.request
from pathlib import Path

from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from agent_reach import AgentRuntime, AsyncClient, Hop, Task
from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from benchmarks.processes import Process, wait_until

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


async def chat(hop, stream):
    async with AsyncOpenAI(**hop.model("openai")) as llm:
        reply = await llm.chat.completions.create(
            model="smol", messages=MESSAGES, max_tokens=12, stream=stream
        )
        if stream:
            return "".join([each.choices[0].delta.content or "" async for each in reply])
        return reply.choices[0].message.content


async def respond(hop, stream):
    async with AsyncOpenAI(**hop.model("openai")) as llm:
        reply = await llm.responses.create(
            model="smol", input=QUESTION, max_output_tokens=12, stream=stream
        )
        return ([each async for each in reply][-1].response if stream else reply).output_text


async def message(hop, stream):
    asked = {"model": "smol", "messages": MESSAGES, "max_tokens": 12}
    async with AsyncAnthropic(**hop.model("anthropic")) as llm:
        if not stream:
            return (await llm.messages.create(**asked)).content[0].text
        async with llm.messages.stream(**asked) as events:
            return await events.get_final_text()


def counts_in(log):
    """Of each request, by the server's log: the tokens that it read anew, and that it wrote."""
    counts = [int(each) for each in re.findall(r"eval time = .* ms / +(\d+) (?:tokens|runs)", log)]
    return list(zip(counts[::2], counts[1::2], strict=True))


def is_up(server, url):
    assert server.popen.poll() is None, server.log
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True


async def ask(url):
    attempts = []

    async def quiz(hop: Hop):
        ways = [(way, stream) for way in (chat, respond, message) for stream in (False, True)]
        attempts.append([await way(hop, stream) for way, stream in ways])
        if hop.attempt == 1:
            await hop.astep("asked", lambda: True)  # so that the last reply is not to blame
            raise ConnectionError

    targets = [{"id": api, "api": api, "base_url": f"{url}/v1"} for api in ("openai", "anthropic")]
    async with Cluster({"targets": targets}) as it, AsyncClient(it.router_url) as client:
        runtime = AgentRuntime("pupil", registry=it.registry_url, router=it.router_url)
        runtime.skill(quiz)
        async with runtime:
            record = await client.submit_task(Task(skill_id="quiz"))
        events = await client.events(record.task_id)
    return {"attempts": attempts, "calls": [it.data for it in events if it.type == "model_call"]}


def main(program, model):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    args = [program, "-m", model, "--port", str(port), "--offline", "--temp", "0"]
    args += ["--ctx-size", "512", "--parallel", "1", "--threads", "1"]
    server = Process(args, Path(model).with_suffix(".log"), os.environ).start()
    try:
        wait_until(lambda: is_up(server, url), timeout=60)
        seen = asyncio.run(ask(url))
    finally:
        server.terminate()
    return seen | {"own_counts": counts_in(server.log)}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
