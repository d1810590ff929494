"""Where new work goes."""

import asyncio
import threading
from collections import Counter

import pytest

from agent_reach import Task
from benchmarks.processes import wait_until
from tests.hosting.wire import route, send, skill
from tests.router.api.clients import mcp_client, tools_of
from tests.router.versions.rollout import TRAFFIC, split, task, turn, versions


async def run_all(client, tasks, at_once=32):
    room = asyncio.Semaphore(at_once)

    async def run(each):
        async with room:
            return await client.submit_task(each)

    return await asyncio.gather(*map(run, tasks))


async def test_with_90_10_2000_tasks_split_within_two_points(cluster, rollout):
    """The version with most of the work has least room. Draws are not random, so this is exact."""
    rollout.deploy("1", max_concurrency=4)
    for _ in range(3):
        rollout.deploy("2")
    rollout.share({"1": 90, "2": 10})

    async with cluster.async_client() as client:
        records = await run_all(client, [task()] * 2000)

    assert split(records)["2"] == pytest.approx(200, abs=5)
    assert all(versions(each) == [each.output] for each in records)


async def test_setting_100_0_under_load_fails_no_task_and_no_session_changes_version(
    cluster, rollout
):
    rollout.deploy("1", max_concurrency=4)
    rollout.deploy("2", max_concurrency=2)
    rollout.share({"1": 50, "2": 50})
    before, after, is_switched = [], [], False

    async def keep_submitting(client):
        while len(after) < 100:
            (after if is_switched else before).append(await client.submit_task(task(sec=0.005)))

    async def converse(client, session_id):
        records = [await client.submit_task(turn(session_id))]
        while len(after) < 100:
            records.append(await client.submit_task(turn(session_id)))
        return split([*records, await client.submit_task(turn(session_id))])

    async with cluster.async_client() as client:
        first = await run_all(client, [turn(str(n)) for n in range(10)])
        load = asyncio.gather(*(keep_submitting(client) for _ in range(16)))
        sessions = asyncio.gather(*(converse(client, str(n)) for n in range(10)))
        await asyncio.to_thread(wait_until, lambda: len(before) >= 100)
        await asyncio.to_thread(rollout.share, {"1": 100, "2": 0})
        is_switched = True
        await load

        assert [[*each] for each in await sessions] == [[each.output] for each in first]
    assert (set(split(first)), set(split(before)), set(split(after))) == ({*"12"}, {*"12"}, {"1"})


def test_queued_work_waits_for_its_busy_version_and_follows_a_change_of_shares(client, rollout):
    rollout.deploy("1", max_concurrency=1)
    rollout.deploy("2")
    rollout.share({"1": 100})
    client.submit_task(task(sec=600), wait=0)

    queued = client.submit_task(task(), wait=0.2)
    assert queued.waiting_for.reason == "agents_busy"
    rollout.share({"2": 100})

    assert client.wait(queued.task_id).output == "2"


def test_a_backlog_from_before_the_first_version_is_shared_too(cluster, client, rollout):
    rollout.deploy(None, max_concurrency=1)
    rollout.share({"none": 50, "2": 50})
    blocker = client.submit_task(task(sec=600), wait=0)
    ids = [client.submit_task(task(), wait=0).task_id for _ in range(40)]

    rollout.deploy("2")
    wait_until(lambda: len(client.list_tasks(state="succeeded")) >= 15)
    client.cancel(blocker.task_id)

    assert split([*map(client.wait, ids)])["2"] == pytest.approx(20, abs=5)


def test_a_version_with_no_share_gets_work_only_while_none_with_a_share_can(client, rollout):
    def served():
        return set(split([client.submit_task(task()) for _ in range(4)]))

    old = rollout.deploy("1")
    rollout.share({"1": 100, "2": 0})
    unnamed = rollout.deploy("3")
    rollout.settle()
    assert served() == {"1"}
    rollout.drain(old)
    assert served() == {"3"}
    rollout.drain(old, "undrain")
    assert served() == {"1"}
    rollout.deploy("2")
    old.stop()
    unnamed.stop()
    rollout.settle()
    assert served() == {"2"}


