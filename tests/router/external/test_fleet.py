"""External agents among routers, registries, reloads and identities."""

import asyncio
import json
import subprocess
import sys

import pytest
from starlette.responses import JSONResponse, Response

from agent_reach_hosting import settings_file
from agent_reach_hosting.settings_file import SettingsError
from tests.router.external.conftest import SERVICE_TOKEN
from tests.router.external.servers import a2a_app, card_of, until

OFTEN = {"probe_interval_sec": 0.05}


def is_down(agent):
    return agent["report"]["fault"]


async def test_those_that_are_down_say_why_and_harm_no_other(fleet, planner, new_site, http):
    async def serving(response):
        return (await new_site().start(response)).url

    grpc_only = card_of("http://127.0.0.1:1", binding="GRPC")
    complains = "import os, sys; sys.exit('no good: ' + os.environ['COOKIE'])"
    broken = {
        "connection refused": {"a2a": new_site().url},
        "cannot connect": {"mcp": new_site().url},
        "not valid JSON": {"a2a": await serving(Response("<html>"))},
        "card is malformed": {"a2a": await serving(JSONResponse({"skills": 3}))},
        "HTTP 404": {"a2a": await serving(Response(status_code=404))},
        "no JSONRPC or HTTP+JSON": {"a2a": await serving(JSONResponse(grpc_only))},
        "check its secret": {"mcp": await serving(Response(status_code=401))},
        "no MCP session": {"mcp": await serving(Response("<html>"))},
        "cannot run no-such-program: No such file": {"mcp_command": ["./no-such-program"]},
        "its arguments as a list": {"mcp_command": "./no-such-program --verbose"},
        "it last wrote: no good: [redacted]": {
            "mcp_command": [sys.executable, "-c", complains],
            "env": {"COOKIE": "a-long-secret"},
        },
    }
    entries = [{"agent_id": str(n), **entry} for n, entry in enumerate(broken.values())]
    await fleet.add_router(*entries, planner.entry)

    for number, reason in enumerate(broken):
        agent = await fleet.agent(str(number), is_down)
        assert reason in agent["report"]["fault"]
        assert (agent["state"], agent["skills"]) == ("down", [])
    async with http.get(f"{fleet.registry.url}/agents/0") as page:
        assert "connection refused" in await page.text()
    assert (await fleet.run("plan", "to Oslo")).state == "succeeded"


async def test_an_agent_that_goes_down_loses_its_skills_after_a_ttl_and_comes_back(fleet, planner):
    await fleet.add_router(planner.entry | OFTEN, registry={"ttl_sec": 1})

    await planner.site.stop()
    await fleet.agent("planner", lambda agent: is_down(agent) and not agent["skills"])
    planner.card["skills"].append({"id": "book"})
    await planner.site.start(a2a_app(planner, planner.card))

    agent = await fleet.agent("planner")
    assert [each["skill_id"] for each in agent["skills"]] == ["plan", "book"]
    assert (await fleet.run("book", "a room")).state == "succeeded"


async def test_routers_that_disagree_list_one_instance_and_do_not_flap_it(fleet, planner):
    def only_the_right_secret(method, path, headers):
        return headers.get("authorization") != "Bearer right" and Response(status_code=401)

    planner.site.intercept = only_the_right_secret
    good = planner.entry | OFTEN | {"secret": "right"}
    first = await fleet.add_router(good | {"tags": ["old"]})
    second = await fleet.add_router(good | {"tags": ["new"]})
    third = await fleet.add_router(good | {"secret": "wrong"})

    async def version():
        return (await fleet.ask("GET", "/v1/snapshot", token=SERVICE_TOKEN))[1]["version"]

    before, probes = await version(), len(planner.site.requests)
    await until(lambda: len(planner.site.requests) > probes + 12)
    assert await version() == before
    assert [(each["state"], each["tags"]) for each in await fleet.listed()] == [("alive", ["new"])]

    await second.reload()
    await fleet.agent("planner", lambda agent: agent["tags"] == ["old"])
    await first.reload()
    await fleet.agent("planner", is_down)
    await third.reload()

    async def is_empty():
        return not await fleet.listed()

    await until(is_empty)


