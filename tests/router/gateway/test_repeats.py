"""When two calls are one."""

import asyncio

from agent_reach import Hop, Task
from tests.router.gateway.stage import Gate, hang_up, status
from tests.router.tasks.stage import Gate as HopGate
from tests.router.tasks.stage import failed, identities, silence, until

ALL = {"allowed_targets": ["*"]}


def numbers(calls):
    """Which of the target's requests answered each call."""
    return [call["result"]["data"]["number"] for call in calls]


async def test_a_request_id_is_one_identitys_name_for_one_call(gateway, outside):
    system = await outside()
    api = await gateway(system.target(), system.target("b"), agents=identities(a=ALL, b=ALL))
    a, body = api.as_("a"), {"action": "create", "params": {"y": 2, "x": 1}}

    calls = [
        await a.reach(params={"x": 1, "y": 2}, request_id="r"),
        await a.send("POST", "/reach/tickets", body, {"Idempotency-Key": "r"}),
        await a.reach(request_id="r", to="b"),
        await api.as_("b").reach(request_id="r"),
    ]

    assert numbers(calls) == [1, 1, 2, 3]
    assert [call["deduplicated"] for call in calls] == [False, True, False, False]
    assert (await a.get(calls[0]))["repeat_count"] == 1
    assert (await a.reach(params={"x": 9}, request_id="r")).problem == (422, "request_id_reused")


async def test_a_task_id_alone_joins_equal_bodies_but_not_reads(gateway, outside):
    api = await gateway((await outside()).target())

    writes = [("t", 1), ("t", 1), ("t", 2), ("u", 1), (None, 1), (None, 1)]
    calls = [await api.reach(params={"n": n}, task_id=task_id) for task_id, n in writes]
    calls += [await api.reach("search", task_id="t") for _ in "12"]
    calls += [await api.reach("search", request_id="r") for _ in "12"]

    assert numbers(calls) == [1, 1, 2, 3, 4, 5, 6, 7, 8, 8]


async def test_within_a_task_the_key_leaves_out_the_agent(gateway, outside):
    api = await gateway((await outside()).target(), agents=identities(one=ALL, two=ALL))
    gate = HopGate(failed())
    first = await api.agents.add("work", gate, agent_id="one")
    await api.as_("one").tasks.start("work")
    await first.request()
    second = await api.agents.add("work", silence, agent_id="two")

    async def ask(agent, name):
        own, token = api.as_(name), {"hop_token": (await agent.request())["hop_token"]}
        return numbers(
            [
                await own.reach(params={"words": name}, request_id="deed", **token),
                await own.reach(params={"words": "same"}, **token),
                await own.reach("search", {"words": name}, **token),
                await own.reach("update", {"id": 1}, request_id="deed", **token),
                await own.reach("query", {"id": 1}, **token),
            ]
        )

    assert await ask(first, "one") == [1, 2, 3, 4, 5]
    await until(lambda: is_routable(api.as_("one"), "two"))
    gate.set()
    assert await ask(second, "two") == [1, 2, 6, 4, 7]


async def is_routable(api, agent_id):
    candidates = await api.send("GET", "/v1/candidates", tag="work")
    return agent_id in [each["agent_id"] for each in candidates["items"]]


async def test_a_window_joins_equal_calls_whatever_their_ids_until_it_closes(gateway, outside):
    system = await outside()
    api = await gateway(
        system.target(dedupe_window_ms=600_000), system.target("brief", dedupe_window_ms=1)
    )

    calls = [await api.reach(request_id=name) for name in ("a", "b", None)]
    calls += [await api.reach(params={"n": 2}), await api.reach(to="brief")]
    await asyncio.sleep(0.01)
    calls += [await api.reach(to="brief")]

    assert numbers(calls) == [1, 1, 1, 2, 3, 4]


async def test_only_a_failed_call_is_sent_again_and_only_once_at_a_time(gateway, outside):
    gate = Gate()
    system = await outside(hang_up, status(429), gate)
    api = await gateway(system.target(retry={"max_attempts": 1}))
    await api.reach(request_id="lost")
    first = await api.reach(request_id="failed")

    assert (await api.reach(request_id="lost")).ending == (502, "unknown", "connection_lost")
    again = await asyncio.gather(*(api.reach(request_id="failed", wait=0) for _ in range(10)))
    gate.set()

    assert {call["call_id"] for call in again} == {first["call_id"]}
    assert sum(not call["deduplicated"] for call in again) == 1
    assert ((await api.final(first))["attempt_count"], len(system.seen)) == (2, 3)


async def test_a_retried_task_keeps_its_calls_and_its_finished_sub_tasks(gateway, outside):
    system = await outside({}, {}, {}, status(404), {})
    api = await gateway(system.target())
    runtime, client = api.cluster.agent("worker"), api.cluster.async_client()

    @runtime.skill
    async def child(hop: Hop) -> bool:
        return (await hop.areach("tickets", "create", request_id="deed")).deduplicated

    @runtime.skill
    async def parent(hop: Hop) -> list[bool]:
        own = await hop.areach("tickets", "create", request_id="deed")
        children = [await hop.adelegate(Task(skill_id="child"), key=key) for key in "ab"]
        await hop.areach("tickets", "search")
        return [own.deduplicated, *(each.output for each in children)]

    first = await client.submit_task(Task(skill_id="parent"))
    second = await client.retry(first.task_id)
    unrelated = await client.submit_task(Task(skill_id="parent"))

    assert (first.state, second.output) == ("failed", [True, False, False])
    assert unrelated.output == [False] * 3
    assert [each.path for each in system.seen].count("/tickets") == 6
