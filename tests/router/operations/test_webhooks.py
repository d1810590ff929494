"""One `held` webhook for each hold, and what they cost while they wait to be sent."""

import asyncio
import contextlib
import sqlite3
from typing import Literal

import pytest
from a2a.types import ListTasksRequest

from agent_reach import Hop, Task
from tests.router.api.clients import a2a_client, all_of, message
from tests.router.flows.stage import call, step
from tests.router.gateway.stage import BUSY, status
from tests.router.journal.test_values import LARGE, copies
from tests.router.operations.test_holds import holds
from tests.router.tasks.stage import until


def hook(receiver, *events):
    return [{"url": receiver.url, "secret": "a secret", "events": events}]


async def all_sent(api, receiver):
    """The `data` of each message, once the outbox is empty."""

    async def is_empty():
        async with api.session.get(f"{api.url}/metrics") as reply:
            return 'agent_reach_backlog{kind="webhooks"} 0' in await reply.text()

    await until(is_empty)
    return [*{each.headers["webhook-id"]: each.json["data"] for each in receiver.seen}.values()]


def count(tmp_path, table):
    with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal:
        return journal.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


async def test_each_hold_of_a_tree_is_told_of_once_and_as_it_opens(site, outside):
    system, receiver = await outside(), await outside()
    gates = step("a", approval_required=True), step("b", approval_required=True)
    api = await site(*gates, targets=[system.target()], webhooks=hook(receiver, "held"))
    agent = api.cluster.agent()
    for name in "ab":
        agent.skill(name)(lambda: None)

    @agent.skill
    async def busy(hop: Hop):
        payments = (hop.areach("tickets", "pay", {"n": n}) for n in (1, 2))
        await asyncio.gather(*payments, hop.aask("Who?"), hop.aask("When?"))

    @agent.skill
    async def top(hop: Hop):
        await asyncio.gather(*map(hop.adelegate, (Task(skill_id="busy"), Task(flow="plan"))))

    root = await api.start("top")
    found = await holds(api, root, 6)
    await receiver.has_seen(6)
    for hold in found:
        action, more = ("answer", {"answer": "x"}) if hold["kind"] == "input" else ("approve", {})
        await api.act(root, action, hold_id=hold["hold_id"], **more)
    assert (await api.final(root))["state"] == "succeeded"

    told = sorted(await all_sent(api, receiver), key=lambda each: each["hold"]["hold_id"])
    states = {"input": "awaiting_input", "approval": "awaiting_approval"}
    assert [(each["task_id"], each["state"], each["hold"], each["holds"]) for each in told] == [
        (each["task_id"], states[each["kind"]], each, [each]) for each in found
    ]


@pytest.mark.journals("sqlite")
async def test_unsent_webhooks_hold_no_copy_and_outlast_retention(site, outside, tmp_path):
    system, receiver = await outside(), await outside(status(503))
    api = await site(
        step("pay", call=call("pay", "{n: item}"), for_each="input.items"),
        targets=[system.target()],
        webhooks=hook(receiver, "held", "finished"),
        router={"retention_days": {"tasks": 0.01 / 86400}},
        data_dir=str(tmp_path),
    )
    task_id = await api.start(flow="plan", payload={"items": [1, 2, 3], "text": LARGE})
    await holds(api, task_id, 3)
    await api.act(task_id, "cancel")
    assert (count(tmp_path, "outbox"), copies(tmp_path, LARGE)) == (4, 1)

    receiver.answers = [{}]
    await until(lambda: count(tmp_path, "outbox") == 0)

    told = {each.headers["webhook-id"]: each.json["data"] for each in receiver.seen}.values()
    assert sorted((each["state"], bool(each["finished_at"])) for each in told) == [
        *[("awaiting_approval", False)] * 3,
        ("cancelled", True),
    ]
    assert {each["request"]["payload"]["text"] for each in told} == {LARGE}
    assert count(tmp_path, "outbox_records") == 0
    await until(lambda: copies(tmp_path, LARGE) == 0)


async def test_a_step_that_is_only_throttled_is_no_dead_letter(site, outside):
    system, receiver = await outside(BUSY, BUSY, {}, BUSY), await outside()
    api = await site(
        step("open", call=call("create")),
        targets=[system.target(retry={"max_attempts": 1})],
        webhooks=hook(receiver, "dead_letter"),
    )
    assert ((await api.run(flow="plan"))["state"], len(system.seen)) == ("succeeded", 3)
    await api.calls.reach(request_id="alone")

    await receiver.has_seen(1)
    assert [each["request_id"] for each in await all_sent(api, receiver)] == ["alone"]


async def test_a_subtasks_question_is_masked_in_webhooks_lists_and_refusals(site, outside):
    system, receiver = await outside(), await outside()
    api = await site(
        step("check", call=call("create")),
        step("confirm", "check", payload="input"),
        targets=[system.target(redact=["pin"])],
        webhooks=hook(receiver, "held"),
    )
    agent = api.cluster.agent()

    @agent.skill
    def confirm(pin: str, hop: Hop):
        hop.ask(f"Is it {pin}?", returns=Literal[pin, "no"])

    @agent.skill
    def top(hop: Hop):
        hop.delegate(Task(flow="plan", payload={"pin": "s3cret"}))

    async with a2a_client(api.url) as client:
        await all_of(client.send_message(message(skill_id="top")))
        listed = await client.list_tasks(ListTasksRequest())
    held = await api.get(listed.tasks[0].id)
    body = {"hold_id": held["hold"]["hold_id"], "answer": "maybe"}
    refused = await api.call("POST", f"/{held['task_id']}/answer", body)

    for shown in map(str, (await all_sent(api, receiver), listed, refused)):
        assert "[redacted]" in shown and "s3cret" not in shown
