"""`--workers`: several routers in processes of their own, on one port."""

import asyncio
import contextlib
import os
import signal
import socket

import aiohttp
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import Deployment, family, wait_until
from tests.router.tasks.stage import Api, Gate, bearer, identities, until

SETTINGS = {
    "service_token": "between",
    "agents": identities(ann={}, work={}),
    "router": {"lease_sec": 1, "stop_timeout_sec": 0},
}


@pytest.fixture
def pool():
    with Deployment(SETTINGS, workers=2) as deployment:
        wait_until(lambda: '"listening"' in deployment.router.log)
        yield deployment


@pytest.fixture
async def api(pool):
    """Each request comes on a new connection, which any worker that is awake may take."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        yield Api(session, pool.router_url, "ann")


def workers(pool):
    return sorted(family(pool.router.popen.pid).keys() - {pool.router.popen.pid})


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: family(pid)[pid][0] == "T")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def metric(api, name):
    async with api.session.get(f"{api.url}/metrics", headers=bearer("ann")) as reply:
        families = text_string_to_metric_families(await reply.text())
    samples = (sample for each in families for sample in each.samples)
    [value] = (each.value for each in samples if each.name == f"agent_reach_{name}")
    return value


async def shows(api, **values):
    async def is_so():
        return {name: await metric(api, name) for name in values} == values

    await until(is_so)


async def test_metrics_add_up_and_a_dead_workers_tasks_and_counts_are_kept(pool, api, site):
    gate = Gate()
    await site.agents(pool.registry).add("work", gate)
    task_ids = []
    for pid, count in zip(workers(pool), (2, 3), strict=True):
        with frozen(pid):
            task_ids += [await api.start("work") for _ in range(count)]
    await shows(api, tasks_accepted_total=5, tasks_in_flight=5, known_instances=1)

    victim, _ = workers(pool)
    os.kill(victim, signal.SIGKILL)
    await until(lambda: victim not in workers(pool) and len(workers(pool)) == 2)
    gate.set()
    assert {(await api.final(each))["state"] for each in task_ids} == {"succeeded"}
    await shows(api, tasks_accepted_total=5, tasks_in_flight=0)
    assert await metric(api, "takeovers_total") >= 3

    pids = workers(pool)
    assert await asyncio.to_thread(pool.router.terminate) == 0
    assert [pid for pid in pids if family(pid)] == []


async def test_a_new_worker_takes_the_settings_in_force_and_none_outlives_its_parent(pool, api):
    path = pool.router.config_path
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"agents": []}))
    await until(lambda: "reload_refused" in pool.router.log)
    for pid in workers(pool):
        os.kill(pid, signal.SIGKILL)
    await until(lambda: pool.router.log.count("worker_died") == 2)

    assert await api.as_(None).refusal("GET", "") == (401, "unauthenticated")
    assert await api.ids() == []

    def port_is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(pool.router_url.rpartition(":")[2]))) != 0

    pool.router.kill()
    await until(port_is_closed)
