import asyncio
import pickle
import queue
import threading
from concurrent.futures import CancelledError

import pytest

from agent_reach import (
    AccessDenied,
    AgentRuntime,
    Client,
    Conflict,
    Hop,
    InvalidRequest,
    NotFound,
    Router,
    Task,
    Unavailable,
)
from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from tests.sdk.fleet import TIMEOUT_SEC, echo, notes, statuses


def test_a_callback_waits_through_a_hold_and_gets_the_task_as_it_was_submitted(agent, client):
    agent.skill(approval_required=True)(echo)
    finals, kinds, payload = queue.Queue(), [], [1]

    def on_event(event):
        kinds.append(event.type)
        if event.type == "held":
            client.approve("t", event.data["hold_id"])

    task = Task(task_id="t", tags=["echo"], payload=payload)
    future = client.submit_task(task, callback=finals.put, on_event=on_event)
    payload.append(2)

    assert future.result(TIMEOUT_SEC) == finals.get_nowait()
    assert (future.result().output, kinds[0], kinds[-1]) == ([1], "held", "finished")


def test_without_a_callback_a_hold_or_the_wait_ends_the_call(agent, client):
    release = threading.Event()
    agent.skill(approval_required=True)(echo)
    agent.skill("slow")(lambda: release.wait(TIMEOUT_SEC))

    for on_event in (None, lambda event: None):
        assert client.submit_task(Task(tags=["echo"]), on_event=on_event).hold
        slow = client.submit_task(Task(tags=["slow"]), wait=0.01, on_event=on_event)
        assert slow.state == "running"
    release.set()


def test_a_callback_that_raises_is_logged_and_the_future_still_has_the_record(client, caplog):
    future = client.submit_task(Task(tags=["nobody"]), callback=lambda record: 1 / 0)

    assert future.result(TIMEOUT_SEC).state == "unrouted"
    assert "ZeroDivisionError" in caplog.text


def test_a_futures_own_callback_may_use_the_client(agent, client):
    release, states = threading.Event(), queue.Queue()
    agent.skill("slow")(lambda: release.wait(TIMEOUT_SEC))

    future = client.submit_task(Task(task_id="t", tags=["slow"]), callback=id)
    future.add_done_callback(lambda _: states.put(client.get_task("t").state))
    release.set()

    assert states.get(timeout=TIMEOUT_SEC) == "succeeded"


def test_giving_up_on_a_future_does_not_cancel_its_task(cluster, agent, client):
    began, release, finals = threading.Barrier(3), threading.Event(), []
    agent.skill("slow")(lambda: [began.wait(TIMEOUT_SEC), release.wait(TIMEOUT_SEC)])
    with cluster.client() as leaving:
        futures = [
            leaving.submit_task(Task(task_id=each, tags=["slow"]), callback=finals.append)
            for each in "ab"
        ]
        began.wait(TIMEOUT_SEC)
        assert futures[0].cancel()
    release.set()

    with pytest.raises(CancelledError):
        futures[1].result(TIMEOUT_SEC)
    assert [client.wait(each).state for each in "ab"] == ["succeeded"] * 2
    assert finals == []


async def test_an_async_callback_is_awaited_and_may_close_its_client(cluster, agent):
    agent.skill(echo)
    client, finals = cluster.async_client(), []

    async def on_final(record):
        await client.close()
        finals.append(record)

    future = await client.submit_task(Task(tags=["echo"]), callback=on_final)

    assert [await future] == finals


def test_a_stream_carries_a_very_long_event_and_starts_where_it_is_told(agent, client):
    text = "长" * 1_000_000
    agent.skill("talk")(lambda hop: hop.stream(text))

    events = list(client.stream(Task(task_id="t", tags=["talk"])))

    assert notes(events, "text") == [text]
    assert events == client.events("t")
    assert list(client.stream("t", after=2)) == events[2:]
    assert list(client.stream("t", after=len(events))) == []


