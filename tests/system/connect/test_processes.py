"""Real processes, real kills, and a network that lets no connection in."""

import os
import sys

import pytest

from agent_reach import Client, Task
from benchmarks.processes import wait_until
from tests.system.crashes.conftest import Site
from tests.system.models.offline import namespace


def walled_in_agent(site):
    """Its namespace has only loopback, and a bridge that leads out to the services' ports."""
    if not namespace():
        pytest.skip("this machine allows no network namespace")
    ports = [url.rpartition(":")[2] for url in (site.registry_url, *site.router_urls)]
    bridge = sys.executable, "-m", f"{__package__}.bridge"
    outer = site.run([*bridge, "out", site.dir, *ports])
    inner = site.run([*namespace(), *bridge, "in", site.dir, *ports])
    wait_until(lambda: "ready" in outer.log and "ready" in inner.log, timeout=60)
    enter = "nsenter", "-t", str(inner.popen.pid), "-U", "-n", "--preserve-credentials"
    program = sys.executable, "-m", "tests.system.crashes.agent", "walled", "connect", site.dir
    agent = site.run([*enter, *program])
    wait_until(site.instances, timeout=60)
    assert os.readlink(f"/proc/{agent.popen.pid}/ns/net") != os.readlink("/proc/self/ns/net")


def test_a_walled_in_agent_serves_both_routers_and_outlives_its_own(deploy):
    site = deploy(routers=2)
    walled_in_agent(site)
    futures = []
    with Client(site.router_urls) as near, Client(site.router_urls[::-1]) as far:
        for client in (near, far):
            assert client.submit_task(Task(skill_id="quick")).output == "walled"
            for skill_id in ["slow", "once"] * 10:
                futures.append(client.submit_task(Task(skill_id=skill_id), callback=id))
        wait_until(lambda: site.starts.counts().total() == 42)

        site.router.kill()
        assert far.submit_task(Task(skill_id="once", task_id="late"), wait=0)
        site.open_gate()

        records = [each.result(60) for each in futures] + [far.wait("late")]
    assert {each.state for each in records} == {"succeeded"}
    assert {len(each.attempts) for each in records[:-1]} == {1}
    assert set(site.starts.counts().values()) == {1}


@pytest.mark.long
def test_hops_outlive_a_restart_of_the_only_router(deploy):
    site = deploy()
    site.agents(only="connect")
    futures = site.in_mid_handler("once", 30)
    site.router.kill()
    site.open_gate()
    site.router.start()
    assert {(each.result(60).state, len(each.result().attempts)) for each in futures} == {
        ("succeeded", 1)
    }


@pytest.mark.long
def test_an_agent_leaves_a_frozen_router_and_its_hops_go_with_it(deploy):
    site = deploy(routers=2)
    site.agents(only="connect")
    with Client(site.router_urls[1]) as far:
        futures = [far.submit_task(Task(skill_id="once"), callback=id) for _ in range(10)]
        wait_until(lambda: site.starts.counts().total() == 10)
        site.freeze_between_commits(site.router)
        site.open_gate()
        records = [each.result(60) for each in futures]
        site.router.thaw()
    assert {(each.state, len(each.attempts)) for each in records} == {("succeeded", 1)}
    assert site.client.submit_task(Task(skill_id="quick")).output == "only"


@pytest.mark.long
def test_workers_share_an_agent_that_has_dialled_one_of_them():
    with Site({"router": {"lease_sec": 1}}, workers=2) as site:
        site.agents(only="connect")
        with site.steady_load() as records:
            site.agents(second="connect")
            wait_until(lambda: records[-1].output == "second")
        assert {(each.state, len(each.attempts)) for each in records} == {("succeeded", 1)}
        assert set(site.starts.counts().values()) == {1}
