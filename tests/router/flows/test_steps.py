import asyncio

import pytest

from tests.router.flows.stage import call, requests, states, step, ticket
from tests.router.gateway.stage import status
from tests.router.tasks.stage import Gate, delegate, done, echo, ending, failed, identities, until


async def test_steps_run_side_by_side_and_each_gets_what_it_needs(site):
    api = await site(
        step("first"),
        step("left", "first"),
        step("right", "first", payload="{n: input.n, was: steps.first}"),
        step("last", "left", "right"),
        flow={"output": "[steps.left, steps.right, steps.last]"},
    )
    gate = Gate()
    await api.agents.add("first", done("one"))
    left, right = [await api.agents.add(name, gate) for name in ("left", "right")]
    await api.agents.add("last")

    task_id = await api.start(flow="plan", payload={"n": 2**70}, context={"goal": "g"})
    assert (await left.request())["context"]["goal"] == "g"
    await right.request()
    gate.set()

    record = await api.final(task_id)
    assert record["output"] == ["one", {"n": 2**70, "was": "one"}, {"n": 2**70}]
    assert len(await api.ids(parent_task_id=task_id)) == 4


async def test_a_false_when_skips_its_step_and_all_that_needs_nothing_else(site):
    api = await site(
        step("yes", when="input.zero"),
        step("no", when="input.empty"),
        step("after_no", "no"),
        step("join", "yes", "no", payload="steps"),
    )
    for name in ("yes", "join"):
        await api.agents.add(name)

    payload = {"zero": 0, "empty": []}
    record = await api.run(flow="plan", payload=payload)

    assert list(states(record).values()) == ["succeeded", "skipped", "skipped", "succeeded"]
    assert record["output"] == {"after_no": None, "join": {"yes": payload, "no": None}}


async def test_for_each_keeps_its_order_its_bound_and_its_filter(site):
    api = await site(step("each", for_each="input", when="item != `3`", max_concurrency=2))
    running, most = set(), []

    async def count(request):
        running.add(request["payload"])
        await until(lambda: len(running) > 1 or len(most) > 0)
        most.append(len(running))
        await asyncio.sleep(0.01 * (request["payload"] % 2))
        running.remove(request["payload"])
        return done(request["payload"] * 10)

    await api.agents.add("each", count)

    assert (await api.run(flow="plan", payload=[1, 2, 3, 4, 5]))["output"] == [10, 20, 40, 50]
    assert max(most) == 2
    assert (await api.run(flow="plan", payload=[]))["output"] == []


@pytest.mark.parametrize(
    ("options", "payload", "named"),
    [
        ({"for_each": "input"}, {}, "needs a list"),
        ({"for_each": "input"}, [1, 2, 3], "limits.max_for_each_items"),
        ({"payload": "length(input)"}, 7, "length"),
        ({"when": "input > 'a'"}, 7, "input > 'a'"),
        ({"payload": "[input, input]"}, "x" * 600, "limits.max_body_bytes"),
    ],
)
@pytest.mark.journals("sqlite")
async def test_an_expression_that_fails_fails_its_step(site, options, payload, named):
    limits = {"max_for_each_items": 2, "max_body_bytes": 1000}
    api = await site(step("work", **options), limits=limits)

    record = await api.run(flow="plan", payload=payload)

    assert (ending(record), states(record)) == (("failed", "bad_expression"), {"work": "failed"})
    assert named in record["error"]["detail"]


async def test_approval_shows_what_would_be_sent_and_lets_other_branches_finish(site, outside):
    system = await outside()
    pay = step("pay", approval_required=True, call=call("create", "input"))
    api = await site(step("slow"), pay, targets=[system.target(redact=["pin"])])
    gate = Gate()
    await api.agents.add("slow", gate)

    held = await api.run(flow="plan", payload={"sum": 5, "pin": "1234"})
    assert held["hold"]["pending"]["params"] == {"sum": 5, "pin": "[redacted]"}
    gate.set()

    async def slow_is_done():
        return states(await api.get(held["task_id"]))["slow"] == "succeeded"

    await until(slow_is_done)
    assert not system.seen
    await api.decide(held, "approve")
    assert (await api.final(held["task_id"]))["state"] == "succeeded"
    assert [each.json for each in system.seen] == [{"sum": 5, "pin": "1234"}]


@pytest.mark.parametrize(("decision", "state"), [("approve", "succeeded"), ("deny", "denied")])
async def test_each_call_that_needs_approval_holds_the_run_in_turn(site, outside, decision, state):
    system = await outside()
    api = await site(step("pay", for_each="input", call=call("pay")), targets=[system.target()])

    first = await api.run(flow="plan", payload=[1, 2])
    await api.decide(first, "approve")

    async def held_again():
        record = await api.get(first["task_id"])
        return record["hold"] not in (None, first["hold"]) and record

    await api.decide(await until(held_again), decision)
    assert (await api.final(first["task_id"]))["state"] == state
    assert len(system.seen) == 1 + (decision == "approve")


async def test_the_context_can_ask_for_approval_before_any_step(site):
    api = await site(step("work"))
    agent = await api.agents.add("work")

    held = await api.run(flow="plan", context={"approval_required": True})
    assert (held["state"], agent.requests) == ("awaiting_approval", [])
    await api.decide(held, "approve")

    assert (await api.final(held["task_id"]))["state"] == "succeeded"


async def test_a_pause_takes_effect_between_steps(site):
    api = await site(step("one"), step("two", "one"))
    gate = Gate()
    one, two = await api.agents.add("one", gate), await api.agents.add("two")
    task_id = await api.start(flow="plan")
    await one.request()

    await api.act(task_id, "pause")
    gate.set()

    assert states(await api.reaches(task_id, "paused")) == {"one": "succeeded", "two": "pending"}
    await api.act(task_id, "resume")
    assert ((await api.final(task_id))["state"], len(two.requests)) == ("succeeded", 1)


