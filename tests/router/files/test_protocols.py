"""Files over A2A and MCP, on the status page and at the command line."""

import json

import mcp
import msgspec
import pytest
from a2a import types

from agent_reach import File, Hop, Task
from tests.cli.conftest import run
from tests.router.api.clients import (
    a2a_client,
    each_a2a_version,
    each_mcp_revision,
    mcp_client,
    message,
    sent,
)
from tests.router.tasks.stage import bearer


@pytest.fixture
def office(site):
    site = site()

    @site.worker.skill
    def shout(scan: File, hop: Hop) -> dict[str, File]:
        return {"loud": hop.upload(hop.download(scan).upper(), name=scan.name)}

    @site.worker.skill
    def ask(hop: Hop) -> str:
        return hop.download(hop.ask("Which?", returns=File)).decode()

    return site


def with_file(request, **content):
    request.message.parts.append(types.Part(filename="a.txt", media_type="text/plain", **content))
    return request


@each_a2a_version
async def test_a2a_file_parts_are_files_in_payloads_answers_and_outputs(office, version, http):
    request = with_file(message("Louder, please", skill_id="shout"), raw=b"hello")
    async with a2a_client(office.router_url, version, "alice", streaming=False) as client:
        task, repeat = await sent(client, request), await sent(client, request)
        link = task["artifacts"][0]["parts"][1]
        asked = await sent(client, message({}, skill_id="ask"))
        answered = await sent(
            client, with_file(message("This", taskId=asked["id"]), url=link["url"])
        )

    assert (repeat["id"], link["filename"], link["mediaType"]) == (
        task["id"],
        "a.txt",
        "text/plain",
    )
    assert answered["artifacts"][0]["parts"] == [{"text": "HELLO"}]
    async with http.get(link["url"], headers=bearer("alice")) as reply:
        assert await reply.read() == b"HELLO"
    async with a2a_client(office.router_url, version, "bob", streaming=False) as client:
        with pytest.raises(Exception, match="there is no file"):
            await sent(client, with_file(message({}, skill_id="shout"), url=link["url"]))


@each_mcp_revision
async def test_a_file_in_a_tools_result_is_a_resource_for_its_caller_alone(office, revision):
    scan = msgspec.to_builtins(office.alice.upload(b"hello", name="a.txt"))

    async with mcp_client(office.router_url, revision, "alice") as client:
        _, link = (await client.call_tool("shout", {"scan": scan})).content
        [content] = (await client.read_resource(link.uri)).contents
    async with mcp_client(office.router_url, revision, "bob") as client:
        with pytest.raises(mcp.MCPError, match="there is no file"):
            await client.read_resource(link.uri)

    assert (link.name, link.size, content.text) == ("a.txt", 5, "HELLO")


async def test_a_page_that_was_uploaded_is_only_ever_an_attachment(office, http):
    scan = office.alice.upload(b"<script>alert(1)</script>", name='<b>"é.html')
    task = office.alice.submit_task(Task(skill_id="shout", payload={"scan": scan}))

    async with http.get(
        f"{office.registry_url}/tasks/{task.task_id}", headers=bearer("admin")
    ) as page:
        text = await page.text()
    assert f"files/{scan.id}" in text and f"files/{task.output['loud']['$file']}" in text
    assert '<b>"é' not in text
    for url, kind in [
        (f"{office.registry_url}/files", "application/octet-stream"),
        (f"{office.router_url}/v1/files", "text/html"),
    ]:
        async with http.get(f"{url}/{scan.id}", headers=bearer("admin")) as reply:
            shown = reply.content_disposition
            assert (shown.type, shown.filename, reply.content_type) == (
                "attachment",
                scan.name,
                kind,
            )
            assert reply.headers["Content-Security-Policy"].startswith("sandbox;")
            assert reply.headers["X-Content-Type-Options"] == "nosniff"
            assert await reply.read() == b"<script>alert(1)</script>"


def test_the_command_uploads_submits_and_downloads(office, tmp_path):
    env = office.env | {"AGENT_REACH_TOKEN": "alice"}
    (path := tmp_path / "a.txt").write_text("hello")

    loud = json.loads(run("submit", "-s", "shout", "--file", f"scan={path}", env=env).stdout)[
        "loud"
    ]
    piped = json.loads(run("files", "upload", "-", env=env, stdin="piped").stdout)
    run("files", "download", piped["$file"], "-o", path, env=env)

    assert run("files", "download", loud["$file"], env=env).stdout == "HELLO"
    assert path.read_text() == "piped"
    assert "cannot read" in run("files", "upload", tmp_path / "none", env=env, code=2).stderr