async def test_a_reload_adds_moves_and_removes_but_lets_a_hop_finish(fleet, start_planner):
    old, new = await start_planner(), await start_planner()
    router = await fleet.add_router()

    await router.reload(old.entry)
    await fleet.agent("planner")
    running = asyncio.create_task(fleet.run("plan", "wait"))
    await until(lambda: old.messages)
    await router.reload(new.entry)
    assert (await fleet.run("plan", "to Oslo")).state == "succeeded"
    await router.reload()

    async def is_unrouted():
        return (await fleet.run("plan", "to Oslo", timeout_sec=0.5)).state == "unrouted"

    await until(is_unrouted)
    old.go_on.set()
    assert (await running).state == "succeeded"
    assert (len(old.messages), len(new.messages)) == (1, 1)


async def test_a_registry_that_restarts_is_told_again(fleet, planner):
    await fleet.add_router(planner.entry | OFTEN)

    await fleet.registry.stop()
    await fleet.registry.start("http://127.0.0.1:1")

    assert (await fleet.agent("planner"))["skills"]


async def test_a_peer_is_not_told_of_agents_that_its_routers_cannot_reach(fleet, planner):
    await fleet.add_router(planner.entry)

    _, for_routers = await fleet.ask("GET", "/v1/snapshot", token=SERVICE_TOKEN)
    _, for_peers = await fleet.ask("GET", "/v1/snapshot?peer=true", token=SERVICE_TOKEN)

    assert (len(for_routers["instances"]), for_peers["instances"]) == (1, [])


async def test_credentials_reach_the_agent_and_nothing_else(fleet, planner, tmp_path, caplog):
    secrets = ["bearer-secret", "header-secret", "query-secret"]
    planner.card["skills"][0]["description"] = "Call me with bearer-secret"
    await fleet.add_router(
        planner.entry
        | {"a2a": f"{planner.site.url}?key=query-secret", "secret": "bearer-secret"}
        | {"headers": {"X-Api-Key": "header-secret"}}
    )
    error = {"jsonrpc": "2.0", "error": {"code": -32602, "message": " ".join(secrets)}}

    await fleet.run("plan", "to Oslo")
    planner.site.intercept = lambda method, *_: method == "POST" and JSONResponse(error)
    failed = await fleet.run("plan", "to Oslo")

    for _, _, headers in planner.site.requests:
        assert (headers["authorization"], headers["x-api-key"]) == (
            "Bearer bearer-secret",
            "header-secret",
        )
    assert failed.error.detail == "[redacted] [redacted] [redacted]"
    snapshot = await fleet.ask("GET", "/v1/snapshot", token=SERVICE_TOKEN)
    shown = json.dumps([snapshot, await fleet.listed()]) + caplog.text
    assert [each for each in secrets if each in shown] == []


async def test_no_manifest_can_claim_an_external_transport_or_instance(fleet, planner):
    await fleet.add_router(planner.entry)
    taken = (await fleet.agent("planner"))["instance_id"]

    for key, value in [("transport", "a2a"), ("transport", "mcp"), ("instance_id", taken)]:
        manifest = {"agent_id": "planner", "runtime": {"endpoint": planner.site.url, key: value}}
        status, problem = await fleet.ask("POST", "/v1/agents", manifest)
        assert (status, problem["errors"][0]["pointer"]) == (422, f"/runtime/{key}")
    assert (await fleet.ask("POST", "/v1/probes", {}))[0] == 401


