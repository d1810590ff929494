import asyncio

import pytest

from agent_reach import Hop, Task
from agent_reach.testing import Cluster


@pytest.mark.journals("sqlite", "postgres")
async def test_the_status_counts_every_hold_that_is_near_expiry(http, journal_url):
    async with Cluster({"router": {"journal": journal_url}}) as cluster:

        @cluster.agent().skill
        async def ask(seconds: int, hop: Hop):
            await hop.aask("Go on?", timeout_sec=seconds)

        async with cluster.async_client() as client:
            times = [600] * 30 + [50_000] * 7
            tasks = [Task(skill_id="ask", payload={"seconds": each}) for each in times]
            await asyncio.gather(*map(client.submit_task, tasks))
        async with http.get(f"{cluster.registry_url}/v1/status") as reply:
            troubles = {each["kind"]: each for each in (await reply.json())["troubles"]}

    assert troubles["expiring_holds"]["summary"] == "30 holds near expiry"
