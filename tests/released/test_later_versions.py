"""What a later version may write: more fields everywhere, and words that this one does not know."""

import asyncio
import contextlib
import json
import sqlite3
import time

import msgpack
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from agent_reach import AsyncClient, Hop, Router, Task
from agent_reach.protocol import codec
from agent_reach.testing import Cluster
from agent_reach_hosting.soft_state import _sealed
from benchmarks.ports import free_port
from tests.cli.conftest import run
from tests.hosting.wire import listed, manifest, offer, route, send
from tests.registry.console.visitor import Visitor
from tests.router.gateway.stage import Outside

WORDS = {"state", "status", "kind", "effect", "matched_by", "breaker", "outcome", "on_unrouted"}
# Values that are the user's own, or whose keys are names.
OPAQUE = {"payload", "context", "output", "data", "params", "extra", "pending", "headers", "flows"}


def later(value, key=None, *, words):
    if isinstance(value, list):
        return [later(each, words=words) for each in value]
    if isinstance(value, dict) and key not in (*OPAQUE, "skills", "schemas", "scores"):
        return {key: later(each, key, words=words) for key, each in value.items()} | {"new": 1}
    return "newfangled" if words and key in WORDS and isinstance(value, str) else value


@contextlib.asynccontextmanager
async def rewriting(http, base, rewrite):
    """A stand-in for the service at `base`, which changes its replies. Gives its URL."""

    async def handle(request):
        headers = {"Accept": request.headers.get("Accept", "*/*")}
        body = await request.read()
        url = base + request.raw_path
        async with http.request(request.method, url, data=body, headers=headers) as reply:
            body, kind = await reply.read(), reply.content_type
        if kind == "application/json":
            body = json.dumps(rewrite(json.loads(body)))
        elif kind == "application/msgpack":
            body = msgpack.packb(rewrite(msgpack.unpackb(body)))
        return web.Response(body=body, status=reply.status, content_type=kind)

    async with RawTestServer(handle) as server:
        yield str(server.make_url(""))


async def test_the_sdk_the_command_and_the_pages_read_new_fields_and_words(http):
    def supervise(hop: Hop):
        hop.delegate(Task(tags=["nobody"]))
        hop.reach("tickets", "create")

    listen, system = f"127.0.0.1:{free_port()}", Outside([])
    steps = [{"id": "s", "call": {"target": "tickets", "action": "create"}}]
    async with (
        system.server,
        rewriting(http, f"http://{listen}", lambda reply: later(reply, words=True)) as url,
        Cluster(
            {
                "registry": {"router_urls": [url]},
                "router": {"listen": listen},
                "targets": [system.target()],
                "flows": [{"id": "plan", "steps": steps}],
                "schedules": [{"id": "s", "cron": "0 2 1 1 *", "task": {"flow": "plan"}}],
            }
        ) as cluster,
        AsyncClient(url) as client,
    ):
        agent = await asyncio.to_thread(cluster.agent)
        await asyncio.to_thread(agent.skill, supervise)
        task = await client.submit_task(Task(tags=["supervise"], on_unrouted="needs_human"))
        flow = await client.wait((await client.run_schedule("s")).task_id)
        call = await client.reach("tickets", "pay", wait=0)

        assert (task.state, task.attempts[0].status) == ("newfangled", "newfangled")
        assert (task.request.tags, flow.steps[0].step_id) == (["supervise"], "s")
        assert (call.hold.kind, call.failure) == ("newfangled", None)
        assert len(await client.list_tasks()) == len(await client.list_calls()) == 3
        assert (await client.list_schedules())[0].last.outcome == "newfangled"
        assert (await Router(url).route(Task(tags=["supervise"]))).skill_id == "supervise"

        def look():
            tasks = [f"tasks/{each.task_id}" for each in (task, flow)]
            for page in ("tasks", *tasks, "calls", f"calls/{call.call_id}", "schedules"):
                shown = Visitor(cluster.registry_url).get(f"/{page}")
                assert (shown.status, "newfangled" in shown.text) == (200, True), page
            for page in ("/", "/inbox", "/map"):
                assert Visitor(cluster.registry_url).get(page).status == 200, page
            shows = [f"tasks show {task.task_id}", f"tasks show {flow.task_id}"]
            for command in ("tasks list", "calls list", f"calls show {call.call_id}", *shows):
                assert "newfangled" in run(*command.split(), "--router", url).stdout
            run("inbox", "--router", url)

        await asyncio.to_thread(look)


