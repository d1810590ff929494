"""Two things that happen at once, in the order that is least convenient."""

import asyncio

import pytest

from agent_reach.protocol.tasks import Resolution
from agent_reach_router.flows import decisions, pieces, rules
from agent_reach_router.flows.run import FlowRun
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.journal.script import Sql
from agent_reach_router.tasks.engine import Engine
from tests.router.flows.stage import call, requests, states, step, ticket
from tests.router.gateway.stage import hang_up, status
from tests.router.tasks.stage import Gate, ending, until

pytestmark = pytest.mark.journals("sqlite")


async def test_a_call_that_ends_before_the_news_of_its_approval_comes_frees_the_run(
    site, outside, monkeypatch
):
    system = await outside()
    api = await site(step("pay", call=call("pay")), targets=[system.target()])
    held = await api.run(flow="plan")

    monkeypatch.setattr(Engine, "poke", lambda *_: None)  # as when another router approves
    await api.calls.act(held["hold"]["pending"], "approve", hold_id=held["hold"]["hold_id"])

    assert (await api.final(held["task_id"]))["state"] == "succeeded"


async def test_a_dead_letter_that_got_through_is_undone_whatever_the_hold_was_told(
    site, outside, monkeypatch
):
    system, wait = await outside(hang_up, {"number": 9}, {}), Gateway.wait

    async def slow_to_notice(gateway, call, while_in, timeout_sec):
        if "unknown" in while_in:
            await Gate().wait()
        return await wait(gateway, call, while_in, timeout_sec)

    monkeypatch.setattr(Gateway, "wait", slow_to_notice)
    api = await site(ticket("open"), step("nobody", "open"), targets=[system.target()])
    held = await api.run(flow="plan")

    await api.calls.act(held["hold"]["pending"], "retry")
    await api.decide(held, "resolve", error="it never arrived")

    assert states(await api.final(held["task_id"]))["open"] == "compensated"
    assert requests(system)[2:] == ["DELETE /tickets/9"]


async def test_a_question_keeps_its_hold_through_a_restart(site, outside, tmp_path):
    system = await outside({"number": 1}, status(404))
    steps = ticket("open"), step("nobody", "open")
    settings = {"targets": [system.target()], "data_dir": str(tmp_path)}
    first = await site(*steps, router={"lease_sec": 0.2}, **settings)
    held = await first.run(flow="plan")
    await first.cluster.__aexit__(None, None, None)

    api = await site(*steps, router={"lease_sec": 0.2}, **settings)
    await until(lambda: api.events(held["task_id"], "taken_over"))
    await api.run(flow="unknown")  # by its commit, the errand has had its look
    await api.decide(held, "resolve", output=None)

    assert ending(await api.final(held["task_id"])) == ("unrouted", "unrouted")
    assert len(await api.events(held["task_id"], "held")) == 1


async def test_a_fault_in_the_router_fails_a_step_and_skips_no_compensation(
    site, outside, monkeypatch
):
    system, content = await outside(), pieces.Piece.content
    monkeypatch.setattr(
        pieces.Piece, "content", lambda piece: 1 / 0 if piece.step_id == "bad" else content(piece)
    )
    api = await site(ticket("open"), step("bad", "open"), targets=[system.target()])

    assert ending(await api.run(flow="plan")) == ("failed", "internal_error")
    assert requests(system) == ["POST /tickets", "DELETE /tickets/1"]


async def test_an_agent_cannot_tell_the_next_sub_tasks_id_from_its_own(site):
    api, gate = await site(step("one"), step("two", "one")), Gate()
    one, two = await api.agents.add("one", gate), await api.agents.add("two")
    await api.agents.add("forger")
    task_id = await api.start(flow="plan", payload="real")

    guess = (await one.request())["task_id"].replace("1-one", "2-two")
    await api.run("forger", task_id=guess, payload="forged")
    gate.set()

    assert ((await api.final(task_id))["output"], len(two.requests)) == ("real", 1)


async def test_a_run_that_comes_back_takes_no_word_from_the_workers_that_it_left(
    site, outside, monkeypatch
):
    """Meanwhile another router has heard the person's answer, and discarded the dead letter."""
    system, post, runs = await outside(hang_up, {}), FlowRun._post, []

    def hear_late(run, rule):
        post(run, rule)
        if rule.func is rules.ask:
            runs.append(run)
        if rule.func is rules.fail:
            run.poke()

    monkeypatch.setattr(FlowRun, "_post", hear_late)
    api = await site(ticket("open"), step("nobody", "open"), targets=[system.target()])
    held = await api.run(flow="plan")
    await api.act(held["task_id"], "cancel")
    await until(lambda: len(runs) > 1)
    store = runs[0]._store

    def answer_and_hand_back(entry, settings, now):
        given = Resolution(held["hold"]["hold_id"], output={"number": 9})
        decisions.resolve(given, "someone", entry, settings, now)
        entry.progress.epoch += 2

    async def elsewhere():
        await store.change(await store.load(held["task_id"]), answer_and_hand_back)

    loop = next(iter(runs[0]._workers.values())).get_loop()
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(elsewhere(), loop))
    await api.calls.act(held["hold"]["pending"], "discard")

    assert states(await api.final(held["task_id"]))["open"] == "compensated"


@pytest.mark.journals("sqlite", "postgres")
async def test_a_router_that_lost_the_run_just_before_a_call_does_not_make_it(
    site, outside, monkeypatch
):
    system, reach = await outside(), Gateway.reach

    def give_away():
        yield Sql("INSERT INTO routers VALUES ('other', unix_now() + 600)")
        yield Sql("UPDATE tasks SET owner = 'other'")

    async def frozen_meanwhile(gateway, *args):
        await gateway.store.journal.write(give_away())
        return await reach(gateway, *args)

    monkeypatch.setattr(Gateway, "reach", frozen_meanwhile)
    api = await site(ticket("open"), targets=[system.target()])
    await api.start(flow="plan")

    [refused] = await until(api.calls.log)
    assert (refused["state"], refused["error"]["code"], system.seen) == (
        "refused",
        "taken_over",
        [],
    )
