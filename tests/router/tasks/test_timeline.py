"""The timeline: as a list, as a stream, and what agents add to it."""

import pytest

from agent_reach import Hop
from tests.router.tasks.stage import (
    Gate,
    failed,
    handoff,
    identities,
    note,
    read_events,
    silence,
    until,
)


async def test_the_timeline_tells_the_whole_chain_in_order_and_in_pages(api, agents):
    await agents.add("first", failed(), handoff("last"))
    await agents.add("last")
    await api.run("first", task_id="t")
    events = await api.events("t")
    assert [(each["type"], each["hop"], each["attempt"]) for each in events] == [
        ("attempt_started", 1, 1),
        ("attempt_finished", 1, 1),
        ("attempt_started", 1, 2),
        ("attempt_finished", 1, 2),
        ("handoff", 1, None),
        ("attempt_started", 2, 1),
        ("attempt_finished", 2, 1),
        ("finished", 2, None),
    ]
    assert [each["seq"] for each in events] == list(range(1, 9))
    assert await api.ok("GET", "/t/events", limit=4) == {"items": events[:4], "next": "4"}
    assert await api.ok("GET", "/t/events", limit=4, cursor=4) == {
        "items": events[4:],
        "next": None,
    }


async def test_a_stream_is_live_ends_with_the_task_and_resumes_where_it_was(api, agents):
    gate = Gate()
    agent = await agents.add("work", gate)
    await api.start("work", task_id="t")
    long_text = "line\n\ndata: 文\r" * 100_000
    async with api.stream("t") as reply:
        assert reply.headers["X-Accel-Buffering"] == "no"
        assert b"attempt_started" in await reply.content.readuntil(b"\n\n")
        await note(api, await agent.request(), "progress", "half")
        while b"half" not in await reply.content.readuntil(b"\n\n"):
            pass
        await note(api, await agent.request(), "text", long_text)
        gate.set()
        rest = await read_events(reply)
    assert rest == (await api.events("t"))[2:]
    assert (rest[0]["data"], rest[-1]["type"]) == (long_text, "finished")
    for seen, expected in [("3", rest[1:]), ("99", [])]:
        async with api.stream("t", {"Last-Event-ID": seen}) as reply:
            assert await read_events(reply) == expected
    async with api.stream("t", {"Last-Event-ID": "-1"}) as reply:
        assert reply.status == 422


@pytest.mark.parametrize("transport", ["link", "http", "connect"])
async def test_streamed_text_is_batched_and_keeps_its_order(cluster, api, transport):
    @cluster.agent(transport=transport).skill
    async def talk(hop: Hop) -> None:
        for number in range(1000):
            hop.stream(f"{number} ")
        hop.log("said it all")

    await api.run("talk", task_id="t")
    *texts, log = (await api.events("t"))[1:-2]
    assert "".join(each["data"] for each in texts).split() == list(map(str, range(1000)))
    assert len(texts) < 100
    assert (log["type"], log["attempt"], log["data"]["message"]) == ("log", 1, "said it all")


@pytest.mark.settings({"limits": {"max_events": 4}})
async def test_notes_past_max_events_give_way_to_one_marker_and_the_ending(api, agents):
    async def chatter(request):
        for number in range(10):
            await note(api, request, "progress", number)
        return {"status": "done"}

    await agents.add("work", chatter)
    await api.run("work", task_id="t")
    kinds = [each["type"] for each in await api.events("t")]
    assert kinds[1:] == ["progress"] * 3 + ["truncated", "attempt_finished", "finished"]


@pytest.mark.settings({"agents": identities(ann={}, work={})})
async def test_only_the_present_attempts_agent_may_add_notes(api, agents):
    agent = await agents.add("work", failed(), silence)
    ann, work = api.as_("ann"), api.as_("work")
    await ann.start("work", task_id="t")
    old, present = await agent.request(1), await agent.request(2)
    assert await note(work, old, "log") == 409
    assert await note(ann, present, "log") == 403
    assert await note(work, present, "finished") == 422
    assert await note(work, present, "ping") == 204
    assert await note(work, present, "log", 2**70) == 204
    [event] = await until(lambda: ann.events("t", "log"))
    assert (event["attempt"], event["data"]) == (2, 2**70)
    await ann.act("t", "cancel")
    assert await note(work, present, "ping") == 409
