import asyncio
import signal
import socket
import threading
import time

import pytest
from yarl import URL

from agent_reach import AgentReachError, AgentRuntime, Client, InvalidRequest, Task
from agent_reach.agent import runtime
from agent_reach_registry import admission
from benchmarks.ports import free_port
from benchmarks.processes import wait_until
from tests.sdk.fleet import TIMEOUT_SEC, echo, forget, instances, statuses

SHORT_TTL = {"registry": {"ttl_sec": 0.6}}
ONE_ATTEMPT = {"router": {"max_attempts": 1}}


@pytest.fixture
def plain(cluster, monkeypatch):
    """Points a plain `AgentRuntime()` and `Client()` at the cluster."""
    for name, url in cluster.env.items():
        monkeypatch.setenv(name, url)


@pytest.mark.settings(ONE_ATTEMPT)
def test_a_bare_runtime_takes_skills_later_and_lets_them_be_redefined(plain, run):
    with AgentRuntime() as agent:
        for value in [1, "one", [1]] * 5:

            @agent.skill
            def relay(payload: dict[str, type(value)]) -> type(value):
                return payload["value"]

            assert run("relay", value=value).output == value


@pytest.mark.settings(ONE_ATTEMPT)
def test_an_agent_is_routable_the_moment_it_has_started_each_time(plain, run, transport):
    agent = AgentRuntime(transport=transport)
    agent.skill(echo)
    for number in range(5):
        with agent:
            assert run("echo", number=number).output == {"number": number}
        assert agent.endpoint is None


def test_a_refused_skill_leaves_the_agent_as_it_was(agent, run):
    agent.skill(echo)
    for skill_id in ("echo", "other"):
        with pytest.raises(InvalidRequest, match="input_schema"):
            agent.skill(skill_id, input_schema={"type": "text"})(lambda payload: None)
    agent.skill("later")(echo)

    assert run("echo", a=1).output == run("later", a=1).output == {"a": 1}


@pytest.mark.settings(SHORT_TTL)
def test_heartbeats_fit_a_short_ttl_and_no_blocked_handler_starves_them(cluster, client):
    agent, release, blocked = cluster.agent(max_concurrency=2), threading.Event(), []

    @agent.skill
    def on_a_thread():
        blocked.append(1)
        release.wait(TIMEOUT_SEC)

    @agent.skill
    async def on_the_loop():
        on_a_thread()

    tasks = []
    for skill_id in ("on_a_thread", "on_the_loop"):
        tasks.append(client.submit_task(Task(skill_id=skill_id), wait=0))
        wait_until(lambda: len(blocked) == len(tasks))
    time.sleep(0.9)  # past the TTL
    wait_until(lambda: [each["load_level"] for each in instances(cluster)] == [1])
    release.set()

    assert [statuses(client.wait(each.task_id)) for each in tasks] == [["done"], ["done"]]


@pytest.mark.settings(SHORT_TTL)
def test_an_interval_that_was_asked_for_is_refused_rather_than_shortened(cluster):
    with pytest.raises(InvalidRequest, match="a third"):
        cluster.agent(heartbeat_interval_sec=5)


def test_a_forgotten_agent_registers_again_as_the_same_instance(cluster, run):
    agent = cluster.agent(heartbeat_interval_sec=0.05)
    agent.skill(echo)
    forget(cluster, agent)

    assert wait_until(lambda: instances(cluster))[0]["instance_id"] == agent.instance_id
    assert run("echo").state == "succeeded"


def test_a_registration_under_way_does_not_revive_an_agent_that_stops(cluster, monkeypatch):
    agent, split = cluster.agent(heartbeat_interval_sec=0.05), admission.split_schemas
    arrived, checked = threading.Event(), threading.Event()

    def slowly(*args):
        arrived.set()
        time.sleep(0.2)
        checked.set()
        return split(*args)

    monkeypatch.setattr(admission, "split_schemas", slowly)
    forget(cluster, agent)
    assert arrived.wait(TIMEOUT_SEC)
    agent.stop()

    assert checked.is_set()
    assert instances(cluster) == []


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "[::]"])
def test_a_bind_address_is_never_advertised(cluster, run, host):
    if ":" in host and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    agent = cluster.agent(host=host)
    agent.skill(echo)

    assert URL(agent.endpoint).host == "127.0.0.1"
    assert run("echo").state == "succeeded"


def test_an_endpoint_at_an_address_of_this_machine_is_where_the_agent_listens(cluster, run):
    try:
        socket.create_server(("127.0.0.2", 0)).close()
    except OSError:
        pytest.skip("this machine has one loopback address")
    cluster.agent(endpoint=f"http://127.0.0.2:{free_port()}/hops").skill(echo)

    assert run("echo").state == "succeeded"


