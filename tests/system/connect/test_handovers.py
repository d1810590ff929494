"""A task that is submitted at one router, for an agent that has dialled another."""

import asyncio
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach import Fail, Hop, Task
from agent_reach.agent.uplink import pause_sec
from agent_reach_router.tasks import connections
from tests.router.tasks.stage import until

both = pytest.mark.journals("sqlite", "postgres")
HELD = {"held": True}


def submit(client, skill_id="work", **task):
    return asyncio.create_task(client.submit_task(Task(skill_id=skill_id, timeout_sec=60, **task)))


def statuses(record):
    return [each.status for each in record.attempts]


@both
@pytest.mark.parametrize("skill_id", ["work", "once"])
async def test_either_router_serves_it_in_one_attempt(pair, skill_id):
    agent = await pair.agent()
    records = await asyncio.gather(*(submit(each, skill_id) for each in [pair.near, pair.far] * 20))
    assert {(each.output, *statuses(each)) for each in records} == {(agent.instance_id, "done")}
    assert set(pair.starts.values()) == {1}
    assert agent.endpoint is None


@both
async def test_text_and_a_cancel_cross_from_the_other_router(pair):
    await pair.agent()
    async for event in pair.far.stream(Task(task_id="t", skill_id="work", payload=HELD)):
        if event.type == "text":
            await pair.far.cancel("t")
    assert await until(lambda: pair.cancelled) == ["t"]


async def test_steps_and_sub_tasks_need_no_second_slot(pair):
    agent, made = pair.runtime(max_concurrency=1), []
    other = pair.runtime(pair.routers[1], agent_id="other", max_concurrency=1)

    @agent.skill
    async def there(hop: Hop, depth: int) -> int:
        await hop.astep("note", lambda: made.append(depth))
        return (await hop.adelegate(Task(skill_id="back", payload={"depth": depth}))).output

    @other.skill
    async def back(hop: Hop, depth: int) -> int:
        deeper = Task(skill_id="there", payload={"depth": depth + 1})
        return depth if depth == 2 else (await hop.adelegate(deeper)).output

    await pair.site.enter(agent)
    await pair.site.enter(other)
    assert (await submit(pair.far, "there", payload={"depth": 0})).output == 2
    assert made == [0, 1, 2]


async def test_a_backlog_at_one_router_is_shared_by_the_instances_of_both(pair):
    agents = [await pair.agent(each, max_concurrency=2) for each in pair.routers]
    await until(lambda: _both_serve(pair.near, agents))
    pair.starts.clear()
    tasks = [submit(pair.near, payload=HELD) for _ in range(20)]
    await until(lambda: len(pair.starts) == 4)

    async def queued():
        return len(await pair.near.list_tasks(state="queued")) == 16

    await until(queued)
    pair.gate.set()
    records = await asyncio.gather(*tasks)
    assert {each.output for each in records} == {each.instance_id for each in agents}
    kinds = Counter([it.type for each in records for it in await pair.near.events(each.task_id)])
    assert (kinds["attempt_started"], kinds["busy"]) == (20, 0)


async def _both_serve(client, agents):
    records = await asyncio.gather(*(submit(client) for _ in range(4)))
    return len({each.output for each in records}) == len(agents)


@both
@pytest.mark.parametrize("skill_id", ["work", "once"])
async def test_a_running_hop_follows_its_agent_to_another_router(pair, skill_id):
    wire = await pair.site.wire(pair.routers[0].port)
    await pair.agent(wire, pair.routers[1])
    task = submit(pair.near, skill_id, task_id="t", payload=HELD)
    await until(lambda: pair.starts)
    await wire.__aexit__()

    async def has_moved():
        return "taken_over" in [each.type for each in await pair.near.events("t")]

    await until(has_moved)
    pair.gate.set()
    assert (statuses(await task), pair.starts) == (["done"], {"t": 1})


async def test_an_answer_that_was_made_while_the_link_was_down_is_collected(pair):
    wire = await pair.site.wire(pair.routers[0].port)
    await pair.agent(wire)
    task = submit(pair.far, "once", task_id="t", payload=HELD)
    await until(lambda: pair.starts)
    wire.cut()
    pair.gate.set()
    await asyncio.sleep(0.1)
    await wire.mend()
    assert (statuses(await task), pair.starts) == (["done"], {"t": 1})


async def test_the_hops_of_an_agent_that_does_not_come_back_go_elsewhere(pair, monkeypatch):
    monkeypatch.setattr(connections, "RECONNECT_SEC", 0.5)
    wire = await pair.site.wire(pair.routers[0].port)
    await pair.agent(wire)
    task = submit(pair.far, payload=HELD)
    await until(lambda: pair.starts)
    await wire.__aexit__()
    survivor = await pair.agent(pair.routers[1])
    await until(lambda: pair.starts.total() == 2)
    pair.gate.set()
    record = await task
    assert (record.output, record.attempts[0].error.code) == (
        survivor.instance_id,
        "connection_lost",
    )


async def test_an_agent_with_heartbeats_and_no_link_is_waited_for_at_no_cost(pair):
    wire = await pair.site.wire(pair.routers[0].port)
    await pair.agent(wire)
    await wire.__aexit__()
    await asyncio.sleep(0.5)
    for client in (pair.near, pair.far):
        record = await client.submit_task(Task(skill_id="once"), wait=0)
        assert (record.waiting_for.reason, record.attempts) == ("agent_unreachable", [])
    await wire.__aenter__()
    assert statuses(await pair.far.wait(record.task_id)) == ["done"]


