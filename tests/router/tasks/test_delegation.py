"""Hops that run sub-tasks and wait for them."""

import asyncio

import pytest

from agent_reach import Hop, Task
from tests.router.tasks.stage import (
    Gate,
    delegate,
    done,
    ending,
    failed,
    identities,
    silence,
    story,
    until,
)


def waiting_for(api, tag, **task):
    """An agent that answers with the state of its sub-task."""

    async def answer(request):
        return done((await delegate(api, request, tag, **task))[1]["state"])

    return answer


async def test_sub_tasks_run_side_by_side(cluster, api, agents):
    gate = Gate()
    part = await agents.add("part", gate)

    @cluster.agent().skill
    async def whole(hop: Hop) -> list[int]:
        parts = (hop.adelegate(Task(tags=["part"], payload=n)) for n in range(3))
        return [each.output for each in await asyncio.gather(*parts)]

    await api.start("whole", task_id="t")
    await part.request(3)
    gate.set()
    assert (await api.final("t"))["output"] == [0, 1, 2]
    announced = {each["data"]["task_id"] for each in await api.events("t", "delegated")}
    assert set(await api.ids(parent_task_id="t")) == announced
    assert len(announced) == 3


@pytest.mark.parametrize("transport", ["link", "http", "connect"])
async def test_an_agent_with_one_slot_can_delegate_to_itself(cluster, api, transport):
    @cluster.agent(max_concurrency=1, transport=transport).skill
    def factorial(n: int, hop: Hop) -> int:
        below = Task(tags=["factorial"], payload={"n": n - 1})
        return n * hop.delegate(below).output if n else 1

    records = await asyncio.gather(*(api.run("factorial", payload={"n": n}) for n in (3, 4)))
    assert [each["output"] for each in records] == [6, 24]


async def test_a_sub_task_inherits_deadline_and_zone(api, agents):
    inside = {"zone": "inside"}
    whole = await agents.add("whole", silence, runtime=inside)
    await agents.add("part")
    part = await agents.add("part", runtime=inside)
    await api.start("whole", zone="inside", timeout_sec=100)
    request = await whole.request()
    _, record = await delegate(api, request, "part", timeout_sec=1000)
    assert record["request"]["zone"] == "inside"
    assert part.requests[0]["timeout_sec"] <= request["timeout_sec"]
    status, problem = await delegate(api, request, "part", zone="outside")
    assert (status, problem["errors"][0]["pointer"]) == (422, "/task/zone")


async def test_a_cancel_reaches_every_level_and_stops_further_delegation(api, agents):
    top = await agents.add("top", waiting_for(api, "middle", task_id="middle"))

    async def start_and_stay(request):
        await delegate(api, request, "bottom", wait=0, task_id="bottom")
        await silence(request)

    await agents.add("middle", start_and_stay)
    bottom = await agents.add("bottom", silence)
    await api.start("top", task_id="top")
    await bottom.request()
    await api.act("top", "cancel")
    assert [(await api.final(each))["state"] for each in ("middle", "bottom")] == ["cancelled"] * 2
    await until(lambda: bottom.hang_ups)
    assert (await delegate(api, top.requests[0], "bottom"))[0] == 409


@pytest.mark.settings({"router": {"max_delegation_depth": 2}})
async def test_delegation_has_a_depth_limit(api, agents):
    async def go_deeper(request):
        status, reply = await delegate(api, request, "dig")
        return done(reply["output"] if status == 200 else reply["code"])

    agent = await agents.add("dig", go_deeper)
    assert ((await api.run("dig"))["output"], len(agent.requests)) == ("delegation_too_deep", 3)


@pytest.mark.settings({"agents": identities(ann={}, whole={"may_use": []}, part={})})
async def test_only_the_hops_agent_delegates_and_under_its_own_permissions(api, agents):
    whole = await agents.add("whole", silence)
    await agents.add("part")
    await api.as_("ann").start("whole")
    request = await whole.request()
    assert (await delegate(api.as_("part"), request, "part"))[0] == 403
    _, record = await delegate(api.as_("whole"), request, "part")
    assert (record["identity_id"], record["reasons"][0]["code"]) == ("ann", "not_permitted")


async def test_a_retried_hop_joins_its_sub_task(cluster, api, agents):
    part = await agents.add("part")

    @cluster.agent().skill
    def whole(hop: Hop) -> int:
        record = hop.delegate(Task(tags=["part"], payload=hop.attempt), key="the part")
        return record.output // (hop.attempt - 1)

    record = await api.run("whole")
    assert story(record) == [("whole", "failed"), ("whole", "done")]
    assert (record["output"], len(part.requests)) == (1, 1)


async def test_a_retried_hop_gives_up_its_slot_while_it_waits_for_a_joined_sub_task(api, agents):
    async def start_and_fail(request):
        await delegate(api, request, "part", wait=0, task_id="part")
        await part.request()
        return failed()

    gate, join = Gate(), waiting_for(api, "part", task_id="part")
    part = await agents.add("part", gate)
    whole = await agents.add("whole", start_and_fail, join, done(), runtime={"max_concurrency": 1})
    await api.start("whole", task_id="t")
    await whole.request(2)
    assert (await api.run("whole", timeout_sec=10))["state"] == "succeeded"
    gate.set()
    assert (await api.final("t"))["output"] == "succeeded"


@pytest.mark.settings({"router": {"route_timeout_grace": 0, "max_attempts": 1}})
async def test_the_clocks_of_hop_and_task_stop_while_a_sub_task_is_on_hold(api, agents):
    await agents.add("whole", waiting_for(api, "pay", task_id="pay"), timeout_sec=1.5)
    await agents.add("pay", approval_required=True)
    await agents.add("slow", silence)
    await api.start("whole", task_id="t", timeout_sec=2)
    await until(lambda: api.events("t", "clock_stopped"))
    assert (await api.run("slow", timeout_sec=2))["state"] == "timed_out"  # that much time passes
    await api.decide(await api.get("pay"), "approve")
    record = await api.final("t")
    assert (ending(record), record["output"]) == (("succeeded", None), "succeeded")
