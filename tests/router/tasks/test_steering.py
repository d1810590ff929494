"""Cancel, pause, resume and retry."""

import asyncio
import threading

import pytest

from agent_reach import Handoff, Hop
from tests.router.tasks.stage import Gate, echo, ending, failed, handoff, silence, story, until


async def test_a_cancel_hangs_up_on_an_http_agent_and_keeps_the_partial_result(api, agents):
    await agents.add("first", handoff("slow", "half"))
    slow = await agents.add("slow", silence)
    caller = asyncio.create_task(api.run("first", task_id="t"))
    await slow.request()
    record = await api.act("t", "cancel")
    assert (record["state"], record["output"]) == ("cancelled", "half")
    assert story(record) == [("first", "handoff"), ("slow", "cancelled")]
    assert await caller == await api.act("t", "cancel") == record
    await until(lambda: slow.hang_ups)


@pytest.mark.parametrize("transport", ["link", "http", "connect"])
async def test_a_late_result_neither_replaces_a_cancel_nor_starts_the_next_hop(
    cluster, api, agents, transport
):
    hops, go_on = [], threading.Event()

    @cluster.agent(transport=transport, max_concurrency=1).skill
    def stubborn(hop: Hop) -> Handoff[int]:
        hops.append(hop)
        go_on.wait(30)
        return Handoff(1, tags=["last"])

    last = await agents.add("last")
    await api.start("stubborn", task_id="cancelled")
    await until(lambda: hops)
    record = await api.act("cancelled", "cancel")
    go_on.set()
    assert (await api.run("stubborn", task_id="next"))["state"] == "succeeded"
    assert await api.get("cancelled") == record
    assert (await api.events("cancelled"))[-1]["type"] == "finished"
    assert [each["task_id"] for each in last.requests] == ["next"]


async def test_when_cancels_race_results_each_task_ends_once_and_as_it_was_told(api, agents):
    await agents.add("work", runtime={"max_concurrency": 4})

    async def race(number):
        task_id = await api.start("work")
        await asyncio.sleep(number % 5 / 500)
        status, _ = await api.call("POST", f"/{task_id}/cancel")
        assert (await api.final(task_id))["state"] == {200: "cancelled", 409: "succeeded"}[status]
        assert len(await api.events(task_id, "finished")) == 1

    await asyncio.gather(*map(race, range(40)))
    assert (await api.run("work"))["state"] == "succeeded"


async def test_a_pause_lets_the_hop_finish_and_holds_the_next_until_resumed(api, agents):
    gate = Gate(handoff("last", "half"))
    await agents.add("first", gate)
    last = await agents.add("last")
    await api.start("first", task_id="t")
    assert (await api.act("t", "pause"))["state"] == "running"
    gate.set()
    paused = await api.reaches("t", "paused")
    assert (paused["hold"]["pending"]["payload"], last.requests) == ("half", [])
    await api.act("t", "resume")
    assert (await api.final("t"))["output"] == "half"


async def test_a_queued_task_can_be_paused_and_resumed_again_and_again(api, agents):
    gate = Gate()
    agent = await agents.add("work", gate, runtime={"max_concurrency": 1})
    await api.start("work", task_id="first")
    await api.start("work", task_id="t")
    assert await api.refusal("POST", "/t/resume") == (409, "wrong_state")
    for _ in range(5):
        assert (await api.act("t", "pause"))["state"] == "paused"
        assert (await api.act("t", "resume"))["state"] == "queued"
    gate.set()
    assert (await api.final("t"))["state"] == "succeeded"
    assert [each["task_id"] for each in agent.requests] == ["first", "t"]


async def test_repeated_pauses_that_race_a_result_send_no_hop_twice(api, agents):
    gates = {f"t{number}": Gate() for number in range(10)}
    agent = await agents.add("work", lambda request: gates[request["task_id"]](request))

    async def keep_pausing(task_id):
        while (await api.call("POST", f"/{task_id}/pause"))[0] == 200:
            gates[task_id].set()

    for task_id in gates:
        await api.start("work", task_id=task_id)
        await asyncio.gather(*(keep_pausing(task_id) for _ in range(8)))
    assert [each["task_id"] for each in agent.requests] == list(gates)


async def test_a_repeated_pause_that_read_the_task_late_sends_no_hop_again(faults, api, agents):
    gate = Gate()
    agent = await agents.add("work", gate, echo)
    await api.start("work", task_id="t")
    await agent.request()
    await api.act("t", "pause")

    def is_a_requests_read(access):  # and not that of the driver, which the pause has woken
        by = asyncio.current_task().get_coro().__qualname__
        return getattr(access, "__name__", "") == "read" and by.startswith("RequestHandler")

    late = faults.freeze(is_a_requests_read, only_that=True, after=True)
    pausing = asyncio.create_task(api.act("t", "pause"))
    await until(lambda: late.journal)
    gate.set()
    await api.final("t")
    late.thaw()
    await pausing

    await api.run("work", task_id="next")
    assert [each["task_id"] for each in agent.requests] == ["t", "next"]


async def test_a_retry_is_a_linked_task_from_the_hop_that_failed(api, agents):
    first = await agents.add("first", handoff("last", "half", {"current_state": "gathered"}))
    last = await agents.add("last", failed(retryable=False), echo)
    old = await api.run("first", task_id="old", payload="input")
    new = await api.act("old", "retry", task_id="new")
    assert (ending(new), new["retry_of"], new["output"]) == (("succeeded", None), "old", "half")
    for key in ("hop", "payload", "task_payload", "previous"):
        assert last.requests[1][key] == last.requests[0][key]
    assert new["context"] == old["context"] | {"task_id": "new"}
    assert await api.act("old", "retry", task_id="new") == new
    assert await api.get("old") == old | {"retried_as": "new"}
    assert (len(first.requests), len(last.requests)) == (1, 2)


async def test_a_succeeded_task_cannot_be_steered_nor_a_running_one_retried(api, agents):
    await agents.add("work", echo, silence)
    await api.run("work", task_id="done")
    await api.start("work", task_id="live")
    for path in ("/done/cancel", "/done/pause", "/done/resume", "/done/retry", "/live/retry"):
        assert await api.refusal("POST", path) == (409, "wrong_state")
