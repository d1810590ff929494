"""Background loops that die."""

import asyncio

import pytest

from agent_reach.agent.executions import Executions
from agent_reach_registry.leases import Leases
from agent_reach_router.journal import outbox, records
from agent_reach_router.placement.fleet import Fleet
from tests.hosting.wire import NOWHERE
from tests.router.tasks.stage import until
from tests.sdk.fleet import instances


def raising(error):
    def broken(*args, **kwargs):
        raise error

    return broken


@pytest.mark.settings({"registry": {"ttl_sec": 1}, "webhooks": [{"url": NOWHERE, "secret": "s"}]})
@pytest.mark.parametrize(
    ("service", "owner", "name", "error"),
    [
        ("registry", Leases, "lapsed", KeyError),
        ("router", Fleet, "apply", KeyError),
        ("router", outbox, "any_due", asyncio.CancelledError),
        ("router", records, "due", KeyError),
    ],
)
async def test_a_loop_that_dies_is_logged_shown_and_started_again(
    cluster, http, monkeypatch, caplog, service, owner, name, error
):
    async def problem():
        async with http.get(f"{getattr(cluster, f'{service}_url')}/readyz") as reply:
            return (await reply.json(content_type=None)).get("code")

    async def is_ready():
        return await problem() is None

    works, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, raising(error))
    assert await until(problem) == "loop_failed"
    assert error.__name__ in caplog.text

    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or works(*args))
    await until(lambda: calls)
    await until(is_ready)


async def test_an_agent_whose_heartbeat_loop_dies_beats_again(cluster, monkeypatch, caplog):
    cluster.agent(heartbeat_interval_sec=0.05)
    with monkeypatch.context() as broken:
        broken.setattr(Executions, "take_report", raising(KeyError))
        await until(lambda: "KeyError" in caplog.text)
    last = instances(cluster)[0]["last_heartbeat_timestamp"]

    await until(lambda: instances(cluster)[0]["last_heartbeat_timestamp"] != last)
