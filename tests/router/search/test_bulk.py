import asyncio

import pytest

from agent_reach import AgentReachError, Task
from agent_reach.testing import Cluster
from agent_reach_router.api.bulk import actions, routes
from tests.router.gateway.stage import BUSY, Calls, hang_up
from tests.router.gateway.stage import Gate as CallGate
from tests.router.tasks.stage import (
    Gate,
    PlainAgents,
    done,
    failed,
    identities,
    silence,
    until,
)

pytestmark = pytest.mark.journals("sqlite", "postgres")
BROKEN = failed(retryable=False)
PEOPLE = identities(ann={}, bob={}, work={}, boss={"roles": ["operator"]})


@pytest.fixture
async def client(cluster):
    async with cluster.async_client() as it:
        yield it


async def ended(client, job):
    return await client.get_bulk(job.job_id, wait=30)


async def refusal(awaitable):
    with pytest.raises(AgentReachError) as caught:
        await awaitable
    return caught.value.code


def after(failures, then):
    """Answers for an agent that is mended after so many hops."""
    count = iter(range(failures))
    return lambda request: then(request) if next(count, None) is None else BROKEN


async def test_a_retry_counts_first_works_oldest_first_and_says_what_it_skipped(
    client, api, agents
):
    agent = await agents.add("work", after(5, lambda request: done()))
    for number in range(5):
        await api.run("work", task_id=f"t{number}", payload=number)
    await api.run("work", task_id="bulk")
    await api.act("t1", "retry")
    chosen = {"id": ["t4", "t3", "bulk", "t1", "t0", "lost"]}

    counted = await client.bulk_tasks("retry", chosen, dry_run=True)
    assert len(agent.requests) == 7
    job = await ended(client, await client.bulk_tasks("retry", chosen, at_most=3))

    skipped = {"already_retried": 1, "wrong_state": 1, "not_found": 1}
    assert (counted.job_id, counted.pending, counted.skipped) == (None, 3, skipped)
    assert (job.state, job.matched, job.done, job.pending) == ("done", 6, 3, 0)
    assert (job.started_by, job.skipped) == ("anonymous", skipped)
    items = await client.bulk_items(job.job_id, "done")
    retries = [await api.final(each.retried_as) for each in items]
    assert [(each["retry_of"], each["state"]) for each in retries] == [
        (each, "succeeded") for each in ("t0", "t3", "t4")
    ]
    assert await api.ids(limit=3) == [each.retried_as for each in reversed(items)]
    assert [(each.id, each.reason) for each in await client.bulk_items(job.job_id, "skipped")] == [
        ("t1", "already_retried"),
        ("bulk", "wrong_state"),
        ("lost", "not_found"),
    ]
    assert (await api.get("bulk"))["state"] == "succeeded"


async def test_a_second_click_does_nothing_though_the_retries_have_failed_again(
    client, api, agents
):
    agent = await agents.add("work", BROKEN)
    for _ in range(6):
        await api.run("work")
    body = {"action": "retry", "filter": {"state": "failed"}}

    clicks = await asyncio.gather(*(api.call("POST", "/bulk", body) for _ in range(3)))
    await client.get_bulk(clicks[0][1]["job_id"], wait=30)
    await until(lambda: len(agent.requests) == 12)
    clicks.append(await api.call("POST", "/bulk", body))

    assert sorted(status for status, _ in clicks) == [200, 200, 200, 202]
    assert len({job["job_id"] for _, job in clicks}) == 1 and len(await api.ids()) == 12


async def test_jobs_that_overlap_retry_each_task_once_and_an_id_names_one_job(client, api, agents):
    await agents.add("work", BROKEN)
    chosen = {"id": [(await api.run("work"))["task_id"] for _ in range(15)]}

    started = [client.bulk_tasks("retry", chosen, job_id=each) for each in "aabc"]
    jobs = {job.job_id: await ended(client, job) for job in await asyncio.gather(*started)}

    assert sum(each.done for each in jobs.values()) == 15 and len(await api.ids()) == 30
    assert await refusal(client.bulk_tasks("cancel", chosen, job_id="a")) == "job_id_reused"
    listed = Calls(api.session, api.url)
    first = await listed.send("GET", "/v1/bulk", limit=2)
    rest = await listed.send("GET", "/v1/bulk", cursor=first["next"])
    assert sorted(each["job_id"] for each in first["items"] + rest["items"]) == ["a", "b", "c"]


