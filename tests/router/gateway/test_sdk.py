"""Calls from handlers and clients."""

import asyncio

import pytest

from agent_reach import CallError, Conflict, Hop, Task
from agent_reach.caller import reach
from tests.router.gateway.stage import QUICK, Gate, hang_up, status
from tests.router.tasks.stage import ending


@pytest.mark.parametrize(("code", "requests"), [(422, 1), (500, 1), (502, 9)])
async def test_a_hop_is_retried_for_its_call_only_if_the_target_did_nothing_and_may_yet(
    gateway, outside, code, requests
):
    system = await outside(status(code))
    api = await gateway(system.target(retry=QUICK | {"statuses": [502]}))

    @api.cluster.agent().skill
    def work(hop: Hop):
        hop.reach("tickets", "create")

    task = await api.tasks.run("work")
    assert (ending(task), len(system.seen)) == (("failed", "call_failed"), requests)
    with pytest.raises(CallError):
        await api.cluster.async_client().reach("tickets", "create")
    assert len(system.seen) == requests + min(requests, 3)


async def test_a_call_error_carries_the_record_and_check_false_returns_it(gateway, outside):
    system = await outside()
    api = await gateway(system.target(retry=QUICK), system.target("closed", enabled=False))
    client = api.cluster.async_client()

    for answer, code, state in [
        (status(404), "target_refused", "delivered"),
        (status(429), "target_error", "failed"),
        (status(500), "target_error", "unknown"),
        (hang_up, "connection_lost", "unknown"),
    ]:
        system.answers = [answer]
        with pytest.raises(CallError) as raised:
            await client.reach("tickets", "create")
        assert (raised.value.code, raised.value.call.state) == (code, state)
        assert (await client.reach("tickets", "create", check=False)).state == state
    with pytest.raises(CallError) as raised:
        await client.reach("closed", "create", check=False)
    assert (raised.value.code, raised.value.call) == ("switched_off", None)


async def test_a_handler_waits_out_a_short_rate_limit_but_not_a_long_one(gateway, outside):
    system = await outside()
    api = await gateway(
        system.target(rate_limit="1/second"), system.target("rare", rate_limit="1/hour")
    )

    @api.cluster.agent().skill
    async def twice(target_id: str, hop: Hop):
        return [(await hop.areach(target_id, "search")).data["number"] for _ in "12"]

    assert (await api.tasks.run("twice", payload={"target_id": "tickets"}))["output"] == [1, 2]
    rare = await api.tasks.run("twice", payload={"target_id": "rare"}, timeout_sec=1)
    assert rare["state"] == "timed_out" and "rate_limit" in rare["error"]["detail"]


async def test_a_call_that_outlasts_a_poll_is_followed_not_sent_again(
    gateway, outside, monkeypatch
):
    monkeypatch.setattr(reach, "POLL_SEC", 0.02)
    gate = Gate()
    system = await outside(gate)
    client = (await gateway(system.target())).cluster.async_client()

    assert (await client.reach("tickets", "search", wait=0.05)).state == "running"
    asyncio.get_running_loop().call_later(0.2, gate.set)
    assert (await client.reach("tickets", "search", task_id="t")).state == "delivered"
    assert len(system.seen) == 2


async def test_an_operator_decides_calls_with_the_blocking_client(gateway, outside):
    system = await outside(hang_up, {"paid": True}, hang_up)
    client = (await gateway(system.target())).cluster.client()

    def operate():
        wanted, unwanted = (client.reach("tickets", "pay", {"n": n}) for n in (1, 2))
        assert len(client.list_calls(state="awaiting_approval")) == 2
        assert client.deny_call(unwanted.call_id, unwanted.hold.hold_id).state == "denied"
        with pytest.raises(Conflict):
            client.approve_call(unwanted.call_id, unwanted.hold.hold_id)
        assert client.approve_call(wanted.call_id, wanted.hold.hold_id).state == "unknown"
        assert client.retry_call(wanted.call_id).data == {"paid": True}
        lost = client.reach("tickets", "create", check=False)
        client.discard_call(lost.call_id, note="done by hand")
        assert client.get_call(lost.call_id).interventions[-1].note == "done by hand"

    await asyncio.to_thread(operate)


@pytest.mark.journals("sqlite")
async def test_a_provider_behind_the_gateway_is_waited_out_too(gateway, outside):
    is_down = False
    system = await outside(lambda request: status(429 if is_down else 200)(request))
    api = await gateway(
        system.target(retry={"max_attempts": 1}), router={"retry_backoff_sec": 0.05}
    )
    client = api.cluster.async_client()

    @api.cluster.agent().skill
    async def ask(hop: Hop):
        await hop.areach("tickets", "create")

    await client.submit_task(Task(skill_id="ask"))
    is_down = True
    records = asyncio.gather(*(client.submit_task(Task(skill_id="ask")) for _ in range(2)))
    await asyncio.sleep(0.8)
    is_down = False

    assert {each.state for each in await records} == {"succeeded"}
    assert [each.state for each in await client.list_calls()] == ["delivered"] * 3
