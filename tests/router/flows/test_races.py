"""Two things that happen at once, in the order that is least convenient."""

import pytest

from agent_reach_router.flows import items
from agent_reach_router.journal.script import Sql
from tests.router.flows.stage import call, requests, states, step, ticket
from tests.router.gateway.stage import hang_up, status
from tests.router.tasks.stage import Gate, ending, until

pytestmark = pytest.mark.journals("sqlite")


def is_refresh(access):
    return getattr(access, "__name__", "") == "waits_if_unchanged"


async def test_a_call_that_ends_before_the_run_hears_of_its_approval_frees_the_run(
    faults, site, outside
):
    system = await outside()
    api = await site(step("pay", call=call("pay")), targets=[system.target()])
    held = await api.run(flow="plan")

    deaf = faults.freeze(is_refresh, only_that=True)
    await api.calls.act(held["hold"]["pending"], "approve", hold_id=held["hold"]["hold_id"])
    deaf.thaw()

    assert (await api.final(held["task_id"]))["state"] == "succeeded"


async def test_a_wakeup_that_comes_as_the_run_is_let_go_is_not_lost(faults, site):
    api, gate = await site(step("slow")), Gate()
    await api.agents.add("slow", gate)
    parking = faults.freeze(lambda it: getattr(it, "events", None) == [], only_that=True)
    task_id = await api.start(flow="plan")
    await until(lambda: parking.journal)

    gate.set()
    await until(lambda: api.ids(parent_task_id=task_id, state="succeeded"))
    parking.thaw()

    assert (await api.final(task_id))["state"] == "succeeded"


async def test_a_dead_letter_that_got_through_is_undone_whatever_the_hold_was_told(
    faults, site, outside
):
    system = await outside(hang_up, {"number": 9}, {})
    api = await site(ticket("open"), step("nobody", "open"), targets=[system.target()])
    held = await api.run(flow="plan")

    deaf = faults.freeze(is_refresh, only_that=True)
    await api.calls.act(held["hold"]["pending"], "retry")
    await api.decide(held, "resolve", error="it never arrived")
    deaf.thaw()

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
    await api.act(held["task_id"], "pause")  # which has it polled again
    await api.act(held["task_id"], "resume")
    await api.run(flow="unknown")
    await api.decide(held, "resolve", output=None)

    assert ending(await api.final(held["task_id"])) == ("unrouted", "unrouted")
    assert len(await api.events(held["task_id"], "held")) == 1


async def test_a_fault_in_the_router_fails_a_step_and_skips_no_compensation(
    site, outside, monkeypatch
):
    system, content = await outside(), items.StepItem.content
    monkeypatch.setattr(
        items.StepItem,
        "content",
        lambda piece: 1 / 0 if piece.step_id == "bad" else content(piece),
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


@pytest.mark.journals("sqlite", "postgres")
async def test_a_router_that_lost_the_run_just_before_a_call_does_not_make_it(
    faults, site, outside
):
    system, tries = await outside(), []

    def give_away():
        yield Sql("INSERT INTO routers VALUES ('other', unix_now() + 600)")
        yield Sql("UPDATE tasks SET owner = 'other', revision = revision + 1")

    async def frozen_meanwhile(journal, access):
        if getattr(getattr(access, "script", None), "__name__", "") == "claim":
            await journal.write(give_away())
            tries.append(access)

    faults.before.append(frozen_meanwhile)
    api = await site(ticket("open"), targets=[system.target()])
    await api.start(flow="plan")
    await until(lambda: tries)
    await api.run(flow="unknown")  # by its commit, the claim's is over

    assert (await api.calls.log(), system.seen) == ([], [])
