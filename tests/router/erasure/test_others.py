"""What an erasure must leave alone, and the copies that it must find in other people's work."""

import pytest

from agent_reach import AccessDenied, Conflict, Fail, Handoff, Hop, InvalidRequest, NotFound, Task
from tests.router.erasure.stage import LARGE, PHRASE
from tests.router.gateway.stage import status
from tests.router.models.stage import COST, chat
from tests.router.tasks.stage import until

pytestmark = pytest.mark.journals("sqlite", "postgres")


async def test_an_end_user_is_one_identitys_and_an_operator_must_say_whose(site):
    it = await site()
    for client, task_id, name in (
        (it.alice, "a", "kim"),
        (it.alice, "x", "lee"),
        (it.bob, "b", "kim"),
    ):
        await client.submit_task(Task(task_id=task_id, tags=["nobody"], on_behalf_of=name))

    async def erased():
        return {each.task_id: each.erased.by for each in await it.admin.list_tasks() if each.erased}

    with pytest.raises(NotFound):
        await it.bob.erase("a")
    with pytest.raises(AccessDenied):
        await it.bob.erase(on_behalf_of="kim", identity_id="alice")
    with pytest.raises(InvalidRequest, match="whose end user"):
        await it.admin.erase(on_behalf_of="kim")
    erasure = await it.alice.erase(on_behalf_of="kim")
    assert await erased() == {"a": "alice"}
    assert (
        await it.http.as_("bob").send("GET", f"/v1/erasures/{erasure.erasure_id}")
    ).status == 404

    await it.admin.erase(on_behalf_of="kim", identity_id="bob")
    assert await erased() == {"a": "alice", "b": "admin"}
    assert (await it.alice.erase(on_behalf_of="kim")).tasks == 0


async def test_a_subtask_is_erased_only_with_its_tree(site):
    async def parent(hop: Hop):
        return (await hop.adelegate(Task(tags=["nobody"]), check=False)).task_id

    it = await site()
    await it.serve(parent)
    root = await it.alice.submit_task(Task(skill_id="parent"))

    with pytest.raises(Conflict, match=f"erase the task {root.task_id}"):
        await it.alice.erase(root.output)


async def test_choosing_a_task_id_erases_nobody_elses_calls(site, outside):
    it = await site((await outside()).target())
    await it.bob.reach("tickets", "create", {"n": 1}, task_id="t")
    await it.alice.submit_task(Task(task_id="t", tags=["nobody"]))
    await it.bob.reach("tickets", "create", {"n": 2}, task_id="t")

    await it.alice.erase("t")

    await it.bob.reach("tickets", "create", {"n": 3}, task_id="t")
    assert [each.params["n"] for each in await it.bob.list_calls()] == [3, 2, 1]


async def test_an_end_users_calls_are_found_after_retention_has_removed_their_tasks(site, outside):
    async def order(hop: Hop):
        await hop.areach("tickets", "create", {"text": LARGE})
        await chat(hop.model("llm"))

    it = await site((await outside()).target(), router={"retention_days": {"tasks": 1e-6}})
    await it.serve(order)
    await it.alice.submit_task(Task(skill_id="order", on_behalf_of=PHRASE, labels={"case": PHRASE}))
    await until(lambda: not it.count("tasks"))

    assert (await it.bob.erase(on_behalf_of=PHRASE)).calls == 0
    assert (await it.alice.erase(on_behalf_of=PHRASE)).calls == 1
    assert it.traces() == []


async def test_a_name_leaves_the_usage_reports_with_its_last_task_and_the_sums_stay(site):
    async def think(hop: Hop):
        await chat(hop.model("llm"))

    async def spend(task_id, name, **labels):
        labels["team"] = "sales"
        await it.alice.submit_task(
            Task(task_id=task_id, skill_id="think", on_behalf_of=name, labels=labels)
        )

    async def calls_by(dimension):
        groups = await it.admin.usage(dimension)
        return {each.group[dimension]: each.model_calls for each in groups}

    it = await site()
    await it.serve(think)
    await spend("1", "kim", case="a")
    await spend("2", "kim")
    await spend("3", "lee")

    await it.alice.erase("1")
    assert await calls_by("end_user") == {"kim": 2, "lee": 1}
    assert await calls_by("label") == {"team:sales": 3}
    await it.alice.erase("2")
    await spend("4", "kim")
    assert await calls_by("end_user") == {None: 2, "kim": 1, "lee": 1}
    assert await calls_by("label") == {"team:sales": 4}
    [budget] = (await it.http.as_("admin").send("GET", "/v1/budgets"))["items"]
    assert budget["spent_cost"] == pytest.approx(4 * COST)