async def test_a_job_leaves_the_queue_to_others_and_can_be_stopped(client, api, agents):
    gate = Gate()
    agent = await agents.add("work", after(20, gate), runtime={"max_concurrency": 1})
    for _ in range(20):
        await api.run("work")

    job = await client.bulk_tasks("retry", {"state": "failed"})
    at_rest = 1 + actions.MAX_QUEUED

    async def has_filled_its_share():
        return (await client.get_bulk(job.job_id)).done == at_rest

    await until(has_filled_its_share)
    newcomer = await api.start("work", payload="new")
    await client.stop_bulk(job.job_id)
    job = await ended(client, job)
    gate.set()

    assert (await api.final(newcomer))["state"] == "succeeded"
    assert (job.state, job.stopped_by, job.done, job.pending) == ("stopped", "anonymous", 5, 15)
    assert len(agent.requests) == len(await api.ids()) == 20 + at_rest + 1


async def test_a_cancel_takes_only_what_matched_when_it_began(client, api, agents):
    await agents.add("work", silence)
    ours = [await api.start("work", labels={"team": "a"}) for _ in range(3)]
    other = await api.start("work")

    job = await client.bulk_tasks("cancel", {"label": "team:a"})
    late = await api.start("work", labels={"team": "a"})

    assert (await ended(client, job)).done == 3
    assert await api.ids(state="cancelled") == ours[::-1]
    assert await api.ids(state=["queued", "running"]) == [late, other]
    assert job.job_id in (await api.get(ours[0]))["error"]["detail"]


async def test_tasks_are_routed_again_by_their_own_tags_or_by_new_ones(client, api, agents):
    for tag in ("late", "never"):
        await api.run(tag, task_id=tag, on_unrouted="needs_human")
    await agents.add("late", done("found"))

    own = await ended(client, await client.bulk_tasks("route_again", {}))
    assert (own.done, own.skipped) == (1, {"no_match": 1})
    assert await refusal(client.bulk_tasks("route_again", {}, tags=["lat"])) == "invalid_request"
    await ended(client, await client.bulk_tasks("route_again", {}, tags=["late"], note="moved"))

    assert [(await api.final(each))["output"] for each in ("late", "never")] == ["found"] * 2
    [event] = await api.events("never", "resolved")
    assert event["data"]["by"] == "anonymous" and event["data"]["note"].startswith("moved (bulk")


async def test_dead_letters_go_out_in_order_and_an_unknown_one_never(gateway, outside):
    gate = CallGate()
    system = await outside(BUSY, hang_up, BUSY, BUSY, BUSY, gate, {})
    api = await gateway(system.target(retry={"max_attempts": 1}, breaker={"failures": 100}))
    calls = [await api.reach(params={"n": number}) for number in range(5)]
    assert [each["state"] for each in calls] == ["failed", "unknown", *["failed"] * 3]

    async with api.cluster.async_client() as client:
        job = await client.bulk_calls("retry", {"target_id": "tickets"}, note="it is back")
        await system.has_seen(6)
        await api.act(calls[3], "discard")
        assert len(system.seen) == 6
        gate.set()
        job = await ended(client, job)
        last = await api.final(calls[4])
        dropped = await ended(client, await client.bulk_calls("discard", {}))

    assert [each.json["n"] for each in system.seen[5:]] == [0, 2, 4]
    assert (job.done, job.skipped) == (3, {"outcome_unknown": 1, "changed": 1})
    assert job.results == {"delivered": 3}
    assert last["interventions"][0]["note"] == f"it is back (bulk job {job.job_id})"
    assert (dropped.done, (await api.get(calls[1]))["state"]) == (1, "discarded")


@pytest.mark.settings({"agents": PEOPLE, "service_token": "s"})
async def test_a_caller_acts_on_their_own_tasks_and_sees_their_own_jobs(cluster):
    ann, bob, boss = map(cluster.async_client, ("ann", "bob", "boss"))
    async with ann, bob, boss:
        for who, task_id in ((ann, "hers"), (bob, "his")):
            await who.submit_task(Task(task_id=task_id, tags=["absent"]))

        job = await ended(ann, await ann.bulk_tasks("retry", {"id": ["hers", "his"]}))

        assert (job.done, job.skipped, job.started_by) == (1, {"not_found": 1}, "ann")
        assert (await bob.get_task("his")).retried_as is None
        assert await boss.get_bulk(job.job_id) == job
        for attempt in (bob.get_bulk, bob.stop_bulk, bob.bulk_items):
            assert await refusal(attempt(job.job_id)) == "unknown_job"
        assert await refusal(ann.bulk_tasks("route_again", {})) == "role_required"
        assert await refusal(ann.bulk_calls("retry", {})) == "role_required"


