"""Tasks that wait for a person: rejection, approval and at_most_once."""

import asyncio

import pytest
from aiohttp import web

from tests.router.tasks.stage import echo, ending, failed, handoff, rejected, silence, story


async def test_a_rejection_rules_out_every_instance_of_that_agent(api, agents):
    replicas = [await agents.add("work", rejected()) for _ in range(2)]
    status, record = await api.call("POST", "", {"tags": ["work"]})
    assert (status, record["state"]) == (202, "needs_human")
    assert sum(len(each.requests) for each in replicas) == 1


async def test_the_next_agent_hears_of_the_rejection_and_gets_the_suggested_payload(api, agents):
    await agents.add("support", rejected("a dispute", tags=["legal"], payload="case"))
    legal = await agents.add("legal")
    assert (await api.run("support"))["output"] == "case"
    rejection = {"agent_id": "support", "skill_id": "support", "reason": "a dispute"}
    assert legal.requests[0]["rejections"] == [rejection]


async def test_a_suggestion_that_fits_nobody_leaves_the_hops_own_candidates(api, agents):
    await agents.add("work", rejected(tags=["nobody"]))
    await agents.add("spare")
    record = await api.run("work", fallback_tags=["spare"])
    assert story(record) == [("work", "rejected"), ("spare", "done")]


@pytest.mark.parametrize(
    ("answer", "state", "output", "code"),
    [
        ({"output": "by hand"}, "succeeded", "by hand", None),
        ({"output": None}, "succeeded", None, None),
        ({"tags": ["expert"]}, "succeeded", "question", None),
        ({"error": "hopeless"}, "failed", None, "resolved"),
        ({"error": {"code": "fraud"}}, "failed", None, "fraud"),
    ],
)
async def test_two_rejections_go_to_an_operator(api, agents, answer, state, output, code):
    for agent_id in "abc":
        await agents.add("work", rejected(), agent_id=agent_id)
    await agents.add("expert")
    held = await api.run("work", payload="question")
    assert (held["state"], story(held)) == ("needs_human", [("work", "rejected")] * 2)
    await api.decide(held, "resolve", **answer)
    record = await api.final(held["task_id"])
    assert (ending(record), record["output"], record["hold"]) == ((state, code), output, None)


async def test_a_decision_that_does_not_fit_the_hold_changes_nothing(api):
    held = await api.run("nobody", task_id="t", on_unrouted="needs_human")
    hold = {"hold_id": held["hold"]["hold_id"]}
    for action, body, refusal in [
        ("approve", hold, (409, "wrong_state")),
        ("deny", hold, (409, "wrong_state")),
        ("resolve", hold, (422, "invalid_request")),
        ("resolve", hold | {"output": 1, "error": "both"}, (422, "invalid_request")),
        ("resolve", {"hold_id": "another", "output": 1}, (409, "hold_over")),
    ]:
        assert await api.refusal("POST", f"/t/{action}", body) == refusal
    assert await api.get("t") == held
    assert [each["type"] for each in await api.events("t")] == ["held"]


@pytest.mark.parametrize("asker", ["caller", "handoff", "skill"])
async def test_approval_shows_exactly_what_is_then_sent(api, agents, asker):
    asks = {"approval_required": True}
    await agents.add("plan", handoff("pay", {"amount": 5}, asks if asker == "handoff" else {}))
    pay = await agents.add("pay", failed(), echo, approval_required=asker == "skill")
    held = await (api.run("pay", context=asks) if asker == "caller" else api.run("plan"))
    assert (held["state"], pay.requests) == ("awaiting_approval", [])
    await api.decide(held, "approve", note="fine")
    assert (await api.final(held["task_id"]))["state"] == "succeeded"
    pending = held["hold"]["pending"]
    assert pending.pop("agent_id") == "pay"
    assert [{key: each[key] for key in pending} for each in pay.requests] == [pending] * 2
    [event] = await api.events(held["task_id"], "approved")
    assert event["data"]["note"] == "fine"


@pytest.mark.parametrize(
    "answer", [handoff("pay", 500), rejected(skill_id="pay", payload=500)], ids=["hop", "payload"]
)
async def test_an_approval_covers_no_other_hop_or_payload(api, agents, answer):
    await agents.add("pay", answer, tags=["first"], approval_required=True)
    other = await agents.add("pay", agent_id="other", approval_required=True)
    await api.decide(await api.run("first", task_id="t", payload=5), "approve")
    record = await api.run("first", task_id="t", payload=5)
    assert (record["state"], other.requests) == ("awaiting_approval", [])
    assert record["hold"]["pending"]["payload"] == 500


async def test_a_denied_task_is_never_sent_and_its_retry_asks_again(api, agents):
    pay = await agents.add("pay", approval_required=True)
    record = await api.decide(await api.run("pay"), "deny", reason="too much")
    assert (record["state"], record["error"]["detail"]) == ("denied", "too much")
    assert (await api.act(record["task_id"], "retry"))["state"] == "awaiting_approval"
    assert pay.requests == []


async def test_exactly_one_of_many_decisions_wins_across_routers(router, agents):
    pay = await agents.add("pay", approval_required=True)
    async with router() as one, router() as two:
        body = {"hold_id": (await one.run("pay", task_id="t"))["hold"]["hold_id"]}
        tries = [(api, action) for action in ("approve", "deny") for api in (one, two)] * 5
        replies = await asyncio.gather(*(api.call("POST", f"/t/{it}", body) for api, it in tries))
        statuses = [status for status, _ in replies]
        assert sorted(statuses) == [200] + [409] * 19
        expected = ("succeeded", 1) if tries[statuses.index(200)][1] == "approve" else ("denied", 0)
        assert ((await two.final("t"))["state"], len(pay.requests)) == expected


@pytest.mark.settings({"router": {"hold_timeout_sec": 0.1}})
async def test_a_hold_expires(api, agents):
    await agents.add("pay", approval_required=True)
    hold = (await api.run("pay", task_id="t"))["hold"]
    assert ending(await api.final("t")) == ("timed_out", "hold_expired")
    late = await api.refusal("POST", "/t/approve", {"hold_id": hold["hold_id"]})
    assert late == (409, "hold_over")


@pytest.mark.settings({"router": {"route_timeout_grace": 0.05}})
@pytest.mark.parametrize(
    ("answer", "state"),
    [
        (silence, "needs_human"),
        (lambda _: web.Response(status=500), "needs_human"),
        (failed(retryable=True), "failed"),
    ],
    ids=["timeout", "crash", "failure"],
)
async def test_an_at_most_once_hop_is_never_started_twice(api, agents, answer, state):
    timeout_sec = 0.05 if answer is silence else 30
    for _ in range(2):
        await agents.add("pay", answer, at_most_once=True, timeout_sec=timeout_sec)
    record = await api.run("pay")
    assert (record["state"], len(record["attempts"])) == (state, 1)


async def test_an_at_most_once_hop_that_never_started_goes_elsewhere(api, agents):
    await (await agents.add("pay", at_most_once=True)).server.close()
    await agents.add("spare", at_most_once=True)
    record = await api.run("pay", fallback_tags=["spare"])
    assert story(record) == [("pay", "failed"), ("spare", "done")]
