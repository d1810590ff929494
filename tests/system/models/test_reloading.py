"""A model target and a budget change under a running router."""

import asyncio

import openai
import pytest
import yaml

from benchmarks.processes import Deployment
from tests.router.gateway.test_reloading import reload
from tests.router.models.conftest import provider  # noqa: F401 (a fixture)
from tests.router.models.stage import chat
from tests.router.tasks.stage import identities, until


async def test_a_stream_outlasts_a_reload_and_a_restored_budget_counts_it(provider, http):  # noqa: F811
    def settings(secret, **budget):
        target = {"id": "llm", "api": "openai", "base_url": f"{provider.url}/v1", "secret": secret}
        boss = {"roles": ["operator"], "allowed_targets": ["*"], "budget": budget or None}
        return {"service_token": "between", "targets": [target], "agents": identities(boss=boss)}

    async def change_to(changes):
        text = yaml.safe_dump(yaml.safe_load(site.router.config_path.read_text()) | changes)
        assert (await reload(http, site.router, text)).status == 200

    with Deployment(settings("old-key", tokens=2000)) as site:
        key = {"base_url": f"{site.router_url}/models/llm", "api_key": "boss"}
        provider.gate.clear()
        asking = asyncio.create_task(chat(key, stream=True))
        await until(lambda: provider.requests)
        await change_to(settings("new-key"))
        provider.gate.set()

        assert [await asking, await chat(key)] == ["reply 1", "reply 2"]
        sent = [request.headers["Authorization"] for request, _ in provider.requests]
        assert sent == ["Bearer old-key", "Bearer new-key"]
        await change_to(settings("new-key", tokens=2000))
        with pytest.raises(openai.APIStatusError, match="2200 of 2000 tokens"):
            await chat(key)
