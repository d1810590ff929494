"""Arguments and results, as models write them and as clients check them."""

import asyncio
import json
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import AliasChoices, BaseModel, Field

from agent_reach import Handoff
from agent_reach.testing import Cluster
from tests.hosting.wire import send
from tests.router.api.clients import WITH_FILES, each_mcp_revision, mcp_client, text_of, tools_of
from tests.router.tasks.stage import done, echo, failed, handoff, rejected, until

REFUSED_BY_MODEL_APIS = {"anyOf", "oneOf", "allOf", "enum", "not"}


class Cat(BaseModel):
    lives: int


@dataclass
class Dog:
    tricks: list[str]


@pytest.fixture(scope="module")
def url():
    with Cluster() as cluster:
        agent = cluster.agent()

        @agent.skill
        def take(
            numbers: list[int] | None = None,
            limit: int | None = None,
            exact: bool = False,
            cat: Cat | None = None,
            note: str | None = None,
            either: int | str = 0,
            size: Literal[1, 2] = 1,
            anything=None,
        ):
            given = dict(locals(), cat=cat and cat.model_dump())
            return repr({name: each for name, each in given.items() if each and name != "size"})

        @agent.skill
        def total(payload: list[int]) -> int:
            return sum(payload)

        @agent.skill
        def pet(payload: Cat | Dog) -> Cat | Dog:
            return payload

        @agent.skill
        def greet(name: str = Field(validation_alias=AliasChoices("name", "who"))) -> str:
            return f"Hello, {name}"

        @agent.skill
        def find(lives: int) -> Cat | None:
            return Cat(lives=lives) if lives else None

        @agent.skill
        def adopt() -> Cat:
            return Cat(lives=9)

        @agent.skill
        def pass_on() -> Handoff[list[int]]:
            return Handoff([1, 2], skill_id="total")

        yield cluster.router_url


async def test_text_is_read_as_json_only_where_the_schema_wants_none(url):
    async with mcp_client(url) as client:
        for arguments, taken in [
            ({"numbers": "[3, 4]", "limit": "2"}, {"numbers": [3, 4], "limit": 2}),
            ({"numbers": ["3", 4], "limit": "null", "size": "2"}, {"numbers": [3, 4]}),
            ({"exact": "true"}, {"exact": True}),
            ({"cat": '{"lives": "9"}'}, {"cat": {"lives": 9}}),
            ({"note": "null"}, {"note": "null"}),
            ({"either": "2", "anything": "[1]"}, {"either": "2", "anything": "[1]"}),
        ]:
            assert text_of(await client.call_tool("take", arguments)) == repr(taken)
        assert text_of(await client.call_tool("total", {"payload": "[3, 4]"})) == "7"
        waited = await client.call_tool("wait_for_result", {"id": "7", "wait_sec": "0"})
        assert "there is no task or call '7'" in text_of(waited)


async def test_text_that_is_not_the_wanted_json_is_refused_by_its_name(url):
    async with mcp_client(url) as client:
        for text in ["two", "[2]", "NaN", "1e999", "", "[" * 5000 + "]" * 5000]:
            result = await client.call_tool("take", {"limit": text})
            assert result.is_error and "/limit" in text_of(result)


async def test_an_actions_parameters_are_unwrapped_and_read_too(gateway, outside):
    shop = await outside()
    schema = {"properties": {"n": {"type": "integer"}}, "anyOf": [{"required": ["n"]}]}
    calls = await gateway(shop.target(actions={"buy": {"path": "/buy", "params_schema": schema}}))

    async with mcp_client(calls.url) as client:
        await client.call_tool("tickets__buy", {"payload": {"n": "2"}})

    assert [each.json for each in shop.seen] == [{"n": 2}]


async def test_a_union_is_one_argument_and_is_also_taken_bare(url):
    async with mcp_client(url) as client:
        tools = await tools_of(client)
        for name, payload, answer in [
            ("pet", {"tricks": ["sit"]}, '{"tricks":["sit"]}'),
            ("greet", {"who": "Kim"}, "Hello, Kim"),
        ]:
            assert tools[name].input_schema["required"] == ["payload"]
            for arguments in ({"payload": payload}, {"payload": json.dumps(payload)}, payload):
                assert text_of(await client.call_tool(name, arguments)) == answer

    assert not any(REFUSED_BY_MODEL_APIS & each.input_schema.keys() for each in tools.values())
    assert "Dog" in tools["pet"].input_schema["$defs"]


