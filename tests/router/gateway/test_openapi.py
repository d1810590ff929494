"""Actions that are imported from an OpenAPI description."""

import json
from urllib.parse import unquote

import pytest
import yaml

from agent_reach import InvalidRequest
from agent_reach_cli.launcher import settings_from
from agent_reach_hosting.settings_file import SettingsError
from agent_reach_router.api.tool_catalog import _declared
from agent_reach_router.gateway import bodies, rules
from tests.cli.conftest import run

SHOP = """
openapi: 3.0.3
servers: [{url: "https://elsewhere.invalid"}]
paths:
  /pets/{name}:
    parameters: [{$ref: "#/components/parameters/Name"}]
    patch:
      operationId: pets/rename
      summary: Rename a pet
      parameters:
        - {name: X-Reason, in: header, schema: {type: string}}
        - {name: Authorization, in: header, required: true, schema: {type: string}}
      requestBody:
        content: {application/merge-patch+json: {schema: {$ref: "#/components/schemas/Pet"}}}
    delete:
      requestBody:
        content: {application/json: {schema: {type: array, items: {type: integer}}}}
    head: {operationId: probe}
  /pay:
    post:
      operationId: pay
      requestBody:
        required: true
        content:
          application/x-www-form-urlencoded:
            encoding: {meta: {style: deepObject, explode: true}}
            schema:
              properties: {meta: {type: object}, extra: {type: object}, to: {type: array}}
              oneOf:
                - {required: [card], properties: {card: {type: string}}}
                - {required: [iban], properties: {iban: {type: string}}}
  /remote:
    post:
      operationId: remote
      requestBody: {$ref: "https://elsewhere.invalid/body"}
components:
  parameters:
    Name: {name: name, in: path, required: true, schema: &text {type: string}}
  schemas:
    Named:
      required: [id, name]
      properties: {id: {type: integer, readOnly: true}, name: *text}
    Pet:
      allOf:
        - $ref: "#/components/schemas/Named"
        - properties:
            country: {type: string, enum: [NO, 2024-01-31], pattern: "(", required: true}
            age: {type: integer, nullable: true, minimum: 0, exclusiveMinimum: true}
            friend: {$ref: "#/components/schemas/Pet"}
"""


@pytest.fixture
def imported(tmp_path):
    def target(text=SHOP, only="*", **more):
        (file := tmp_path / "api").write_bytes(text.encode() if isinstance(text, str) else text)
        given = {"id": "shop", "base_url": "http://shop/v2", **more}
        return settings_from({"targets": [given | {"openapi": {"file": str(file), "only": only}}]})

    return target


def plan(settings, action, params):
    return rules.plan(settings.targets[0], {"action": action, "params": params})


def pointers(settings, action, params):
    with pytest.raises(InvalidRequest) as raised:
        plan(settings, action, params)
    return [each.pointer for each in raised.value.errors]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_cannot_be_an_action_is_named_with_the_reason(imported, encoding):
    [target] = imported(SHOP.replace("\n", "\r\n").encode(encoding)).targets

    assert [*target.actions] == ["pets/rename", "delete_pets_name", "pay"]
    assert target.skipped == {
        "probe": "the gateway sends no HEAD",
        "remote": "the reference 'https://elsewhere.invalid/body' does not point into this file",
    }


def test_check_lists_the_actions_and_what_was_left_out(tmp_path):
    (tmp_path / "shop.yaml").write_text(SHOP)
    target = {
        "id": "shop",
        "base_url": "http://shop",
        "openapi": {"file": "shop.yaml", "only": "*"},
    }
    (file := tmp_path / "server.yaml").write_text(yaml.dump({"targets": [target]}))

    result = run("check", file, "--only", "registry")

    assert all(each in result.stdout for each in ("pets/rename", "delete_pets_name", "/pay"))
    assert "shop:probe was not imported: the gateway sends no HEAD" in result.stderr


