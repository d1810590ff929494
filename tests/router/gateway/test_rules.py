"""From server.yaml and a call's parameters to the request on the wire."""

from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from agent_reach.protocol.errors import InvalidRequest
from agent_reach_hosting import settings_file
from agent_reach_hosting.settings.targets import Action, Target
from agent_reach_hosting.settings_file import SettingsError
from agent_reach_router.gateway import rules


def read_target(lines):
    text = f"targets:\n- id: t\n  base_url: http://127.0.0.1:1\n  {lines}\n"
    return settings_file.parse(text.encode(), "server.yaml", {}).targets[0]


@pytest.mark.parametrize("base", ["/api", "/api/"])
async def test_parameters_fill_the_path_then_the_query_or_the_body(gateway, outside, base):
    system = await outside()
    api = await gateway(system.target(base_url=f"{system.url}{base}?v=2"))

    await api.reach("query", {"id": "a/b %2e#?中", "q": "x&y=+", "n": [1, True], "gone": None})
    await api.reach("update", {"id": 7, "title": "中"})
    await api.reach("remove", {"id": "%2e%2e", "hard": False})

    assert [(each.method, each.path, each.body.decode()) for each in system.seen] == [
        ("GET", "/api/tickets/a%2Fb%20%252e%23%3F%E4%B8%AD?v=2&q=x%26y%3D%2B&n=1&n=true", ""),
        ("PUT", "/api/tickets/7?v=2", '{"title":"中"}'),
        ("DELETE", "/api/tickets/%252e%252e?v=2&hard=false", ""),
    ]


@given(st.lists(st.sampled_from([*"./\\%;?#&=+@: \n\0a中😀", "..", "%2e", "%2F"])).map("".join))
@example("..")
def test_no_value_moves_a_request_out_of_its_actions_path(value):
    action = Action(method="GET", path="/tickets/{id}/notes")
    target = Target(id="t", base_url="http://127.0.0.1:1/api", actions={"get": action})
    try:
        url = rules.plan(target, {"action": "get", "params": {"id": value, "q": value}}).url
    except InvalidRequest:
        assert not value or "." in value
        return
    *before, own, after = url.raw_path.split("/")
    assert (before, unquote(own), after) == (["", "api", "tickets"], value, "notes")
    assert ".." not in unquote(url.raw_path).split("/")
    assert (parse_qsl(url.raw_query_string), url.fragment) == ([("q", value)], "")


async def test_a_bad_call_is_refused_by_its_field(gateway, outside):
    system = await outside()
    schema = {"required": ["n"], "properties": {"n": {"$ref": "#/$defs/n"}}}
    actions = {
        "create": {"params_schema": schema | {"$defs": {"n": {"type": "integer"}}}},
        "query": {"method": "GET", "path": "/{id}?view=short"},
    }
    api = await gateway(system.target(actions=actions))
    cases = [
        ({}, "/action"),
        ({"action": 5}, "/action"),
        ({"action": "create", "params": {"n": "5"}}, "/params/n"),
        ({"action": "create", "params": []}, "/params"),
        ({"action": "create", "n": 5}, "/n"),
        ({"action": "create", "request_id": ""}, "/request_id"),
        ({"action": "query"}, "/params/id"),
        ({"action": "query", "params": {"id": "../admin"}}, "/params/id"),
        ({"action": "query", "params": {"id": 1, "view": "all"}}, "/params/view"),
        ({"action": "query", "params": {"id": "x" * 20_000}}, "/params"),
        ([], ""),
    ]

    for body, pointer in cases:
        refusal = await api.send("POST", "/reach/tickets", body)
        assert (refusal.status, refusal["errors"][0]["pointer"]) == (422, pointer), body
    assert (await api.reach("delete")).problem == (404, "unknown_action")
    for odd in ("%00", "%ff", "a%2Fb", "x" * 3000):
        assert (await api.reach(to=odd)).problem == (404, "unknown_target")
    assert system.seen == []
    assert len(await api.log(state="refused")) == len(cases) + 5


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("rate_limit: 10/m", "such as 10/second"),
        ("fallback: t", "leads back to t"),
        ("fallback: other", "there is no target other"),
        ("ca_file: missing.pem", "cannot be loaded"),
        ("proxy: 127.0.0.1:3128", "starts with http://"),
        ("headers: {Idempotency-Key: x}", "set by the gateway"),
        ('headers: {X-Key: "a\\r\\nb"}', "character U.000D"),
        ("actions: {a: {path: /../x}}", "below the base_url"),
        ("actions: {a: {path: '/{id'}}", "must be closed"),
        ("actions: {a: {params_schema: {type: text}}}", "params_schema"),
        ("actions: {a: {params_schema: {$ref: 'http://127.0.0.1:1/s'}}}", "params_schema"),
        ("actions: {a: {approval_requierd: true}}", "the nearest is 'approval_required'"),
        ("default_result: {version: 1.10}", "for the text"),
    ],
)
def test_a_bad_rule_is_refused_with_its_line(lines, cause):
    with pytest.raises(SettingsError, match=f"line 4: targets.*{cause}"):
        read_target(lines)


def test_a_fallback_cannot_be_a_way_round_an_approval():
    other = "- {id: b, base_url: 'http://127.0.0.1:1', actions: {a: {approval_required: true}}}"
    with pytest.raises(SettingsError, match="needs approval at b"):
        read_target(f"fallback: b\n  actions: {{a: {{}}}}\n{other}")


def test_values_are_used_as_they_were_typed():
    target = read_target(
        "secret: 012345\n  headers: {X-Version: 1.10, X-Day: 2024-01-02}\n  actions: {on: {}}\n"
        "  default_result: {country: no, zip: 01234, day: 2024-01-02, ok: false, n: 1, x: null}"
    )

    assert (target.secret, list(target.actions)) == ("012345", ["on"])
    assert target.headers == {"X-Version": "1.10", "X-Day": "2024-01-02"}
    assert list(target.default_result.values()) == ["no", "01234", "2024-01-02", False, 1, None]
