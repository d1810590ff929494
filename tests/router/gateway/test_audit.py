"""The record of calls: who sees what, and for how long."""

import asyncio

from agent_reach import Handoff, Hop, Task
from agent_reach.protocol.calls import HOP_TOKEN_HEADER
from tests.router.gateway.stage import ACTIONS, status
from tests.router.tasks.stage import Gate, handoff, identities, silence, until

ALL = {"allowed_targets": ["*"]}
BOSS = {"roles": ["operator"]}


async def test_the_log_is_filtered_paged_and_private(gateway, outside):
    system = await outside({}, status(500), {})
    agents = identities(a=ALL, b=ALL, boss=BOSS)
    api = await gateway(system.target(), system.target("stock"), agents=agents)
    a, b, boss = map(api.as_, ("a", "b", "boss"))
    calls = [await a.reach(task_id="t"), await a.reach(to="stock"), await b.reach()]

    async def listed(who, **query):
        ids = [call["call_id"] for call in calls]
        return [ids.index(each["call_id"]) for each in await who.log(**query)]

    assert await listed(boss) == [2, 1, 0]
    assert await listed(boss, state="unknown") == await listed(boss, target_id="stock") == [1]
    assert await listed(boss, identity_id="b") == await listed(b) == [2]
    assert await listed(boss, task_id="t") == [0]
    assert await listed(boss, since=calls[1]["created_at"]) == [2, 1]
    page = await boss.send("GET", "/v1/calls", limit=2)
    assert await listed(boss, cursor=page["next"]) == [0]
    assert await listed(b, identity_id="a") == []
    assert (await b.get(calls[0])).problem == (404, "unknown_call")
    for path in ("/v1/targets", "/v1/map"):
        assert (await a.send("GET", path)).status == 403


async def test_redacted_values_reach_the_target_and_the_caller_and_nobody_else(gateway, outside):
    answer = {"Password": "new-hunter", "note": "was hunter2"}
    system = await outside(answer)
    picky = {"params_schema": {"properties": {"password": {"type": "integer"}}}}
    target = system.target(redact=["password"], actions=ACTIONS | {"picky": picky})
    api = await gateway(target, agents=identities(a=ALL, boss=BOSS))
    a, boss, agent = api.as_("a"), api.as_("boss"), await api.agents.add("a", silence)
    task_id = await a.tasks.start("a")
    token, params = (await agent.request())["hop_token"], {"users": [{"PASSWORD": "hunter2"}]}

    call = await a.reach("create", params, hop_token=token)
    await a.reach("picky", {"password": "hunter2"}, hop_token=token)
    await a.reach("create", params, to="misspelt")
    await a.reach("pay", params, hop_token=token)

    assert system.seen[0].json == params
    assert (
        call["result"]["data"] == (await a.get(call, as_caller="true"))["result"]["data"] == answer
    )
    shown = await boss.get(call, as_caller="true")
    assert shown["result"]["data"] == {"Password": "[redacted]", "note": "was [redacted]"}
    task = await boss.tasks.reaches(task_id, "awaiting_approval")
    events = await boss.tasks.events(task_id, "call")
    assert [each["data"]["state"] for each in events] == [
        "delivered",
        "refused",
        "awaiting_approval",
    ]
    assert "hunter" not in str([await a.get(call), await boss.log(), task, events])


async def test_a_redacted_value_is_hidden_in_whatever_form_the_reply_quotes_it(gateway, outside):
    system = await outside(lambda request: [request.raw_path, 471100, "a&b c, and more", 7])
    target = system.target(redact=["pin", "word"], base_url=f"{system.url}?api_key=in-the-url")
    api = await gateway(target)

    call = await api.reach("query", {"id": 7, "pin": 471100, "word": ["a&b c", "a&b c, and more"]})

    hidden = "[redacted]"
    url = f"/tickets/7?api_key={hidden}&pin={hidden}&word={hidden}&word={hidden}"
    assert (await api.get(call))["result"]["data"] == [url, hidden, hidden, 7]