def test_parameters_and_fields_are_one_object_and_go_to_their_places(imported):
    fields = {"name": "Rex", "country": "NO", "age": None, "friend": {"name": "Tom"}}

    made = plan(imported(), "pets/rename", {"path_name": "a b", "X-Reason": "why", **fields})

    assert (made.method, str(made.url)) == ("PATCH", "http://shop/v2/pets/a%20b")
    assert (made.body, made.headers) == (fields, {"X-Reason": "why"})
    assert bodies.payload_of(made, None, None).content_type == "application/merge-patch+json"


@pytest.mark.parametrize(
    ("wrong", "pointer"),
    [
        ({"id": 1}, "/params/id"),
        ({"age": 0}, "/params/age"),
        ({"friend": {"name": "Tom", "friend": {}}}, "/params/friend/friend/name"),
        ({"X-Reason": "a\r\nX-Admin: 1"}, "/params/X-Reason"),
        ({"Authorization": "mine"}, "/params/Authorization"),
        ({"path_name": ".."}, "/params/path_name"),
    ],
)
def test_what_the_description_does_not_allow_is_refused(imported, wrong, pointer):
    assert pointers(imported(), "pets/rename", {"path_name": "a", "name": "b"} | wrong) == [pointer]


def test_a_body_that_is_a_list_or_a_form(imported):
    settings = imported()
    given = {"card": "4&2", "meta": {"a": [{"b": 1}]}, "extra": {"c": True}, "to": [1, 2]}

    sent = bodies.payload_of(plan(settings, "pay", given), None, None).decode()

    assert unquote(sent) == 'card=4&2&meta[a][0][b]=1&extra={"c":true}&to=1&to=2'
    assert sent.count("&") == 4
    assert pointers(settings, "pay", {"card": "1", "iban": "2"})
    assert plan(settings, "delete_pets_name", {"name": "a", "body": [1]}).body == [1]


@pytest.mark.parametrize(
    ("place", "style", "explode", "of_list", "of_object"),
    [
        ("path", "simple", False, "a,b", "x,1,y,2"),
        ("path", "simple", True, "a,b", "x=1,y=2"),
        ("path", "label", False, ".a,b", ".x,1,y,2"),
        ("path", "label", True, ".a.b", ".x=1.y=2"),
        ("path", "matrix", False, ";p=a,b", ";p=x,1,y,2"),
        ("path", "matrix", True, ";p=a;p=b", ";x=1;y=2"),
        ("query", "form", False, "?p=a,b", "?p=x,1,y,2"),
        ("query", "form", True, "?p=a&p=b", "?x=1&y=2"),
        ("query", "spaceDelimited", False, "?p=a%20b", "?p=x%201%20y%202"),
        ("query", "pipeDelimited", False, "?p=a%7Cb", "?p=x%7C1%7Cy%7C2"),
        ("query", "deepObject", True, "?p%5B0%5D=a&p%5B1%5D=b", "?p%5Bx%5D=1&p%5By%5D=2"),
    ],
)
def test_styles(imported, place, style, explode, of_list, of_object):
    parameter = {"name": "p", "in": place, "style": style, "explode": explode}
    paths = {"/{p}" if place == "path" else "/": {"get": {"parameters": [parameter]}}}
    settings = imported(json.dumps({"openapi": "3.1.0", "paths": paths}))
    [name] = settings.targets[0].actions

    made = [plan(settings, name, {"p": each}).url for each in (["a", "b"], {"x": 1, "y": 2})]

    assert [each.raw_path_qs.removeprefix("/v2/") for each in made] == [of_list, of_object]


def described(body, schemas=None, path="/do", parameters=(), version="3.1.0"):
    content = {"application/json": {"schema": body}}
    operation = {"operationId": "do", "parameters": parameters, "requestBody": {"content": content}}
    paths, components = {path: {"post": operation}}, {"schemas": schemas}
    return json.dumps({"openapi": version, "paths": paths, "components": components})


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


BASE = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


