"""Files to and from targets."""

import asyncio
import email
import json
import os

import pytest
from aiohttp import web

from agent_reach import CallError, Fail, File, Hop, NotFound, Task
from tests.router.gateway.stage import BUSY, QUICK, reply, status
from tests.router.tasks.stage import bearer

ACTIONS = {
    "attach": {"path": "/attachments", "encoding": "multipart"},
    "put": {"method": "PUT", "path": "/blobs/{key}", "encoding": "binary"},
    "form": {"path": "/form", "encoding": "form"},
    "get": {"method": "GET", "path": "/export"},
    "export": {"path": "/export", "reply": "file"},
}


def parts_of(seen):
    head = f"Content-Type: {seen.headers['Content-Type']}\r\n\r\n".encode()
    return [
        (
            it.get_param("name", header="Content-Disposition"),
            it.get_filename(),
            it.get_content_type(),
            it.get_payload(decode=True),
        )
        for it in email.message_from_bytes(head + seen.body).get_payload()
    ]


async def test_a_file_is_sent_whole_on_a_retry_and_to_a_fallback(site, outside):
    busy, spare, content = await outside(BUSY), await outside(), os.urandom(600_000)
    first = busy.target(
        "docs", actions=ACTIONS, fallback="spare", retry=QUICK | {"max_attempts": 2}
    )
    site = site(targets=[first, spare.target("spare", actions=ACTIONS)])

    @site.worker.skill
    async def file_away(scan: File, hop: Hop) -> str:
        return (await hop.areach("docs", "attach", {"title": "A", "scans": [scan]})).served_by

    alice = site.async_client("alice")
    scan = await alice.upload(content, name="a.pdf")
    done = await alice.submit_task(Task(skill_id="file_away", payload={"scan": scan}))

    assert done.output == "spare"
    expected = [("title", None, "text/plain", b"A"), ("scans", "a.pdf", "application/pdf", content)]
    assert [*map(parts_of, busy.seen + spare.seen)] == [expected] * 3
    assert int(spare.seen[0].headers["Content-Length"]) == len(spare.seen[0].body)

    await alice.reach("spare", "put", {"key": "k", "body": scan})
    assert (spare.seen[1].body, spare.seen[1].headers["Content-Type"]) == (
        content,
        "application/pdf",
    )
    for action, params in [
        ("form", {"a": scan}),
        ("attach", {"a": {"b": scan}}),
        ("put", {"key": "k"}),
    ]:
        with pytest.raises(CallError) as refusal:
            await alice.reach("spare", action, params)
        assert refusal.value.code == "invalid_params"


async def test_an_approver_reads_the_file_that_would_be_sent_and_no_other(
    site, outside, http, tmp_path
):
    docs = await outside()
    attach = ACTIONS["attach"] | {"approval": {"by": ["finance"], "editable": ["scan"]}}
    site = site(targets=[docs.target("docs", actions={"attach": attach})])
    alice, finance = site.async_client("alice"), site.async_client("finance")
    scan, other = await alice.upload(b"<p>shown", name="a.html"), await alice.upload(b"other")
    held, lost = [
        await alice.reach("docs", "attach", {"scan": scan}, wait=0, check=False) for _ in "12"
    ]

    async def fetched(url):
        async with http.get(url, headers=bearer("finance")) as response:
            return response.status, await response.read()

    link = f"files/{scan.id}?call_id={held.call_id}"
    assert link.encode() in (await fetched(f"{site.registry_url}/inbox"))[1]
    assert await fetched(f"{site.registry_url}/{link}") == (200, b"<p>shown")
    assert (await fetched(f"{site.router_url}/v1/{link.replace(scan.id, other.id)}"))[0] == 404
    with pytest.raises(NotFound):
        await finance.approve_call(held.call_id, held.hold.hold_id, params={"scan": other})
    await finance.approve_call(held.call_id, held.hold.hold_id)
    assert parts_of(docs.seen[0]) == [("scan", "a.html", "text/html", b"<p>shown")]

    next(tmp_path.rglob(scan.id)).unlink()
    ended = await finance.approve_call(lost.call_id, lost.hold.hold_id)
    assert (ended.state, ended.error.code, len(docs.seen)) == ("failed", "file_missing", 1)


async def test_a_reply_that_only_has_the_key_of_a_file_is_plain_data(site, outside):
    data = {"$file": "notes.txt", "media_type": "text/plain"}
    docs = await outside(reply(json.dumps(data).encode(), "application/json"))
    site = site(targets=[docs.target("docs", redact=["pin"])])

    call = await site.async_client("alice").reach("docs", "create", {"pin": "1234"})

    assert (await site.async_client("admin").get_call(call.call_id)).result.data == data


