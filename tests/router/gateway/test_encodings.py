"""Bodies and headers of actions that are written by hand."""

from email import message_from_bytes, policy
from urllib.parse import parse_qsl

import pytest

from agent_reach import Hop, InvalidRequest, Task
from agent_reach_cli.launcher import settings_from
from agent_reach_hosting.header_templates import Facts, filled
from agent_reach_hosting.settings_file import SettingsError
from agent_reach_router.gateway import rules
from tests.router.gateway.stage import reply

pytestmark = pytest.mark.journals("sqlite")
NESTED = {"text": "a&b=ü", "tags": [1, True], "lines": [{"n": 2}], "none": None}


async def test_forms_multipart_and_lists(outside, gateway):
    system = await outside()
    actions = {
        "form": {"path": "/notes?folder={folder}&v=1&page={page}", "encoding": "form"},
        "parts": {"encoding": "multipart"},
        "all": {"path": "/batch"},
        "some": {"path": "/batch/{id}"},
    }
    calls = await gateway(system.target(actions=actions))

    await calls.reach("form", NESTED | {"folder": "a&v=2"})
    await calls.reach("parts", NESTED | {'odd"\r\nname[0]': "x"})
    await calls.reach("all", [1, 2])
    await calls.reach("some", {"id": 7, "body": [3]})

    form, parts, whole, beside = system.seen
    assert form.path == "/notes?v=1&folder=a%26v%3D2"
    assert parse_qsl(form.body.decode()) == [
        ("text", "a&b=ü"),
        ("tags", "1"),
        ("tags", "true"),
        ("lines[0][n]", "2"),
    ]
    head = f"Content-Type: {parts.headers['Content-Type']}\r\n\r\n".encode()
    assert [
        (each.get_param("name", header="Content-Disposition"), each.get_payload(decode=True))
        for each in message_from_bytes(head + parts.body, policy=policy.HTTP).iter_parts()
    ] == [
        ("text", "a&b=ü".encode()),
        ("tags", b"1"),
        ("tags", b"true"),
        ("lines", b'{"n":2}'),
        ("odd%22%0D%0Aname[0]", b"x"),
    ]
    assert (whole.json, beside.path, beside.json) == ([1, 2], "/batch/7", [3])


@pytest.mark.parametrize(
    ("action", "params"),
    [
        ({"encoding": "form"}, {"refund": {"amount": 5}, "refund[amount]": 900}),
        ({"encoding": "form"}, {"lines": [{"price": 5}], "Lines[1][price]": 900}),
        ({"encoding": "form"}, {"a": {"b": {"amount": 5}, "b][amount": 900}}),
        ({"encoding": "multipart"}, {"to": ["me"], "to[1]": "you"}),
        ({"method": "DELETE", "path": "/all?count={most}"}, {"most": 5, "count": 900}),
    ],
)
def test_no_parameter_can_pass_for_another_that_a_condition_has_read(action, params):
    given = {"id": "a", "base_url": "http://a.test", "actions": {"do": action}}
    [target] = settings_from({"targets": [given]}).targets

    rules.plan(target, {"action": "do", "params": {"page[size]": 1, "page[number]": 2}})
    with pytest.raises(InvalidRequest, match="could be read as"):
        rules.plan(target, {"action": "do", "params": params})


def test_a_value_cannot_add_to_the_header_that_it_stands_in():
    facts = Facts('a@b","admin":"1;x=y', None, None, None, None)
    templates = {"Part": '{"user":"{on_behalf_of}"}', "Whole": "{on_behalf_of}"}

    assert filled(templates, facts) == {
        "Part": '{"user":"a@b%22%2C%22admin%22:%221%3Bx%3Dy"}',
        "Whole": facts.on_behalf_of,
    }


async def test_a_reply_shows_some_of_its_headers_and_no_secret(outside, gateway):
    given = {"Link": "</p?key=the-secret-key>", "X-Request-Id": "r1", "Set-Cookie": "a=b"}
    system = await outside(reply(b"{}", **given))
    calls = await gateway(system.target(secret="the-secret-key", expose_headers=["X-REQUEST-ID"]))

    assert (await calls.reach())["result"]["headers"] == {
        "content-type": "application/json",
        "link": "</p?key=[redacted]>",
        "x-request-id": "r1",
    }


async def test_a_header_names_the_end_user_whom_the_task_has(outside, gateway):
    async def work(hop: Hop):
        await hop.areach("tickets", "create")

    system = await outside()
    headers = {"X-User": "user {on_behalf_of}", "X-Json": '{"a": {b}}'}
    calls = await gateway(system.target(headers=headers, dedupe_window_ms=60_000))
    calls.cluster.agent().skill(work)

    async with calls.cluster.async_client() as client:
        for who in (" Zoë 100%", "kim@example.com", None):
            await client.submit_task(Task(skill_id="work", on_behalf_of=who))

    assert [each.headers.get("X-User") for each in system.seen] == [
        "user %20Zo%C3%AB%20100%25",
        "user kim@example.com",
        None,
    ]
    assert system.seen[0].headers["X-Json"] == '{"a": {b}}'
    with pytest.raises(SettingsError, match=r"is not {on_behalf_of}"):
        settings_from({"targets": [system.target(headers={"X": "{on_behalf}"})]})