async def test_a_wait_goes_on_through_an_unknown_state_without_hurry(http):
    asked_at, system = [], Outside([])

    def rename(reply):
        if reply["state"] == "awaiting_approval":
            asked_at.append(time.monotonic())
            return reply | {"state": "newfangled"}
        return reply

    async with (
        system.server,
        Cluster({"targets": [system.target()]}) as cluster,
        rewriting(http, cluster.router_url, rename) as url,
        AsyncClient(url) as client,
        cluster.async_client() as operator,
    ):
        agent = await asyncio.to_thread(cluster.agent)
        await asyncio.to_thread(agent.skill("pay", approval_required=True), lambda: "paid")
        submitted = asyncio.create_task(client.submit_task(Task(task_id="t", tags=["pay"])))
        while len(asked_at) < 4 and not submitted.done():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await operator.approve("t", (await operator.get_task("t")).hold.hold_id)
        assert (await submitted).output == "paid"
        assert asked_at[3] - asked_at[0] > 0.2

        asked_at.clear()
        reached = asyncio.create_task(client.reach("tickets", "pay"))
        while not asked_at:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        [held] = await operator.list_calls()
        await operator.approve_call(held.call_id, held.hold.hold_id)
        assert (await reached).state == "delivered"


def later_fleet(fleet):
    """Of the instances `good`, `exotic` and `broken`, each with a skill of its name."""
    instances = {each["instance_id"]: later(each, words=False) for each in fleet["instances"]}
    if instances:
        instances["exotic"]["manifest"]["runtime"]["transport"] = "pigeon"
        instances["broken"]["manifest"]["skills"] = {"now": "a map"}
    scores = {key: [*each, 0.5] for key, each in fleet.get("scores", {}).items()}
    return fleet | {"instances": [*instances.values()], "scores": scores, "new": 1}


def add_three(cluster):
    for name in ("good", "exotic", "broken"):
        assert offer(cluster, manifest(name, tags=[name], instance_id=name)).status == 201


def routed(cluster):
    return [tag for tag in ("good", "exotic", "broken") if route(cluster, tags=[tag])["skill_id"]]


@pytest.mark.parametrize("registry", ["router", "peer"])
async def test_one_unreadable_instance_does_not_spoil_a_snapshot(cluster, http, registry, caplog):
    await asyncio.to_thread(add_three, cluster)
    async with rewriting(http, cluster.registry_url, later_fleet) as url:
        settings = {"router": {"registry_urls": [url]}}
        async with Cluster(
            {"registry": {"peers": [url]}} if registry == "peer" else settings
        ) as it:
            assert await asyncio.to_thread(routed, it) == ["good"]
            if registry == "peer":
                assert (await asyncio.to_thread(listed, it)).keys() == {"good", "exotic"}
    assert "instance_ignored" in caplog.text


def test_stored_files_and_records_are_read_as_far_as_they_can_be(tmp_path):
    settings = {"data_dir": str(tmp_path)}
    with Cluster(settings) as cluster:
        add_three(cluster)
        assert len(routed(cluster)) == 3
        cluster.client().submit_task(Task(task_id="t", tags=["nobody"]))
    for path in (tmp_path / "registry.checkpoint", tmp_path / "router.snapshot"):
        version, fleet = msgpack.unpackb(path.read_bytes()[:-4])
        path.write_bytes(_sealed(msgpack.packb([version, later_fleet(fleet)])))
    with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal, journal:
        [(record,)] = journal.execute("SELECT record FROM tasks")
        record = json.dumps(later(json.loads(record), words=True)).encode()
        journal.execute("UPDATE tasks SET record = ?", [record])

    with Cluster(settings) as cluster:
        assert (listed(cluster).keys(), routed(cluster)) == ({"good", "exotic"}, ["good"])
        assert [each.state for each in cluster.client().list_tasks()] == ["newfangled"]
        assert cluster.client().get_task("t").request.tags == ["nobody"]


def test_requests_are_still_read_strictly(cluster):
    task, agent = {"tags": ["work"]}, manifest()
    for url, path, body in [
        (cluster.router_url, "/v1/tasks", task | {"new": 1}),
        (cluster.router_url, "/v1/tasks", task | {"on_unrouted": "newfangled"}),
        (cluster.router_url, "/v1/tasks", task | {"timeout_sec": -1}),
        (cluster.registry_url, "/v1/agents", later(agent, words=False)),
        (cluster.registry_url, "/v1/agents", manifest(transport="pigeon")),
    ]:
        assert send(url, "POST", path, body).problem == (422, "invalid_request")


def test_a_reader_takes_larger_values_but_none_below_its_least():
    task = codec.read({"tags": ["x" * 500] * 100, "timeout_sec": 10**9}, Task)

    assert (len(task.tags), task.timeout_sec) == (100, 1e9)
    for wrong in ({"timeout_sec": -1}, {"affinity_key": ""}, {"tags": "one"}, {"priority": "high"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            codec.read(wrong, Task)
