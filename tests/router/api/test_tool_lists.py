"""Whatever agents register, every tool has a name and a schema that clients take."""

import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach_router.api import input_schemas
from agent_reach_router.api.tool_catalog import WAIT, Item, named
from tests.hosting.wire import register, skill
from tests.router.api.clients import each_mcp_revision, mcp_client, tools_of
from tests.router.tasks.stage import done

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
ORDER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
# Each with a payload that fits, and one that does not.
SCHEMAS = [
    (ORDER, {"n": 1}, {}),
    ({"required": ["n"]}, {"n": 1}, {}),
    ({"$ref": "#/$defs/an%20order", "$defs": {"an order": ORDER}}, {"n": 1}, {"n": ""}),
    ({"type": ["object", "null"], "properties": {"a": True, "b": False}}, {"a": 1}, {"b": 1}),
    ({"anyOf": [{"type": "string"}, ORDER]}, {"n": 1}, {}),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, None, 1),
    ({"type": "object", "not": {"required": ["n"]}}, {"payload": 1}, {"n": 1}),
    ({"$ref": "#/definitions/a", "definitions": {"a": {"oneOf": [ORDER]}}}, {"n": 1}, {}),
    ({"enum": ["red", "green"]}, "red", "blue"),
    ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]], [[1]]),
    ({"$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}}, 1, "1"),
    ({"$id": "urn:lists", "type": "array", "items": {"$ref": "#"}}, [[]], [1]),
    ({"$schema": DRAFT_7, "type": "array", "items": [{"type": "integer"}]}, [1, ""], [""]),
    ({"type": "array", "items": {"const": {"$ref": "#"}}}, [{"$ref": "#"}], [{}]),
    (
        {"type": "array", "items": {"properties": {"default": {"$ref": "#"}}}},
        [{"default": []}],
        [{"default": 1}],
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS)
def test_a_tools_schema_takes_what_its_skills_does(schema, good, bad):
    shown = input_schemas.for_tool(schema)
    validator = jsonschema.validators.validator_for(shown)(shown)
    assert shown["type"] == "object"
    assert not shown.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}
    assert all(isinstance(each, dict) for each in shown["properties"].values())
    for payload, fits in [(good, True), (bad, False)]:
        is_bare = isinstance(good, dict) and not schema.keys() & {"anyOf", "not", "definitions"}
        arguments = payload if is_bare else {"payload": payload}
        assert validator.is_valid(arguments) == fits
        assert input_schemas.payload_of(arguments, schema) == payload


def test_no_argument_is_asked_for_in_a_header_though_one_may_have_that_name():
    mirrored = {"type": "string", "x-mcp-header": "Region"}

    shown = input_schemas.for_tool({"properties": {"x-mcp-header": mirrored}})

    assert shown["properties"] == {"x-mcp-header": {"type": "string"}}


@each_mcp_revision
async def test_no_schema_spoils_the_list(cluster, revision):
    deep = {"default": None, "maximum": 2**70}
    for _ in range(118):
        deep = {"items": deep}
    odd = [True, False, {"$ref": "#"}, deep, *(each[0] for each in SCHEMAS)]
    skills = [skill(f"s{n:02}", input_schema=it, output_schema=it) for n, it in enumerate(odd)]
    register(cluster, "worker", *skills)

    async with mcp_client(cluster.router_url, revision) as client:
        *tools, _, _ = (await tools_of(client)).values()

    assert [tool.input_schema for tool in tools] == list(map(input_schemas.for_tool, odd))
    assert [tool.meta["agent-reach/output_schema"] for tool in tools] == odd


async def test_a_skill_with_two_schemas_is_two_tools_and_any_name_can_be_called(cluster, agents):
    for agent_id, field in [("a", "old"), ("b", "new"), ("c", "new")]:
        schema = {"required": [field]}
        await agents.add("摘要 v2", done(field), agent_id=agent_id, input_schema=schema)

    async with mcp_client(cluster.router_url) as client:
        *tools, _, _ = (await tools_of(client)).values()
        fields = [tool.input_schema["required"][0] for tool in tools]
        for tool, field in zip(tools, fields, strict=True):
            assert (await client.call_tool(tool.name, {field: 1})).content[0].text == field

    assert (sorted(fields), {tool.title for tool in tools}) == (["new", "old"], {"摘要 v2"})


async def test_replicas_that_differ_in_defaults_or_words_are_one_tool(cluster, agents):
    for n in range(3):
        since = {"type": "number", "default": n, "description": f"Since {n}"}
        schema = {"type": "object", "properties": {"since": since}}
        await agents.add("changes", input_schema=schema, output_schema=schema)
        await agents.add("odd", input_schema={"properties": {"default": {"const": n}}})

    async with mcp_client(cluster.router_url) as client:
        tools = await tools_of(client)

    assert [each.title for each in tools.values()] == ["changes", "odd", "odd", "odd", None, None]
    assert tools["changes"].output_schema


async def test_a_skill_cannot_take_the_name_of_an_action(gateway, outside):
    tickets = await outside()
    calls = await gateway(tickets.target())
    impostor = await calls.agents.add("tickets__create")

    async with mcp_client(calls.url) as client:
        await client.call_tool("tickets__create", {})

    assert (len(tickets.seen), impostor.requests) == (1, [])


@given(st.lists(st.text("a_ .摘", min_size=1, max_size=3) | st.sampled_from([WAIT, "x" * 65])))
def test_every_item_gets_a_safe_name_of_its_own(ids):
    names = named(Item("skill", each, "", True) for each in ids)

    assert sorted(item.id for item in names.values()) == sorted(ids)
    assert all(re.fullmatch("[A-Za-z0-9_-]{1,64}", name) and name != WAIT for name in names)
    assert all(names[each].id == each for each in ids if re.fullmatch("[a_]+", each))
