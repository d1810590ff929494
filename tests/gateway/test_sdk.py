"""Calls from handlers and clients."""

import asyncio

import pytest

from agent_reach import CallError, Conflict, Hop
from agent_reach.caller import reach
from tests.gateway.stage import QUICK, Gate, hang_up, status
from tests.tasks.stage import ending


async def test_three_attempts_are_three_requests_through_every_layer(gateway, outside):
    system = await outside(status(429))
    api = await gateway(system.target(retry=QUICK))

    @api.cluster.agent().skill
    def work(hop: Hop):
        hop.reach("tickets", "create")

    task = await api.tasks.run("work")
    assert (ending(task), len(system.seen)) == (("failed", "call_failed"), 3)
    with pytest.raises(CallError):
        await api.cluster.async_client().reach("tickets", "create")
    assert len(system.seen) == 6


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
    rare = await api.tasks.run("twice", payload={"target_id": "rare"})
    assert ending(rare) == ("failed", "call_failed") and "rate_limit" in rare["error"]["detail"]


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
