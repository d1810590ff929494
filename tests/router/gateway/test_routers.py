"""Two routers on one journal, and the end of one."""

import asyncio
from collections import Counter

import pytest

from agent_reach import AgentRuntime, AsyncClient, Hop
from benchmarks.processes import Deployment
from tests.router.gateway.stage import QUICK, Calls, Gate
from tests.router.tasks.stage import until


@pytest.fixture
def deploy(exits, http):
    def start(*targets):
        settings = {"targets": list(targets), "router": {"lease_sec": 1}}
        site = exits.enter_context(Deployment(settings, routers=2))
        return site, [Calls(http, url) for url in site.router_urls]

    return start


async def test_repeats_and_limits_hold_across_routers(deploy, outside):
    gate = Gate()
    slow, limited = await outside(gate), await outside()
    site, apis = deploy(
        slow.target(secret="target-secret"), limited.target("limited", rate_limit="20/hour")
    )

    repeats = asyncio.gather(
        *(api.reach(params={"pin": "one-two"}, request_id="r") for api in apis * 25)
    )

    async def all_have_come():
        return [each["repeat_count"] for each in await apis[0].log()] == [49]

    await until(all_have_come)
    gate.set()
    calls = await repeats
    assert Counter((call.status, call["deduplicated"]) for call in calls) == {
        (200, False): 1,
        (200, True): 49,
    }
    assert len(slow.seen) == 1

    calls = await asyncio.gather(*(api.reach(to="limited") for api in apis * 30))
    assert Counter(call.status for call in calls) == {200: 20, 429: 40}
    assert len(limited.seen) == 20

    await until(lambda: "rate_limited" in site.router.log)
    assert '"deduplicated":true' in site.router.log
    assert "target-secret" not in site.router.log and "one-two" not in site.router.log


async def test_the_calls_of_a_killed_router_are_taken_over(deploy, outside):
    gate = Gate()
    system, bank = await outside(gate), await outside()
    site, (doomed, heir) = deploy(
        system.target(max_connections=3, retry=QUICK), bank.target("bank")
    )
    starts = []

    async def pay(hop: Hop) -> dict:
        starts.append(hop.attempt)
        return (await hop.areach("bank", "pay")).data

    async with AgentRuntime(registry=site.registry_url, router=site.router_urls) as runtime:
        await asyncio.to_thread(runtime.skill, pay)
        held = await doomed.tasks.run("pay")
        client = AsyncClient(site.router_urls)
        riding = asyncio.create_task(client.reach("tickets", "create", {"n": 0}, check=False))
        await system.has_seen(1)
        unsafe = await doomed.reach("create", {"n": 1}, wait=0)
        safe = await doomed.reach("update", {"id": 1, "n": 2}, wait=0)
        queued = await doomed.reach("create", {"n": 3}, wait=0)
        await system.has_seen(3)

        site.routers[0].kill()
        gate.set()

        assert (await heir.final(unsafe)).ending == (200, "unknown", "router_lost")
        assert [(await heir.final(call))["state"] for call in (safe, queued)] == ["delivered"] * 2
        assert (await riding).state == "unknown"
        assert Counter(each.json["n"] for each in system.seen) == {0: 1, 1: 1, 2: 2, 3: 1}

        await until(lambda: heir.tasks.events(held["task_id"], "taken_over"))
        assert (await heir.tasks.get(held["task_id"]))["hold"] == held["hold"]
        await heir.tasks.decide(held, "approve")
        assert (await heir.tasks.final(held["task_id"]))["output"] == {"number": 1}
        assert (starts, len(bank.seen)) == ([1], 1)


async def test_a_stopping_router_ends_its_requests_and_leaves_its_queue_to_the_next(
    gateway, outside, tmp_path
):
    gate = Gate()
    system = await outside(gate)
    target, shared = system.target(max_connections=1), {"data_dir": str(tmp_path)}
    api = await gateway(target, router={"stop_timeout_sec": 30}, **shared)
    calls = [await api.reach(wait=0, request_id=name) for name in "abc"]
    await system.has_seen(1)

    async def is_refusing():
        return (await api.reach(wait=0, request_id="a")).problem == (503, "stopping")

    stopped = asyncio.create_task(api.cluster.__aexit__())
    await until(is_refusing)
    gate.set()
    await stopped

    assert len(system.seen) == 1
    heir = await gateway(target, **shared)
    assert [(await heir.final(call))["state"] for call in calls] == ["delivered"] * 3
    assert len(system.seen) == 3
