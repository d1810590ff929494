"""Targets whose token comes from an OAuth2 server, here one made with oauthlib."""

import asyncio
import base64
import json
import time
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from aiohttp import web
from oauthlib.oauth2 import BackendApplicationServer, RequestValidator

from agent_reach import CallError, CallRecord
from agent_reach.agent.handler import failure
from agent_reach.caller.reach import checked
from agent_reach.protocol import codec
from tests.router.gateway.stage import QUICK, status

pytestmark = pytest.mark.journals("sqlite")
SECRET = "s3cret: + ünusual"


class Issuer(RequestValidator):
    def __init__(self, life_sec):
        self.issued = {}
        self.server = BackendApplicationServer(self, token_expires_in=life_sec)

    def authenticate_client(self, request):
        login = base64.b64decode(request.headers.get("Authorization", "Basic ")[6:]).decode()
        given = [*map(unquote, login.split(":"))] if login else ["reach", request.client_secret]
        request.client = SimpleNamespace(client_id="reach")
        return given == ["reach", SECRET]

    def validate_grant_type(self, client_id, grant_type, *_):
        return grant_type == "client_credentials"

    def validate_scopes(self, client_id, scopes, *_):
        return scopes == ["refunds", "read"]

    def save_bearer_token(self, token, *_):
        self.issued[token["access_token"]] = time.monotonic() + token["expires_in"]

    def token(self, seen):
        sent = "https://id/token", "POST", seen.body.decode(), dict(seen.headers)
        headers, body, code = self.server.create_token_response(*sent)
        return web.Response(text=body, status=code, headers=headers)

    def resource(self, request):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        if self.issued.get(token, 0) < time.monotonic():
            return web.Response(status=401)
        return web.json_response({"you": token}, headers={"Link": f"</next?access_token={token}>"})


@pytest.fixture
def protected(outside, gateway):
    async def start(life_sec=3600, retry=QUICK, **oauth2):
        issuer = Issuer(life_sec)
        idp = await outside(lambda request: issuer.token(idp.seen[-1]))
        api = await outside(issuer.resource)
        given = {"token_url": idp.url, "client_id": "reach", "client_secret": SECRET}
        given |= {"scopes": ["refunds", "read"], **oauth2}
        return issuer, idp, api, await gateway(api.target(oauth2=given, retry=retry))

    return start


async def many(calls, count):
    return await asyncio.gather(*(calls.reach() for _ in range(count)))


async def test_two_hundred_calls_across_an_expiry_ask_for_one_token(protected, caplog):
    issuer, idp, _, calls = await protected(life_sec=1)
    await calls.reach()
    issuer.server = BackendApplicationServer(issuer)  # later ones last an hour
    await asyncio.sleep(0.75)

    replies = await many(calls, 200)

    assert {each["effect"] for each in replies} == {"applied"}
    assert len(idp.seen) == 2
    shown = json.dumps([replies, await calls.log()]) + caplog.text
    assert [each for each in issuer.issued if each in shown] == []


async def test_a_token_is_replaced_even_if_401_is_a_status_to_retry(protected):
    issuer, _, _, calls = await protected(retry=QUICK | {"statuses": [401]})
    await calls.reach()
    issuer.issued.clear()

    assert (await calls.reach())["effect"] == "applied"


async def test_a_slow_reply_is_scrubbed_of_a_token_that_was_replaced_long_ago(protected):
    issuer, _, api, calls = await protected(life_sec=0.001)
    arrived, may_answer = asyncio.Event(), asyncio.Event()

    async def slow(request):
        arrived.set()
        await may_answer.wait()
        return web.json_response({"you": request.headers["Authorization"]})

    api.answers = [slow, status(200)]
    first = asyncio.create_task(calls.reach())
    await arrived.wait()
    while len(issuer.issued) < 6:
        await calls.reach()
    may_answer.set()

    assert (await first)["result"]["data"] == {"you": "Bearer [redacted]"}


async def test_a_revoked_token_is_replaced_once_for_all(protected):
    issuer, idp, api, calls = await protected(client_auth="post")
    await calls.reach()
    issuer.issued.clear()

    replies = await many(calls, 20)

    assert {(each["effect"], each["attempt_count"]) for each in replies} == {("applied", 1)}
    assert len(idp.seen) == 2
    api.answers, api.seen = [status(401)], []
    assert ((await calls.reach())["effect"], len(api.seen)) == ("refused", 2)


async def test_without_a_token_nothing_is_sent(protected):
    _, _, api, calls = await protected(client_secret="the-wrong-one")

    call = await calls.reach()

    assert (call["state"], call["error"]["code"], api.seen) == ("failed", "token_failed", [])
    assert "HTTP 401 (invalid_client)" in call["error"]["detail"]


async def test_a_token_servers_retry_after_is_obeyed_by_calls_and_by_their_task(protected):
    _, idp, _, calls = await protected()
    idp.answers = [lambda _: web.Response(status=429, headers={"Retry-After": "200"})]

    first, second = await calls.reach(), await calls.reach()

    assert (first["state"], second["state"], len(idp.seen)) == ("failed", "failed", 1)
    with pytest.raises(CallError) as raised:
        checked(codec.read(dict(second), CallRecord))
    assert failure(raised.value).retry_after_sec == 60
