import asyncio
import os
import signal
import sys

import pytest
import uvloop
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.external import ExternalAgent
from agent_reach_router.transports.connector import AgentUnavailable
from agent_reach_router.transports.mcp import McpConnector
from tests.router.external import tools
from tests.router.external.servers import until

COMMAND = {"agent_id": "tools", "mcp_command": [sys.executable, tools.__file__]}


def refuse_the_new_revision(method, path, headers):
    return headers.get("mcp-protocol-version", "") >= "2026" and Response(status_code=400)


@pytest.fixture(params=["2026-07-28", "2025-11-25"])
async def server(request, new_site):
    server = tools.tool_server()
    server.site, server.revision = new_site(), request.param
    server.entry = {"agent_id": "tools", "mcp": f"{server.site.url}/mcp"}
    if request.param < "2026":
        server.site.intercept = refuse_the_new_revision
    await server.site.start(server.streamable_http_app())
    return server


async def test_tools_become_skills_with_their_schemas(fleet, server):
    await fleet.add_router(server.entry)

    skills = {each["skill_id"]: each for each in (await fleet.agent("tools"))["skills"]}
    added = await fleet.run("add", {"a": 2**62, "b": 1})
    misfit = await fleet.run("add", {"a": "one", "b": 1})
    repeated = await fleet.run("repeat", {"text": "ho", "times": 2})
    refused = await fleet.run("refuse")

    assert skills["add"]["description"] == "Add two numbers."
    assert (skills["add"]["at_most_once"], skills["repeat"]["at_most_once"]) == (False, True)
    assert added.output == {"sum": 2**62 + 1}
    assert await fleet.notes(added.task_id, "progress") == [
        {"done": 1, "of": 2, "message": "adding"}
    ]
    assert (misfit.state, misfit.reasons[0].pointer) == ("unrouted", "/a")
    picture = {"name": None, "media_type": "image/png", "base64": "UE5H"}
    assert repeated.output == {"text": "hoho", "files": [picture]}
    assert (refused.state, refused.error.code) == ("failed", "tool_error")
    assert "not today" in refused.error.detail
    assert server.site.requests[-1][2]["mcp-protocol-version"] == server.revision


@pytest.mark.parametrize("server", ["2026-07-28"], indirect=True)
async def test_a_request_for_input_holds_the_task_for_a_person(fleet, server):
    await fleet.add_router(server.entry)

    held = await fleet.run("ask")

    assert held.state == "needs_human"
    assert "the tool asks for input: Which one?" in held.hold.reason


async def test_a_cancel_stops_the_tool(fleet, server):
    await fleet.add_router(server.entry)
    running = asyncio.create_task(fleet.run("wait", task_id="t"))
    await until(lambda: server.seen)

    await fleet.client.cancel("t")

    assert (await running).state == "cancelled"
    await until(lambda: server.seen == ["started", "stopped"])
    assert (await fleet.run("add", {"a": 1, "b": 1})).state == "succeeded"


async def test_a_takeover_does_not_call_a_tool_twice(fleet, server):
    first = await fleet.add_router(server.entry)
    running = asyncio.create_task(fleet.run("wait", task_id="t"))
    await until(lambda: server.seen)

    running.cancel()
    await first.stop()
    await fleet.add_router(server.entry)

    async def is_held():
        return (await fleet.client.get_task("t")).state == "needs_human"

    await until(is_held)
    assert server.seen.count("started") == 1


async def test_a_call_that_was_never_sent_asks_no_person_and_a_restart_is_survived(fleet, server):
    await fleet.add_router(server.entry | {"probe_interval_sec": 1000})
    await fleet.run("refuse")

    await server.site.stop()
    waiting = asyncio.create_task(fleet.run("repeat", {"text": "a"}, task_id="t"))
    unsent = await fleet.first_attempt("t")
    await server.site.start(tools.tool_server().streamable_http_app())

    assert (unsent.error.code, unsent.counts) == ("unreachable", False)
    assert (await waiting).state == "succeeded"


async def test_a_call_that_was_cut_off_asks_a_person(fleet, server):
    await fleet.add_router(server.entry)
    running = asyncio.create_task(fleet.run("wait"))
    await until(lambda: server.seen)

    server.site.cut()

    result = await running
    assert (result.state, result.attempts[0].error.code) == ("needs_human", "connection_lost")


def raw_server(pages, call_result=None):
    """Says whatever the test likes, which the SDK's server would refuse to."""

    async def answer(request):
        message = await request.json()
        if "id" not in message:
            return Response(status_code=202)
        page = int(message.get("params", {}).get("cursor", 0))
        results = {
            "initialize": {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "raw", "version": "1"},
            },
            "tools/list": {"tools": pages[page]}
            | ({"nextCursor": str(page + 1)} if page + 1 < len(pages) else {}),
            "tools/call": call_result,
        }
        result = results.get(message["method"])
        body = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"], **body})

    return Starlette(routes=[Route("/", answer, methods=["POST"])])


def tool(name, **schema):
    return {"name": name, "inputSchema": {"type": "object", **schema}}


