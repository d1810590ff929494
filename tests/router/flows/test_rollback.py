import asyncio

import pytest

from tests.router.flows.stage import call, requests, states, step, ticket
from tests.router.gateway import stage
from tests.router.gateway.stage import hang_up, status
from tests.router.tasks.stage import Gate, done, ending, failed, silence, until

OPENED = "POST /tickets"


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("fail", ("failed", "broke")),
        ("find_nobody", ("unrouted", "unrouted")),
        ("deny", ("denied", "denied")),
        ("cancel", ("cancelled", "cancelled")),
        ("cancel_a_hold", ("cancelled", "cancelled")),
        ("time_out", ("timed_out", "task_timeout")),
        ("expire", ("timed_out", "hold_expired")),
    ],
)
async def test_however_a_run_ends_early_it_is_undone_last_step_first(site, outside, how, expected):
    system = await outside()
    last = step("last", "two", approval_required=how in ("deny", "expire", "cancel_a_hold"))
    router = {"hold_timeout_sec": 0.1 if how == "expire" else 60}
    api = await site(
        ticket("one"), ticket("two", "one"), last, targets=[system.target()], router=router
    )
    if how != "find_nobody":
        agent = await api.agents.add("last", failed(False) if how == "fail" else silence)

    task_id = await api.start(flow="plan", timeout_sec=2 if how == "time_out" else 60)
    if how == "cancel":
        await agent.request()
    elif how in ("deny", "cancel_a_hold"):
        held = await api.reaches(task_id, "awaiting_approval")
    if how == "deny":
        await api.decide(held, "deny")
    elif how.startswith("cancel"):
        await api.act(task_id, "cancel")

    record = await api.final(task_id)
    assert ending(record) == expected
    assert requests(system) == [OPENED, OPENED, "DELETE /tickets/2", "DELETE /tickets/1"]
    assert list(states(record).values())[:2] == ["compensated"] * 2
    if how == "deny":
        assert record["error"]["detail"].startswith("step last: denied by")
    if how == "cancel":
        await until(lambda: agent.hang_ups)


async def test_of_a_list_only_the_items_that_took_effect_are_undone(site, outside):
    system = await outside({"number": 1}, {"number": 2}, status(422), {})
    each = ticket("each", for_each="input", max_concurrency=1)
    api = await site(each, targets=[system.target()])

    record = await api.run(flow="plan", payload=list("abcde"))

    assert ending(record) == ("failed", "call_failed")
    assert requests(system) == [*[OPENED] * 3, "DELETE /tickets/2", "DELETE /tickets/1"]


async def test_work_under_way_when_another_step_fails_is_undone_too(site, outside):
    call_gate, task_gate, failure_gate = stage.Gate(), Gate(done("room 7")), Gate(failed(False))

    async def slow_ticket(request):
        await call_gate(request)
        return {"number": 1}

    system = await outside(slow_ticket, {})
    book = step("book", compensate={"skill_id": "unbook"})
    api = await site(ticket("open"), book, step("idle"), step("bad"), targets=[system.target()])
    answers = {"book": task_gate, "idle": silence, "bad": failure_gate, "unbook": done()}
    agents = {name: await api.agents.add(name, answer) for name, answer in answers.items()}
    task_id = await api.start(flow="plan")
    await system.has_seen(1), await agents["book"].request(), await agents["idle"].request()

    failure_gate.set()
    await until(lambda: agents["idle"].hang_ups)
    call_gate.set(), task_gate.set()

    record = await api.final(task_id)
    assert list(states(record).values()) == ["compensated", "compensated", "cancelled", "failed"]
    assert [each["payload"] for each in agents["unbook"].requests] == ["room 7"]
    assert requests(system) == [OPENED, "DELETE /tickets/1"]


async def test_a_cancel_discards_a_held_call(site, outside):
    system = await outside()
    api = await site(ticket("pay", action="pay"), targets=[system.target()])
    held = await api.run(flow="plan")

    await api.act(held["task_id"], "cancel")

    assert states(await api.final(held["task_id"])) == {"pay": "cancelled"}
    assert ([each["state"] for each in await api.calls.log()], system.seen) == (["discarded"], [])


async def test_a_default_result_is_not_undone(site, outside):
    system = await outside(status(429))
    target = system.target(default_result={"number": 0}, retry={"max_attempts": 1})
    api = await site(ticket("open"), step("nobody", "open"), targets=[target])

    record = await api.run(flow="plan")

    assert (record["output"], requests(system)) == ({"number": 0}, [OPENED])


