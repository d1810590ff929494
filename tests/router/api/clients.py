"""The stock SDKs' clients, in each version of their protocols."""

import contextlib
import uuid

import httpx
import httpx2
import mcp
import pytest
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from google.protobuf.json_format import MessageToDict, ParseDict
from mcp.client.streamable_http import streamable_http_client

from tests.router.tasks.stage import bearer

each_mcp_revision = pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
each_a2a_version = pytest.mark.parametrize("version", ["1.0", "0.3"])

OWN_TOOLS = ["answer_task_question", "wait_for_result"]
FLOW = {
    "id": "plan",
    "description": "Work to a plan",
    "input_schema": {"required": ["n"]},
    "steps": [{"id": "only", "tags": ["work"], "payload": "{got: input.n}"}],
    "output": "steps.only",
}
WITH_FILES = {
    "text": "Here",
    "data": [{"n": 1}],
    "files": [
        {"name": None, "media_type": "image/png", "base64": "AAAA"},
        {"media_type": "audio/wav", "base64": "AQID"},
        {"name": "a b.pdf", "base64": "BAUG"},
        {"url": "https://files.example/a"},
        {"name": "memo://1", "text": "notes"},
    ],
}


@contextlib.asynccontextmanager
async def mcp_client(url, revision="2026-07-28", token=None, **options):
    async with httpx2.AsyncClient(headers=bearer(token), timeout=30, verify=False) as http:
        transport = streamable_http_client(f"{url}/mcp", http_client=http)
        mode = "auto" if revision == "2026-07-28" else "legacy"
        async with mcp.Client(transport, mode=mode, **options) as client:
            assert client.protocol_version == revision
            yield client


async def tools_of(client):
    return {tool.name: tool for tool in (await client.list_tools()).tools}


def text_of(result):
    return "\n".join(block.text for block in result.content)


def brief_of(result):
    return result.meta["agent-reach/record"]


@contextlib.asynccontextmanager
async def a2a_client(url, version="1.0", token=None, timeout=30, **config):
    async with httpx.AsyncClient(headers=bearer(token), timeout=timeout, verify=False) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        [chosen] = (each for each in card.supported_interfaces if each.protocol_version == version)
        card.ClearField("supported_interfaces")
        card.supported_interfaces.append(chosen)
        yield ClientFactory(ClientConfig(httpx_client=http, **config)).create(card)


def message(*parts, skill_id=None, **fields):
    """A part is text, or else data."""
    parts = [{"text": each} if isinstance(each, str) else {"data": each} for each in parts or [{}]]
    body = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts, **fields}
    if skill_id:
        body["metadata"] = {"skill_id": skill_id}
    return ParseDict({"message": body}, types.SendMessageRequest())


async def all_of(stream):
    return [MessageToDict(each) async for each in stream]


async def sent(client, request):
    """The task, from a client that does not stream."""
    [answer] = await all_of(client.send_message(request))
    return answer["task"]


def state_of(task_or_update):
    return task_or_update["status"]["state"].removeprefix("TASK_STATE_")


def content_of(holder):
    return [part.get("text", part.get("data")) for part in holder["parts"]]


def output_of(task):
    [artifact] = task["artifacts"]
    [content] = content_of(artifact)
    return content