def test_a_stream_resumes_across_a_router_restart_with_each_event_once(cluster, tmp_path):
    listen, release = f"127.0.0.1:{free_port()}", threading.Event()
    router = {"listen": listen, "registry_urls": [cluster.registry_url]}
    settings = {"data_dir": str(tmp_path), "router": router}
    agent = AgentRuntime(registry=cluster.registry_url, router=f"http://{listen}")

    @agent.skill
    def talk(hop: Hop):
        hop.progress("before")
        release.wait(TIMEOUT_SEC)
        hop.progress("after")

    with agent, Client(f"http://{listen}") as client:
        with Cluster(settings):
            stream = client.stream(Task(task_id="t", tags=["talk"]))
            events = [next(stream), next(stream)]
        release.set()
        reader = threading.Thread(target=events.extend, args=[stream])
        reader.start()
        with Cluster(settings):
            reader.join(TIMEOUT_SEC)

            assert events == client.events("t")
            assert statuses(client.get_task("t")) == ["done"]
    assert notes(events, "progress") == ["before", "after"]


def test_a_client_passes_over_a_router_that_is_down(cluster, agent, monkeypatch):
    agent.skill(echo)
    urls = [f"http://127.0.0.1:{free_port()}", f"{cluster.router_url}/"]
    monkeypatch.setenv("AGENT_REACH_ROUTER", ", ".join(urls))

    assert Client(urls, retry_sec=0).submit_task(Task(task_id="t", tags=["echo"])).output == {}
    assert list(Client(retry_sec=0).stream("t"))[-1].type == "finished"


def test_an_async_client_serves_one_loop_after_another_unclosed(cluster, agent):
    agent.skill(echo)
    client = cluster.async_client()

    for number in range(2):
        assert asyncio.run(client.submit_task(Task(tags=["echo"], payload=number))).output == number


async def test_a_router_finds_and_places_without_running_anything(cluster, client):
    cluster.agent("both", tags=["文本", "Fast"]).skill(echo)
    cluster.agent("one", tags=["文本"]).skill(echo)

    async with Router(cluster.router_url) as router:
        assert len(await router.filter_by_tags(["文本"])) == 2
        [found] = await router.filter_by_tags(["文本", "fast"])
        routed = await router.route(Task(tags=["fast"]))
        unrouted = await router.route(Task(tags=["slow"]))

    assert (found.agent_id, found.skill["skill_id"]) == ("both", "echo")
    assert 0 < found.health_score <= 1 and 0 < found.history_success_rate <= 1
    assert (routed.state, routed.instance_id) == ("routed", found.instance_id)
    assert unrouted.state == "unrouted" and unrouted.reasons
    assert client.list_tasks() == []


@pytest.mark.settings({"agents": [{"id": "ann", "token": "ann"}]})
def test_problems_turn_back_into_their_classes(cluster):
    client, nowhere = cluster.client("ann"), f"http://127.0.0.1:{free_port()}"
    client.submit_task(Task(task_id="over", tags=["nobody"]))

    for kind, status, call in [
        (AccessDenied, 401, lambda: cluster.client("eve").get_task("over")),
        (AccessDenied, 403, lambda: client.approve("over", "hold")),
        (AccessDenied, 403, lambda: cluster.agent("bob", token="ann")),
        (NotFound, 404, lambda: client.get_task("no/such")),
        (NotFound, 404, lambda: list(client.stream("missing"))),
        (Conflict, 409, lambda: client.cancel("over")),
        (InvalidRequest, 422, lambda: client.submit_task(Task(tags=["a"], payload=object()))),
        (InvalidRequest, 422, lambda: client.submit_task(Task(), callback=id).result()),
        (Unavailable, 503, lambda: Client(nowhere, retry_sec=0).get_task("over")),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert caught.value.status == status

    with pytest.raises(InvalidRequest) as caught:
        client.submit_task(Task(tags=["a"], timeout_sec=-1))
    assert pickle.loads(pickle.dumps(caught.value)).errors[0].pointer == "/timeout_sec"


def test_the_blocking_client_runs_an_async_callback(client):
    finals = []

    async def on_final(record):
        finals.append(record)

    assert [client.submit_task(Task(tags=["nobody"]), callback=on_final).result()] == finals
