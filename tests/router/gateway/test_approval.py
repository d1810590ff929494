"""Held calls, and the tasks that they hold."""

import asyncio
from types import SimpleNamespace

import pytest

from agent_reach import Hop, Task
from tests.router.gateway.stage import hang_up, status
from tests.router.tasks.stage import ending, identities, silence, until


async def test_one_decision_sends_exactly_what_the_operator_saw(gateway, outside):
    system, receiver = await outside(), await outside()
    agents = identities(a={"allowed_targets": ["*"]}, boss={"roles": ["operator"]})
    hook = {"url": receiver.url, "secret": "s", "events": ["held"]}
    api = await gateway(system.target(), agents=agents, webhooks=[hook])
    a, boss = api.as_("a"), api.as_("boss")

    held = await a.reach("pay", {"amount": 5}, request_id="r")
    await receiver.has_seen(1)

    assert held.ending == (202, "awaiting_approval", None)
    assert receiver.seen[0].json["data"]["hold"] == held["hold"]
    assert held["hold"]["pending"]["params"] == {"amount": 5}
    assert (await a.reach("pay", {"amount": 500}, request_id="r")).status == 422
    assert (await a.decide(held, "approve")).problem == (403, "role_required")
    assert (await boss.act(held, "approve", hold_id="other")).problem == (409, "hold_over")
    assert (await boss.act(held, "retry")).problem == (409, "wrong_state")
    assert system.seen == []

    decisions = await asyncio.gather(*(boss.decide(held, "approve") for _ in range(6)))
    assert sorted(each.status for each in decisions) == [200] + [409] * 5
    assert (await boss.decide(held, "deny")).problem == (409, "hold_over")
    assert [each.json for each in system.seen] == [{"amount": 5}]
    assert [each["by"] for each in (await a.get(held))["interventions"]] == ["boss"]


async def test_a_denied_call_stays_denied(gateway, outside):
    system = await outside()
    api = await gateway(system.target())

    await api.decide(await api.reach("pay", request_id="r"), "deny", reason="too much")
    again = await api.reach("pay", request_id="r")

    assert (again.ending, again["error"]["detail"]) == ((403, "denied", "denied"), "too much")
    assert system.seen == []


@pytest.fixture
def paying(gateway, outside):
    """Starts an SDK agent with one slot, and a task of it that a call holds."""

    async def start(transport="link", timeout_sec=None, **router):
        system = await outside()
        api = await gateway(system.target(), router=router)
        runtime = api.cluster.agent("cashier", max_concurrency=1, transport=transport)

        @runtime.skill(timeout_sec=timeout_sec)
        async def pay(hop: Hop) -> dict:
            return (await hop.areach("tickets", "pay", {"amount": 5}, request_id="pay")).data

        @runtime.skill
        def greet() -> str:
            return "hello"

        task = await api.tasks.run("pay", timeout_sec=timeout_sec or 60)
        [call] = await api.log()
        assert (task["state"], task["hold"]) == ("awaiting_approval", call["hold"])
        return SimpleNamespace(api=api, system=system, task=task, id=task["task_id"], call=call)

    return start


@pytest.mark.parametrize("route", ["task", "call"])
@pytest.mark.parametrize("verdict", ["approve", "deny"])
async def test_a_held_call_is_decided_through_either_route(paying, route, verdict):
    it = await paying()

    await (
        it.api.tasks.decide(it.task, verdict)
        if route == "task"
        else it.api.decide(it.call, verdict)
    )
    task, call = await it.api.tasks.final(it.id), await it.api.get(it.call)

    assert (ending(task), call["state"], len(it.system.seen)) == (
        (("succeeded", None), "delivered", 1)
        if verdict == "approve"
        else (("failed", "call_failed"), "denied", 0)
    )
    assert len(task["attempts"]) == 1
    told = [each["data"]["state"] for each in await it.api.tasks.events(it.id, "call")]
    assert told == ["awaiting_approval", call["state"]]


@pytest.mark.parametrize("transport", ["link", "http", "connect"])
async def test_a_hold_frees_the_slot_and_stops_both_clocks(paying, transport):
    it = await paying(transport, timeout_sec=2, route_timeout_grace=0)

    assert (await it.api.tasks.run("greet"))["output"] == "hello"
    await asyncio.sleep(2.1)
    await it.api.decide(it.call, "approve")

    task = await it.api.tasks.final(it.id)
    assert (task["output"], len(task["attempts"])) == ({"number": 1}, 1)


async def test_a_cancel_discards_the_held_call(paying):
    it = await paying()

    await it.api.tasks.act(it.id, "cancel")

    assert (await it.api.decide(it.call, "approve")).problem == (409, "hold_over")
    assert (await it.api.final(it.call)).ending == (200, "discarded", "task_ended")
    assert it.system.seen == []


