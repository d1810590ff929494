"""A tree's holds, and what a task costs while it waits for them."""

import asyncio

import pytest

from agent_reach import Hop, Task
from agent_reach_router.journal.script import Sql
from tests.router.flows.stage import call, states, step, ticket
from tests.router.gateway.stage import Gate as CallGate
from tests.router.gateway.stage import hang_up
from tests.router.tasks.stage import Gate, ending, until


async def holds(api, task_id, count):
    async def all_open():
        found = (await api.get(task_id))["holds"]
        return len(found) == count and found

    return await until(all_open)


@pytest.fixture
def owners(faults):
    """Gives the ids of the tasks that have an owner."""
    seen = {}
    faults.before.append(lambda journal, _: seen.update(at=(journal, asyncio.get_running_loop())))

    def select():
        return [row[0] for row in (yield Sql("SELECT task_id FROM tasks WHERE owner IS NOT NULL"))]

    async def read():
        journal, loop = seen["at"]
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(journal.read(select()), loop)
        )

    return read


async def is_empty(read):
    return not await read()


async def test_a_root_lists_every_hold_below_it_and_each_is_decided_there(site, outside):
    system = await outside()
    api = await site(step("unused"), targets=[system.target()])
    agent = api.cluster.agent()
    agent.skill("guarded", approval_required=True)(lambda n: n)

    @agent.skill
    async def payer(hop: Hop):
        await asyncio.gather(*(hop.areach("tickets", "pay", {"n": n}) for n in (1, 2)))

    @agent.skill
    async def top(hop: Hop):
        tasks = Task(skill_id="guarded", payload={"n": 1}), Task(skill_id="payer")
        return [each.state for each in await asyncio.gather(*map(hop.adelegate, tasks))]

    root = await api.start("top")
    found = await holds(api, root, 3)
    [paying] = {each["task_id"] for each in found if "call_id" in each["pending"]}
    assert len((await api.get(paying))["holds"]) == 2
    assert (await api.ok("GET", "", state="running"))["items"][-1]["holds"] == found

    for hold in reversed(found):
        await api.act(root, "approve", hold_id=hold["hold_id"])

    done = await api.final(root)
    assert (done["output"], done["holds"], len(system.seen)) == (["succeeded"] * 2, [], 2)


async def test_a_hold_of_another_tree_is_not_decided(site):
    api = await site(step("one", approval_required=True))
    first, other = await api.run(flow="plan"), await api.run(flow="plan")

    body = {"hold_id": other["hold"]["hold_id"]}
    assert await api.refusal("POST", f"/{first['task_id']}/approve", body) == (409, "hold_over")


async def test_a_call_that_waits_for_approval_cannot_be_resolved(site, outside):
    system = await outside()
    api = await site(step("pay", call=call("pay")), targets=[system.target()])
    other, held = await api.calls.reach(), await api.run(flow="plan")
    path, hold = f"/{held['task_id']}/resolve", held["hold"]
    findings = [{"applied": True}, {"applied": False}, {"same_as": other["call_id"]}]

    for body in (*findings, {"output": 1}, {"error": "no"}, {"tags": ["other"]}):
        refusal = await api.refusal("POST", path, {"hold_id": hold["hold_id"], **body})
        assert refusal == (409, "wrong_state"), body
    for body in findings:
        refusal = await api.calls.act(hold["pending"], "resolve", **body)
        assert refusal.problem == (409, "wrong_state"), body

    await api.decide(held, "approve")
    assert (await api.final(held["task_id"]))["state"] == "succeeded"


async def test_steps_side_by_side_are_approved_in_any_order(site):
    api = await site(step("a", approval_required=True), step("b", approval_required=True))
    await api.agents.add("a")
    b = await api.agents.add("b")
    held = await api.run(flow="plan")
    first, second = held["holds"]
    assert (first, second["pending"]["step_id"]) == (held["hold"], "b")

    after = await api.act(held["task_id"], "approve", hold_id=second["hold_id"])
    await b.request()
    assert (after["state"], after["holds"]) == ("awaiting_approval", [first])

    await api.decide(held, "deny")
    done = await api.final(held["task_id"])
    assert (done["state"], states(done)["a"], done["holds"]) == ("denied", "pending", [])


async def test_each_call_in_doubt_has_a_question_of_its_own(site, outside):
    system = await outside(hang_up)
    api = await site(ticket("open", for_each="input"), targets=[system.target()])
    task_id = await api.start(flow="plan", payload=[1, 2, 3])

    for number, hold in enumerate(reversed(await holds(api, task_id, 3))):
        await api.act(task_id, "resolve", hold_id=hold["hold_id"], output=number)

    assert (sorted((await api.final(task_id))["output"]), len(system.seen)) == ([0, 1, 2], 3)


@pytest.mark.parametrize("waits_for", ["call", "subtask"])
async def test_a_run_that_waits_for_a_person_has_no_owner(owners, site, outside, waits_for):
    system = await outside()
    held = step("pay", call=call("pay")) if waits_for == "call" else step("pay")
    api = await site(held, targets=[system.target()])
    await api.agents.add("pay", approval_required=True)
    task_id = await api.start(flow="plan")
    [hold] = await holds(api, task_id, 1)

    await until(lambda: is_empty(owners))
    await api.act(task_id, "approve", hold_id=hold["hold_id"])

    assert (await api.final(task_id))["state"] == "succeeded"


async def test_a_run_with_no_owner_still_meets_its_deadline(owners, site):
    api = await site(step("slow", timeout_sec=60))
    await api.agents.add("slow", Gate())
    task_id = await api.start(flow="plan", timeout_sec=2.5)

    async def is_parked():
        return task_id not in await owners()

    await until(is_parked)
    assert ending(await api.final(task_id)) == ("timed_out", "task_timeout")


async def test_a_suspended_handler_is_woken_when_its_approved_call_ends(gateway, outside):
    system = await outside(reply := CallGate())
    calls = await gateway(system.target())
    api = calls.tasks

    @calls.cluster.agent().skill(suspend_after_sec=0)
    async def payer(hop: Hop):
        return (await hop.areach("tickets", "pay")).state

    async def is_suspended():
        task = await api.get(held["task_id"])
        return task["attempts"][-1]["status"] == "suspended"

    held = await api.run("payer")
    await until(is_suspended)
    await api.decide(held, "approve")
    await system.has_seen(1)
    reply.set()

    assert ((await api.final(held["task_id"]))["output"], len(system.seen)) == ("delivered", 1)


async def test_a_held_sub_task_and_a_held_call_end_with_their_root(site, outside):
    system = await outside()
    api = await site(step("unused"), targets=[system.target()])
    agent = api.cluster.agent()
    agent.skill("guarded", approval_required=True)(lambda: None)

    @agent.skill
    async def top(hop: Hop):
        await asyncio.gather(hop.adelegate(Task(skill_id="guarded")), hop.areach("tickets", "pay"))

    root = await api.start("top")
    found = await holds(api, root, 2)
    await api.act(root, "cancel")

    [child] = [each["task_id"] for each in found if each["task_id"] != root]
    [pending] = [each["pending"] for each in found if each["task_id"] == root]
    assert (await api.final(child))["state"] == "cancelled"
    assert (await api.calls.final(pending)).ending == (200, "discarded", "task_ended")