async def test_a_malformed_tool_costs_only_itself(fleet, new_site):
    deep = {}
    for _ in range(62):
        deep = {"properties": {"inner": deep}}
    pages = [
        [tool("deep", **deep)],
        [tool("good"), tool("listy", type="array"), tool("a/b"), tool("c/d"), 7],
        [tool("fetching", **{"$ref": "http://127.0.0.1:1/"}), tool("good"), tool("later")],
    ]
    site = await new_site().start(raw_server(pages, {"content": []}))
    skills = {"c/d": {"skill_id": "cd"}, "mistyped": {"approval_required": True}}
    await fleet.add_router({"agent_id": "tools", "mcp": site.url, "skills": skills})

    agent = await fleet.agent("tools")

    assert [each["skill_id"] for each in agent["skills"]] == ["good", "cd", "later"]
    assert sorted(each.partition(":")[0] for each in agent["report"]["warnings"]) == [
        "'a/b' is left out",
        "a tool is left out",
        "deep is left out",
        "fetching is left out",
        "good is left out",
        "listy is left out",
        "the settings name mistyped, which it does not offer",
    ]
    assert (await fleet.run("cd")).output == {"text": ""}


async def test_a_result_must_fit_the_tools_own_schema(fleet, new_site):
    promised = tool("count") | {"outputSchema": {"type": "object", "required": ["n"]}}
    site = await new_site().start(
        raw_server([[promised]], {"content": [], "structuredContent": {}})
    )
    await fleet.add_router({"agent_id": "tools", "mcp": site.url})

    result = await fleet.run("count")

    assert (result.state, result.error.code) == ("failed", "invalid_output")


async def test_a_credential_that_is_a_word_or_a_number_breaks_no_schema_or_answer(fleet, new_site):
    log_in = tool("log_in", required=["password"]) | {"description": "with 12345678 or password"}
    answer = {"password": "password", "pin": 12345678, "count": 9123456789, "12345678": None}
    site = await new_site().start(
        raw_server([[log_in]], {"content": [], "structuredContent": answer})
    )
    headers = {"X-Auth": "required", "X-Password": "password", "X-Key": "12345678"}
    await fleet.add_router({"agent_id": "tools", "mcp": site.url, "headers": headers})

    [skill] = (await fleet.agent("tools"))["skills"]
    result = await fleet.run("log_in", {"password": "x"})

    assert skill["input_schema"] == log_in["inputSchema"]
    assert skill["description"] == "with [redacted] or [redacted]"
    assert result.output["data"] == [
        {"password": "[redacted]", "pin": "[redacted]", "count": 9123456789, "[redacted]": None}
    ]


async def test_a_stray_line_from_a_command_is_not_quoted_in_the_log(fleet, caplog):
    command = ["sh", "-c", "printenv API_KEY; read line"]
    entry = {"agent_id": "tools", "mcp_command": command, "env": {"API_KEY": "a-long-secret"}}
    await fleet.add_router(entry)

    await until(lambda: "Failed to parse" in caplog.text)

    assert "a-long-secret" not in caplog.text


async def test_more_tools_than_the_limit_are_a_fault_that_only_can_mend(fleet, new_site):
    site = await new_site().start(raw_server([[tool("a"), tool("b")], [tool("c")], [tool("d")]]))
    entry = {"agent_id": "tools", "mcp": site.url}
    router = await fleet.add_router(entry, limits={"max_skills": 2})

    agent = await fleet.agent("tools", lambda agent: agent["report"]["fault"])
    assert "limits.max_skills" in agent["report"]["fault"]

    await router.reload(entry | {"only": ["d"]})
    assert [each["skill_id"] for each in (await fleet.agent("tools"))["skills"]] == ["d"]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_a_command_is_started_restarted_and_stopped(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("ROUTER_SECRET", "not-for-children")
    entry = COMMAND | {"env": {"API_KEY": "a-long-secret"}, "cwd": "."}
    router = await fleet.add_router(entry)
    await fleet.agent("tools")

    first = (await fleet.run("about")).output
    assert (first["env"]["API_KEY"], first["cwd"]) == ("[redacted]", str(tmp_path))
    assert "ROUTER_SECRET" not in first["env"]

    await router.reload(entry | {"tags": ["new"]})
    await fleet.agent("tools", lambda agent: agent["tags"])
    assert (await fleet.run("about")).output["pid"] == first["pid"]

    os.kill(first["pid"], signal.SIGKILL)
    await until(lambda: not is_running(first["pid"]))
    second = (await fleet.run("about")).output
    assert second["pid"] != first["pid"]

    await router.reload()
    await until(lambda: not is_running(second["pid"]))


async def test_a_command_that_dies_in_a_call_asks_a_person(fleet):
    await fleet.add_router(COMMAND)
    await fleet.agent("tools")

    result = await fleet.run("crash")

    assert (result.state, result.attempts[0].error.code) == ("needs_human", "connection_lost")


def test_a_failing_command_closes_no_descriptor_but_its_own():
    """On the services' own loop, where a pipe transport would close one twice."""

    async def main():
        entry = ExternalAgent(agent_id="a", mcp_command=("./no-such-program",))
        connector = McpConnector("a", entry.connection, Config(Settings()))
        failing, descriptors = asyncio.create_task(connector.refresh()), []
        for _ in range(40):  # at each turn of the loop, take whichever have come free
            descriptors += [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]
            await asyncio.sleep(0)
        for each in descriptors:
            os.close(each)
        await failing

    with pytest.raises(AgentUnavailable, match="cannot run"):
        uvloop.run(main())
