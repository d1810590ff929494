"""Schemas from registration to placement."""

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.protocol.names import new_id
from agent_reach.testing import Cluster
from agent_reach_hosting.schemas import Schema
from tests.hosting.wire import answering, manifest, offer, register, route, skill

DRAFT = "http://json-schema.org/draft-0{}/schema#".format
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
TEXT = {"type": "string"}


@pytest.fixture(scope="module")
def cluster():
    """One for all, so every schema here also shares a router with all the others."""
    with Cluster() as running:
        yield running


def router_for(cluster, schema):
    name = new_id()
    register(cluster, name, skill(name, input_schema=schema))
    return lambda payload: route(cluster, skill_id=name, payload=payload)


@pytest.mark.parametrize(
    ("schema", "fits", "does_not"),
    [
        ({"$schema": DRAFT(4), "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$schema": DRAFT(6), "exclusiveMinimum": 1}, 2, 1),
        ({"$schema": DRAFT(7), "items": [TEXT], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"$schema": DRAFT(7), "$ref": "#/definitions/a", "definitions": {"a": TEXT}}, "a", 1),
        ({"$schema": DRAFT_2019, "dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"prefixItems": [TEXT], "unevaluatedItems": False}, ["a"], ["a", 1]),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": TEXT}}, ["a"], [1]),
        ({"$ref": "#name", "$defs": {"a": {"$anchor": "name"} | TEXT}}, "a", 1),
        ({"$id": "urn:tree", "type": "array", "items": {"$ref": "urn:tree"}}, [[[]]], [[1]]),
        (
            {"$schema": DRAFT(7), "$id": "tree#", "maxItems": 1, "items": {"$ref": "#"}},
            [],
            [[1, 2]],
        ),
        ({"$schema": DRAFT_2019, "type": "array", "items": {"$recursiveRef": "#"}}, [[]], [[1]]),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, TEXT, {"type": 1}),
        ({"properties": {"$ref": TEXT}}, {"$ref": "a"}, {"$ref": 1}),
        ({"required": ["a"]}, "no root type", {}),
        ({"properties": {"a": True, "b": False}}, {"a": 1}, {"b": 1}),
        ({"type": "string", "format": "email", "x-vendor": 1}, "not an address", 1),
        ({"pattern": r"^(?!admin)\p{L}+$"}, "摘要", "admin"),
        ({"const": 2**64 + 1}, 2**64 + 1, 2**64),
        ({"type": "integer"}, 1.0, True),
        ({"type": "null"}, None, {}),
    ],
)
def test_a_valid_schema_registers_and_is_enforced(cluster, schema, fits, does_not):
    decide = router_for(cluster, schema)
    assert decide(fits)["state"] == "routed"
    [reason] = decide(does_not)["reasons"]
    assert reason["code"] == "schema_mismatch"
    assert "branches too much" not in reason["detail"]


@pytest.mark.parametrize(("schema", "state"), [(True, "routed"), (False, "unrouted")])
def test_a_boolean_is_a_whole_schema(cluster, schema, state):
    assert router_for(cluster, schema)({})["state"] == state


@pytest.mark.parametrize(
    "pointing_at",
    [
        lambda url: {"$ref": url},
        lambda url: {"$schema": url},
        lambda url: {"$dynamicRef": f"{url}#a"},
        lambda url: {"$id": f"{url}/base", "items": {"$ref": "other"}},
        lambda url: {"$schema": DRAFT(4), "properties": {"a": {"$ref": url}}},
    ],
)
def test_a_remote_reference_is_refused_and_never_fetched(cluster, pointing_at):
    with answering(TEXT) as (url, asked):
        reply = offer(cluster, manifest("remote", skill(input_schema=pointing_at(url))))
    assert reply.problem == (422, "invalid_schema")
    assert asked == []


