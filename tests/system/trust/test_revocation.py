"""Whoever loses access loses the requests that they have open. What was accepted goes on."""

import asyncio
import contextlib
import json
import time

import aiohttp
import jwt
import pytest
import yaml

from agent_reach.protocol import codec, frames
from agent_reach_hosting import jwts
from benchmarks.processes import Deployment
from tests.router.api.clients import mcp_client
from tests.router.gateway import stage as gateway
from tests.router.gateway.test_jwts import ISSUER, SHARED, claims, jwk, signed
from tests.router.tasks.stage import (
    PATIENCE_SEC,
    Api,
    Gate,
    PlainAgents,
    bearer,
    done,
    identities,
    until,
)

RESULT = "for ann alone"
STAFF = identities(boss={"roles": ["operator"]}, work={})
ANN = {"id": "a", "tokens": ["ann", "spare"], "allowed_targets": ["*"]}
USUAL = {"agents": [*STAFF, ANN], "jwt": ISSUER | {"key": SHARED}}
WAIT = {"wait": 600}


def with_ann(**changes):
    return {"agents": [*STAFF, ANN | changes]}


class Site:
    """Real processes, since only they have a settings file to read again."""

    def __init__(self, deployment, http):
        self.deployment, self.http = deployment, http
        self.boss = Api(http, deployment.router_url, "boss")
        self.agents = PlainAgents(http, deployment.registry_url)

    async def set(self, **changes):
        for service in (self.deployment.registry, self.deployment.router):
            settings = yaml.safe_load(service.config_path.read_text()) | USUAL | changes
            service.config_path.write_text(yaml.safe_dump(settings))
            url = f"{service.url}/v1/admin/reload"
            async with self.http.post(url, headers=bearer("boss")) as reply:
                assert reply.status == 200, await reply.text()

    async def hear(self, token, method, path, body=None, headers=None, **query):
        """All that is said, until the connection ends in whatever way."""
        url, heard = self.deployment.router_url + path, b""
        options = {"json": body, "params": query, "headers": bearer(token) | (headers or {})}
        with contextlib.suppress(aiohttp.ClientError):
            async with self.http.request(method, url, **options) as reply:
                async for piece in reply.content.iter_any():
                    heard += piece
        return heard.decode()

    def stream(self, token, task_id):
        return self.boss.stream(task_id, bearer(token))

    async def held_task(self, token="ann"):
        return await self.boss.as_(token).start("nobody", on_unrouted="needs_human")


@pytest.fixture(scope="module")
def deployment():
    with Deployment({"service_token": "between", **USUAL}) as running:
        yield running


@pytest.fixture
async def site(deployment, http):
    site = Site(deployment, http)
    await site.set()
    yield site
    await site.agents.close()


def soon(work):
    return asyncio.wait_for(work, PATIENCE_SEC / 2)


async def is_cut_off(reply):
    with pytest.raises(aiohttp.ClientPayloadError):
        await soon(reply.read())
    return True


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


async def by_post(site, skill_id):
    return await site.hear("ann", "POST", "/v1/tasks", {"skill_id": skill_id}, **WAIT)


async def by_express(site, skill_id):
    url = site.deployment.router_url + frames.EXPRESS_PATHS[frames.Kind.SUBMIT]
    options = {"protocols": [frames.SUBPROTOCOL], "headers": bearer("ann")}
    async with site.http.ws_connect(url, **options) as socket:
        task = codec.to_json({"skill_id": skill_id})
        await socket.send_bytes(frames.pack(frames.Kind.SUBMIT, "1", task))
        return str([message.data async for message in socket])


async def by_older_mcp(site, skill_id):
    accept = {"Accept": "application/json, text/event-stream"}
    return await site.hear("ann", "POST", "/mcp", rpc("tools/call", name=skill_id), accept)


async def by_mcp(site, skill_id):
    try:
        async with mcp_client(site.deployment.router_url, token="ann") as client:
            return str(await client.call_tool(skill_id, {}))
    except Exception as error:
        return repr(error)


def by_a2a(method):
    async def ask(site, skill_id):
        message = {"messageId": skill_id, "role": "ROLE_USER", "parts": [{"data": {}}]}
        body = rpc(method, message=message | {"metadata": {"skill_id": skill_id}})
        return await site.hear("ann", "POST", "/a2a", body, {"A2A-Version": "1.0"})

    return ask