@pytest.mark.parametrize(
    ("decision", "state", "sent", "call_state"),
    [
        ({"output": {"number": 9}}, "succeeded", 1, "delivered"),
        ({"error": "it never arrived"}, "failed", 1, "discarded"),
        ("retry", "succeeded", 2, "delivered"),
        ("discard", "failed", 1, "discarded"),
    ],
)
async def test_an_unknown_call_goes_to_a_person(site, outside, decision, state, sent, call_state):
    system = await outside(hang_up, {"number": 9})
    api = await site(ticket("open"), targets=[system.target()])

    held = await api.run(flow="plan")
    assert held["state"] == "needs_human"
    letter = held["hold"]["pending"]
    if isinstance(decision, str):
        await api.calls.act(letter, decision)
    else:
        await api.decide(held, "resolve", **decision)

    assert ((await api.final(held["task_id"]))["state"], len(system.seen)) == (state, sent)
    assert (await api.calls.get(letter))["state"] == call_state


async def test_a_cancel_does_not_pass_over_an_unknown_call(site, outside):
    system = await outside(hang_up, {})
    api = await site(ticket("open"), targets=[system.target()])
    held = await api.run(flow="plan")

    assert (await api.act(held["task_id"], "cancel"))["hold"] == held["hold"]
    await api.decide(held, "resolve", output={"number": 9})

    assert (await api.final(held["task_id"]))["state"] == "cancelled"
    assert requests(system) == [OPENED, "DELETE /tickets/9"]


@pytest.mark.parametrize(
    ("decision", "code"),
    [
        ({"output": None}, "unrouted"),
        ("retry", "unrouted"),
        ({"error": "no way"}, "compensation_failed"),
        ("discard", "compensation_failed"),
        (None, "compensation_failed"),
    ],
)
async def test_a_failed_compensation_waits_for_a_person_and_the_rest_follow(
    site, outside, decision, code
):
    system = await outside({"number": 1}, {"number": 2}, status(503), {})
    steps = ticket("one"), ticket("two", "one"), step("nobody", "two")
    target = system.target(retry={"max_attempts": 1})
    api = await site(*steps, targets=[target], router={"hold_timeout_sec": 60 if decision else 0.5})

    held = await api.run(flow="plan")
    assert (held["state"], held["hold"]["pending"]["params"]) == ("needs_human", {"id": 2})
    if isinstance(decision, str):
        await api.calls.act(held["hold"]["pending"], decision)
    elif decision:
        verdict = {"hold_id": held["hold"]["hold_id"]}
        for action in ("approve", "deny"):
            assert (await api.call("POST", f"/{held['task_id']}/{action}", verdict))[0] == 409
        await api.decide(held, "resolve", **decision)

    record = await api.final(held["task_id"])
    assert (record["error"]["code"], requests(system)[-1]) == (code, "DELETE /tickets/1")
    if code == "compensation_failed":
        assert await api.refusal("POST", f"/{held['task_id']}/retry", {}) == (409, "wrong_state")


async def test_a_person_can_send_a_compensation_to_another_agent(site):
    api = await site(step("book", compensate={"tags": ["gone"]}), step("nobody", "book"))
    await api.agents.add("book", done("room 7"))
    spare = await api.agents.add("spare")

    held = await api.run(flow="plan")
    await api.decide(held, "resolve", tags=["spare"])

    assert states(await api.final(held["task_id"]))["book"] == "compensated"
    assert [each["payload"] for each in spare.requests] == ["room 7"]


async def test_a_compensation_that_needs_approval_holds_the_run(site, outside):
    system = await outside()
    steps = ticket("open", compensate={"call": call("pay")}), step("nobody", "open")
    api = await site(*steps, targets=[system.target()])

    held = await api.run(flow="plan")
    await api.decide(held, "approve")

    assert (await api.final(held["task_id"]))["state"] == "unrouted"
    assert requests(system) == [OPENED, "POST /payments"]


async def test_steps_that_end_in_one_commit_are_each_undone_once(site, outside, faults):
    system = await outside(*({"number": n} for n in (1, 2, 3)), status(404), {})
    steps = [ticket(name) for name in "zyx"]
    api = await site(*steps, step("nobody", *"zyx"), targets=[system.target()])

    async def let_all_calls_end(_, access):  # before the run looks at any
        if getattr(access, "__name__", "") == "pending" and system.seen:
            await asyncio.sleep(0.1)

    faults.before.append(let_all_calls_end)
    await api.decide(held := await api.run(flow="plan"), "resolve", output=None)

    assert [*states(await api.final(held["task_id"])).values()] == [*["compensated"] * 3, "failed"]
    assert sorted(requests(system)[3:]) == [f"DELETE /tickets/{n}" for n in (1, 2, 3)]