@each_mcp_revision
async def test_a_tool_describes_its_skills_output(url, revision):
    async with mcp_client(url, revision) as client:
        promised = {name: each.output_schema for name, each in (await tools_of(client)).items()}
        for name, arguments, structured in [
            ("adopt", {}, {"lives": 9}),
            ("total", {"payload": [1]}, {"result": 1}),
            ("pet", {"payload": {"lives": 1}}, {"lives": 1}),
            ("find", {"lives": 1}, {"lives": 1}),
            ("find", {"lives": 0}, {"result": None}),
            ("pass_on", {}, {"result": 3}),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.structured_content == structured
            assert json.loads(text_of(result)) == structured.get("result", structured)

    assert {name for name, each in promised.items() if not each} == {
        "take",
        "pass_on",
        "answer_task_question",
        "wait_for_result",
    }
    assert promised["adopt"]["anyOf"][0]["properties"]["lives"]["type"] == "integer"
    assert promised["total"]["anyOf"][0]["properties"]["result"] == {"type": "integer"}


@each_mcp_revision
async def test_a_client_refuses_no_outcome(cluster, agents, revision):
    paid = {"type": "object", "required": ["paid"], "properties": {"paid": {"type": "boolean"}}}
    await agents.add("last", done({"paid": "later"}), done(WITH_FILES))
    await agents.add("quietly", handoff("last", {"paid": False}), output_schema=paid)
    await agents.add("broken", failed(retryable=False), output_schema=paid)
    await agents.add("held", output_schema=paid, approval_required=True)
    for agent_id, schema in [("a", paid), ("b", {"type": "string"})]:
        await agents.add("either", agent_id=agent_id, output_schema=schema)

    async with mcp_client(cluster.router_url, revision) as client:
        tools = await tools_of(client)
        names = "quietly", "quietly", "broken", "held"
        other, files, *errors = [await client.call_tool(name, {}) for name in names]

    assert all(tools[name].output_schema for name in names) and not tools["either"].output_schema
    assert (other.is_error, text_of(other)) == (False, '{"paid":"later"}')
    assert other.structured_content == {"paid": "later"}
    assert (files.is_error, files.content[2].type) == (False, "image")
    assert [(each.is_error, each.structured_content) for each in errors] == [(True, None)] * 2


def fields(**schemas):
    closed = {"additionalProperties": False}
    return {"type": "object", "properties": schemas, "required": list(schemas), **closed}


@pytest.mark.parametrize("output", [{"reference": "a"}, {"ref": 1}, {"ref": "b", "n": 1}, [1]])
async def test_a_client_takes_a_result_from_a_later_version(cluster, agents, output):
    first = await agents.add("book", output_schema=fields(ref={"enum": ["a"]}))
    async with mcp_client(cluster.router_url) as client:
        assert (await tools_of(client))["book"].output_schema
        await agents.remove(first)
        await agents.add("book", done(output), output_schema={"not": {"type": "null"}})
        result = await client.call_tool("book", {})

    assert result.structured_content == ({"result": [1]} if output == [1] else output)


async def test_files_beside_a_typed_output_leave_as_content(cluster, agents):
    schema = fields(rows={"type": "integer"}, _files={"type": "array"})
    output = {"rows": 3, "_files": [{"name": "a.csv", "text": "1,2"}]}
    await agents.add("report", done(output), output_schema=schema)

    async with mcp_client(cluster.router_url) as client:
        shown = (await tools_of(client))["report"].output_schema
        result = await client.call_tool("report", {})

    assert shown["anyOf"][0] == fields(rows={"type": "integer"})
    assert (result.structured_content, result.content[1].resource.text) == ({"rows": 3}, "1,2")


async def test_text_is_read_as_json_while_the_skill_restarts(cluster, agents):
    schema = fields(nights={"type": "integer"})
    await agents.remove(await agents.add("book", input_schema=schema))
    async with mcp_client(cluster.router_url) as client:

        async def is_gone():
            return "book" not in await tools_of(client)

        await until(is_gone)
        calling = asyncio.ensure_future(client.call_tool("book", {"nights": "2"}))
        await asyncio.sleep(0.1)
        await agents.add("book", echo, input_schema=schema)
        assert (await calling).structured_content == {"nights": 2}


@pytest.mark.parametrize(
    "limit",
    [
        pytest.param(n, marks=pytest.mark.settings({"router": {"max_rejections": n}}))
        for n in (2, 3)
    ],
)
async def test_a_rejection_reaches_the_caller_in_the_agents_words(cluster, agents, limit):
    await agents.add("visa", rejected("Give an ISO code"), agent_id="a")
    await agents.add("visa", rejected(""), agent_id="b")

    async with mcp_client(cluster.router_url) as client:
        result = await client.call_tool("visa", {})

    assert ("in a row" in text_of(result)) == (limit == 2)
    assert set(text_of(result).splitlines()[1:3]) == {
        "- visa of a: it rejected this hop: Give an ISO code",
        "- visa of b: it rejected this hop",
    }


def test_the_endpoint_may_end_in_a_slash_and_has_no_stream_to_get(url):
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}

    for path in ("/mcp", "/mcp/"):
        assert send(url, "POST", path, ping, headers=headers).json["result"] == {}
        assert send(url, "GET", path, headers=headers).status == 405
