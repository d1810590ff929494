"""The last hour's figures and the queues are those of all routers together."""

import asyncio
import random
import statistics
from datetime import UTC, datetime

import pytest

from agent_reach import Task
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_router.tasks import activity
from agent_reach_router.tasks.tally import Tally, summed
from tests.system.connect.conftest import pair, site

__all__ = ["pair", "site"]


async def test_each_router_tells_of_the_others_work_and_queues(monkeypatch, pair, http):
    monkeypatch.setattr(activity, "_PUBLISH_EVERY_SEC", 0.05)
    await pair.agent()
    for client in (pair.near, pair.far):
        await client.submit_task(Task(skill_id="work"))
        await client.submit_task(Task(skill_id="nobody"))
        await client.submit_task(Task(skill_id="later", on_unrouted="wait"), wait=0)
    await pair.far.submit_task(Task(intent="about Ada", on_unrouted="wait"), wait=0)

    async def becomes(router, wanted):
        seen = None
        async with asyncio.timeout(30):
            while seen != wanted:
                await asyncio.sleep(0.05)
                async with http.get(f"{router.url}/v1/summary") as reply:
                    summary = await reply.json()
                sums = [
                    sum(each[key] for each in summary["minutes"]) for key in ("ended", "failed")
                ]
                seen = sums, {each["wanted"]: each["tasks"] for each in summary["queues"]}

    for router in pair.routers:
        await becomes(router, ([4, 2], {"later": 2, "": 1}))
    await pair.routers[1].stop()
    await asyncio.sleep(0.2)
    await becomes(pair.routers[0], ([4, 2], {"later": 2, "": 1}))


@pytest.mark.parametrize("seed", range(5))
def test_the_median_of_several_routers_is_within_a_twentieth_of_the_true_one(seed):
    rng, tallies = random.Random(seed), [Tally() for _ in range(3)]
    times = [rng.lognormvariate(0, 2) + 0.001 for _ in range(1001)]
    for took_sec in times:
        began = datetime.fromtimestamp(600_000 - took_sec, UTC)
        fields = {"context": {}, "request": Task(), "identity_id": "", "created_at": began}
        rng.choice(tallies).count(TaskRecord(task_id="t", state="succeeded", **fields), 600_000)
    minute = summed(10_000, [each.minutes[10_000] for each in tallies])
    assert minute.ended == 1001
    assert minute.median_ms == pytest.approx(1000 * statistics.median(times), rel=0.05)
