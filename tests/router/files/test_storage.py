"""Limits, clean-up and stores."""

import asyncio
import io
import os
import socket
import time
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from agent_reach import (
    AgentReachError,
    AsyncClient,
    Conflict,
    File,
    Hop,
    InvalidRequest,
    Task,
)
from agent_reach.testing import Cluster
from benchmarks.processes import wait_until
from tests.router.files.test_access import can_read
from tests.router.tasks.stage import bearer

MIB = 2**20


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def begin_upload(site, size):
    url = urlsplit(site.router_url)
    connection = socket.create_connection((url.hostname, url.port), timeout=20)
    head = "POST /v1/files HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer alice"
    connection.sendall(f"{head}\r\nContent-Length: {size}\r\n\r\n".encode())
    return connection


def test_one_byte_too_many_is_refused_and_a_failed_upload_leaves_nothing(site):
    site, content = site(limits={"max_file_bytes": 12 * MIB}), os.urandom(12 * MIB)

    with begin_upload(site, 12 * MIB + 1) as connection:  # before any of the body
        assert b" 413 " in connection.recv(100)
    for source in (content + b"!", Pipe(content + b"!")):
        with pytest.raises(InvalidRequest, match="max_file_bytes"):
            site.alice.upload(source)
    with begin_upload(site, 12 * MIB) as connection:
        connection.sendall(content[:-1])
        wait_until(site.stored)
    wait_until(lambda: not site.stored())

    for whole in (content, b""):
        assert site.alice.download(site.alice.upload(Pipe(whole))) == whole


def test_a_transfer_may_outlast_the_client_timeout_while_it_moves(site):
    site = site(limits={"client_timeout_sec": 1})

    with begin_upload(site, 16 * 2**17) as moving, begin_upload(site, 1000) as stalled:
        for _ in range(16):
            moving.sendall(bytes(2**17))
            time.sleep(0.1)
        assert b" 201 " in moving.recv(100)
        assert b" 408 " in stalled.recv(100)


@pytest.mark.journals("sqlite", "postgres")
def test_files_go_with_their_last_tree_and_unused_ones_by_themselves(site):
    site = site({"retention_days": {"tasks": 1.5 / 86400}})

    @site.worker.skill
    def use(scan: File, wait: bool, hop: Hop) -> File:
        return hop.ask("Done?", returns=File) if wait else hop.upload(b"made")

    unused, shared = site.alice.upload(b"unused"), site.alice.upload(b"shared")
    held, done = (
        site.alice.submit_task(Task(skill_id="use", payload={"scan": shared, "wait": wait}))
        for wait in (True, False)
    )

    wait_until(lambda: site.stored() == [shared.id])
    assert [can_read(site.alice, it) for it in (unused, done.output, shared)] == [
        False,
        False,
        True,
    ]
    site.alice.cancel(held.task_id)
    wait_until(lambda: not site.stored())


@pytest.mark.journals("postgres")
def test_routers_of_one_journal_take_files_only_while_they_share_a_store(site):
    first, second = site(), site()
    file = first.alice.upload(b"shared")
    assert second.alice.download(file) == b"shared"

    elsewhere = site(data_dir="elsewhere")
    for each in (first, elsewhere):
        with pytest.raises(Conflict, match=r"router\.files\.store"):
            each.alice.upload(b"would be lost")
    with pytest.raises(AgentReachError, match=r"router\.files\.store"):
        elsewhere.alice.download(file)


async def test_an_object_store_that_refuses_is_an_outage_that_shows_no_key(site, outside, http):
    store = await outside(lambda request: web.Response(status=403))
    keys = {"access_key_id": "reach", "secret_access_key": "hush-hush", "region": "us-east-1"}
    site = site({"files": {"store": "s3://files/a", "options": {"endpoint": store.url, **keys}}})

    async with http.post(
        f"{site.router_url}/v1/files", data=b"x", headers=bearer("alice")
    ) as reply:
        assert (reply.status, (await reply.json())["code"]) == (503, "file_store_unavailable")
    assert store.seen[0].path.startswith("/files/a/")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"store": "ftp://host/files"}, "s3://"),
        ({"store": "s3://key:secret@bucket"}, "options"),
        ({"options": {"region": "here"}}, "only for an object store"),
        ({"store": "s3://bucket", "options": {"regoin": "here"}}, "regoin"),
    ],
)
def test_a_store_that_cannot_work_is_refused_at_the_start(files, words):
    with pytest.raises(AgentReachError, match=words), Cluster({"router": {"files": files}}):
        pass


def test_a_download_cannot_leave_its_folder_or_leave_half_a_file(site, tmp_path):
    site, folder = site(), tmp_path / "downloads"
    folder.mkdir()
    file = site.alice.upload(b"x", name="../../.profile")

    assert site.alice.download(file, to=folder) == folder / "profile"
    with pytest.raises(FileExistsError):
        site.alice.download(file, to=folder)
    with pytest.raises(AgentReachError):
        site.bob.download(file, to=folder / "other")
    assert os.listdir(folder) == ["profile"]


async def test_a_download_that_is_cut_off_goes_on_without_doubling_bytes(outside):

    async def half(request):
        response = web.StreamResponse(headers={"Content-Length": "6"})
        await response.prepare(request)
        await response.write(b"abc")
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    router = await outside(half, lambda request: web.Response(body=b"abcdef"))
    async with AsyncClient(router.url) as client:
        assert await client.download(f"file-{'0' * 32}") == b"abcdef"
