import asyncio

import pytest

from agent_reach import Task
from agent_reach.testing import Cluster
from tests.router.flows.stage import call, step
from tests.router.gateway.stage import BUSY, Calls
from tests.router.gateway.test_approvers import ACTIONS, SETTINGS, dana_token
from tests.router.search.test_words import SAMPLES
from tests.router.tasks.stage import done, handoff, identities, silence, until

pytestmark = pytest.mark.journals("sqlite", "postgres")


def fail_as_told(request):
    error = {"code": "broke", "detail": request["payload"]["why"]}
    return {"status": "failed", "error": error, "retryable": False}


async def test_tasks_are_found_in_any_script_and_no_query_is_syntax(api, agents):
    await agents.add("echo")
    for number, (text, _, _) in enumerate(SAMPLES):
        await api.run("echo", task_id=f"sample{number}", payload={"body": [text]})

    for number, (_, hits, misses) in enumerate(SAMPLES):
        found = [q for q in hits + misses if f"sample{number}" in await api.ids(q=q)]
        assert found == hits
    for q in ("'; DROP TABLE tasks; --", "terms:*", "NEAR(a b)", "a\0b", "_", "\\", "?", "{a,b}"):
        assert await api.ids(q=q) == []
    assert len(await api.ids(q=" ")) == len(SAMPLES)


async def test_every_searched_field_counts_from_the_moment_it_is_committed(api, agents):
    await agents.add("slow", silence)
    await agents.add("bad", fail_as_told)
    await agents.add("plan", handoff("bad", {"why": "kaput"}, {"goal": "set by an agent"}))
    given = {"intent": "translate", "labels": {"team": "sales"}, "on_behalf_of": "Zoë"}
    await api.start("slow", task_id="open-1", context={"goal": "win"}, payload="x" * 9000, **given)
    await api.run("plan", task_id="ended-1", payload={"long": "y " * 5000, "for": "ACME"})

    for q in ("win", "translate", "team:sales", "zoe", "open-", "sales win"):
        assert await api.ids(q=q) == ["open-1"], q
    for q in ("kaput", "broke", "agent", "acme kaput", "ended-1"):
        assert await api.ids(q=q) == ["ended-1"], q
    assert await api.ids(q="acme win") == await api.ids(q="nded") == []


async def test_filters_combine(api, agents):
    await agents.add("echo")
    await agents.add("bad", fail_as_told)
    both = {"labels": {"team": "a", "tier": "1"}, "on_behalf_of": "ann"}
    await api.run("echo", task_id="t1", **both)
    second = await api.run("bad", task_id="t2", payload={"why": "no"}, **both)
    await api.run("absent", task_id="t3", labels={"team": "b"})

    assert await api.ids(state=["failed", "unrouted", "failed"]) == ["t3", "t2"]
    assert await api.ids(state=["succeeded", "unrouted"], on_behalf_of="ann") == ["t1"]
    assert await api.ids(label=["team:a", "tier:1"], q="ann") == ["t2", "t1"]
    assert await api.ids(label=["team:a", "team:b"]) == []
    assert await api.ids(until=second["created_at"], q="team") == ["t1"]
    assert await api.ids(since=second["created_at"], q="team") == ["t3", "t2"]
    assert await api.ids(since="1800-01-01T00:00:00Z", until="9999-01-01T00:00:00Z", q="b") == [
        "t3"
    ]
    assert await api.ids(id=["t1", "t3", "t9"]) == ["t3", "t1"]


async def test_a_root_lists_its_whole_tree_and_its_calls_but_not_its_retry(site, outside):
    system = await outside()
    api = await site(
        step("a"), step("b", "a", call=call("create")), step("c", "b"), targets=[system.target()]
    )
    await api.agents.add("a", done())
    await api.agents.add("c", {"status": "failed", "error": {"code": "no"}, "retryable": False})
    await api.run(flow="plan", task_id="run")
    children = await api.ids(parent_task_id="run")
    await api.act("run", "retry", task_id="again")
    await api.calls.reach("search", {"for": "run"})

    assert await api.ids(root_task_id="run") == [*children, "run"] and len(children) == 2
    assert await api.ids(root_task_id=children[0]) == []
    assert [each["action"] for each in await api.calls.log(root_task_id="run")] == ["create"]
    assert [each["params"] for each in await api.calls.log(action="search")] == [{"for": "run"}]


