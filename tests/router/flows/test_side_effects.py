"""A flow's calls happen once, are reported as they went, and are shown as their target says."""

import asyncio
import json
import re

import pytest

from agent_reach import Hop, Task
from tests.router.flows.stage import call, requests, states, step, ticket
from tests.router.gateway.stage import Gate, hang_up, status
from tests.router.tasks.stage import done, ending, failed, identities, until

ONCE = {"max_attempts": 1}


async def test_a_redirect_fails_its_step(site, outside):
    system = await outside(status(308, Location="https://elsewhere.example/refunds"))
    api = await site(ticket("refund"), targets=[system.target()])

    run = await api.run(flow="plan")

    assert (ending(run), requests(system)) == (("failed", "call_failed"), ["POST /tickets"])
    assert "https://elsewhere.example/refunds" in run["error"]["detail"]


@pytest.mark.parametrize("through", ["call", "run"])
async def test_a_lost_payment_that_did_arrive_counts_and_is_undone(site, outside, through):
    system = await outside(hang_up, {})
    api = await site(ticket("pay"), step("ship", "pay"), targets=[system.target()])
    held = await api.run(flow="plan")

    finding = {"applied": True, "result": {"number": 9}}
    if through == "call":
        await api.calls.act(held["hold"]["pending"], "resolve", **finding)
    else:
        await api.decide(held, "resolve", **finding)

    assert states(await api.final(held["task_id"])) == {"pay": "compensated", "ship": "failed"}
    assert requests(system) == ["POST /tickets", "DELETE /tickets/9"]


@pytest.mark.parametrize("applied", [True, False])
@pytest.mark.parametrize("after_an_undo", [True, False])
async def test_a_retry_asks_about_a_payment_that_was_given_up_in_doubt(
    site, outside, applied, after_an_undo
):
    system = await outside(lambda request: {"number": 1})
    bank = await outside(hang_up, {"paid": "again"})
    pay = {"target": "bank", "action": "create"}
    first = ticket("reserve") if after_an_undo else step("reserve", call=call("create"))
    api = await site(
        first, step("pay", "reserve", call=pay), targets=[system.target(), bank.target("bank")]
    )
    held = await api.run(flow="plan")
    await api.calls.act(held["hold"]["pending"], "discard")
    await api.final(held["task_id"])

    asking = await api.act(held["task_id"], "retry")
    assert (asking["state"], len(bank.seen)) == ("needs_human", 1)
    finding = {"applied": True, "result": {"paid": "first"}} if applied else {"applied": False}
    await api.decide(asking, "resolve", **finding)

    run = await api.final(asking["task_id"])
    assert (run["output"], len(bank.seen)) == (
        ({"paid": "first"}, 1) if applied else ({"paid": "again"}, 2)
    )


@pytest.mark.parametrize("by", ["step", "agent"])
async def test_the_dead_letter_of_a_run_that_was_rolled_back_is_not_sent(site, outside, by):
    system, depot = await outside(), await outside(status(502))
    ship = {"call": {"target": "depot", "action": "create"}} if by == "step" else {}
    targets = [system.target(), depot.target("depot", retry=ONCE | {"statuses": [502]})]
    api = await site(ticket("charge"), step("ship", "charge", **ship), targets=targets)

    @api.cluster.agent().skill("ship")
    def ship_it(hop: Hop):
        hop.reach("depot", "create")

    run = await api.run(flow="plan")
    [dead] = await api.calls.log(state="failed")
    depot.answers, sent = [{}], len(depot.seen)
    refusal = await api.calls.act(dead, "retry")

    assert (refusal.problem, len(depot.seen)) == ((409, "rolled_back"), sent)
    assert run["task_id"] in refusal["detail"]
    assert (await api.act(run["task_id"], "retry"))["state"] == "succeeded"


async def test_what_a_delegated_run_has_undone_is_done_anew_and_the_rest_is_not(site, outside):
    system = await outside()
    log = step("log", call=call("replace", "{id: `1`}"))
    api = await site(
        log, ticket("charge", "log"), step("ship", "charge"), targets=[system.target()]
    )
    await api.agents.add("ship", failed(False), done())

    @api.cluster.agent().skill
    def supervisor(hop: Hop):
        run = hop.delegate(Task(flow="plan", payload={"words": hop.attempt}))
        assert run.state == "succeeded"

    assert (await api.run("supervisor"))["state"] == "succeeded"
    assert [each.method for each in system.seen] == ["PUT", "POST", "DELETE", "POST"]


async def test_a_run_asks_before_it_undoes_what_its_replacement_counts_on(site, outside):
    system = await outside()
    api = await site(
        ticket("charge"), step("ship", "charge", approval_required=True), targets=[system.target()]
    )
    await api.agents.add("ship")

    @api.cluster.agent().skill
    async def supervisor(hop: Hop):
        asking = hop.adelegate(Task(flow="plan", payload={"words": hop.attempt}))
        await asyncio.wait_for(asking, 1 if hop.attempt == 1 else None)

    async def both_runs():
        return len(held := await api.ids(state="awaiting_approval")) == 2 and held

    task_id = await api.start("supervisor")
    replacement, abandoned = await until(both_runs)
    await api.decide(await api.get(replacement), "approve")

    assert (await api.final(task_id))["state"] == "succeeded"
    assert "counts on" in (await api.reaches(abandoned, "needs_human"))["hold"]["reason"]
    assert requests(system) == ["POST /tickets"]


