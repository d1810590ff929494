"""What a caller is told of a value that fits no member of a union."""

import pytest

from agent_reach_hosting.schemas import Schema

TEXT, NULL, INTEGER = {"type": "string"}, {"type": "null"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


CAT = record(kind={"const": "cat"}, lives=INTEGER, coat={"enum": ["long", "short"]})
DOG = record(kind={"enum": ["dog"]}, tricks={"items": TEXT})


def faults(schema, value):
    return [(each.pointer, each.detail) for each in Schema(record(it=schema)).errors({"it": value})]


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
@pytest.mark.parametrize(
    ("members", "value", "pointer", "detail"),
    [
        ([TEXT, NULL], 7, "", "expected text or null"),
        ([{"anyOf": [INTEGER, CAT]}, DOG, NULL], "", "", "expected an integer, an object or null"),
        ([TEXT | {"enum": ["a", "b"]}, NULL], 1, "", 'expected "a", "b" or null'),
        ([False, TEXT], 1, "", "expected text"),
        ([False], 1, "", "fits none of the choices"),
        ([INTEGER | {"maximum": 5}, NULL], 6, "", "6 is greater than the maximum of 5"),
        ([record(a={"anyOf": [TEXT, NULL]}), NULL], {"a": 1}, "/a", "expected text or null"),
        ([CAT, DOG], {"kind": "dog", "tricks": [1]}, "/tricks/0", '1 is not of type "string"'),
        ([CAT, DOG], {"kind": "dog"}, "/tricks", '"tricks" is a required property'),
        ([CAT, DOG, NULL], {"kind": "cow"}, "/kind", 'expected "cat" or "dog"'),
        ([CAT, DOG], {}, "/kind", '"kind" is a required property'),
        (
            [CAT, DOG],
            {"kind": "cat", "lives": 9, "coat": "none"},
            "/coat",
            '"none" is not one of "long" or "short"',
        ),
        ([record(a=TEXT), record(b=TEXT)], {"b": 1}, "/b", '1 is not of type "string"'),
        (
            [record(a=TEXT), record(b=TEXT)],
            {},
            "",
            'fits none of the choices: /a: "a" is a required property; '
            'or /b: "b" is a required property',
        ),
    ],
)
def test_a_union_is_explained_by_the_member_that_was_meant(union, members, value, pointer, detail):
    assert faults({union: members}, value) == [("/it" + pointer, detail)]


def test_a_list_of_types_reads_like_a_union():
    assert faults({"type": ["null", "string"]}, 7) == [("/it", "expected text or null")]


def test_every_fault_of_the_member_that_was_meant_is_listed():
    listed = faults({"anyOf": [record(a=TEXT, b=TEXT), NULL]}, {"a": 1})
    assert {pointer for pointer, _ in listed} == {"/it/a", "/it/b"}


def test_a_value_that_fits_two_members_is_told_so():
    detail = "fits more than one of the choices, and must fit exactly one"
    assert faults({"oneOf": [INTEGER, {"type": "number"}]}, 1) == [("/it", detail)]


def test_a_long_chain_of_unions_is_explained_within_the_stack():
    link = {"minimum": 5}
    defs = {str(n): link | {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}]} for n in range(400)}
    assert Schema({"$ref": "#/$defs/0", "$defs": defs | {"400": TEXT}}).errors(1)
