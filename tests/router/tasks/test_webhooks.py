"""Webhooks, as a receiver with the stock Standard Webhooks library sees them."""

import base64
from types import SimpleNamespace

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from tests.router.tasks.stage import until

SECRET = "whsec_" + base64.b64encode(b"a secret of 24 bytes ...").decode()


@pytest.fixture
async def receiver(aiohttp_server):
    async def receive(request):
        message = Webhook(SECRET).verify(await request.read(), dict(request.headers))
        state.got.append((request.path, request.headers["webhook-id"], message))
        state.logins[request.path] = base64.b64decode(request.headers.get("Authorization", "")[6:])
        return web.Response(status=state.status, headers={"Location": "/elsewhere"})

    def hook(path="/hook", **options):
        return {"url": str(server.make_url(path)), "secret": SECRET, **options}

    app = web.Application()
    app.router.add_post("/{name}", receive)
    server = await aiohttp_server(app)
    state = SimpleNamespace(got=[], logins={}, status=204, hook=hook)
    return state


async def test_each_receiver_gets_the_events_it_asked_for_signed(router, agents, receiver):
    await agents.add("pay", approval_required=True)
    hooks = [receiver.hook("/all"), receiver.hook("/ends", events=["finished"])]
    async with router(webhooks=hooks) as api:
        held = await api.run("pay", payload="中文")
        await api.decide(held, "approve")
        record = await api.final(held["task_id"])
        await until(lambda: len(receiver.got) == 3)
    assert {(path, each["type"]): each["data"] for path, _, each in receiver.got} == {
        ("/all", "held"): held,
        ("/all", "finished"): record,
        ("/ends", "finished"): record,
    }


@pytest.mark.parametrize("status", [500, 307])
async def test_a_refused_webhook_is_sent_again_under_the_same_id(router, receiver, status):
    receiver.status = status
    async with router(webhooks=[receiver.hook()]) as api:
        await api.run("nobody")
        await until(lambda: len(receiver.got) >= 2)
    assert receiver.got[0] == receiver.got[1]


async def test_a_webhook_is_not_lost_in_a_restart(router, receiver):
    receiver.status = 503
    async with router(webhooks=[receiver.hook()]) as api:
        record = await api.run("nobody")
    receiver.status, tries = 204, len(receiver.got)
    async with router(webhooks=[receiver.hook()]):
        await until(lambda: len(receiver.got) > tries)
    assert receiver.got[-1][2]["data"] == record


@pytest.mark.journals("sqlite")
async def test_a_receiver_that_cannot_be_sent_to_holds_up_no_other(router, receiver):
    def hook(path, login):
        return receiver.hook(path) | {
            "url": receiver.hook(path)["url"].replace("//", f"//{login}@")
        }

    hooks = [hook("/bad", "a%3Ab:c"), hook("/utf-8", "kim:密码"), hook("/latin-1", "kim:clé")]
    async with router(webhooks=hooks) as api:
        for count in (2, 4):
            await api.run("nobody")
            await until(lambda count=count: len(receiver.got) == count)

    assert receiver.logins == {"/utf-8": "kim:密码".encode(), "/latin-1": b"kim:cl\xe9"}
