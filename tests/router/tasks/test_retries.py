"""A person's retry keeps what has succeeded, and gets round no approval and no permission."""

import asyncio

import pytest

from tests.router.tasks.stage import Gate, delegate, done, failed, handoff, identities


async def test_a_task_is_not_retried_again_while_its_retry_is_open_or_has_succeeded(api, agents):
    gate = Gate()
    report = await agents.add("report", failed(False), gate)
    old = (await api.run("report"))["task_id"]

    clicks = await asyncio.gather(*(api.call("POST", f"/{old}/retry", {}, wait=0) for _ in "123"))
    [(_, new)] = [each for each in clicks if each[0] == 202]
    gate.set()
    await api.final(new["task_id"])
    status, problem = await api.call("POST", f"/{old}/retry", {})

    assert (status, problem["code"], len(report.requests)) == (409, "already_retried", 2)
    assert new["task_id"] in problem["detail"]
    assert (await api.get(old))["retried_as"] == new["task_id"]
    assert (await api.act(old, "retry", again=True))["state"] == "succeeded"
    assert (len(report.requests), (await api.get(old))["retried_as"]) == (3, new["task_id"])


async def test_a_second_retry_keeps_the_hops_that_the_first_finished(api, agents):
    first = await agents.add("first", failed(False), handoff("last", 1))
    await agents.add("last", failed(False), done(2))
    old = (await api.run("first"))["task_id"]

    states = [(await api.act(old, "retry"))["state"] for _ in "12"]

    assert (states, len(first.requests)) == (["failed", "succeeded"], 2)


async def test_a_retry_keeps_finished_sub_tasks_and_the_finished_hops_of_the_others(api, agents):
    async def supervise(request):
        outputs = []
        for tag in ("good", "first"):
            body = {"hop_token": request["hop_token"], "task": {"tags": [tag]}, "key": tag}
            record = await api.ok("POST", f"/{request['task_id']}/subtasks", body, wait=30)
            outputs.append(record["output"] if record["state"] == "succeeded" else None)
        return done(outputs) if all(outputs) else failed(False)

    await agents.add("parent", supervise)
    ran_once = [await agents.add("good", done("a")), await agents.add("first", handoff("last", 1))]
    await agents.add("last", failed(False), done("b"))

    new = await api.act((await api.run("parent"))["task_id"], "retry")

    assert (new["output"], [len(each.requests) for each in ran_once]) == (["a", "b"], [1, 1])


async def test_an_approval_that_the_context_asked_for_covers_one_run(api, agents):
    pay = await agents.add("pay", failed(False))
    held = await api.run("pay", context={"approval_required": True})
    await api.decide(held, "approve")
    await api.final(held["task_id"])

    assert (await api.act(held["task_id"], "retry"))["state"] == "awaiting_approval"
    assert len(pay.requests) == 1


@pytest.mark.settings(
    {
        "service_token": "between",
        "agents": identities(
            guest={"may_use": ["front", "plan"]}, front={}, pay={}, boss={"roles": ["operator"]}
        ),
        "flows": [
            {"id": "plan", "steps": [{"id": "s", "tags": ["pay"], "approval_required": True}]}
        ],
    }
)
async def test_a_retry_runs_nothing_that_its_caller_could_not_ask_for(api, agents):
    guest, boss = api.as_("guest"), api.as_("boss")
    pay = await agents.add("pay", failed(False))

    async def front(request):
        await delegate(api.as_("front"), request, "pay")
        return done()

    await agents.add("front", front)
    await guest.run("front")
    run = await guest.run(flow="plan")
    await boss.decide(run, "approve")
    await guest.final(run["task_id"])
    stray = await guest.run("nobody", on_unrouted="needs_human")
    await boss.decide(stray, "resolve", tags=["pay"])
    await guest.final(stray["task_id"])

    subtasks = await guest.ids(tag="pay")
    refusals = [await guest.refusal("POST", f"/{each}/retry", {}) for each in subtasks]
    assert refusals == [(409, "is_subtask")] * 2
    assert (await guest.act(run["task_id"], "retry"))["state"] == "awaiting_approval"
    assert (await guest.act(stray["task_id"], "retry"))["state"] == "needs_human"
    assert len(pay.requests) == 3
