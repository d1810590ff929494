"""A tree or a session keeps its version, and the comparison shows which do."""

import asyncio
import contextlib
import sqlite3

import pytest

from agent_reach import Hop, Task
from agent_reach.testing import Cluster
from agent_reach_router.placement import member
from benchmarks.processes import wait_until
from tests.hosting.wire import send
from tests.router.versions.rollout import Rollout, task, turn, versions

pytestmark = pytest.mark.journals("sqlite", "postgres")

FLOW = {
    "id": "plan",
    "steps": [
        {"id": "first", "skill_id": "write"},
        {"id": "wait", "needs": ["first"], "receive": {"signal": "go"}},
        {"id": "last", "needs": ["wait"], "skill_id": "write", "payload": "`{}`"},
    ],
    "output": "[steps.first, steps.last]",
}


@pytest.fixture
def old(rollout):
    """Version 1, which gets all new work, beside version 2."""
    agent = rollout.deploy("1")
    rollout.deploy("2")
    rollout.share({"1": 100})
    return agent


def suspended(client, asked):
    task_id = client.submit_task(asked, wait=0).task_id
    wait_until(lambda: [it for it in client.get_task(task_id).attempts if it.status == "suspended"])
    return task_id


def resumed(client, task_id):
    client.signal(task_id, "go")
    return client.wait(task_id)


def test_a_resumed_handler_its_subtasks_and_its_handoffs_keep_their_version(client, rollout, old):
    parent = suspended(client, task("pause", children=3))
    chain = suspended(client, task("pause", then="hand_off"))
    rollout.share({"1": 0, "2": 100})

    assert resumed(client, parent).output == ["1"] * 4
    assert versions(resumed(client, chain)) == ["1"] * 3
    assert client.submit_task(task()).output == "2"


def test_a_retry_keeps_its_version_unless_it_is_fresh(client, rollout, old):
    failed = resumed(client, suspended(client, task("pause", then="fail")))
    rollout.share({"2": 100})

    again = client.retry(failed.task_id)
    fresh = client.retry(again.task_id, fresh=True, wait=0)

    assert (again.state, set(versions(again)), versions(fresh)) == ("failed", {"1"}, ["2"])


@pytest.mark.settings({"flows": [FLOW]})
def test_a_flows_steps_keep_their_version(client, rollout, old):
    task_id = client.submit_task(Task(flow="plan", payload={}), wait=0).task_id
    wait_until(lambda: client.get_task(task_id).state == "waiting")
    rollout.share({"2": 100})

    assert [each["task_id"] for each in rollout.compare()["1"]["oldest_open_tasks"]] == [task_id]
    assert resumed(client, task_id).output == ["1", "1"]


def test_with_no_shares_subtasks_that_begin_together_agree_on_a_version(cluster, client, rollout):
    for version in "12":
        rollout.deploy(version, max_concurrency=2)

    @cluster.agent("editor").skill
    async def edit(hop: Hop):
        asked = (hop.adelegate(task(), key=str(n)) for n in range(12))
        return sorted({each.output for each in await asyncio.gather(*asked)})

    assert [len(client.submit_task(task("edit")).output) for _ in range(5)] == [1] * 5


def test_a_task_from_before_its_agent_had_versions_stays_on_that_code(client, rollout):
    rollout.deploy(None)
    task_id = suspended(client, task("pause", children=1))
    rollout.deploy("2")
    rollout.share({"2": 100})

    assert resumed(client, task_id).output == [None, None]


@pytest.mark.parametrize("how", ["stopped", "drained"])
def test_a_session_moves_on_from_a_version_that_has_gone_and_does_not_go_back(
    client, rollout, old, how
):
    served = [client.submit_task(turn("s")).output]
    old.stop() if how == "stopped" else rollout.drain(old)
    rollout.settle()
    served.append(client.submit_task(turn("s")).output)
    rollout.deploy("1")
    rollout.settle()
    served += [client.submit_task(turn(each)).output for each in ("s", "new")]

    assert served == ["1", "2", "2", "1"]


def test_a_session_waits_a_while_for_a_version_that_cannot_be_reached(client, rollout, monkeypatch):
    monkeypatch.setattr(member, "_FIRST_EJECTION_SEC", 0.2)
    monkeypatch.setattr(member, "_LONGEST_DOWN_SEC", 0.8)
    old = rollout.deploy("1")
    client.submit_task(turn("s"))
    rollout.deploy("2")
    rollout.register("1")
    old.stop()
    rollout.settle()

    *refused, served = versions(client.submit_task(turn("s")))
    assert (refused[:3], served) == (["1"] * 3, "2")
    assert versions(client.submit_task(turn("s"))) == ["2"]


