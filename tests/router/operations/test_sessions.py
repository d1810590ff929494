"""Sessions, and what a tree knows of whom it works for."""

import asyncio
import threading

from agent_reach import Fail, Hop, Task
from benchmarks.processes import wait_until


def turn(text, **more):
    return Task(skill_id="chat", payload={"text": text}, **{"session_id": "s"} | more)


def test_turns_run_one_at_a_time_in_order_and_see_those_before(cluster, client):
    go, running = threading.Event(), []

    @cluster.agent().skill
    def chat(text: str, hop: Hop):
        running.append(text)
        go.wait(30)
        assert running.pop() == text and not running
        return [
            (each["payload"]["text"], each["state"], len(each["output"])) for each in hop.history
        ]

    ids = [client.submit_task(turn(text), wait=0).task_id for text in "abc"]
    why = wait_until(lambda: client.get_task(ids[2]).waiting_for)
    go.set()

    last = client.wait(ids[2])
    assert (why.reason, len(last.attempts)) == ("earlier_turn", 1)
    assert last.output == [["a", "succeeded", 0], ["b", "succeeded", 1]]
    assert client.submit_task(turn("d", on_behalf_of="kim")).output == []
    assert len(client.list_tasks(session_id="s")) == 4


def test_a_turn_that_waits_lets_the_next_go_and_keeps_the_history_that_it_began_with(
    cluster, client
):
    @cluster.agent().skill(suspend_after_sec=0)
    def chat(text: str, hop: Hop):
        hop.ask(f"{text}?")
        return [each["state"] for each in hop.history]

    first, second = client.submit_task(turn("a")), client.submit_task(turn("b"))
    for held in (first, second):
        client.answer(held.task_id, held.hold.hold_id, "")
        last = client.wait(held.task_id)

    assert last.output == ["awaiting_input"]


def test_a_cancelled_turn_lets_the_next_go(cluster, client):
    @cluster.agent().skill
    async def chat(text: str):
        await asyncio.sleep(600 * (text == "a"))

    ids = [client.submit_task(turn(text), wait=0).task_id for text in "abc"]
    client.cancel(ids[1])
    client.cancel(ids[0])

    assert client.wait(ids[2]).state == "succeeded"


def test_sub_tasks_inherit_what_no_agent_can_change_and_are_no_turns(cluster, client):
    agent = cluster.agent()

    @agent.skill
    def part(hop: Hop):
        seen = hop.labels, hop.on_behalf_of, hop.session_id, hop.root_task_id, hop.caller_id
        return [*seen, hop.context["constraints"]]

    @agent.skill
    def chat(text: str, hop: Hop):
        own = {"labels": {"team": "mine", "part": "1"}, "on_behalf_of": "eve", "session_id": "x"}
        context = {"constraints": {"rules": "none", "tone": "dry"}}
        return hop.delegate(Task(skill_id="part", context=context, **own)).output

    given = {"labels": {"team": "a"}, "on_behalf_of": "kim", "task_id": "root"}
    record = client.submit_task(turn("", context={"constraints": {"rules": "x" * 5000}}, **given))

    constraints = {"rules": "x" * 5000, "tone": "dry"}
    assert record.output == [
        {"team": "a", "part": "1"},
        "kim",
        "s",
        "root",
        "anonymous",
        constraints,
    ]
    assert len(client.list_tasks(label="team:a", on_behalf_of="kim")) == 2
    events = list(client.stream("root", subtasks=True))
    ends = [each.task_id for each in events if each.type == "finished"]
    assert (len(ends), ends[-1]) == (2, "root")


async def test_what_a_failed_turn_did_is_outstanding_to_the_next(gateway, outside):
    system = await outside()
    api = await gateway(system.target())

    @api.cluster.agent().skill
    def chat(text: str, fails: bool, hop: Hop):
        number = hop.reach("tickets", "create", {"text": text}).data["number"]
        if fails:
            raise Fail("after the call")
        return [number, [call["effect"] for each in hop.history for call in each["calls"]]]

    def say(text, fails=False, session_id="s"):
        return api.tasks.run("chat", payload={"text": text, "fails": fails}, session_id=session_id)

    await say("lamp")
    await say("desk", fails=True)
    assert (await say("desk"))["output"] == [2, ["applied", "applied"]]
    await say("chair", fails=True, session_id="t")
    held = await say("the chair", session_id="t")
    assert (held["hold"]["kind"], len(system.seen)) == ("possible_repeat", 3)

    [first] = held["hold"]["pending"]["may_repeat"]
    await api.tasks.decide(held, "resolve", same_as=first["call_id"])
    assert (await api.tasks.final(held["task_id"]))["output"][0] == 3


def test_two_retries_of_a_turn_both_get_their_turn(cluster, client):
    go, failed = threading.Event(), []

    @cluster.agent().skill
    def chat(text: str, hop: Hop):
        if not failed:
            raise Fail("broken")
        go.wait(30)

    failed.append(client.submit_task(turn("a")).task_id)
    client.submit_task(turn("b"), wait=0)
    retries = [client.retry(failed[0], again=True, wait=0).task_id for _ in "12"]
    go.set()

    for task_id in retries:
        wait_until(lambda task_id=task_id: client.get_task(task_id).state == "succeeded")


async def test_what_a_held_turn_did_is_outstanding_until_it_has_succeeded(gateway, outside):
    system = await outside()
    api = await gateway(system.target())

    @api.cluster.agent().skill
    def chat(text: str, asks: bool, hop: Hop):
        number = hop.reach("tickets", "create", {"text": text}).data["number"]
        return hop.ask("Anything else?") if asks else number

    def say(text, asks=False):
        return api.tasks.run("chat", payload={"text": text, "asks": asks}, session_id="s")

    first = await say("lamp", asks=True)
    reworded = await say("the lamp")
    assert (reworded["hold"]["kind"], len(system.seen)) == ("possible_repeat", 1)

    await api.tasks.decide(reworded, "deny")
    await api.tasks.final(reworded["task_id"])
    await api.tasks.decide(first, "answer", answer="no")
    await api.tasks.final(first["task_id"])
    assert (await say("desk"))["output"] == 2