async def test_a_task_that_is_retried_at_once_after_a_cancel_asks_afresh(paying):
    it = await paying()

    await it.api.tasks.act(it.id, "cancel")
    again = await it.api.tasks.act(it.id, "retry")

    assert again["state"] == "awaiting_approval" and again["hold"] != it.task["hold"]
    await it.api.tasks.decide(again, "approve")
    assert (await it.api.tasks.final(again["task_id"]))["output"] == {"number": 1}


async def test_a_hold_expires_with_or_without_a_task(paying):
    it = await paying(hold_timeout_sec=1)
    alone = await it.api.reach("pay")

    assert (await it.api.tasks.final(it.id))["state"] == "timed_out"
    assert (await it.api.final(it.call)).ending == (200, "discarded", "task_ended")
    assert (await it.api.final(alone)).ending == (200, "discarded", "hold_expired")
    assert it.system.seen == []


async def test_a_hop_whose_agent_dies_during_a_hold_runs_again_once_that_is_decided(
    gateway, outside
):
    system, allowed = await outside({"pin": "4711"}), {"allowed_targets": ["tickets"]}
    agents = identities(first=allowed, second=allowed, boss={"roles": ["operator"]})
    api = await gateway(system.target(redact=["pin"]), agents=agents)
    boss, first = api.as_("boss"), await api.agents.add("pay", silence, agent_id="first")
    task_id = await boss.tasks.start("pay")
    token = (await first.request())["hop_token"]
    held = await api.as_("first").reach("pay", {"amount": 5}, request_id="pay", hop_token=token)
    await boss.tasks.reaches(task_id, "awaiting_approval")

    @api.cluster.agent("second", token="second").skill
    async def pay(hop: Hop) -> dict:
        return (await hop.areach("tickets", "pay", {"amount": 500}, request_id="pay")).data

    await api.agents.close()

    await until(lambda: boss.tasks.events(task_id, "attempt_finished"))
    task = await boss.tasks.get(task_id)
    assert (task["hold"], len(task["attempts"])) == (held["hold"], 1)
    await boss.tasks.decide(task, "approve")
    assert (await boss.tasks.final(task_id))["output"] == {"pin": "4711"}
    assert [each.json for each in system.seen] == [{"amount": 5}]


async def test_a_task_with_two_held_calls_waits_for_each(gateway, outside):
    system = await outside()
    api = await gateway(system.target())

    @api.cluster.agent().skill
    async def pay_both(hop: Hop) -> list[str]:
        calls = [hop.areach("tickets", "pay", {"to": name}, check=False) for name in "ab"]
        return sorted(call.state for call in await asyncio.gather(*calls))

    task = await api.cluster.async_client().submit_task(Task(skill_id="pay_both"))
    await api.tasks.act(task.task_id, "deny", hold_id=task.hold.hold_id)
    await api.tasks.decide(await api.tasks.reaches(task.task_id, "awaiting_approval"), "approve")

    assert (await api.tasks.final(task.task_id))["output"] == ["delivered", "denied"]


async def test_an_approved_call_plans_no_retry_past_its_tasks_deadline(paying):
    it = await paying(timeout_sec=20)
    it.system.answers = [status(503, Retry_After="40")]

    await it.api.tasks.decide(it.task, "approve")

    [call] = await until(lambda: it.api.log(state="failed"))
    assert call["attempts"][0]["status"] == 503


async def test_a_note_is_for_operators_and_a_reason_for_the_caller(gateway, outside):
    system, receiver, note = await outside(hang_up), await outside(), "suspected fraud"
    api = await gateway(
        system.target(),
        agents=identities(ann={"allowed_targets": ["*"]}, work={}, boss={"roles": ["operator"]}),
        webhooks=[{"url": receiver.url, "secret": "s"}],
    )
    ann, boss = api.as_("ann"), api.as_("boss")
    await api.agents.add("work", approval_required=True)
    asks = [{"action": "pay", "request_id": "a"}, {"action": "create", "request_id": "b"}]

    held, lost = [await ann.reach(**each) for each in asks]
    await boss.decide(held, "deny", note=note, reason="not today")
    await boss.act(lost, "retry", note=note)
    await boss.act(lost, "discard", note=note)
    task = await boss.tasks.decide(await ann.tasks.run("work"), "deny", note=note)
    await receiver.has_seen(5)

    told = [await ann.reach(**each) for each in asks]
    assert told[0]["error"]["detail"] == "not today"
    told += [await ann.log(), await ann.get(held, as_caller="true"), task, receiver.seen]
    told += [await ann.tasks.events(task["task_id"])]
    async with ann.tasks.stream(task["task_id"], {"Authorization": "Bearer ann"}) as stream:
        told.append(await stream.text())
    assert note not in str(told)
    for seen in (await boss.get(held), await boss.tasks.events(task["task_id"])):
        assert note in str(seen)