def test_a_reference_to_a_file_is_refused(cluster, tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    reply = offer(cluster, manifest("local", skill(input_schema={"$ref": path.as_uri()})))
    assert reply.problem == (422, "invalid_schema")


def doubling(keyword, levels):
    """Each level names the next twice, so there are 2**levels ways to the last."""
    defs = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": defs | {f"d{levels}": TEXT}}


def expression(depth, leaf):
    return {"op": "+", "left": expression(depth - 1, leaf)} if depth else leaf


def union(itself, keyword="anyOf"):
    operations = [
        {"type": "object", "properties": {"op": {"const": op}, "left": {"$ref": itself}}}
        for op in "+-*/"
    ]
    return {keyword: [{"type": "number"}, *operations]}


@pytest.mark.parametrize(
    ("schema", "fits", "does_not"),
    [
        ({"pattern": "^(a+)+$"}, "a" * 5000, "a" * 5000 + "!"),
        ({"pattern": r"^(?=a)(a+)+\1$"}, "aa", "a" * 100 + "!"),
        ({"patternProperties": {"^(a+)+$": False}}, {"a" * 100 + "!": 1}, {"a": 1}),
        ({"allOf": [{"$ref": "#"}, TEXT]}, "a", 1),
        (doubling("anyOf", 50), "a", 1),
        (doubling("allOf", 50), "a", 1),
        (union("#"), expression(40, 1), expression(40, "x")),
        (union("#node") | {"$anchor": "node"}, expression(40, 1), expression(40, "x")),
        (union("tree", "oneOf") | {"$id": "tree"}, expression(40, 1), expression(40, "x")),
    ],
    ids=["pattern", "backreference", "keys", "loop", "anyOf", "allOf", "union", "named", "oneOf"],
)
def test_a_schema_that_could_take_for_ever_does_not(cluster, schema, fits, does_not):
    decide = router_for(cluster, schema)
    assert decide(fits)["state"] == "routed"
    assert {each["code"] for each in decide(does_not)["reasons"]} == {"schema_mismatch"}


def test_a_large_payload_is_explained_down_to_the_field_through_references(cluster):
    line = {"properties": {"note": {"anyOf": [TEXT, {"type": "null"}]}}}
    decide = router_for(cluster, {"items": {"$ref": "#/$defs/line"}, "$defs": {"line": line}})
    [reason] = decide([{"note": "thank you"}] * 20_000 + [{"note": 1}])["reasons"]
    assert reason["pointer"] == "/20000/note"


def test_a_refused_schema_leaves_the_agents_last_manifest_in_force(cluster):
    register(cluster, "steady", skill("steady"), instance_id="steady")
    broken = manifest("steady", skill("steady", input_schema={"type": 1}), instance_id="steady")
    assert offer(cluster, broken).status == 422
    assert route(cluster, skill_id="steady")["state"] == "routed"


keys = st.sampled_from("abc")
values = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, 2.5, 2**64, "", "a", "ab", "摘😀"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner),
    max_leaves=5,
)


def keyword(names, argument):
    return st.dictionaries(st.sampled_from(names.split()), argument, min_size=1, max_size=2)


schemas = st.recursive(
    st.booleans()
    | keyword("type", st.sampled_from(["null", "integer", "number", "string", "array", "object"]))
    | keyword("minimum exclusiveMaximum minLength maxItems minProperties", st.integers(0, 2))
    | keyword("required", st.lists(keys, unique=True))
    | keyword("const", values),
    lambda inner: (
        keyword("not items contains additionalProperties propertyNames if then else", inner)
        | keyword("allOf anyOf oneOf prefixItems", st.lists(inner, min_size=1, max_size=3))
        | keyword("properties dependentSchemas", st.dictionaries(keys, inner))
    ),
    max_leaves=6,
)


@given(schemas, st.lists(values, min_size=3, max_size=6))
def test_the_fast_validator_agrees_with_the_reference(document, payloads):
    document = {"$ref": "#/$defs/it", "$defs": {"it": document}}
    schema, oracle = Schema(document), jsonschema.Draft202012Validator(document)
    for payload in payloads:
        assert schema.accepts(payload) == oracle.is_valid(payload) == (not schema.errors(payload))