@pytest.mark.parametrize(
    "query", [{}, {"q": "even"}, {"q": "t"}, {"state": ["unrouted", "failed"]}]
)
async def test_previous_leads_back_through_the_pages_that_next_led_to(api, query):
    for number in range(14):
        await api.run("absent", task_id=f"t{number}", payload="odd" if number % 2 else "even")
    pages = [await api.ok("GET", "", limit=3, **query)]
    while cursor := pages[-1]["next"]:
        pages.append(await api.ok("GET", "", limit=3, cursor=cursor, **query))
    back = [pages[-1]]
    while cursor := back[-1].get("previous"):
        back.append(await api.ok("GET", "", limit=3, cursor=cursor, **query))

    assert [each["task_id"] for it in pages for each in it["items"]] == await api.ids(**query)
    assert len(pages) > 2 and back[::-1] == pages


async def test_failures_are_grouped_by_cause_and_each_group_can_be_listed(cluster, api, agents):
    await agents.add("bad", fail_as_told)
    await agents.add("echo")
    for why in ("order 1 is locked", "card 'x y' declined", "order 22 is locked"):
        await api.run("bad", payload={"why": why}, labels={"team": "a"})
    await api.run("bad", payload={"why": "order 3 is locked"})
    await api.run("echo", labels={"team": "a"})
    await api.run("absent", labels={"team": "a"})

    async with cluster.async_client() as client:
        causes = await client.task_causes(label="team:a")
        listed = [await client.list_tasks(**each.filter) for each in causes.items]

    assert (causes.total, causes.is_complete) == (4, True)
    assert [(each.count, each.where) for each in causes.items] == [
        (2, "bad"),
        (1, "absent"),
        (1, "bad"),
    ]
    assert (causes.items[0].code, causes.items[0].pattern) == ("broke", "order … is locked")
    for cause, tasks in zip(causes.items, listed, strict=True):
        assert (len(tasks), tasks[0].task_id) == (cause.count, cause.example_id)
        assert (tasks[-1].finished_at, tasks[0].finished_at) == (cause.first_at, cause.last_at)


async def test_a_cause_is_not_split_by_names_and_leaves_out_what_was_retried(cluster, api, agents):
    await agents.add("bad", fail_as_told)
    for number, name in enumerate(("Ann O'Neil", "Дмитрий Ёлкин", "王小明")):
        payload = {"why": f"no stock for {name}", "to": {"name": name}, "kind": "stock"}
        await api.run("bad", task_id=f"t{number}", payload=payload)

    async with cluster.async_client() as client:
        retry = await client.wait((await client.retry("t0")).task_id)
        [cause] = (await client.task_causes()).items
        listed = [each.task_id for each in await client.list_tasks(**cause.filter)]

    assert (cause.count, cause.pattern) == (3, "no stock for …")
    assert listed == [retry.task_id, "t2", "t1"]


async def test_calls_are_found_by_their_words_and_grouped_by_cause(gateway, outside):
    system = await outside({}, BUSY)
    api = await gateway(system.target(retry={"max_attempts": 1}))
    good = await api.reach(params={"to": "ann@acme.com"}, request_id="invoice-7")
    bad = await api.reach(params={"to": "北京的客户"})

    async def found(**query):
        return [each["call_id"] for each in await api.log(**query)]

    assert await found(q="Ann@Acme.com") == await found(q="invoice-7") == [good["call_id"]]
    assert await found(q=f"客户 {bad['error']['code']}") == [bad["call_id"]]
    assert await found(q=bad["call_id"][:20]) == await found(since=bad["created_at"])
    assert await found(until=bad["created_at"], state=["delivered", "failed"]) == [good["call_id"]]
    [cause] = (await api.send("GET", "/v1/causes/calls"))["items"]
    assert (cause["where"], await found(**cause["filter"])) == ("tickets:create", [bad["call_id"]])


