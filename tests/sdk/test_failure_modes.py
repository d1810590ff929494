"""What a handler can say about its failure, and what happens when it cannot say anything."""

import asyncio
import threading
import urllib.request
from types import SimpleNamespace

import aiohttp
import httpx2
import pytest

from agent_reach import Fail, Hop, RetryLater, Task
from agent_reach.testing import Cluster
from benchmarks.failure_modes.site import outside, wire_to
from benchmarks.ports import free_port
from benchmarks.processes import wait_until
from tests.router.gateway.stage import Outside, status


def test_fail_ends_the_task_with_no_further_attempt(cluster, run, transport):
    @cluster.agent(transport=transport).skill
    def refund():
        raise Fail("there is no such order", code="no_order")

    record = run("refund")

    assert (record.state, len(record.attempts)) == ("failed", 1)
    assert (record.error.code, record.error.detail) == ("no_order", "there is no such order")


@pytest.mark.parametrize("after_sec", [None, 0, -5, "0.01"])
def test_retry_later_costs_no_attempt(cluster, run, transport, after_sec):
    @cluster.agent(transport=transport).skill
    def ask(hop: Hop):
        if hop.attempt < 5:
            raise RetryLater(after_sec)
        return "answered"

    assert run("ask").output == "answered"


def test_retry_later_says_until_when_and_does_not_outlast_the_deadline(agent, client):
    @agent.skill
    async def ask():
        async def provider():
            raise RetryLater(3600, "429 from the provider")

        async with asyncio.TaskGroup() as group:
            group.create_task(provider())

    task_id = client.submit_task(Task(skill_id="ask", timeout_sec=2), wait=0).task_id
    waiting = wait_until(lambda: client.get_task(task_id).waiting_for)

    assert waiting.reason == "retry_later"
    assert (waiting.until - waiting.since).total_seconds() > 3590
    assert "429 from the provider" in client.wait(task_id).error.detail


@pytest.mark.settings({"router": {"retry_backoff_sec": 1}})
def test_a_plain_bug_still_fails_its_task_with_a_traceback(agent, client, run):
    agent.skill("bug")(lambda: 1 / 0)

    record = run("bug")

    events = client.events(record.task_id)
    assert (record.state, len(record.attempts)) == ("failed", 3)
    assert "ZeroDivisionError" in record.error.detail
    assert any("1 / 0" in each.data.get("traceback", "") for each in events)


def test_a_link_that_a_nat_has_forgotten_is_made_anew(cluster, run):
    port = free_port()
    with wire_to(port) as (wire, _):
        cluster.agent(port=port, endpoint=wire.url).skill("work")(lambda: "done")
        run("work")
        wire.forget()

        assert run("work").output == "done"


def test_a_replica_whose_loop_is_blocked_gets_no_more_hops_and_may_still_answer(
    cluster, client, run, transport
):
    is_free, blocked_in = threading.Event(), []

    @cluster.agent("worker", transport=transport).skill
    async def work(hop: Hop):
        blocked_in.append(hop.task_id)
        is_free.wait(60)
        return "slow"

    try:
        first = client.submit_task(Task(skill_id="work"), wait=0)
        wait_until(lambda: blocked_in)
        second = client.submit_task(Task(skill_id="work"), wait=0)

        def is_given_up():
            probe = client.submit_task(Task(skill_id="work"), wait=0.2)
            client.cancel(probe.task_id)
            return probe.state == "queued"

        wait_until(is_given_up)
        cluster.agent("worker", transport=transport).skill("work")(lambda: "quick")
        assert [run("work").output for _ in range(10)] == ["quick"] * 10
    finally:
        is_free.set()
    assert client.wait(first.task_id).output == "slow"
    assert client.wait(second.task_id).state == "succeeded"


def test_a_held_call_stands_while_its_agent_is_away():
    with outside(approval_required=True) as system:
        settings = {
            "router": {"route_timeout_grace": 0.05},
            "targets": [system.target],
        }
        with Cluster(settings) as cluster:

            async def pay(hop: Hop):
                await hop.areach("outside", "do", {"number": 1})

            leaving, client = cluster.agent("payer"), cluster.client()
            leaving.skill(pay)
            held = client.submit_task(Task(skill_id="pay"))
            leaving.stop(0)

            assert client.wait(held.task_id, 0.5).hold == held.hold
            cluster.agent("payer").skill(pay)
            client.approve(held.task_id, held.hold.hold_id)
            assert (client.wait(held.task_id).state, system.seen) == ("succeeded", [1])


class RateLimitError(Exception):
    """In the shape of the model clients' own."""

    status_code = 429

    def __init__(self, headers):
        self.response = SimpleNamespace(headers=headers)


def by_urllib(url):
    urllib.request.urlopen(url)


def by_httpx(url):
    httpx2.get(url).raise_for_status()


def by_aiohttp(url):
    async def get():
        async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
            group.create_task(session.get(url, raise_for_status=True))

    asyncio.run(get())


def by_a_framework(url):
    raise RuntimeError("the model call failed") from RateLimitError({})


@pytest.mark.parametrize("ask", [by_urllib, by_httpx, by_aiohttp, by_a_framework])
async def test_a_lone_task_outlasts_a_providers_429(cluster, ask):
    provider, client = Outside([status(429)]), cluster.async_client()

    def work(hop: Hop):
        if hop.attempt < 6:
            ask(provider.url)

    async with provider.server:
        await asyncio.to_thread(lambda: cluster.agent().skill(work))
        record = await client.submit_task(Task(skill_id="work"))

    assert (record.state, len(record.attempts)) == ("succeeded", 6)


def test_a_providers_retry_after_is_kept_to_and_at_most_once_still_holds(agent, client, run):
    def ask():
        raise RateLimitError({"retry-after": "30"})

    agent.skill("plain")(ask)
    agent.skill("once", at_most_once=True)(ask)

    task_id = client.submit_task(Task(skill_id="plain"), wait=0).task_id
    waiting = wait_until(lambda: client.get_task(task_id).waiting_for)

    assert (waiting.until - waiting.since).total_seconds() > 20
    assert (run("once").state, len(run("once").attempts)) == ("failed", 1)
