"""Steps that wait for an answer, a signal or a time."""

import asyncio
import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest

from agent_reach import AsyncClient, Task
from agent_reach_router.flows import run
from benchmarks.processes import Deployment
from tests.router.flows.stage import call, requests, states, step, ticket
from tests.router.tasks.stage import Gate, echo, ending, failed, until


@pytest.fixture(autouse=True)
def _let_runs_go_at_once(monkeypatch):
    monkeypatch.setattr(run, "_LINGER_SEC", 0)


def ask(step_id, *needs, question="Which?", schema=None, **more):
    return step(step_id, *needs, ask={"question": question, "schema": schema}, **more)


def receive(step_id, *needs, signal=None, **more):
    return step(step_id, *needs, receive={"signal": signal or step_id}, **more)


def soon(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


async def holds(api, task_id, count):
    async def all_open():
        found = (await api.get(task_id))["holds"]
        return len(found) == count and found

    return await until(all_open)


async def test_a_run_asks_receives_and_sleeps(site):
    plans = {"enum": ["team", "enterprise"]}
    api = await site(
        ask("plan", question="Which plan for {input.name} ({input.seats}) {'{'}?", schema=plans),
        receive("signed", "plan", signal="signed-{steps.plan}"),
        step("pause", "signed", sleep={"duration_sec": 0.05}),
        step("date", "pause", sleep={"until": "input.at"}),
        step("never", sleep={"duration_sec": 3600}, when="`false`"),
        flow={"output": "steps.date"},
    )
    at = soon(0.4)

    held = await api.run(flow="plan", payload={"name": "Acme", "seats": 5, "at": at})
    task_id, question = held["task_id"], "Which plan for Acme (5) {?"
    assert held["state"] == "awaiting_input"
    assert held["hold"]["pending"] == {"question": question, "schema": plans, "step_id": "plan"}
    wrong = {"hold_id": held["hold"]["hold_id"], "answer": "gold"}
    assert await api.refusal("POST", f"/{task_id}/answer", wrong) == (422, "invalid_answer")
    await api.decide(held, "answer", answer="team")
    assert (await api.reaches(task_id, "waiting"))["waiting_for"]["wanted"] == "signed-team"
    await api.act(task_id, "signals", name="signed-team", data={"by": "kim"})

    record = await api.final(task_id)
    assert record["output"] == {"by": "kim"}
    assert datetime.fromisoformat(record["finished_at"]) >= datetime.fromisoformat(at)
    begun = [each["data"]["step_id"] for each in await api.events(task_id, "wait_started")]
    assert begun == ["plan", "signed", "pause", "date"]


async def test_like_questions_get_their_own_answers_and_early_signals_are_kept(site):
    api = await site(
        ask("left"),
        ask("right"),
        ask("each", for_each="input", question="{item}?"),
        receive("votes", "left", for_each="input", max_concurrency=1),
        flow={"output": "steps"},
    )
    task_id = await api.start(flow="plan", payload=["a", "b"])
    for data in (None, 2):
        await api.act(task_id, "signals", name="votes", data=data)

    for hold in reversed(await holds(api, task_id, 4)):
        answer = "{step_id} {question}".format(**hold["pending"])
        await api.act(task_id, "answer", hold_id=hold["hold_id"], answer=answer)

    assert (await api.final(task_id))["output"] == {
        "left": "left Which?",
        "right": "right Which?",
        "each": ["each a?", "each b?"],
        "votes": [None, 2],
    }


@pytest.mark.parametrize(("wait", "state"), [(ask, "awaiting_input"), (receive, "waiting")])
async def test_a_branch_goes_on_beside_a_wait_and_a_cancel_closes_it(site, outside, wait, state):
    system, gate = await outside(), Gate()
    steps = wait("wait"), step("one"), ticket("two", "one")
    api = await site(*steps, targets=[system.target()])
    agent = await api.agents.add("one", gate)

    task_id = await api.start(flow="plan")
    await agent.request()
    await until(lambda: api.events(task_id, "wait_started"))
    gate.set()

    async def has_only_the_wait_left():
        record = await api.get(task_id)
        return states(record)["two"] == "succeeded" and record["state"] == state

    await until(has_only_the_wait_left)
    assert not await api.events(task_id, "woken")  # it was `running` while the branch was
    record = await api.act(task_id, "cancel")

    assert (record["state"], record["holds"], record["waiting_for"]) == ("cancelled", [], None)
    assert list(states(record).values()) == ["cancelled", "succeeded", "compensated"]
    assert requests(system) == ["POST /tickets", "DELETE /tickets/1"]
    [ended] = await api.events(task_id, "wait_ended")
    assert ended["data"]["outcome"] == "withdrawn"


async def test_a_held_call_stops_new_steps_though_a_question_is_older(site, outside):
    system = await outside()
    api = await site(
        ask("question"),
        receive("go"),
        step("pay", "go", call=call("pay")),
        receive("other"),
        receive("after", "other"),
        targets=[system.target()],
    )
    task_id = (await api.run(flow="plan"))["task_id"]
    await api.act(task_id, "signals", name="go")
    await holds(api, task_id, 2)
    await api.act(task_id, "signals", name="other")

    async def steps_after_the_signal():
        found = states(await api.get(task_id))
        return found["other"] == "succeeded" and found

    assert (await until(steps_after_the_signal))["after"] == "pending"


async def test_redaction_hides_values_in_waits_but_leaves_the_schema_whole(site, outside):
    system, schema = await outside(), {"properties": {"pin": {"type": "string"}}}
    api = await site(
        ask("new", question="In place of {input.pin}?", schema=schema),
        receive("sure", "new", signal="sure-{steps.new.pin}"),
        step("set", "sure", call=call("create", "steps.new")),
        targets=[system.target(redact=["pin"])],
    )

    held = await api.run(flow="plan", payload={"pin": "old-pin"})
    assert held["hold"]["pending"]["schema"] == schema
    await api.decide(held, "answer", answer={"pin": "new-pin"})
    waiting = await api.reaches(held["task_id"], "waiting")
    await api.act(held["task_id"], "signals", name="sure-new-pin")

    assert "-pin" not in str([held, waiting, await api.final(held["task_id"])])
    assert "-pin" not in str(await api.events(held["task_id"]))
    assert system.seen[0].json == {"pin": "new-pin"}


async def test_a_timeout_fails_the_step_unless_it_says_how_to_go_on(site, outside):
    system, undo = await outside(), {"call": call("create")}
    api = await site(
        ask("plan", timeout_sec=0.05, on_timeout="input.usual", compensate=undo),
        receive("signed", "plan", timeout_sec=0.05),
        targets=[system.target()],
    )

    record = await api.final(await api.start(flow="plan", payload={"usual": "team"}))

    assert ending(record) == ("failed", "wait_timeout")
    assert record["error"]["detail"].startswith("step signed: the signal signed did not come by")
    assert (record["steps"][0]["output"], system.seen) == ("team", [])


async def test_a_retry_replays_what_came_and_gets_the_signals_of_the_run_that_failed(site):
    api = await site(
        ask("names", for_each="input", question="{item}?"),
        receive("go"),
        step("work", "go"),
        receive("early", "work"),
        receive("late", "early"),
        step("pause", sleep={"duration_sec": 3600}),
    )
    await api.agents.add("work", failed(False), echo)
    first = await api.start(flow="plan", payload=["a", "b"])
    answered, left = await holds(api, first, 2)
    await api.act(first, "answer", hold_id=answered["hold_id"], answer="kept")
    await api.act(first, "signals", name="go", data=0)
    assert (await api.final(first))["state"] == "failed"
    await api.act(first, "signals", name="early", data=1)

    second = (await api.ok("POST", f"/{first}/retry", {}, wait=0))["task_id"]
    [again] = await holds(api, second, 1)
    assert again["reason"] == left["reason"]
    await api.act(second, "answer", hold_id=again["hold_id"], answer="new")
    await api.act(first, "signals", name="late", data=2)

    async def outputs():
        record = await api.get(second)
        is_asleep = (record["waiting_for"] or {}).get("reason") == "timer"
        return is_asleep and states(record)["late"] == "succeeded" and record["steps"]

    names, *rest = [each["output"] for each in await until(outputs)]
    assert (sorted(names), rest) == (["kept", "new"], [0, 0, 1, 2, None])
    begun = [
        each["data"] for run in (first, second) for each in await api.events(run, "wait_started")
    ]
    before, after = [each["until"] for each in begun if each["kind"] == "timer"]
    assert before == after


@pytest.mark.parametrize(
    ("wait", "complaint"),
    [
        ({"receive": {"signal": "paid-{input.id}"}}, "{input.id} is null"),
        ({"sleep": {"until": "input.n"}}, "until must be a time with its zone"),
        ({"sleep": {"until": "9999-01-01T00:00:00Z"}}, "ten years"),
        ({"sleep": {"duration_sec": "input.n"}}, "not -1"),
    ],
)
async def test_a_value_that_cannot_be_waited_for_fails_its_step(site, wait, complaint):
    api = await site(step("wait", **wait))

    record = await api.run(flow="plan", payload={"n": -1})

    assert ending(record) == ("failed", "bad_expression")
    assert complaint in record["error"]["detail"]


async def test_a_run_starts_at_its_time_takes_its_turn_and_hands_on_whose_it_is(site):
    api = await site(step("work"), receive("go", "work"))
    agent = await api.agents.add("work", gate := Gate())
    whose = {"session_id": "chat", "labels": {"team": "red"}, "on_behalf_of": "kim"}

    at = soon(0.2)
    first = await api.start(flow="plan", start_at=at, **whose)
    never = await api.start(flow="plan", start_at=soon(3600), **whose)
    assert (await api.get(never))["waiting_for"]["reason"] == "start_at"
    assert (await api.act(never, "cancel"))["state"] == "cancelled"
    assert whose.items() <= (await agent.request()).items()
    second = await api.start(flow="plan", **whose)
    await until(lambda: api.events(second, "waiting"))
    assert ((await api.get(second))["state"], len(agent.requests)) == ("queued", 1)
    gate.set()

    await api.reaches(second, "waiting")  # the first waits, and has let it go
    for task_id in (first, second):
        await api.act(task_id, "signals", name="go")
        record = await api.final(task_id)
        assert record["state"] == "succeeded"
        assert datetime.fromisoformat(record["steps"][0]["started_at"]) >= datetime.fromisoformat(
            at
        )
    assert len(await api.ids(label="team:red", on_behalf_of="kim", session_id="chat")) == 5


async def test_a_waiting_run_has_no_router_no_clock_and_survives_a_kill(exits):
    steps = [receive("go"), ask("name"), step("pause", "go", "name", sleep={"duration_sec": 0})]
    flows = [{"id": "plan", "steps": steps, "output": "[steps.go, steps.name]"}]
    site = await asyncio.to_thread(exits.enter_context, Deployment({"flows": flows}))
    client = await exits.enter_async_context(AsyncClient(site.router_url))
    held = await client.submit_task(Task(flow="plan", timeout_sec=60))
    with contextlib.closing(sqlite3.connect(next(site.dir.rglob("journal.sqlite")))) as journal:
        query = "SELECT owner, due_at FROM tasks"
        await until(lambda: journal.execute(query).fetchall() == [(None, None)])

    site.router.kill()
    await asyncio.to_thread(site.router.start)
    await client.signal(held.task_id, "go", 1)
    await client.answer(held.task_id, held.hold.hold_id, "kim")

    assert (await client.wait(held.task_id)).output == [1, "kim"]