async def test_a_hop_token_opens_its_own_tasks_calls_to_those_who_could_make_them(gateway, outside):
    agents = identities(a=ALL, b=ALL, c={}, boss=BOSS)
    api = await gateway((await outside({"pin": 1})).target(redact=["pin"]), agents=agents)
    to_b, to_c = Gate(handoff("b")), Gate(handoff("c"))
    a, b, c = [await api.agents.add(*each) for each in (("a", to_b), ("b", to_c), ("c", silence))]
    await api.as_("boss").tasks.start("a")
    in_task = await api.as_("a").reach(hop_token=(await a.request())["hop_token"])
    unrelated = await api.as_("a").reach()

    async def read(call, agent, name):
        headers = {HOP_TOKEN_HEADER: (await agent.request())["hop_token"]}
        return await api.as_(name).get(call, headers=headers, as_caller="true")

    to_b.set()
    assert (await read(in_task, b, "b"))["result"]["data"] == {"pin": 1}
    assert (await read(unrelated, b, "b")).status == 404
    to_c.set()
    assert (await read(in_task, c, "c")).status == 404
    assert (await read(in_task, b, "b")).problem == (409, "attempt_over")


async def test_a_flood_of_refusals_is_answered_but_not_all_recorded(gateway, monkeypatch):
    monkeypatch.setattr("agent_reach_router.gateway.gateway._MAX_REFUSALS_PER_SEC", 2)
    api = await gateway()

    refusals = await asyncio.gather(*(api.reach(params={"a": "x" * 5000}) for _ in range(60)))

    assert {each.status for each in refusals} == {404}
    log = await api.log(limit=100)
    assert 2 <= len(log) < 60 and log[0]["params"] == "[too large to keep]"


async def test_retention_removes_a_call_and_its_keys_unless_it_is_still_needed(gateway, outside):
    system = await outside()
    api = await gateway(system.target(), router={"retention_days": {"calls": 0.2 / 86400}})
    agent = await api.agents.add("work", silence)
    await api.tasks.start("work")
    in_task = await api.reach(hop_token=(await agent.request())["hop_token"])
    held, old = await api.reach("pay"), await api.reach(request_id="r")

    async def is_gone():
        return (await api.get(old)).status == 404

    await until(is_gone)
    assert [each["call_id"] for each in await api.log()] == [held["call_id"], in_task["call_id"]]
    assert not (await api.reach(request_id="r"))["deduplicated"]


async def test_the_overview_shows_who_passes_work_to_whom(gateway, outside):
    system = await outside({}, status(500))
    api = await gateway(
        system.target(rate_limit="9/hour"), system.plain_target("idle", enabled=False)
    )
    runtime = api.cluster.agent()

    @runtime.skill
    async def plan(hop: Hop):
        await hop.adelegate(Task(skill_id="check"))
        return Handoff({}, skill_id="act")

    @runtime.skill
    def check():
        return {}

    @runtime.skill
    def act(hop: Hop):
        return [hop.reach("tickets", "create", {"n": n}).state for n in (1, 2)]

    await api.tasks.run("plan")
    drawn = await api.send("GET", "/v1/map")

    assert (drawn["tasks"], drawn["calls"]) == (2, 2)
    assert drawn["skills"] == {"plan": 1, "check": 1, "act": 1}
    assert [tuple(edge.values()) for edge in drawn["edges"]] == [
        ("call", "act", "tickets", 2, 1),
        ("delegation", "plan", "check", 1, 0),
        ("handoff", "plan", "act", 1, 1),
    ]
    keys = "enabled", "rate_limit", "recent_calls", "recent_errors"
    shown = [await api.target(name) for name in ("tickets", "idle")]
    assert [[each[key] for key in keys] for each in shown] == [
        [True, "9/hour", 2, 1],
        [False, None, 0, 0],
    ]