@pytest.mark.parametrize("session_id", [None, "s"])
def test_new_work_does_not_wait_for_a_version_that_cannot_be_reached(client, rollout, session_id):
    rollout.deploy("1")
    rollout.register("2")
    rollout.share({"2": 99.9999, "1": 0.0001})

    record = client.submit_task(turn(session_id))

    assert (record.state, versions(record)) == ("succeeded", ["2", "1"])
    assert rollout.compare()["2"]["sessions"] == 0


def test_new_work_passes_over_a_version_that_is_failing_and_returns_to_it(cluster, client, rollout):
    is_broken = threading.Event()
    rollout.deploy("1")

    @cluster.agent("writer", version="2").skill
    async def write(sec: float = 0):
        if is_broken.is_set():
            raise ConnectionError
        return "2"

    rollout.share({"1": 1, "2": 99})
    wait_until(lambda: client.submit_task(task()).output == "2")
    is_broken.set()
    caught = [client.submit_task(task(), wait=0).task_id for _ in range(20)]
    wait_until(lambda: send(cluster.router_url, "GET", "/v1/queues").body.count(b"skill_failing"))

    assert versions(client.submit_task(task())) == ["1"]
    is_broken.clear()
    assert all(len(set(versions(client.wait(each)))) == 1 for each in caught)
    wait_until(lambda: client.submit_task(task()).output == "2")


def test_an_intent_chooses_the_skill_and_shares_the_version(cluster, client, rollout):
    for version, description in {"1": "Translate a text", "2": "Translate French poems"}.items():
        agent = cluster.agent("writer", version=version)
        agent.skill("translate", description=description)(lambda: None)
    rollout.share({"1": 50, "2": 50})

    records = [
        client.submit_task(Task(intent="translate French poems", payload={})) for _ in range(20)
    ]

    assert Counter(versions(each)[0] for each in records)["1"] == pytest.approx(10, abs=2)


def test_events_a_route_and_candidates_show_the_version(cluster, client, rollout):
    def events(record):
        reply = send(cluster.router_url, "GET", f"/v1/tasks/{record.task_id}/events").json
        return [it["data"].get("version") for it in reply["items"] if "attempt" in it["type"]]

    rollout.deploy(None)
    assert events(client.submit_task(turn("old"))) == [None, None]
    rollout.deploy("2")
    rollout.share({"2": 100})
    assert events(client.submit_task(turn("s"))) == ["2", "2"]

    rollout.share({"none": 100})
    assert route(cluster, skill_id="write", payload={}).get("version") is None
    assert route(cluster, skill_id="write", payload={}, session_id="s")["version"] == "2"
    found = send(cluster.router_url, "GET", "/v1/candidates?tag=write").json["items"]
    assert {each.get("version") for each in found} == {None, "2"}


def test_a_payload_goes_to_the_version_whose_schema_takes_it(cluster, rollout):
    rollout.register("1", skill("write", input_schema={"required": ["text"]}))
    rollout.register("2", skill("write", input_schema={"required": ["lines"]}))
    rollout.share({"1": 100})

    def decision(*fields):
        return route(cluster, skill_id="write", payload=dict.fromkeys(fields))

    assert [decision("text", "lines")["version"], decision("lines")["version"]] == ["1", "2"]
    reasons = sorted((each["code"], each["detail"][:9]) for each in decision()["reasons"])
    assert reasons == [("schema_mismatch", "version 1"), ("schema_mismatch", "version 2")]


async def test_the_largest_share_has_a_tools_name_and_no_share_has_no_tool(cluster, rollout):
    async def tools():
        async with mcp_client(cluster.router_url) as client:
            listed = await tools_of(client)
        return [
            (name[:6], it.input_schema["required"])
            for name, it in listed.items()
            if "write" in name
        ]

    for version in "12":
        schema = {"type": "object", "required": [version]}
        rollout.register(version, skill("write", input_schema=schema))

    for major, minor in ("12", "21"):
        rollout.share({major: 90, minor: 10})
        assert await tools() == [("write", [major]), ("write_", [minor])]
    rollout.share({"1": 100})
    assert await tools() == [("write", ["1"])]
    send(cluster.registry_url, "DELETE", TRAFFIC)
    assert len(await tools()) == 2