async def test_a_sub_tasks_hold_stops_the_runs_clock(site):
    api = await site(step("work"))
    await api.agents.add("work", approval_required=True)
    task_id = await api.start(flow="plan", timeout_sec=60)

    await until(lambda: api.events(task_id, "clock_stopped"))
    [child] = await api.ids(parent_task_id=task_id)
    await api.decide(await api.get(child), "approve")

    assert (await api.final(task_id))["state"] == "succeeded"


async def test_a_run_that_cannot_start_says_why(site, outside):
    system = await outside()
    everyone = identities(
        full={"may_use": ["plan"], "allowed_targets": ["tickets"]},
        cannot_undo={"allowed_targets": ["tickets:create"]},
        other={"may_use": ["work"]},
        work={},
    )
    steps = ticket("open"), step("work", "open")
    schema = {"input_schema": {"required": ["order"]}}
    api = await site(*steps, targets=[system.target()], agents=everyone, flow=schema)
    await api.agents.add("work")

    async def outcome(token, flow="plan", payload=None):
        record = await api.as_(token).run(flow=flow, payload=payload or {"order": 1})
        return *ending(record), [(each["code"], each["pointer"]) for each in record["reasons"]]

    assert await outcome("other") == ("unrouted", "unrouted", [("not_permitted", None)])
    assert await outcome("work", "plam") == ("unrouted", "unrouted", [("unknown_flow", None)])
    assert (await outcome("full", payload={"a": 1}))[2] == [("schema_mismatch", "/order")]
    assert await outcome("cannot_undo") == ("failed", "target_not_allowed", [])
    assert not system.seen
    assert await outcome("full") == ("succeeded", None, [])
    both = {"flow": "plan", "tags": ["work"]}
    assert await api.as_("full").refusal("POST", "", both) == (422, "invalid_request")


async def test_a_step_waits_out_a_rate_limit(site, outside):
    system = await outside()
    each = step("each", for_each="input", call=call("create"))
    api = await site(each, targets=[system.target(rate_limit="2/second")])

    assert (await api.run(flow="plan", payload=[1, 2, 3]))["state"] == "succeeded"
    assert len(system.seen) == 3


async def test_a_handler_can_delegate_to_a_flow(site):
    api = await site(step("work"))
    await api.agents.add("work", done("from the flow"))

    async def boss(request):
        _, record = await delegate(api, request, "", tags=[], flow="plan")
        return done(record["output"])

    await api.agents.add("boss", boss)

    assert (await api.run("boss"))["output"] == "from the flow"


async def test_a_retry_keeps_what_stands_and_does_anew_what_was_undone(site, outside):
    system = await outside({"number": 1}, status(400), {}, {"number": 2}, {})
    steps = step("plain"), ticket("open", "plain"), step("note", "open", call=call("search"))
    api = await site(*steps, targets=[system.target()])
    plain = await api.agents.add("plain", echo)

    first = await api.run(flow="plan")
    second = await api.act(first["task_id"], "retry")

    assert (ending(first), second["state"]) == (("failed", "call_failed"), "succeeded")
    assert len(plain.requests) == 1
    opened, noted = "POST /tickets", "POST /search"
    assert requests(system) == [opened, noted, "DELETE /tickets/1", opened, noted]


async def test_a_retry_repeats_only_the_items_that_came_to_nothing(site, outside):
    system = await outside({}, status(400), {})
    each = step("each", for_each="input", max_concurrency=1, call=call("create", "{n: item}"))
    api = await site(each, targets=[system.target()])

    first = await api.run(flow="plan", payload=[1, 2, 3])
    second = await api.act(first["task_id"], "retry")

    assert (first["state"], second["state"]) == ("failed", "succeeded")
    assert [each.json["n"] for each in system.seen] == [1, 2, 2, 3]


async def test_a_retry_repeats_no_sub_task_that_succeeded(site):
    api = await site(step("each", for_each="input", max_concurrency=1))
    agent = await api.agents.add("each", echo, failed(False), echo, failed(False), echo)

    record = await api.run(flow="plan", payload=[1, 2, 3])
    for _ in range(2):
        record = await api.act(record["task_id"], "retry")

    assert record["output"] == [1, 2, 3]
    assert [each["payload"] for each in agent.requests] == [1, 2, 2, 3, 3]


async def test_a_run_has_one_retry_because_a_second_would_count_on_what_that_has_undone(
    site, outside
):
    system = await outside()
    api = await site(ticket("open"), step("late", "open"), targets=[system.target()])
    first = (await api.run(flow="plan"))["task_id"]
    second = (await api.act(first, "retry", task_id="again"))["task_id"]
    await api.agents.add("late")

    code, problem = await api.call("POST", f"/{first}/retry", {})
    assert (code, second in problem["detail"]) == (409, True)
    assert (await api.act(first, "retry", task_id="again"))["task_id"] == second
    assert (await api.act(second, "retry"))["state"] == "succeeded"
    assert [each.method for each in system.seen] == ["POST", "DELETE", "POST", "DELETE", "POST"]


async def test_a_step_that_is_throttled_is_sent_again_and_nothing_is_undone(site, outside):
    system = await outside({"number": 1}, *[status(429)] * 4, {"number": 2})
    target = system.target(retry={"max_attempts": 1})
    api = await site(ticket("first"), ticket("second", "first"), targets=[target])

    run = await api.run(flow="plan")

    assert (run["state"], requests(system)) == ("succeeded", ["POST /tickets"] * 6)