@pytest.mark.journals("sqlite", "postgres")
async def test_a_reply_becomes_a_file_if_it_is_asked_to_or_is_large_and_binary(site, outside):
    async def in_pieces(request):
        response = web.StreamResponse(headers={"Content-Type": "text/csv"})
        response.headers["Content-Disposition"] = 'attachment; filename="../q1.csv"'
        await response.prepare(request)
        for piece in (b"key,the-very-", b"secret-key\n"):
            await response.write(piece)
            await asyncio.sleep(0.02)
        return response

    large, pdf = os.urandom(3000), "application/pdf"
    docs = await outside(
        in_pieces, reply(large, pdf), reply(b"\0", pdf), status(404), reply(large * 2, pdf)
    )
    target = docs.target(
        "docs", actions=ACTIONS, max_reply_bytes=1000, secret="the-very-secret-key"
    )
    site = site(targets=[target], limits={"max_file_bytes": 5000})
    alice = site.async_client("alice")

    @site.worker.skill
    async def fetch(fails: bool, hop: Hop) -> list:
        file = (await hop.areach("docs", "export", request_id="q1")).data
        if fails:
            raise Fail("so that the next turn gets this reply")
        return [file, (await hop.adownload(file)).decode()]

    for fails in (True, False):
        done = await alice.submit_task(
            Task(skill_id="fetch", payload={"fails": fails}, session_id="s")
        )
    assert (done.output[0]["name"], done.output[1]) == ("q1.csv", "key,[redacted]\n")

    big, small = [(await alice.reach("docs", "get")).data for _ in "12"]
    assert (big["name"], await alice.download(big)) == ("reply.pdf", large)
    assert small == {"content_type": pdf, "base64": "AA=="}
    with pytest.raises(NotFound):
        await site.async_client("bob").download(big)
    assert (await alice.reach("docs", "export", check=False)).data is None
    too_large = await alice.reach("docs", "export", check=False)
    assert (too_large.state, too_large.error.code) == ("unknown", "reply_too_large")
    assert len(site.stored()) == 2


async def test_imported_operations_take_and_give_files(site, outside, tmp_path):
    binary = {"type": "string", "format": "binary"}
    fields = {
        "one": {"anyOf": [binary, {"type": "null"}]},
        "many": {"type": "array", "items": binary},
    }
    form = {"type": "object", "properties": fields, "minProperties": 1}
    paths = {
        "/form": {
            "post": {
                "operationId": "form",
                "requestBody": {"content": {"multipart/form-data": {"schema": form}}},
            }
        },
        "/raw": {
            "put": {
                "operationId": "raw",
                "requestBody": {"content": {"application/octet-stream": {"schema": binary}}},
                "responses": {"200": {"content": {"image/png": {}}}},
            }
        },
    }
    (path := tmp_path / "api.json").write_text(json.dumps({"openapi": "3.0.3", "paths": paths}))
    docs = await outside(reply(b"png", "image/png"))
    site = site(targets=[docs.plain_target("docs", openapi={"file": str(path), "only": "*"})])
    alice = site.async_client("alice")
    scan = await alice.upload(b"scan", name="a.png")

    await alice.reach("docs", "form", {"one": scan, "many": [scan, "text"]})
    answer = await alice.reach("docs", "raw", {"body": scan})
    with pytest.raises(CallError, match="JSON object"):
        await alice.reach("docs", "form", {"one": f"agent-reach://files/{scan.id}"})

    assert [part[::3] for part in parts_of(docs.seen[0])] == [
        ("one", b"scan"),
        ("many", b"scan"),
        ("many", b"text"),
    ]
    assert (docs.seen[1].body, docs.seen[1].headers["Content-Type"]) == (
        b"scan",
        "application/octet-stream",
    )
    assert await alice.download(answer.data) == b"png"


async def test_a_transfer_may_outlast_the_targets_timeout_while_it_moves(site, outside):
    async def slowly(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(15):
            await response.write(bytes(2**17))
            await asyncio.sleep(0.1)
        return response

    docs = await outside(slowly)
    site = site(
        targets=[docs.target("docs", actions=ACTIONS, timeout_ms=500, connect_timeout_ms=300)]
    )

    assert (await site.async_client("alice").reach("docs", "export")).data["size"] == 15 * 2**17
