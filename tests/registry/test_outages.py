"""Real processes under steady load, while the registry is frozen, killed and wiped."""

import contextlib
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_reach import AgentRuntime
from benchmarks.processes import Deployment, wait_until
from tests.hosting.wire import listed, route, send

TTL_SEC = 1.5


@pytest.fixture
def deployment():
    with Deployment({"registry": {"ttl_sec": TTL_SEC}}) as running:
        runtime = AgentRuntime("worker", registry=running.registry_url, router=running.router_url)

        @runtime.skill
        async def double(n: int) -> int:
            return 2 * n

        with runtime:
            running.instance_id = runtime.instance_id
            yield running


def double(deployment, n):
    task = {"tags": ["double"], "payload": {"n": n}}
    record = send(deployment.router_url, "POST", "/v1/tasks", task).json
    assert (record["state"], record["output"]) == ("succeeded", 2 * n), record


@contextlib.contextmanager
def steady_load(deployment):
    """Yields a function that returns once tasks have gone on succeeding for some TTLs."""
    stop, finished_at = threading.Event(), [0]

    def keep_submitting():
        while not stop.wait(0.01):
            double(deployment, len(finished_at))
            finished_at.append(time.monotonic())

    def last_for(ttls):
        until = time.monotonic() + ttls * TTL_SEC
        wait_until(lambda: finished_at[-1] > until or any(each.done() for each in callers))

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_submitting) for _ in range(3)]
        try:
            yield last_for
        finally:
            stop.set()
            for each in callers:
                each.result()


@pytest.mark.long
def test_no_task_fails_while_the_registry_is_frozen_killed_and_wiped(deployment):
    registry = deployment.registry
    with steady_load(deployment) as last_for:
        last_for(0.1)
        registry.freeze()
        last_for(2)
        registry.thaw()
        last_for(0.5)
        assert '"expired"' not in registry.log

        registry.kill()
        last_for(1.2)
        shutil.rmtree(deployment.dir / "registry")
        registry.start()
        last_for(1.5)
        assert list(listed(deployment)) == [deployment.instance_id]


def test_a_router_restarted_while_the_registry_is_down_works_from_its_snapshot(deployment):
    saved = deployment.dir / "router" / "router.snapshot"
    wait_until(lambda: saved.exists() and b"double" in saved.read_bytes())
    deployment.registry.kill()
    deployment.router.kill()
    deployment.router.start()
    double(deployment, 21)
    assert route(deployment, tags=["absent"])["state"] == "unrouted"
