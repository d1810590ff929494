"""Chains of hops, and the timeouts that move them on or end them."""

import pytest

from tests.router.tasks.stage import done, echo, ending, failed, handoff, identities, silence, story


async def test_each_hop_gets_the_last_output_and_all_that_was_gathered(api, agents):
    facts = {"collected": {"key_facts": ["a"]}, "goal": "mine", "current_state": "gathered"}
    await agents.add("gather", handoff("analyse", "files", facts))
    more = {"collected": {"key_facts": ["a", "b"]}}
    await agents.add("analyse", handoff("report", "counts", more, payload="brief"))
    report = await agents.add("report", done("text"))
    record = await api.run("gather", payload="folder", context={"goal": "a report"})
    [request] = report.requests
    assert (record["output"], request["hop"], request["payload"]) == ("text", 3, "brief")
    assert (request["task_payload"], request["previous"]) == ("folder", ["files", "counts"])
    context = request["context"]
    assert (context["goal"], context["current_state"]) == ("a report", "gathered")
    assert context["collected"]["key_facts"] == ["a", "b"]
    first, second = (each["data"] for each in await api.events(record["task_id"], "handoff"))
    assert first["context_change"]["refused"] == {"/goal": "mine"}
    assert second["context_change"]["added"] == {"/collected/key_facts": ["b"]}
    assert second["context_bytes"] > first["context_bytes"]


async def test_work_may_go_back_to_an_earlier_agent(api, agents):
    await agents.add("gather", handoff("report", 1), handoff("report", 2))
    await agents.add("report", handoff("gather", "more"), echo)
    record = await api.run("gather")
    assert [each["skill_id"] for each in record["attempts"]] == ["gather", "report"] * 2
    assert record["output"] == 2


async def test_the_same_skill_and_payload_a_third_time_goes_to_a_person(api, agents):
    ping = await agents.add("ping", handoff("pong", 1))
    await agents.add("pong", handoff("ping", 0))
    record = await api.run("ping", payload=0)
    assert (record["state"], len(ping.requests)) == ("needs_human", 2)
    assert "loop" in record["hold"]["reason"]


async def test_a_loop_through_a_suggested_payload_goes_to_a_person_too(api, agents):
    def pass_on(request):
        return {"status": "rejected", "next": {"tags": ["back"], "payload": "same"}}

    await agents.add("front", pass_on)
    back = await agents.add("back", lambda request: handoff("front", request["hop"]))
    assert ((await api.run("front"))["state"], len(back.requests)) == ("needs_human", 2)


@pytest.mark.settings({"router": {"max_hops": 3}})
async def test_a_chain_ends_at_max_hops_with_its_partial_result(api, agents):
    await agents.add("count", lambda request: handoff("count", request["payload"] + 1))
    record = await api.run("count", payload=0)
    assert (ending(record), record["output"]) == (("failed", "too_many_hops"), 3)


@pytest.mark.settings({"limits": {"max_context_bytes": 1000}})
async def test_a_context_past_its_limit_fails_the_hop_and_a_retry_cannot_skip_it(api, agents):
    asks = {"approval_required": True}
    await agents.add(
        "plan", handoff("pay", 1, asks | {"current_state": "x" * 1000}), handoff("pay", 2, asks)
    )
    pay = await agents.add("pay")
    record = await api.run("plan")
    assert ending(record) == ("failed", "context_too_large")
    assert record["context"]["current_state"] is None
    retried = await api.act(record["task_id"], "retry")
    assert (retried["state"], pay.requests) == ("awaiting_approval", [])
    assert retried["hold"]["pending"]["previous"] == [2]


@pytest.mark.settings({"router": {"max_attempts": 1}})
@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ({"status": "handoff", "output": 1, "next": {}}, "invalid_handoff"),
        ({"status": "handoff", "next": {"tags": ["last"]}}, "invalid_handoff"),
        (handoff("last", 1, {"constraints": []}), "invalid_context"),
        (handoff("last", "text"), "invalid_output"),
        ({"status": "handoff", "next": {"tags": ["last"], "payload": "text"}}, None),
    ],
)
async def test_a_handoff_is_checked_before_it_is_followed(api, agents, answer, code):
    await agents.add("first", answer, output_schema={"type": "integer"})
    await agents.add("last")
    assert ending(await api.run("first")) == ("failed" if code else "succeeded", code)


@pytest.mark.settings(
    {"agents": identities(ann={"may_use": ["front"]}, front={"may_use": ["back"]}, back={}, pay={})}
)
async def test_each_hop_needs_the_permission_of_whoever_asks_for_it(api, agents):
    await agents.add("front", lambda request: handoff(request["payload"], "partial"))
    await agents.add("back")
    await agents.add("pay")
    ann = api.as_("ann")
    assert (await ann.run("front", payload="back"))["state"] == "succeeded"
    for tag, output in [("back", None), ("front", "partial")]:
        record = await ann.run(tag, payload="pay")
        assert (record["state"], record["output"]) == ("unrouted", output)
        assert [each["code"] for each in record["reasons"]] == ["not_permitted"]


async def test_every_hop_stays_in_the_tasks_zone(api, agents):
    await agents.add("first", handoff("last"), runtime={"zone": "inside"})
    outside = await agents.add("last")
    record = await api.run("first", zone="inside")
    assert [each["code"] for each in record["reasons"]] == ["wrong_zone"]
    await agents.add("last", runtime={"zone": "inside"})
    assert ((await api.run("first", zone="inside"))["state"], outside.requests) == ("succeeded", [])


@pytest.mark.settings({"router": {"route_timeout_grace": 0.05}})
async def test_a_hop_that_times_out_goes_to_a_peer_and_then_to_the_fallback(api, agents):
    replicas = [await agents.add("slow", silence, timeout_sec=0.05) for _ in range(2)]
    await agents.add("spare")
    await api.run("nobody")  # the router catches up with the registry before it says `unrouted`
    record = await api.run("slow", fallback_tags=["spare"])
    assert story(record) == [("slow", "timed_out"), ("slow", "timed_out"), ("spare", "done")]
    assert {each["instance_id"] for each in record["attempts"][:2]} == {
        each.instance_id for each in replicas
    }


async def test_the_fallback_is_used_when_the_candidates_are_absent_or_used_up(api, agents):
    await agents.add("spare")
    assert story(await api.run("work", fallback_tags=["spare"])) == [("spare", "done")]
    await agents.add("work", failed())
    record = await api.run("work", fallback_tags=["spare"])
    assert story(record) == [("work", "failed")] * 3 + [("spare", "done")]
    assert record["attempts"][-1]["matched_by"] == "fallback_tags"


async def test_the_tasks_timeout_ends_it_with_the_partial_result(api, agents):
    await agents.add("first", handoff("slow", "half"))
    await agents.add("slow", silence)
    record = await api.run("first", timeout_sec=1.5)
    assert (ending(record), record["output"]) == (("timed_out", "task_timeout"), "half")
    assert story(record) == [("first", "handoff"), ("slow", "timed_out")]
