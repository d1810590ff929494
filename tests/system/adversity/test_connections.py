"""Clients that stall, leave, or come in too great a number."""

import contextlib
import gc
import http.client
import json
import socket
from pathlib import Path

import aiohttp
import pytest
from yarl import URL

from agent_reach import Hop, Task
from agent_reach_router.durable.watchers import Watch
from benchmarks import oversized
from benchmarks.processes import wait_until
from tests.hosting.wire import send_raw

SHORT_TIMEOUT = {"limits": {"client_timeout_sec": 1}}


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def dial(url, sent=b""):
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.settimeout(30)
    link.connect((URL(url).host, URL(url).port))
    link.sendall(sent)
    return link


def is_held(link):
    """Whether the far end is established, which a client that reads nothing cannot tell."""
    ends = [f"0100007F:{port:04X}" for _, port in (link.getpeername(), link.getsockname())]
    return f"{' '.join(ends)} 01 " in Path("/proc/net/tcp").read_text()


@pytest.mark.settings(SHORT_TIMEOUT)
@pytest.mark.parametrize("sent", [b"", b"POST /v1/tasks HTTP/1.1\r\nHost: loc"])
def test_a_connection_that_brings_no_whole_request_is_closed(cluster, sent):
    with dial(cluster.router_url, sent) as router, dial(cluster.registry_url, sent) as registry:
        assert (router.recv(1), registry.recv(1)) == (b"", b"")


@pytest.mark.settings(SHORT_TIMEOUT)
@pytest.mark.parametrize("framing", ["Content-Length: 100", "Transfer-Encoding: chunked"])
def test_half_a_body_is_refused_by_name(cluster, framing, caplog):
    for url, path in (cluster.router_url, "/v1/tasks"), (cluster.registry_url, "/v1/agents"):
        reply = send_raw(url, head(f"POST {path}", framing) + b"5\r\n{")

        assert reply.problem == (408, "body_stalled")
        assert "limits.client_timeout_sec" in reply.json["detail"]
    assert not caplog.records


@pytest.mark.settings(SHORT_TIMEOUT)
def test_a_long_poll_may_be_silent_but_ends_when_its_client_leaves(cluster, client):
    def watches():
        return [each for each in gc.get_objects() if type(each) is Watch and each._all.get("held")]

    cluster.agent().skill("work")(lambda: None)
    task = Task(task_id="held", skill_id="work", context={"approval_required": True})
    client.submit_task(task, wait=0)
    assert send_raw(cluster.router_url, head("GET /v1/tasks/held?wait=2")).status == 200

    with dial(cluster.router_url, head("GET /v1/tasks/held?wait=86400")):
        wait_until(watches, every=0.2)

    wait_until(lambda: not watches(), every=0.2)


def test_readers_that_read_nothing_are_cut_off_and_hold_up_no_task(deploy):
    site = deploy(limits={"client_timeout_sec": 3})

    @site.agent.skill
    async def verbose(hop: Hop) -> str:
        for _ in range(80):
            hop.progress("x" * 100_000)
        return "x" * 3_000_000

    record = site.succeed(skill_id="verbose")
    path = f"/v1/tasks/{record.task_id}"
    with (
        dial(site.router_url, head(f"GET {path}/events", "Accept: text/event-stream")) as stream,
        dial(site.router_url, 3 * head(f"GET {path}?wait=60")) as poll,
    ):
        assert is_held(stream)
        site.check_well()

        wait_until(lambda: not is_held(stream) and not is_held(poll), timeout=40, every=0.2)


def test_a_flood_of_connections_leaves_descriptors_for_work_that_was_accepted(deploy):
    site = deploy()
    site.router.kill()
    site.router.args = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *site.router.args]
    site.router.start()
    task = Task(skill_id="gated", context={"approval_required": True})
    held = site.client.submit_task(task, wait=0)
    operator = http.client.HTTPConnection(URL(site.router_url).authority, timeout=30)
    operator.connect()

    with contextlib.closing(operator), contextlib.ExitStack() as flood:
        links = [flood.enter_context(dial(site.router_url)) for _ in range(300)]
        last = flood.enter_context(http.client.HTTPResponse(links[-1]))
        last.begin()
        assert (last.status, json.load(last)["code"]) == (503, "too_many_connections")

        path = f"/v1/tasks/{held.task_id}/approve"
        operator.request("POST", path, f'{{"hold_id": "{held.hold.hold_id}"}}')
        assert operator.getresponse().status == 200
        wait_until(lambda: site.starts)  # for which the router has had to dial the agent

    site.check_well(held.task_id)


def test_the_rest_of_a_gzip_bomb_is_not_inflated(cluster, monkeypatch):
    sizes, feed = [], aiohttp.StreamReader.feed_data

    def counting(reader, data, *more):
        sizes.append(len(data))
        return feed(reader, data, *more)

    monkeypatch.setattr(aiohttp.StreamReader, "feed_data", counting)

    assert oversized.gzip_bomb(cluster) == "413 body_too_large"

    assert send_raw(cluster.router_url, head("GET /healthz")).status == 200
    assert 4 * oversized.MIB < sum(sizes) < 16 * oversized.MIB
