"""Submitting again, reading and listing."""

import asyncio

import pytest
from yarl import URL

from tests.router.tasks.stage import Gate, failed, identities, silence

PEOPLE = {"agents": identities(work={}, ann={}, bob={}, boss={"roles": ["operator"]})}


async def test_repeats_join_one_task_whether_concurrent_in_flight_or_finished(api, agents):
    gate = Gate()
    agent = await agents.add("work", gate)
    task = {"task_id": "t", "payload": {"a": 1, "b": 2}}
    callers = [asyncio.create_task(api.run("work", **task)) for _ in range(20)]
    await agent.request()
    await api.start("work", task_id="t", payload={"b": 2, "a": 1})
    gate.set()
    records = [*await asyncio.gather(*callers), await api.run("work", **task)]
    assert records == [await api.get("t")] * 21
    assert (records[0]["state"], len(agent.requests)) == ("succeeded", 1)


@pytest.mark.parametrize("other", [{"payload": 1.0}, {"payload": True}, {"priority": 1}])
async def test_a_task_id_cannot_be_used_for_other_content(api, other):
    task = {"task_id": "t", "tags": ["work"], "payload": 1}
    await api.ok("POST", "", task)
    assert await api.refusal("POST", "", task | other) == (422, "task_id_reused")


@pytest.mark.settings(PEOPLE)
async def test_a_caller_sees_and_steers_only_its_own_tasks(api, agents):
    await agents.add("work", silence)
    ann, bob, boss = map(api.as_, ["ann", "bob", "boss"])
    await ann.start("work", task_id="anns")
    await bob.start("work", task_id="bobs")
    assert await bob.ids() == await bob.ids(tag="work") == ["bobs"]
    assert await boss.ids() == ["bobs", "anns"]
    for path in ("/anns", "/anns/events"):
        assert await bob.refusal("GET", path) == (404, "unknown_task")
    for action in ("cancel", "pause", "resume", "retry"):
        assert await bob.refusal("POST", f"/anns/{action}") == (404, "unknown_task")
    repeat = {"task_id": "anns", "tags": ["work"]}
    assert await bob.refusal("POST", "", repeat) == (409, "task_id_taken")
    for action in ("approve", "deny", "resolve"):
        assert await ann.refusal("POST", f"/anns/{action}") == (403, "role_required")
    assert (await boss.act("anns", "cancel"))["error"]["detail"] == "cancelled by boss"


async def test_waiting_ends_with_the_task_or_with_the_time_asked_for(api, agents):
    gate = Gate()
    await agents.add("work", gate)
    status, record = await api.call("POST", "", {"tags": ["work"], "task_id": "t"}, wait=0.05)
    assert (status, record["state"]) == (202, "running")
    reader = asyncio.create_task(api.final("t"))
    assert (await api.ok("GET", "/t", wait=0.05))["state"] == "running"
    gate.set()
    assert (await reader)["state"] == "succeeded"


async def test_each_filter_narrows_the_list_and_pages_cover_it_once(api, agents):
    await agents.add("good", tags=["Shared"])
    await agents.add("bad", failed(retryable=False), tags=["shared"])
    tasks = {"a": ["good"], "b": ["bad", "shared"], "c_1": ["good", "SHARED"], "d": ["nobody"]}
    records = {key: await api.run(*tags, task_id=key) for key, tags in tasks.items()}
    for query, expected in [
        ({}, ["d", "c_1", "b", "a"]),
        ({"state": "succeeded"}, ["c_1", "a"]),
        ({"state": "failed"}, ["b"]),
        ({"agent_id": "good"}, ["c_1", "a"]),
        ({"tag": " Shared"}, ["c_1", "b"]),
        ({"tag": ["good", "shared"]}, ["c_1"]),
        ({"tag": "shared", "agent_id": "bad", "state": "failed"}, ["b"]),
        ({"since": records["c_1"]["created_at"]}, ["d", "c_1"]),
        ({"since": records["b"]["created_at"], "tag": "good"}, ["c_1"]),
        ({"parent_task_id": "a"}, []),
    ]:
        assert await api.ids(**query) == expected
        paged, page = [], {"next": ""}
        while page["next"] is not None:
            page = await api.ok("GET", "", limit=1, cursor=page["next"], **query)
            paged += [each["task_id"] for each in page["items"]]
        assert paged == expected


async def test_bad_requests_name_their_field(api):
    for task, pointer in [
        ({}, "/tags"),
        ({"tags": ["a"], "task_id": "a b"}, "/task_id"),
        ({"tags": ["a"], "timeout_sec": 0}, "/timeout_sec"),
        ({"tags": ["a"], "paylod": 1}, "/paylod"),
        ({"tags": ["a"], "context": {"collected": {"blockers": 1}}}, "/context/collected/blockers"),
        ({"tags": ["a"], "context": {"goal": "x" * 2**18}}, "/context"),
    ]:
        status, problem = await api.call("POST", "", task)
        assert (status, problem["errors"][0]["pointer"]) == (422, pointer)
    for key, value in [("state", "done"), ("since", "May"), ("cursor", "nan_x"), ("stat", "x")]:
        status, problem = await api.call("GET", "", **{key: value})
        assert (status, problem["errors"][0]["pointer"]) == (422, f"/{key}")
    assert await api.ids() == []


async def test_odd_bytes_in_a_url_simply_find_nothing(api, http):
    for rest, status in [("/%ff%00", 404), ("?tag=%ff&agent_id=%ed%a0%80&cursor=1_%00", 200)]:
        async with http.get(URL(f"{api.url}/v1/tasks{rest}", encoded=True)) as reply:
            assert reply.status == status
