"""MCP servers that do things in their own way."""

import json

import pytest
from mcp.server.mcpserver import Context, MCPServer
from mcp_types import InputRequiredResult
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from tests.router.api.clients import a2a_client, mcp_client, message, sent, tools_of
from tests.router.external.test_mcp import raw_server, tool

PICTURE = {"type": "image", "data": "UE5H", "mimeType": "image/png"}
AS_FILE = {"name": None, "media_type": "image/png", "base64": "UE5H"}
COUNTED = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def rpc_error(code, words, status=200):
    error = {"code": code, "message": words}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status)


class Scripted:
    """A server with sessions. It has pages by cursor, and starts again at one that it lacks."""

    def __init__(self, pages=None):
        self.pages = pages or {None: (["work"], None)}
        self.session, self.calls = 1, 0
        self.to_strangers = self.to_calls = None
        self.app = Starlette(routes=[Route("/", self._answer, methods=["POST"])])

    async def _answer(self, request):
        asked = await request.json()
        result, session = {}, {"Mcp-Session-Id": str(self.session)}
        if asked["method"] == "initialize":
            about = {"name": "scripted", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": about}
        elif request.headers.get("Mcp-Session-Id") != str(self.session):
            return self.to_strangers or Response(status_code=400)
        elif asked["method"] == "tools/list":
            page = self.pages.get(asked.get("params", {}).get("cursor"), self.pages[None])
            if isinstance(page, Response):
                return page
            result = {"tools": list(map(tool, page[0])), "nextCursor": page[1]}
        elif asked["method"] == "tools/call":
            self.calls += 1
            if self.to_calls:
                return self.to_calls
            result = {"content": [{"type": "text", "text": "worked"}]}
        elif "id" not in asked:
            return Response(status_code=202)
        return JSONResponse({"jsonrpc": "2.0", "id": asked["id"], "result": result}, 200, session)


@pytest.fixture
def take_in(fleet, new_site):
    async def start(app, path="", **entry):
        site = await new_site().start(app)
        entry |= {"agent_id": "tools", "mcp": site.url + path, "probe_interval_sec": 1000}
        return site, await fleet.add_router(entry)

    return start


async def test_a_forgotten_session_is_opened_anew_and_the_call_runs_once(fleet, take_in):
    server = Scripted()
    await take_in(server.app)

    for number, refusal in enumerate(
        [
            rpc_error(-32000, "Unknown session", 400),
            Response("Who are you?", 400),
            rpc_error(-32001, "Gone", 404),
        ],
        1,
    ):
        server.session, server.to_strangers = server.session + 1, refusal
        result = await fleet.run("work")

        assert (result.state, result.output) == ("succeeded", {"text": "worked"})
        assert (len(result.attempts), server.calls) == (1, number)


@pytest.mark.parametrize(("code", "status"), [(-32602, 400), (-32000, 400), (-32000, 200)])
async def test_a_servers_own_error_is_no_lost_session_or_connection(fleet, take_in, code, status):
    server = Scripted()
    server.to_calls = rpc_error(code, "no such session_id in the shop", status)
    await take_in(server.app)

    result = await fleet.run("work")

    assert (result.state, result.error.code, server.calls) == ("failed", "mcp_error", 1)
    assert result.error.detail == "no such session_id in the shop"


@pytest.mark.parametrize(
    "pages",
    [
        {None: (["a"], ""), "": (["b"], None)},
        {None: (["a"], ""), "": ([], "2"), "2": (["b"], None)},
        {None: (["a"], "2"), "2": (["b"], "")},
        {None: (["a", "b"], ""), "": rpc_error(-32602, "bad cursor")},
        {None: (["a"], "2"), "2": (["b"], "2")},
    ],
    ids=["goes on", "empty page", "starts again", "is refused", "runs in a circle"],
)
async def test_a_list_is_read_to_its_end_whatever_its_cursors(fleet, take_in, pages):
    await take_in(Scripted(pages).app)

    agent = await fleet.agent("tools")

    assert [each["skill_id"] for each in agent["skills"]] == ["a", "b"]
    assert agent["report"]["warnings"] == []


def with_picture(schema, value):
    answer = {"content": [{"type": "text", "text": json.dumps(value)}, PICTURE]}
    promised = tool("chart") | {"outputSchema": schema}
    return raw_server([[promised]], answer | {"structuredContent": value})


@pytest.mark.parametrize("schema", [COUNTED, COUNTED | {"additionalProperties": False}])
async def test_an_image_beside_structured_content_reaches_every_caller(fleet, take_in, schema):
    _, router = await take_in(with_picture(schema, {"n": 3}))

    assert (await fleet.run("chart")).output == {"n": 3, "_files": [AS_FILE]}
    async with mcp_client(router.url) as client:
        result = await client.call_tool("chart", {})
    assert (result.structured_content, result.content[1].data) == ({"n": 3}, "UE5H")
    async with a2a_client(router.url, streaming=False) as client:
        [artifact] = (await sent(client, message(skill_id="chart")))["artifacts"]
    assert [each.get("data", each.get("raw")) for each in artifact["parts"]] == [{"n": 3}, "UE5H"]


async def test_an_image_that_no_output_can_hold_is_kept_on_the_timeline(fleet, take_in):
    await take_in(with_picture(COUNTED | {"maxProperties": 1}, {"n": 3}))

    result = await fleet.run("chart")

    assert result.output == {"n": 3}
    assert [each["files"] for each in await fleet.notes(result.task_id, "log")] == [[AS_FILE]]


def slow_server():
    server = MCPServer("Slow", log_level="CRITICAL")
    server.states = []

    @server.tool()
    def brew(ctx: Context) -> str | InputRequiredResult:
        server.states.append(ctx.request_state)
        if len(server.states) < 3:
            return InputRequiredResult(request_state=f"round {len(server.states)}")
        return "tea"

    return server


async def test_a_tool_that_wants_only_time_is_asked_again_with_its_state(fleet, take_in):
    server = slow_server()
    await take_in(server.streamable_http_app(), "/mcp")

    result = await fleet.run("brew")

    assert (result.output, len(result.attempts)) == ({"result": "tea"}, 1)
    assert server.states == [None, "round 1", "round 2"]


async def test_a_tool_that_has_begun_is_not_begun_again_when_a_later_round_fails(fleet, take_in):
    server = slow_server()
    site, _ = await take_in(server.streamable_http_app(), "/mcp")
    site.intercept = lambda *_: server.states and Response(status_code=503)

    result = await fleet.run("brew")

    assert (result.state, result.attempts[0].error.code) == ("needs_human", "connection_lost")
    assert server.states == [None]


async def test_a_redirect_to_another_origin_is_named_and_not_followed(fleet, take_in, new_site):
    elsewhere = await new_site().start(Scripted().app)
    await take_in(RedirectResponse(f"{elsewhere.url}/?key=k"), secret="a-long-secret")

    agent = await fleet.agent("tools", lambda agent: agent["report"]["fault"])

    assert f"a redirect to {elsewhere.url}/, which is not followed" in agent["report"]["fault"]
    assert elsewhere.requests == []


async def test_a_tool_whose_result_is_handed_on_promises_no_output(fleet, take_in):
    promising = [tool(name) | {"outputSchema": COUNTED} for name in ("first", "last")]
    skills = {"first": {"next": {"skill_id": "last"}}}
    _, router = await take_in(raw_server([promising]), skills=skills)

    async with mcp_client(router.url) as client:
        tools = await tools_of(client)

    assert tools["first"].output_schema is None
    assert tools["last"].output_schema["anyOf"][0]["properties"]["n"] == {"type": "integer"}