@pytest.mark.parametrize("ends", ["before", "after"])
async def test_a_stopping_agent_takes_its_hop_to_another_router(pair, ends):
    wire = await pair.site.wire(pair.routers[0].port)
    agent = await pair.agent(wire, pair.routers[1])
    task = submit(pair.far, "once", payload=HELD)
    await until(lambda: pair.starts)
    stopping = asyncio.create_task(agent.__aexit__())

    async def has_withdrawn():
        return (await pair.site.catalog(pair.registry))[agent.instance_id]["manifest"].get(
            "stopping"
        )

    await until(has_withdrawn)
    wire.cut()
    if ends == "before":
        pair.gate.set()
        await asyncio.sleep(0.1)
    await wire.__aexit__()
    await asyncio.sleep(1.5 * (ends == "after"))
    pair.gate.set()
    await stopping
    assert (statuses(await task), pair.starts.total()) == (["done"], 1)
    assert not await pair.site.catalog(pair.registry)


async def test_agents_that_stop_under_load_leave_no_hop_in_doubt(pair, monkeypatch):
    monkeypatch.setattr(connections, "RECONNECT_SEC", 600)
    await pair.agent()
    tasks = []
    for _ in range(3):
        async with pair.runtime():
            for _ in range(20):
                await asyncio.sleep(0.02)
                tasks += [
                    submit(it, its) for it in (pair.near, pair.far) for its in ("work", "once")
                ]
    assert {each.state for each in await asyncio.gather(*tasks)} == {"succeeded"}


@pytest.mark.parametrize("skill_id", ["work", "once"])
async def test_a_hop_that_is_handed_to_a_link_just_lost_goes_elsewhere_at_once(
    pair, monkeypatch, skill_id
):
    monkeypatch.setattr(connections, "RECONNECT_SEC", 600)
    wire = await pair.site.wire(pair.routers[0].port)
    agents = [await pair.agent(wire), await pair.agent(pair.routers[1])]
    await until(lambda: _both_serve(pair.far, agents))
    await wire.__aexit__()
    await asyncio.sleep(0.02)
    records = await asyncio.gather(*(submit(pair.far, skill_id) for _ in range(10)))
    assert {each.output for each in records} == {agents[1].instance_id}


async def test_an_at_most_once_hop_that_never_arrived_needs_no_person(pair):
    wire = await pair.site.wire(pair.routers[0].port)
    await pair.agent(wire)
    wire.cut()
    lost = await pair.near.submit_task(Task(skill_id="once"), wait=0.2)
    await wire.mend()
    assert (statuses(await pair.near.wait(lost.task_id, 30)), pair.starts.total()) == (["done"], 1)


async def test_a_stopping_router_sends_its_agents_to_another_with_their_hops(pair):
    await pair.routers[0].stop()
    await pair.routers[0].start(stop_timeout_sec=600)
    await pair.agent(*pair.routers)
    task = submit(pair.far, "once", payload=HELD)
    await until(lambda: pair.starts)
    await pair.routers[0].stop()
    pair.gate.set()
    assert (statuses(await task), pair.starts.total()) == (["done"], 1)


async def test_neither_callers_errors_nor_a_short_drop_undo_a_rollback(pair):
    wire = await pair.site.wire(pair.routers[0].port)
    good = pair.runtime(wire, version="1")

    @good.skill
    def refuse():
        raise Fail("no such customer")

    await pair.site.enter(good)
    await pair.agent(version="2")
    await pair.site.http.put(f"{pair.registry.url}/v1/agents/worker/traffic", json={"1": 100})
    for _ in range(6):
        assert (await submit(pair.far, "refuse")).state == "failed"
    await wire.__aexit__()
    await asyncio.sleep(0.3)
    tasks = [submit(each) for each in [pair.near, pair.far] * 5]
    await asyncio.sleep(0.3)
    await wire.__aenter__()
    assert {each.output for each in await asyncio.gather(*tasks)} == {good.instance_id}


@pytest.mark.long
async def test_both_ends_give_up_a_link_that_a_proxy_keeps_open(pair):
    wire = await pair.site.wire(pair.routers[0].port)
    await pair.agent(wire)
    running = submit(pair.far, "once", payload=HELD)
    await until(lambda: pair.starts)
    wire.forget()
    await asyncio.sleep(0.2)
    unread = await submit(pair.near)
    pair.gate.set()
    assert [(each.status, each.counts) for each in unread.attempts] == [
        ("failed", False),
        ("done", True),
    ]
    assert (statuses(await running), set(pair.starts.values())) == (["done"], {1})


@given(st.integers(0, 10**6), st.floats(0, 20), st.integers())
def test_dialling_never_stops_and_is_soon_for_an_agent_with_work(failures, spread_sec, seed):
    assert 0 <= pause_sec(failures, spread_sec, False, Random(seed)) <= max(spread_sec, 5)
    assert 0 <= pause_sec(failures, spread_sec, True, Random(seed)) <= 1


def test_a_fleet_that_dropped_together_dials_apart():
    source = Random(0)
    per_second = Counter(int(pause_sec(0, 10, False, source)) for _ in range(2000))
    assert sorted(per_second) == [*range(10)]
    assert max(per_second.values()) < 250