async def test_a_job_stops_when_its_starter_is_an_operator_no_more(http, tmp_path, journal_url):
    def cluster(role):
        people = identities(ann={}, work={}, boss={"roles": [role]}, heir={"roles": ["operator"]})
        router = {"journal": journal_url, "lease_sec": 1}
        settings = {"agents": people, "service_token": "s", "router": router}
        return Cluster(settings | {"data_dir": str(tmp_path)})

    async with cluster("operator") as running, running.async_client("boss") as boss:
        agents = PlainAgents(http, running.registry_url)
        await agents.add("work", after(10, silence), runtime={"max_concurrency": 1})
        for _ in range(10):
            await Calls(http, running.router_url, "ann").tasks.run("work")
        job = await boss.bulk_tasks("retry", {})
    async with cluster("caller") as running, running.async_client("boss") as boss:

        async def its_end():
            [listed] = (await Calls(http, running.router_url, "heir").send("GET", "/v1/bulk"))[
                "items"
            ]
            return listed["finished_at"] and listed

        stopped = await until(its_end)
        assert await refusal(boss.bulk_items(job.job_id)) == "unknown_job"
    await agents.close()
    assert stopped["state"] == "stopped" and stopped["pending"] >= 5


async def test_a_doubtful_request_is_refused_and_does_nothing(client, api, monkeypatch):
    for _ in range(3):
        await api.run("absent")
    for blank in ({"on_behalf_of": ""}, {"q": " "}, {"tag": [""]}, {"stat": "failed"}):
        assert await refusal(client.bulk_tasks("retry", blank)) == "invalid_request"
    assert await refusal(client.bulk_tasks("retry", {}, at_most=2)) == "count_changed"
    nothing = await client.bulk_tasks("retry", {"id": []})
    assert (nothing.state, nothing.matched) == ("done", 0)
    monkeypatch.setattr(routes, "MAX_OPEN_JOBS", 0)
    assert await api.refusal("POST", "/bulk", {"action": "retry", "filter": {}}) == (
        429,
        "too_many_jobs",
    )
    monkeypatch.setattr(routes, "MAX_MATCHED", 2)
    assert await refusal(client.bulk_tasks("retry", {})) == "too_many_matches"
    assert len(await api.ids()) == 3


async def test_a_bulk_retry_spares_calls_that_their_tasks_may_not_want(gateway, outside):
    gate = CallGate()
    system = await outside(*[BUSY] * 6, gate, hang_up, BUSY)
    api = await gateway(system.target(retry={"max_attempts": 1}, breaker={"failures": 100}))
    async with api.cluster.async_client() as client:
        for name in ("first", "cancelled", "succeeded", "late", "lost", "busy"):
            waits = {"on_unrouted": "wait"} if name != "succeeded" else {}
            await client.submit_task(Task(task_id=name, tags=[name], **waits), wait=0)
            await api.reach(params={"for": name}, task_id=name)
        await client.cancel("cancelled")
        agents = PlainAgents(api.session, api.cluster.registry_url)
        await agents.add("succeeded", done())
        assert (await client.wait((await client.retry("succeeded")).task_id)).state == "succeeded"

        counted = await client.bulk_calls("retry", {}, dry_run=True)
        job = await client.bulk_calls("retry", {})
        await system.has_seen(7)
        await client.cancel("late")
        gate.set()
        job = await ended(client, job)
        items = await client.bulk_items(job.job_id, "done")
        await agents.close()

    assert (counted.pending, counted.skipped) == (4, {"task_cancelled": 1, "task_succeeded": 1})
    assert [each.json["for"] for each in system.seen[6:]] == ["first", "lost", "busy"]
    assert job.skipped == {"task_cancelled": 2, "task_succeeded": 1}
    assert job.results == {"delivered": 1, "unknown": 1, "failed": 1}
    assert [each.result for each in items] == ["delivered", "unknown", "failed"]


async def test_a_job_that_is_stopped_counts_the_call_that_is_under_way(gateway, outside):
    gate = CallGate()
    system = await outside(BUSY, BUSY, gate)
    api = await gateway(system.target(retry={"max_attempts": 1}))
    for number in range(2):
        await api.reach(params={"n": number})

    async with api.cluster.async_client() as client:
        job = await client.bulk_calls("retry", {})
        await system.has_seen(3)
        await client.stop_bulk(job.job_id)
        job = await ended(client, job)
        gate.set()

    assert (job.state, job.results, job.pending) == ("stopped", {"running": 1}, 1)