def test_an_address_that_cannot_work_is_refused_at_the_start(cluster, agent):
    with pytest.raises(AgentReachError, match=r"cannot listen on 127\.0\.0\.1"):
        cluster.agent(port=URL(agent.endpoint).port)
    for endpoint in ("http://127.0.0.1/hops", "http://127.0.0.1:port"):
        with pytest.raises(InvalidRequest, match="endpoint"):
            cluster.agent(endpoint=endpoint)
    assert len(instances(cluster)) == 1


def test_an_agent_passes_over_registries_that_are_down_or_have_no_address(cluster, monkeypatch):
    resolve = socket.getaddrinfo

    def without_dns(host, *args, **options):
        if host == "gone.invalid":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", without_dns)
    urls = ["http://gone.invalid", f"http://127.0.0.1:{free_port()}", cluster.registry_url]
    with AgentRuntime(registry=urls, router=cluster.router_url):
        assert len(instances(cluster)) == 1


@pytest.mark.parametrize("transport", ["link", "http"])
def test_stopping_leaves_the_registry_first_and_then_finishes_the_hops(cluster, client, transport):
    agent, began = cluster.agent(transport=transport), threading.Event()

    @agent.skill
    def linger():
        began.set()
        wait_until(lambda: not instances(cluster))

    task = client.submit_task(Task(tags=["linger"]), wait=0)
    assert began.wait(TIMEOUT_SEC)
    agent.stop()

    assert statuses(client.wait(task.task_id)) == ["done"]


@pytest.mark.settings(ONE_ATTEMPT)
@pytest.mark.parametrize("skill_id", ["blocking", "awaiting"])
def test_a_hop_that_is_handed_back_cleans_up_and_costs_no_attempt(
    cluster, client, transport, skill_id
):
    agent = cluster.agent("twins", transport=transport)
    began, cleaned = threading.Event(), threading.Event()

    @agent.skill
    def blocking(hop):
        began.set()
        wait_until(lambda: hop.cancelled)
        cleaned.set()

    @agent.skill
    async def awaiting():
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.set()

    task = client.submit_task(Task(skill_id=skill_id), wait=0)
    assert began.wait(TIMEOUT_SEC)
    cluster.agent("twins").skill(skill_id)(echo)
    agent.stop(0)

    assert statuses(client.wait(task.task_id)) == ["handed_back", "done"]
    assert cleaned.wait(TIMEOUT_SEC)


def test_stop_returns_even_though_a_handler_blocks_the_loop(cluster, agent, client, monkeypatch):
    monkeypatch.setattr(runtime, "_STOP_MARGIN_SEC", 0)
    began, release = threading.Event(), threading.Event()

    @agent.skill
    async def careless():
        began.set()
        release.wait()

    client.submit_task(Task(tags=["careless"]), wait=0)
    assert began.wait(TIMEOUT_SEC)
    agent.stop(0)

    assert instances(cluster) == []
    release.set()


async def test_under_async_with_handlers_share_the_callers_loop(plain, cluster):
    async with AgentRuntime() as agent, cluster.async_client() as client:
        loop = asyncio.get_running_loop()

        @agent.skill
        async def where() -> bool:
            return asyncio.get_running_loop() is loop

        assert (await client.submit_task(Task(tags=["where"]))).output is True
        with pytest.raises(RuntimeError, match="from a thread"):
            agent.stop()
    assert instances(cluster) == []


@pytest.mark.settings(ONE_ATTEMPT)
async def test_cutting_the_end_of_async_with_short_still_hands_the_hops_back(plain, cluster):
    client, began, leaving = cluster.async_client(), asyncio.Event(), asyncio.Event()

    async def endless():
        began.set()
        await asyncio.Event().wait()

    async def serve():
        async with AgentRuntime() as agent:
            agent.skill(endless)
            await client.submit_task(Task(task_id="t", tags=["endless"]), wait=0)
            await began.wait()
            cluster.agent().skill("endless")(echo)
            leaving.set()

    serving = asyncio.create_task(serve())
    await leaving.wait()
    await asyncio.to_thread(wait_until, lambda: len(instances(cluster)) == 1)
    serving.cancel()
    await asyncio.wait([serving])

    assert statuses(await client.wait("t", TIMEOUT_SEC)) == ["handed_back", "done"]


async def test_the_blocking_api_works_inside_a_running_loop_and_leaves_signals_alone(plain):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with AgentRuntime() as agent, Client() as client:
        agent.skill(echo)

        assert client.submit_task(Task(tags=["echo"], payload=7)).output == 7
        assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
