"""An agent that heartbeats is not well unless routers can reach it."""

import asyncio
import contextlib

import pytest
from yarl import URL

from agent_reach import AgentRuntime, Task
from agent_reach.net.threads import LoopThread
from agent_reach.protocol.manifest import Manifest, Runtime
from agent_reach_hosting.protocol.snapshot import Instance, ReachReport
from agent_reach_registry.reachability import Reachability, Unreachable
from agent_reach_router.tasks import reachability
from benchmarks.ports import free_port
from benchmarks.processes import wait_until
from benchmarks.wire import Wire
from tests.cli.conftest import run
from tests.hosting.wire import listed, register, route, send
from tests.system.cluster.conftest import site

__all__ = ["site"]


@pytest.fixture(autouse=True)
def _quick_checks(monkeypatch):
    for name in ("_ROUND_SEC", "_GRACE_SEC", "_SOONEST_AGAIN_SEC"):
        monkeypatch.setattr(reachability, name, 0.05)


def once(cluster, state):
    return wait_until(lambda: next(iter(listed(cluster, f"state={state}").values()), None))


@contextlib.contextmanager
def opened(wire):
    """Outside this block, its port refuses connections."""
    with contextlib.closing(LoopThread("wire")) as thread:
        thread.call(wire.__aenter__())
        try:
            yield
        finally:
            thread.call(wire.__aexit__())


@pytest.mark.parametrize("transport", ["link", "http"])
def test_an_idle_agent_is_found_unreachable_and_recovers_by_itself(cluster, transport):
    wire = Wire(port := free_port())
    address = f"{wire.url}/"
    agent = cluster.agent("hidden", endpoint=f"{address}?key=hush", port=port, transport=transport)
    agent.skill("work")(lambda: "done")

    found = once(cluster, "unreachable")
    assert found["unreachable"] == {"detail": "connection refused", "routers": 1, "of_routers": 1}
    [reason] = route(cluster, skill_id="work")["reasons"]
    assert (reason["code"], reason["detail"]) == ("unreachable", f"{address}: connection refused")
    env = cluster.env | {"COLUMNS": "200"}
    assert f"routers cannot dial {address}: connection refused" in run("agents", env=env).stdout
    assert 'transport="connect"' in run("agents", "hidden", env=env).stdout
    assert "unreachable" in run("route", "work", env=env, code=1).stdout

    with opened(wire):
        assert "unreachable" not in once(cluster, "alive")
        assert route(cluster, skill_id="work")["reasons"] == []


def test_hops_that_could_not_be_sent_do_not_leave_it_failing(cluster):
    wire = Wire(port := free_port())
    agent = cluster.agent(endpoint=wire.url, port=port)
    agent.skill("work")(lambda: "done")
    once(cluster, "unreachable")
    outcomes = {agent.instance_id: {"failed": 10}}
    assert send(cluster.registry_url, "POST", "/v1/outcomes", outcomes).status == 204
    with opened(wire):
        once(cluster, "alive")


def test_a_route_dials_a_newcomer_first_and_prefers_a_replica_that_answers(
    cluster, client, monkeypatch
):
    monkeypatch.setattr(reachability, "_GRACE_SEC", 60)
    register(cluster, instance_id="deaf")
    assert [each["code"] for each in route(cluster, skill_id="work")["reasons"]] == ["unreachable"]
    agent = cluster.agent("worker")
    agent.skill("work")(lambda: "done")
    wait_until(lambda: route(cluster, skill_id="work")["instance_id"] == agent.instance_id)
    attempts = [client.submit_task(Task(skill_id="work")).attempts for _ in range(10)]
    assert {each.instance_id for some in attempts for each in some} == {agent.instance_id}


def test_an_agent_that_dials_in_is_not_connected_until_its_link_opens(cluster):
    wire = Wire(URL(cluster.router_url).port)
    agent = AgentRuntime("shy", registry=cluster.registry_url, router=wire.url, transport="connect")
    agent.skill("work")(lambda: "done")
    with contextlib.ExitStack() as exits:
        with opened(wire):
            exits.callback(agent.start().stop, 0)
        detail = once(cluster, "not_connected")["unreachable"]["detail"]
        assert detail == "it has no link to any router"
        assert route(cluster, skill_id="work")["reasons"][0]["code"] == "not_connected"
        assert "not connected" in run("agents", env=cluster.env).stdout

        with opened(wire):
            once(cluster, "alive")
            assert route(cluster, skill_id="work")["reasons"] == []


async def test_one_router_that_cannot_dial_it_is_heard_at_every_registry(site, monkeypatch):
    monkeypatch.setattr(reachability, "REACH_REPORT_SEC", 0.1)
    monkeypatch.setattr("agent_reach_registry.reachability._STALE_SEC", 1.5)
    own, standby = site.service("registry"), site.service("registry")
    await own.start(peers=[standby.url])
    await standby.start(peers=[own.url])
    runtime = AgentRuntime(registry=own.url)
    runtime.skill("work")(lambda: "done")
    await site.enter(runtime)
    await site.router(own)
    strict = await site.router(standby, agent_networks=["127.0.0.2/32"])

    async def becomes(wanted):
        async with asyncio.timeout(30):
            for registry in (own, standby):
                seen = None
                while seen != wanted:
                    await asyncio.sleep(0.05)
                    async with site.http.get(f"{registry.url}/v1/agents") as reply:
                        for item in (await reply.json())["items"]:
                            why = item.get("unreachable", {})
                            seen = item["state"], why.get("routers"), why.get("of_routers")

    await becomes(("unreachable", 1, 2))
    await strict.stop()
    await becomes(("alive", None, None))


def test_routers_that_disagree_do_not_undo_each_other():
    dialled = Instance("a", Manifest("x", Runtime("http://127.0.0.1")), "here")
    dialling = Instance("b", Manifest("x", Runtime(transport="connect")), "here")
    heard, both = Reachability(), {"a": "refused", "b": "no link"}
    for now in range(3):
        heard.take(ReachReport("one", "here", both), now)
        heard.take(ReachReport("two", "here", {}), now)
        heard.take(ReachReport("far", "elsewhere", {}), now)
        assert (heard.of(dialled), heard.of(dialling)) == (Unreachable("refused", 1, 2), None)

    heard.take(ReachReport("one", "here", both), 60)
    heard.expire(60)
    assert heard.of(dialling) == Unreachable("no link", 1, 1)
    assert heard.take(ReachReport("one", "here", {"b": "no link"}), 61) == {"a"}
    assert heard.of(dialled) is None
