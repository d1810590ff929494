"""Room on an instance, and the queue for it."""

import asyncio

import pytest

from tests.router.tasks.stage import Gate, echo, ending, failed, rejected, silence, until

ONE_AT_A_TIME = {"max_concurrency": 1}


async def test_the_queue_is_served_by_priority_and_then_by_age(api, agents):
    gate = Gate()
    agent = await agents.add("work", gate, runtime=ONE_AT_A_TIME)
    priorities = {"first": 0, "low": -1, "older": 0, "newer": 0, "urgent": 5}
    for task_id, priority in priorities.items():
        await api.start("work", task_id=task_id, priority=priority)
    assert await api.ids(state="running") == ["first"]
    assert len(await api.ids(state="queued")) == 4
    gate.set()
    await api.final("low")
    served = [each["task_id"] for each in agent.requests]
    assert served == ["first", "urgent", "older", "newer", "low"]


async def test_an_instance_never_has_more_hops_than_it_declared(api, agents):
    running, counts = set(), []

    async def count(request):
        running.add(request["task_id"])
        counts.append(len(running))
        await asyncio.sleep(0.002)
        running.remove(request["task_id"])
        return echo(request)

    await agents.add("work", count, runtime={"max_concurrency": 3})
    records = await asyncio.gather(*(api.run("work", payload=n) for n in range(40)))
    assert [each["output"] for each in records] == list(range(40))
    assert max(counts) <= 3


@pytest.mark.settings({"limits": {"max_queued_tasks": 1}})
async def test_a_full_queue_refuses_new_tasks_but_not_repeats(api, agents):
    await agents.add("work", silence, runtime=ONE_AT_A_TIME)
    await api.start("work")
    await api.start("work", task_id="queued")
    status, problem = await api.call("POST", "", {"tags": ["work"], "task_id": "late"})
    assert (status, problem["code"]) == (429, "queue_full")
    assert "limits.max_queued_tasks" in problem["detail"]
    assert await api.refusal("GET", "/late") == (404, "unknown_task")
    assert await api.start("work", task_id="queued") == "queued"
    turn = {"tags": ["work"], "session_id": "s"}
    assert await api.refusal("POST", "", turn, wait=0) == (429, "queue_full")
    await agents.add("idle")
    await api.run("idle")
    assert (await api.run("idle", session_id="s"))["state"] == "succeeded"
    await api.act("queued", "cancel")

    async def is_accepted():
        return (await api.call("POST", "", {"tags": ["work"]}, wait=0))[0] == 202

    await until(is_accepted)


async def test_a_new_replica_takes_from_the_queue(api, agents):
    await agents.add("work", silence, runtime=ONE_AT_A_TIME)
    await api.start("work")
    waiting = await api.start("work")
    replica = await agents.add("work")
    assert (await api.final(waiting))["attempts"][0]["instance_id"] == replica.instance_id


async def test_a_task_that_ends_in_the_queue_is_never_sent(api, agents):
    gate = Gate()
    agent = await agents.add("work", gate, runtime=ONE_AT_A_TIME)
    await api.start("work", task_id="first")
    await api.act(await api.start("work"), "cancel")
    assert ending(await api.run("work", timeout_sec=0.1)) == ("timed_out", "task_timeout")
    gate.set()
    await api.run("work", task_id="last")
    assert [each["task_id"] for each in agent.requests] == ["first", "last"]


@pytest.mark.settings({"router": {"max_attempts": 1}})
@pytest.mark.parametrize("way", ["cancel", "timeout", "failure", "rejection", "drop", "repeat"])
async def test_a_slot_is_given_back_however_its_attempt_ends(api, agents, way):
    def misbehave(request):
        if request["task_id"] == "next" or way == "repeat":
            return echo(request)
        if way == "drop":
            for connection in agent.server.runner.server.connections:
                connection.transport.abort()
        return {"failure": failed(), "rejection": rejected()}.get(way) or silence(request)

    agent = await agents.add("work", misbehave, runtime=ONE_AT_A_TIME)
    if way == "cancel":
        await api.start("work", task_id="t")
        await agent.request()
        await api.act("t", "cancel")
    else:
        for _ in range(2):
            await api.run("work", task_id="t", timeout_sec=0.3 if way == "timeout" else 30)
    assert (await api.run("work", task_id="next"))["state"] == "succeeded"


async def test_a_caller_that_disconnects_neither_cancels_its_task_nor_loses_it(api, agents):
    gate = Gate()
    agent = await agents.add("work", gate, runtime=ONE_AT_A_TIME)
    caller = asyncio.create_task(api.run("work", task_id="t", payload=7))
    await agent.request()
    caller.cancel()
    await asyncio.wait([caller])
    assert (await api.get("t"))["state"] == "running"
    gate.set()
    assert (await api.final("t"))["output"] == 7
    assert (await api.run("work"))["state"] == "succeeded"
