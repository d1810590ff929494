"""The rules that rewrite schemas and values, against a validator that is not the router's."""

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_reach_hosting.schemas import Schema
from agent_reach_router.api.arguments import unquoted
from agent_reach_router.api.mcp import outputs

VALUES = [None, True, 1, 1.5, "1", "x", [], ["1"], [1, "x"], {}, {"a": 1}, {"a": "1", "b": "[1]"}]
TYPES = ["null", "boolean", "integer", "string", "array", "object"]
LEAVES = [True, False, {"$ref": "#/$defs/n"}, {"enum": [1, "x"]}, {"pattern": "^x"}]
LEAVES += [{"required": ["a"]}, *({"type": each} for each in TYPES)]
ONE = ["items", "additionalProperties", "not", "if", "else"]
MANY = ["anyOf", "oneOf", "allOf", "prefixItems"]


def composed(inner):
    named = st.dictionaries(st.sampled_from("ab"), inner, max_size=2)
    keywords = (
        st.tuples(st.sampled_from(ONE), inner)
        | st.tuples(st.sampled_from(MANY), st.lists(inner, min_size=1, max_size=2))
        | st.tuples(st.sampled_from(["properties", "patternProperties"]), named)
        | st.tuples(st.just("type"), st.sampled_from(TYPES))
    )
    return st.lists(keywords, min_size=1, max_size=3).map(dict)


schemas = composed(st.recursive(st.sampled_from(LEAVES), composed, max_leaves=4)).map(
    lambda root: root | {"$defs": {"n": {"type": "integer"}}}
)


@settings(max_examples=150)
@given(schemas)
def test_every_result_fits_the_tools_schema_and_a_payload_that_fits_is_left_alone(schema):
    own, promise = Schema(schema), outputs.for_tool(schema)
    for value in VALUES:
        if own.accepts(value):
            assert repr(unquoted(value, schema, 8)) == repr(value)
        for draft in (jsonschema.Draft7Validator, jsonschema.Draft202012Validator):
            assert not promise or draft(promise).is_valid(outputs.structured(value))


def test_a_tools_first_choice_refuses_what_the_skill_could_not_give():
    count = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    promise = outputs.for_tool({"$ref": "#/$defs/Count", "$defs": {"Count": count}})

    fits = jsonschema.Draft202012Validator(promise["anyOf"][0]).is_valid
    assert [fits(each) for each in ({"n": 1}, {"n": "1"}, {})] == [True, False, False]


@pytest.mark.parametrize(
    "read_in_other_ways",
    [
        {"pattern": r"(?P<word>\p{L}+)"},
        {"format": "date-time"},
        {"prefixItems": [{"type": "integer"}], "items": False},
        {"$ref": "#"},
        {"$id": "urn:inner", "type": "string"},
    ],
)
def test_a_promise_leaves_out_what_validators_differ_on(read_in_other_ways):
    promise = outputs.for_tool({"type": "object", "properties": {"a": read_in_other_ways}})

    assert promise["anyOf"][0]["properties"]["a"] == {}


def test_references_that_circle_or_branch_without_end_are_given_up_on():
    twice = {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}

    assert unquoted({"a": ["1"] * 100}, twice, 8) == {"a": ["1"] * 100}


@pytest.mark.parametrize(
    ("text_schema", "stays"),
    [
        ({"enum": ["eco", "null"]}, "null"),
        ({"const": "5"}, "5"),
        ({"type": "string", "pattern": "^[0-9]{5}$"}, "10115"),
        ({"type": "string", "minLength": 5}, "12345"),
        ({"type": "string", "format": "date"}, "2027-01-05"),
    ],
)
def test_text_is_read_as_json_beside_a_string_that_it_cannot_be(text_schema, stays):
    schema = {"items": {"anyOf": [text_schema, {"type": ["integer", "null"]}]}}

    assert unquoted([stays, "7", '"eco"'], schema, 8) == [stays, 7, '"eco"']
    assert unquoted(["null"], schema, 8) == ["null" if stays == "null" else None]