WAYS = {
    "post": by_post,
    "express": by_express,
    "mcp": by_mcp,
    "older-mcp": by_older_mcp,
    "a2a": by_a2a("SendMessage"),
    "a2a-stream": by_a2a("SendStreamingMessage"),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_revoked_caller_hears_no_more_and_its_task_goes_on(site, way):
    gate = Gate(done(RESULT))
    agent = await site.agents.add(way, gate, agent_id="work")
    hearing = asyncio.create_task(WAYS[way](site, way))
    task_id = (await agent.request())["task_id"]

    await site.set(**with_ann(tokens=["spare"]))

    assert RESULT not in await soon(hearing)
    await asyncio.sleep(0.5 if way == "mcp" else 0)  # in which a disconnect would cancel it
    gate.set()
    assert (await site.boss.final(task_id))["output"] == RESULT


async def test_a_revoked_callers_call_goes_on_and_is_not_reported_as_refused(site):
    target = gateway.Outside([gate := gateway.Gate()])
    async with target.server:
        await site.set(targets=[target.target()])
        body = {"action": "create", "request_id": "once"}
        hearing = asyncio.create_task(site.hear("ann", "POST", "/reach/tickets", body, **WAIT))
        await target.has_seen(1)

        await site.set(**with_ann(tokens=["spare"]))

        assert await soon(hearing) == ""
        gate.set()
        again = json.loads(await site.hear("spare", "POST", "/reach/tickets", body, **WAIT))
        assert (again["state"], len(target.seen)) == ("delivered", 1)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (with_ann(tokens=["spare"]), "unauthenticated"),
        ({"agents": STAFF}, "unauthenticated"),
        (with_ann(id="someone-else"), "unauthenticated"),
        (with_ann(enabled=False), "identity_disabled"),
        (with_ann(roles=["agent"]), "role_required"),
    ],
)
async def test_a_long_poll_is_told_why_it_ends_and_a_stream_is_cut_off(site, change, code):
    task_id = await site.held_task()
    polling = asyncio.create_task(site.hear("ann", "GET", f"/v1/tasks/{task_id}", **WAIT))
    async with site.stream("ann", task_id) as stream:
        await stream.content.readany()

        await site.set(**change)

        assert json.loads(await soon(polling))["code"] == code
        assert await is_cut_off(stream)


async def test_a_former_operator_stops_hearing_of_other_peoples_tasks(site):
    await site.set(**with_ann(roles=["caller", "operator"]))
    async with site.stream("ann", await site.held_task("work")) as stream:
        await site.set(**with_ann(roles=["caller"]))
        assert await is_cut_off(stream)


async def test_those_who_keep_their_access_keep_their_streams(site):
    task_id = await site.held_task()
    async with (
        site.stream("spare", task_id) as by_token,
        site.stream(jwt.encode(claims(exp=10**400), SHARED), task_id) as by_jwt,
    ):
        await site.set(**with_ann(tokens=["spare"], roles=["agent", "caller", "operator"]))
        await site.boss.act(task_id, "cancel")
        assert [b"finished" in await each.read() for each in (by_token, by_jwt)] == [True, True]


async def test_a_stream_ends_when_its_jwt_would_be_refused(site):
    task_id = await site.held_task()
    expires_at = int(time.time()) + 4
    token = jwt.encode(claims(exp=expires_at - jwts._LEEWAY_SEC), SHARED)
    async with site.stream(token, task_id) as stream:
        assert await is_cut_off(stream)
        assert time.time() > expires_at - 0.1


@pytest.mark.parametrize("change", [{"jwt": ISSUER | {"key": SHARED[::-1]}}, {"agents": STAFF}])
async def test_a_stream_ends_with_its_jwts_key_or_identity(site, change):
    async with site.stream(jwt.encode(claims(), SHARED), await site.held_task()) as stream:
        await site.set(**change)
        assert await is_cut_off(stream)


async def test_a_stream_ends_when_the_issuer_withdraws_its_key(site):
    issuer = gateway.Outside([{"keys": [jwk("RS256", "old")]}, {"keys": [jwk("ES256", "new")]}])
    async with issuer.server:
        await site.set(jwt=ISSUER | {"jwks_url": issuer.url})
        async with site.stream(signed("RS256", "old"), await site.held_task()) as stream:

            async def takes_the_new_key():
                return (await site.boss.as_(signed("ES256", "new")).call("GET", ""))[0] == 200

            await until(takes_the_new_key)
            assert await is_cut_off(stream)


@pytest.mark.parametrize(
    "change", [{"tokens": ["spare"]}, {"enabled": False}, {"roles": ["caller"]}], ids=str
)
async def test_a_revoked_agents_instances_leave_the_catalog(site, change):
    async def listed():
        url = f"{site.deployment.registry_url}/v1/agents?limit=1000"
        async with site.http.get(url, headers=bearer("boss")) as reply:
            return {each["instance_id"] for each in (await reply.json())["items"]}

    await site.set(**with_ann(tokens=["a", "spare"]))
    revoked = await site.agents.add("spy", agent_id="a")
    kept = await site.agents.add("work")

    await site.set(**with_ann(**{"tokens": ["a", "spare"]} | change))

    async def has_left():
        return revoked.instance_id not in await listed()

    await soon(until(has_left))
    assert kept.instance_id in await listed()


async def test_an_open_services_first_identity_ends_the_strangers_requests(http):
    with Deployment({"service_token": "between"}) as deployment:
        site = Site(deployment, http)
        async with site.stream(None, await site.held_task(None)) as stream:
            await site.set()
            assert await is_cut_off(stream)