async def test_what_redact_hides_is_never_matched_even_if_the_rule_came_later(
    outside, http, tmp_path, journal_url
):
    system = await outside()

    def cluster(*redact):
        flow = {"id": "plan", "steps": [step("pay", call=call("create", "input"))]}
        settings = {"targets": [system.target(redact=list(redact))], "flows": [flow]}
        return Cluster(settings | {"data_dir": str(tmp_path), "router": {"journal": journal_url}})

    async def counts(api, q):
        pages = [await api.send("GET", f"/v1/{it}", q=q, limit=1) for it in ("tasks", "calls")]
        return [len(each["items"]) + bool(each["next"]) for each in pages]

    payload = {"pin": "sesame", "copy": "it is sesame", "card": "visa4111", "name": "Ann"}
    async with cluster("pin") as running:
        api = Calls(http, running.router_url)
        for _ in range(2):
            await api.tasks.run(flow="plan", payload=payload)
        assert await counts(api, "visa4111") == [2, 2]
        assert await counts(api, "sesame") == [0, 0]
    async with cluster("pin", "card") as running:
        api = Calls(http, running.router_url)
        assert await counts(api, "visa4111") == await counts(api, "sesame") == [0, 0]
        assert await counts(api, "ann") == [2, 2]


@pytest.mark.settings(
    {"agents": identities(ann={}, bob={}, boss={"roles": ["operator"]}), "service_token": "s"}
)
async def test_a_caller_finds_and_counts_only_their_own_tasks(api):
    ann, boss = api.as_("ann"), api.as_("boss")
    await ann.run("absent", task_id="job-a", payload="acme")
    await api.as_("bob").run("absent", task_id="job-b", payload="acme")

    for query in ({"q": "acme"}, {"q": "job"}, {"id": ["job-a", "job-b"]}):
        assert (await ann.ids(**query), await boss.ids(**query)) == (["job-a"], ["job-b", "job-a"])
    assert await ann.ids(identity_id="bob") == await ann.ids(root_task_id="job-b") == []
    assert await boss.ids(identity_id="bob") == ["job-b"]
    causes = await Calls(api.session, api.url, "ann").send("GET", "/v1/causes/tasks")
    assert causes["total"] == 1


async def test_an_approver_finds_their_holds_but_not_by_the_task_they_may_not_see(gateway, outside):
    api = await gateway((await outside()).target(actions=ACTIONS), **SETTINGS)
    caller, dana, boss = api.as_("a"), api.as_(dana_token()), api.as_("boss")
    await caller.tasks.run(flow="back", task_id="run", payload={"amount": 200, "to": "acme"})
    await caller.reach("erase", {"to": "acme"})

    assert [each["action"] for each in await dana.log(q="acme")] == ["refund"]
    for query in ({"task_id": "run"}, {"root_task_id": "run"}):
        assert (await dana.log(**query), len(await boss.log(**query))) == ([], 1)


@pytest.mark.settings({"router": {"retention_days": {"tasks": 0.3 / 86400}}})
async def test_an_id_that_retention_has_freed_is_found_by_its_new_words_alone(cluster, api):
    async with cluster.async_client() as client:
        await client.submit_task(Task(task_id="t", tags=["absent"], payload="first"))

        async def is_gone():
            return not await api.ids()

        await until(is_gone)
        again = Task(task_id="t", tags=["absent"], payload="second", on_unrouted="wait")
        await client.submit_task(again, wait=0)
    assert await asyncio.gather(api.ids(q="first"), api.ids(q="second")) == [[], ["t"]]
