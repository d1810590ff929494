"""Model requests that are under way while their router stops."""

import asyncio

import openai
import pytest

from agent_reach import Unavailable
from agent_reach_router.models import relay
from agent_reach_router.models.ledger import Settlement
from tests.router.models.provider import refusing
from tests.router.models.stage import chat
from tests.router.tasks.stage import until


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_a_stopping_router_cannot_commit_is_not_given_whole(
    stage, provider, faults, monkeypatch, stream
):
    async def keep_the_router_up(request):
        await may_stop.wait()
        return await refusing(400)(request)

    def lose_settlements(journal, access):
        if isinstance(access, Settlement):
            raise Unavailable("journal_unavailable", "it is away")

    monkeypatch.setattr(relay, "_LAST_COMMIT_SEC", 0.2)
    it, may_stop = await stage(router={"stop_timeout_sec": 0.01}), asyncio.Event()
    provider.gate.clear()
    provider.script.append(keep_the_router_up)
    await it.client.reach("shop", wait=0)
    await until(lambda: provider.requests)
    asking = asyncio.create_task(chat(it.key(), stream=stream))
    await until(lambda: len(provider.requests) == 2)
    stopping = asyncio.create_task(it.cluster.__aexit__())
    await until(lambda: is_stopping(it))
    faults.before.append(lose_settlements)
    provider.gate.set()

    try:
        with pytest.raises(openai.APIError, match="could not commit the reply"):
            await asking
    finally:
        may_stop.set()
        await stopping


async def is_stopping(it):
    """A request that is let in waits at the provider, so it is given up."""
    try:
        await asyncio.wait_for(chat(it.key()), 0.5)
    except TimeoutError:
        return False
    except openai.APIStatusError as error:
        return error.code == "stopping"