@pytest.mark.parametrize(
    "body",
    [
        ref("Base") | {"properties": {"b": {}}},
        {"anyOf": [{"allOf": [ref("Base"), {"properties": {"b": {}}}]}, {"type": "null"}]},
        ref("Loop"),
    ],
)
def test_a_body_has_the_fields_of_all_its_parts(imported, body):
    loop = {"allOf": [*[ref("Loop")] * 5, ref("Base")], "properties": {"b": {}}}
    settings = imported(described(body, {"Base": BASE, "Loop": loop}))

    assert plan(settings, "do", {"a": 1, "b": 2}).body == {"a": 1, "b": 2}
    assert pointers(settings, "do", {"b": 2})


@pytest.mark.parametrize("body", ["Pet", "Kind3"])
def test_a_parent_may_list_the_children_that_extend_it(imported, body):
    kinds = {
        f"Kind{n}": {"allOf": [ref("Pet"), {"properties": {"a": {"const": n}, f"own{n}": {}}}]}
        for n in range(12)
    }
    pet = BASE | {"oneOf": [*map(ref, kinds)], "discriminator": {"propertyName": "a"}}
    settings = imported(described(ref(body), kinds | {"Pet": pet}))

    assert plan(settings, "do", {"a": 3, "own3": 1}).body == {"a": 3, "own3": 1}
    assert pointers(settings, "do", {"a": 99})


def test_what_published_files_put_in_their_paths_and_parameters(imported):
    parameters = [
        {"name": "", "in": "header"},
        {"name": "beta", "in": "query", "required": True},
        {"name": "q", "in": "query", "required": True},
        {"name": "odd", "in": "query", "content": {"application/json": "text"}},
    ]
    body = {"items": {}, "oneOf": 1}
    settings = imported(described(body, None, "/do?beta=true&q={q}#copy", parameters))

    made = plan(settings, "do", {"q": "x", "body": [1]})

    assert (made.url.raw_path_qs, made.body) == ("/v2/do?beta=true&q=x", [1])


@pytest.mark.parametrize("name", ["limit", "Limit", "a", "limit[]"])
def test_an_exploded_object_cannot_set_another_parameter(imported, name):
    parameters = [{"name": each, "in": "query"} for each in ("limit", "filter")]
    settings = imported(described(BASE, parameters=parameters))

    assert plan(settings, "do", {"a": 1, "filter": {"filter": 2}}).url.query_string == "filter=2"
    assert pointers(settings, "do", {"a": 1, "filter": {name: 900}}) == ["/params/filter"]


def test_an_amendment_keeps_the_rest_and_is_a_tool(imported):
    amended = {"pets/rename": {"approval_required": True}, "ping": {"path": "/ping"}}
    settings = imported(only=["pets/rename"], actions=amended, headers={"x-reason": "ours"})

    tool, _ = _declared(settings)

    assert tool.description == "Rename a pet\n\nA person must approve each use."
    assert [*tool.input_schema["properties"]] == ["path_name", "name", "country", "age", "friend"]


BOMB = "\n".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]" for n in range(9))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"only": ["pey"]}, "no such operation; the nearest is pay"),
        ({"only": ["probe"]}, "probe cannot be imported: the gateway sends no HEAD"),
        ({"actions": {"pey": {"approval_required": True}}}, "has no path, and was not imported"),
        ({"only": ["pay"], "actions": {"remote": {"idempotent": True}}}, "it is not in `only`"),
        ({"text": yaml.dump({"swagger": "2.0"})}, "convert it to 3.0 or 3.1"),
        ({"text": "<html>"}, "it is no OpenAPI description"),
        ({"text": "a: [b"}, "neither JSON nor YAML"),
        ({"text": f"k0: &k0 x\n{BOMB}"}, "its aliases make it too large"),
    ],
)
def test_mistakes_stop_the_load(imported, given, words):
    with pytest.raises(SettingsError, match=words):
        imported(**given)