def test_a_hop_that_only_another_version_can_take_leaves_the_session_where_it_is(
    cluster, client, rollout, old
):
    @cluster.agent("writer", version="3").skill(suspend_after_sec=0)
    def rhyme(hop: Hop):
        return hop.receive("go")

    client.submit_task(turn("s"))
    task_id = suspended(client, turn("s", "rhyme"))

    assert {key: it["open_tasks"] for key, it in rollout.compare().items()} == {
        "1": 1,
        "2": 0,
        "3": 1,
    }
    assert versions(resumed(client, task_id)) == ["3", "3"]
    rollout.share({"2": 100})
    assert client.submit_task(turn("s")).output == "1"


async def test_a_session_keeps_its_version_across_routers_and_restarts(router, rollout, old):
    async def served(api, session_id):
        rollout.settle(api.url)
        return (await api.run("write", payload={}, session_id=session_id))["output"]

    async with router() as one, router() as two:
        assert await served(one, "s") == "1"
        rollout.share({"2": 100})
        assert [await served(two, "s"), await served(two, "t")] == ["1", "2"]
    async with router() as restarted:
        assert [await served(restarted, each) for each in "stu"] == ["1", "2", "2"]


def test_the_comparison_shows_how_each_version_does_and_what_keeps_it(
    cluster, client, rollout, old
):
    @cluster.agent("writer", version="3").skill
    def spend(hop: Hop, cost: float):
        usage = {"model": "m", "input_tokens": 10, "output_tokens": 5, "cost": cost}
        body = {"hop_token": hop.hop_token, "type": "usage", "data": usage}
        assert (
            send(cluster.router_url, "POST", f"/v1/tasks/{hop.task_id}/events", body).status < 300
        )

    waiting = [suspended(client, each) for each in (task("pause"), turn("s", "pause"))]
    last_turn = client.submit_task(turn("s"))
    resumed(client, suspended(client, task("pause", then="fail")))
    rollout.share({"2": 100})
    for asked in (task(sec=0.05), task("spend", cost=0.5), task("spend", cost=1.5)):
        assert client.submit_task(asked).state == "succeeded"

    one, two, three = rollout.compare().values()

    assert (one["performance"]["attempts"], one["performance"]["success_rate"]) == (2, 0.5)
    assert two["performance"]["median_ms"] >= 50 and two["performance"]["cost_per_task"] == 0
    assert [three["performance"][f"{each}_per_task"] for each in ("cost", "tokens")] == [1, 15]
    assert [each["task_id"] for each in one["oldest_open_tasks"]] == waiting
    assert [(it["session_id"], it["task_id"]) for it in one["latest_sessions"]] == [
        ("s", last_turn.task_id)
    ]
    assert [(it["open_tasks"], it["sessions"]) for it in (one, two)] == [(2, 1), (0, 0)]
    for task_id in waiting:
        resumed(client, task_id)
    assert rollout.compare()["1"]["open_tasks"] == 0


def test_only_agents_with_versions_leave_pins_and_retention_removes_those(tmp_path):
    def pins():
        with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal:
            return journal.execute("SELECT key FROM operations WHERE kind = 'version'").fetchall()

    with Cluster({"data_dir": str(tmp_path)}) as cluster:
        Rollout(cluster).deploy("1")
        cluster.agent("plain").skill("chat")(lambda: None)
        for asked in (task(), turn("s"), turn("s", "chat"), task("chat")):
            assert cluster.client().submit_task(asked).state == "succeeded"
    assert pins() == [("writer",)] * 3

    with Cluster({"data_dir": str(tmp_path), "router": {"retention_days": {"tasks": 1e-9}}}):
        wait_until(lambda: not pins())


def test_agents_that_dial_in_keep_their_sessions_too(client, rollout):
    for version in "12":
        rollout.deploy(version, transport="connect")

    def served(version, session_id):
        rollout.share({version: 100})
        wait_until(lambda: client.submit_task(task()).output == version)
        return client.submit_task(turn(session_id)).output

    assert [served("1", "s"), served("2", "s"), served("2", "t")] == ["1", "1", "2"]