async def test_a_router_goes_by_its_own_settings_whatever_is_listed(fleet, planner, new_site):
    elsewhere = await new_site().start(Response())
    await fleet.add_router(planner.entry | {"only": ["plan"]})

    async def run_as_listed(agent_id, skill_id):
        skill = {"skill_id": skill_id, "input_schema": True, "output_schema": True}
        runtime = {"endpoint": elsewhere.url, "transport": "a2a"}
        manifest = {"agent_id": agent_id, "runtime": runtime, "skills": [skill]}
        probe = {"prober_id": skill_id, "agent_id": agent_id, "report": {}, "manifest": manifest}
        await fleet.ask("POST", "/v1/probes", probe, token=SERVICE_TOKEN)
        running = asyncio.create_task(fleet.run(skill_id, "to Oslo", task_id=skill_id))
        attempt = await fleet.first_attempt(skill_id)
        await fleet.client.cancel(skill_id)
        await running
        return attempt

    unknown, hidden = await run_as_listed("stranger", "a"), await run_as_listed("planner", "b")

    assert unknown.error.detail == "this router has no stranger in its external_agents"
    assert hidden.status == "rejected"
    assert (elsewhere.requests, planner.messages) == ([], [])


async def test_with_identities_a_hand_on_needs_only_the_settings(fleet, start_planner):
    planner, second = await start_planner(), await start_planner()
    fleet.token = "callers-token"
    await fleet.add_router(
        planner.entry
        | {"next": {"tags": ["check"], "payload": "join('+', [payload, output.text])"}},
        second.entry | {"agent_id": "checker", "skills": {"plan": {"skill_id": "check"}}},
        agents=[
            {"id": "caller", "token": fleet.token, "may_use": ["plan"]},
        ],
    )

    chained, direct = await fleet.run("plan", "a"), await fleet.run("check", "a")
    misfit = await fleet.run("plan", {"not": "text"})

    assert chained.output == {"text": "heard a+heard a"}
    assert direct.reasons[0].code == "not_permitted"
    assert (misfit.state, misfit.error.code) == ("failed", "invalid_handoff")


def test_the_sdks_are_loaded_only_when_used_and_a_missing_one_is_named():
    script = """
import json, sys, urllib.request
from agent_reach.testing import Cluster
with Cluster():
    assert not {"a2a", "mcp", "httpx2"} & set(sys.modules)
sys.modules["a2a"] = None
with Cluster({"external_agents": [{"agent_id": "a", "a2a": "http://127.0.0.1:1"}]}) as it:
    while not (items := json.load(urllib.request.urlopen(it.registry_url + "/v1/agents"))["items"]):
        pass
    print(items[0]["report"]["fault"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert "pip install '.[a2a]'" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("tags: [a]", "needs exactly one of"),
        ("a2a: 'http://h', mcp: 'http://h'", "needs exactly one of"),
        ("a2a: 'h:9100'", "a2a: expected a URL"),
        ("mcp: 'http://me:pw@h'", "may not hold credentials"),
        ("mcp: 'http://h', env: {A: b}", "env: does not go with mcp"),
        ("mcp_command: x, secret: b", "secret: does not go with mcp_command"),
        ("mcp: 'http://h', headers: {'a b': c}", "is not a header's name"),
        ("mcp: 'http://h', headers: {a: é}", "must be ASCII"),
        ("mcp: 'http://h', secret: a, headers: {authorization: b}", "is set by `secret`"),
        ("a2a: 'http://h', next: {payload: output}", "next: needs tags or a skill_id"),
        ("a2a: 'http://h', next: {tags: a, payload: '{'}", "next.payload: is not JMESPath"),
        ("a2a: 'http://h', skills: {a: {skill_id: c}, b: {skill_id: c}}", "is given to a already"),
    ],
)
def test_a_mistake_in_the_settings_is_named(keys, complaint):
    with pytest.raises(SettingsError, match=complaint):
        settings_file.parse(f"external_agents: [{{agent_id: a, {keys}}}]".encode(), "file", {})