async def test_what_a_target_redacts_is_masked_wherever_a_run_copies_it(site, outside):
    card, pin = "4111-1111-1111", "73915"
    system = await outside({"card": card, "said": f"the pin {pin} is good"})
    other, receiver = await outside(), await outside()
    api = await site(
        step("pay", call=call("create", "{pin: input.code}")),
        step("mail", "pay", payload="{text: steps.pay.card, all: steps.pay}"),
        step("log", "mail", call={"target": "log", "action": "create", "params": "steps.mail"}),
        flow={"output": "steps.pay"},
        targets=[system.target(redact=["card", "pin"]), other.target("log")],
        webhooks=[{"url": receiver.url, "secret": "s"}],
        service_token="between",
        agents=identities(ann={"allowed_targets": ["*"]}, mail={}, boss={"roles": ["operator"]}),
    )
    mail = await api.agents.add("mail")
    ann, boss = api.as_("ann"), api.calls.as_("boss")

    run = await ann.run(flow="plan", payload={"code": pin})
    await receiver.has_seen(2)

    assert run["output"]["card"] == mail.requests[0]["payload"]["text"] == card
    assert other.seen[0].json["text"] == card
    shown = [run["steps"], await boss.log(), [each.json for each in receiver.seen]]
    shown.append(await boss.send("GET", "/v1/tasks"))
    for task_id in await ann.ids():
        shown += [await boss.tasks.final(task_id), await boss.tasks.events(task_id)]
        for page in (f"/tasks/{task_id}", f"/tasks/{task_id}/record"):
            headers = {"Authorization": "Bearer boss"}
            async with api.session.get(api.cluster.registry_url + page, headers=headers) as reply:
                assert reply.status == 200
                shown.append(await reply.text())
    assert (card in json.dumps(shown), f"pin {pin}" in json.dumps(shown)) == (False, False)


async def test_a_replacement_does_not_join_a_charge_that_is_being_undone(site, outside):
    undoing = Gate()
    system = await outside({"number": 1}, undoing, {"number": 2})
    api = await site(ticket("charge"), step("ship", "charge"), targets=[system.target()])
    await api.agents.add("ship", failed(False), done())

    @api.cluster.agent().skill
    async def supervisor(hop: Hop):
        run = asyncio.ensure_future(hop.adelegate(Task(flow="plan", payload={"n": hop.attempt})))
        if hop.attempt == 1:
            await system.has_seen(2)
            run.cancel()
            raise RuntimeError
        await run

    assert (await api.run("supervisor"))["state"] == "succeeded"
    undoing.set()
    assert [each.method for each in system.seen] == ["POST", "DELETE", "POST"]


async def test_items_that_followed_an_undone_step_are_done_anew(site, outside):
    system, mail = await outside(), await outside({}, status(422), {})
    send = {"target": "mail", "action": "create", "params": "{n: item}"}
    each = step("mail", "open", call=send, for_each="`[0, 1]`", max_concurrency=1)
    api = await site(ticket("open"), each, targets=[system.target(), mail.target("mail")])

    await api.act((await api.run(flow="plan"))["task_id"], "retry")

    assert [each.json["n"] for each in mail.seen] == [0, 1, 0, 1]


async def test_a_reply_that_the_undoing_needs_is_asked_for(site, outside):
    api = await site(ticket("pay"), targets=[(await outside(hang_up)).target()])
    held = await api.run(flow="plan")

    refusal = await api.calls.act(held["hold"]["pending"], "resolve", applied=True)

    assert (refusal.status, refusal["errors"][0]["pointer"]) == (422, "/result")


async def test_a_refused_compensation_can_be_sent_again(site, outside):
    system = await outside({"number": 1}, status(402), {})
    api = await site(ticket("pay"), step("nobody", "pay"), targets=[system.target()])
    held = await api.run(flow="plan")

    await api.calls.act(held["hold"]["pending"], "retry")

    assert states(await api.final(held["task_id"]))["pay"] == "compensated"
    assert requests(system) == ["POST /tickets", "DELETE /tickets/1", "DELETE /tickets/1"]


async def test_the_secrets_of_many_items_are_masked_in_a_hold_and_its_events(site, outside):
    cards = iter(range(41110000, 41119999))
    system = await outside(lambda request: {"card": str(next(cards))})
    undo = {"tags": ["undo"], "payload": "{text: steps.pay.card}"}
    pay = step("pay", call=call("create", "{n: item}"), for_each="input", compensate=undo)
    api = await site(pay, step("nobody", "pay"), targets=[system.target(redact=["card"])])

    def quote(request):
        return {"status": "failed", "error": {"code": "no", "detail": request["payload"]["text"]}}

    await api.agents.add("undo", quote)
    held = await api.run(flow="plan", payload=list(range(40)))

    shown = [await api.get(held["task_id"]), await api.events(held["task_id"])]
    assert held["state"] == "needs_human" and not re.search(r"\b411100\d\d\b", json.dumps(shown))