async def test_a_file_stays_while_another_tree_names_it_but_not_for_one_that_only_saw_it(site):
    it = await site()
    await it.agents.add("worker")
    shared, own = await it.alice.upload(b"ours"), await it.alice.upload(PHRASE.encode())
    for task_id, payload in (("1", [shared, own]), ("2", [shared]), ("3", [])):
        await it.alice.submit_task(
            Task(task_id=task_id, skill_id="worker", payload=payload, session_id="s")
        )

    await it.alice.erase("1")

    assert (await it.alice.download(shared), it.traces()) == (b"ours", [])
    await it.alice.erase("3")
    assert await it.alice.download(shared) == b"ours"
    await it.alice.erase("2")
    assert it.count("files") == 0


async def test_later_turns_lose_an_erased_one_though_they_saw_it_while_it_was_open(site):
    seen = []

    async def first():
        return Handoff(LARGE, skill_id="linger", payload={})

    async def linger(hop: Hop):
        seen.append([each["output"] for each in hop.history])
        await hop.aask("Go on?")

    it = await site()
    await it.serve(first, linger, suspend_after_sec=0)
    await it.alice.submit_task(Task(task_id="1", skill_id="first", session_id="s"))
    second = await it.alice.submit_task(Task(skill_id="linger", session_id="s"))
    await until(lambda: it.count("tasks WHERE owner IS NOT NULL") == 0)

    await it.alice.erase("1")

    assert it.traces() == []
    await it.alice.answer(second.task_id, second.hold.hold_id, "yes")
    assert (await it.alice.wait(second.task_id)).state == "succeeded"
    assert seen == [[], [LARGE], []]


async def test_a_later_turns_hold_stays_without_the_erased_call_that_it_quoted(site, outside):
    async def order(text: str, hop: Hop):
        await hop.areach("tickets", "create", {"text": text * 100})
        if text == PHRASE:
            raise Fail("it broke")

    system, deaf = await outside(), await outside(status(500))
    it = await site(
        system.target(), webhooks=[{"url": deaf.url, "secret": "s", "events": ["held"]}]
    )
    await it.serve(order)
    await it.alice.submit_task(
        Task(task_id="1", skill_id="order", payload={"text": PHRASE}, session_id="s")
    )
    later = Task(
        task_id="2", skill_id="order", payload={"text": "something else " * 4}, session_id="s"
    )
    assert PHRASE in str((await it.alice.submit_task(later)).hold)

    await it.alice.erase("1")

    hold = (await it.alice.get_task("2")).hold
    assert ([each["params"] for each in hold.pending["may_repeat"]], it.traces()) == ([None], [])
    await it.admin.approve("2", hold.hold_id)
    assert ((await it.alice.wait("2")).state, len(system.seen)) == ("succeeded", 2)


async def test_every_router_forgets_the_words_of_a_skills_last_error(site):
    it, other = await site(), await site(router={"max_attempts": 1000})
    broke = {"status": "failed", "error": {"code": "broke", "detail": PHRASE}, "retryable": True}
    agent = await other.agents.add("worker", broke)
    for _ in range(5):
        await other.alice.submit_task(Task(skill_id="worker"), wait=0)

    async def details():
        queues = (await other.http.as_("admin").send("GET", "/v1/queues"))["items"]
        return [each["last_error"]["detail"] for each in queues if each["last_error"]]

    await until(details)
    await it.alice.submit_task(Task(task_id="t", tags=["nobody"]))
    agent.answers = (lambda request: until(lambda: False),)
    assert await details() == [PHRASE]

    await it.alice.erase("t")

    async def is_forgotten():
        return await details() == [""]

    await until(is_forgotten)
