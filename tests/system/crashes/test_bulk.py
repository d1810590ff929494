import asyncio
from collections import Counter

import pytest

from agent_reach import AgentRuntime, AsyncClient, Task


@pytest.mark.timeout(900)
@pytest.mark.journals("sqlite", "postgres")
@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.long)])
async def test_a_bulk_retry_runs_each_task_once_though_its_router_is_killed(
    deploy, journal_url, count
):
    site, runs, others = deploy(journal=journal_url), Counter(), []
    runtime = AgentRuntime("worker", registry=site.registry_url, router=site.router_url)

    @runtime.skill
    async def work(number: int) -> int:
        runs[number] += 1
        return number

    async with AsyncClient(site.router_url) as client:
        for first in range(0, count, 50):
            tasks = (Task(tags=["work"], payload={"number": first + each}) for each in range(50))
            await asyncio.gather(*map(client.submit_task, tasks))
        await asyncio.to_thread(runtime.start)
        try:
            job = await client.bulk_tasks("retry", {"state": "unrouted"})
            while len(runs) < count // 2:
                others.append(await client.submit_task(Task(tags=["work"], payload={"number": -1})))
                await asyncio.sleep(0.02)
            site.router.kill()
            killed_at = len(runs)
            await asyncio.to_thread(site.router.start)
            job = await client.get_bulk(job.job_id, wait=None)
            retries = {each.retried_as for each in await client.bulk_items(job.job_id)}
            while await client.list_tasks(state=["queued", "running"], limit=1):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        finally:
            await asyncio.to_thread(runtime.stop, 0)
        stored = await client.list_tasks(limit=3 * count)

    assert (job.state, job.done, job.skipped) == ("done", count, {}) and 0 < killed_at < count
    assert {it.task_id for it in stored if it.retry_of and it.state == "succeeded"} == retries
    assert len(stored) == 2 * count + len(others)
    assert runs == Counter([*range(count), *[-1] * len(others)])
    assert {each.state for each in others} == {"succeeded"}
