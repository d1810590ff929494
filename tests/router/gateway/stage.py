"""An outside system that answers as a test tells it to, and the gateway's HTTP API."""

import asyncio
import json
from typing import NamedTuple

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.router.tasks.stage import PATIENCE_SEC, Api, bearer, resolved, until

ACTIONS = {
    "create": {"path": "/tickets"},
    "query": {"method": "GET", "path": "/tickets/{id}"},
    "search": {"path": "/search", "read_only": True},
    "update": {"method": "PUT", "path": "/tickets/{id}", "idempotent": True},
    "replace": {"method": "PUT", "path": "/tickets/{id}"},
    "remove": {"method": "DELETE", "path": "/tickets/{id}"},
    "pay": {"path": "/payments", "approval_required": True},
}
QUICK = {"backoff_ms": 1}


class Seen(NamedTuple):
    method: str
    path: str  # as it was on the wire, with the query
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def status(code, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request: web.Response(status=code, headers=headers)


BUSY = status(503, Retry_After="0")  # which says that nothing was done


def reply(body, content_type="application/json", **headers):
    return lambda request: web.Response(
        body=body, headers={"Content-Type": content_type, **headers}
    )


def hang_up(request):
    request.transport.abort()
    return web.Response()


class Gate(asyncio.Event):
    """An answer that waits until the gate is set."""

    async def __call__(self, request):
        await self.wait()
        return {}


class Outside:
    def __init__(self, answers):
        self.answers = list(answers)  # given in turn, and the last for ever
        self.seen = []
        self.server = RawTestServer(self._handle)

    @property
    def url(self):
        return str(self.server.make_url(""))

    def target(self, target_id="tickets", **options):
        return {"id": target_id, "base_url": self.url, "actions": ACTIONS, **options}

    def plain_target(self, target_id="tickets", **options):
        return {"id": target_id, "base_url": self.url, **options}

    async def has_seen(self, count):
        await until(lambda: len(self.seen) >= count)

    async def close(self):
        for connection in (
            self.server.runner.server.connections if self.server.runner.server else ()
        ):
            if connection.transport:  # or a request in flight would hold up the shutdown
                connection.transport.abort()
        await self.server.close()

    async def _handle(self, request):
        body = await request.read()
        self.seen.append(Seen(request.method, request.raw_path, request.headers, body))
        if not self.answers:
            return web.json_response({"number": len(self.seen)})
        answer = self.answers.pop(0) if self.answers[1:] else self.answers[0]
        value = await resolved(answer, request)
        return value if isinstance(value, web.StreamResponse) else web.json_response(value)


class Answer(dict):
    """A reply's JSON, with its `status` and `headers`."""

    @property
    def problem(self):
        return self.status, self.get("code")

    @property
    def ending(self):
        return self.status, self["state"], self["error"] and self["error"]["code"]


class Calls:
    def __init__(self, session, url, token=None):
        self.session, self.url, self._token = session, url, token
        self.tasks = Api(session, url, token)

    def as_(self, token):
        return Calls(self.session, self.url, token)

    async def send(self, method, path, body=None, headers=None, **query):
        headers = bearer(self._token) | (headers or {})
        async with self.session.request(
            method, self.url + path, json=body, params=query, headers=headers
        ) as response:
            answer = Answer(await response.json(content_type=None))
        answer.status, answer.headers = response.status, response.headers
        return answer

    async def reach(self, action="create", params=None, *, to="tickets", wait=None, **more):
        body = {"action": action, "params": params or {}, **more}
        wait = PATIENCE_SEC if wait is None else wait
        return await self.send("POST", f"/reach/{to}", body, wait=wait)

    async def get(self, call, **query):
        return await self.send("GET", f"/v1/calls/{call['call_id']}", **query)

    async def final(self, call):
        return await self.get(call, wait=PATIENCE_SEC)

    async def act(self, call, action, **body):
        return await self.send("POST", f"/v1/calls/{call['call_id']}/{action}", body)

    async def decide(self, call, action, **body):
        return await self.act(call, action, hold_id=call["hold"]["hold_id"], **body)

    async def log(self, **query):
        return (await self.send("GET", "/v1/calls", **query))["items"]

    async def target(self, target_id="tickets"):
        items = (await self.send("GET", "/v1/targets"))["items"]
        return next(each for each in items if each["target_id"] == target_id)
