"""A router's HTTP API, and agents written with no SDK that answer as a test tells them to."""

import asyncio
import inspect
import json
import time
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.test_utils import TestServer

PATIENCE_SEC = 30


def done(output=None):
    return {"status": "done", "output": output}


def handoff(tag, output=None, context=None, **wanted):
    wanted = {"tags": [tag], **wanted}
    return {"status": "handoff", "output": output, "next": wanted, "context": context or {}}


def rejected(reason="not mine", **wanted):
    return {"status": "rejected", "reason": reason, "next": wanted or None}


def failed(retryable=True):
    return {"status": "failed", "error": {"code": "broke", "detail": ""}, "retryable": retryable}


def echo(request):
    return done(request["payload"])


async def silence(request):
    await asyncio.Event().wait()


class Gate(asyncio.Event):
    """An answer that waits until the gate is set."""

    def __init__(self, answer=echo):
        super().__init__()
        self._answer = answer

    async def __call__(self, request):
        await self.wait()
        return await resolved(self._answer, request)


async def resolved(answer, *args):
    value = answer(*args) if callable(answer) else answer
    return await value if inspect.isawaitable(value) else value


async def until(condition):
    """Return the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_SEC
    while not (value := await resolved(condition)):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)
    return value


def story(record):
    return [(each["skill_id"], each["status"]) for each in record["attempts"]]


def ending(record):
    return record["state"], record["error"] and record["error"]["code"]


def identities(**options):
    """The `agents` section, in which each identity's token is its id."""
    return [{"id": name, "token": name, **more} for name, more in options.items()]


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


class Api:
    def __init__(self, session, url, token=None):
        self.session, self.url, self._token = session, url, token

    def as_(self, token):
        return Api(self.session, self.url, token)

    async def call(self, method, path, body=None, **query):
        """Returns the status and the body."""
        url, headers = f"{self.url}/v1/tasks{path}", bearer(self._token)
        async with self.session.request(
            method, url, json=body, params=query, headers=headers
        ) as reply:
            return reply.status, await reply.json(content_type=None)

    async def ok(self, method, path, body=None, **query):
        status, reply = await self.call(method, path, body, **query)
        assert status < 300, reply
        return reply

    async def refusal(self, method, path, body=None, **query):
        status, reply = await self.call(method, path, body, **query)
        return status, reply and reply.get("code")

    async def run(self, *tags, **task):
        return await self.ok("POST", "", {"tags": tags, **task}, wait=PATIENCE_SEC)

    async def start(self, *tags, **task):
        return (await self.ok("POST", "", {"tags": tags, **task}, wait=0))["task_id"]

    async def get(self, task_id):
        return await self.ok("GET", f"/{task_id}")

    async def final(self, task_id):
        return await self.ok("GET", f"/{task_id}", wait=PATIENCE_SEC)

    async def reaches(self, task_id, state):
        async def record_in_state():
            record = await self.get(task_id)
            return record["state"] == state and record

        return await until(record_in_state)

    async def act(self, task_id, action, /, **body):
        return await self.ok("POST", f"/{task_id}/{action}", body)

    async def decide(self, held, action, **body):
        return await self.act(held["task_id"], action, hold_id=held["hold"]["hold_id"], **body)

    async def ids(self, **query):
        return [each["task_id"] for each in (await self.ok("GET", "", **query))["items"]]

    async def events(self, task_id, kind=None):
        events = (await self.ok("GET", f"/{task_id}/events"))["items"]
        return [each for each in events if kind in (None, each["type"])]

    def stream(self, task_id, headers=None):
        headers = {"Accept": "text/event-stream", **(headers or {})}
        return self.session.get(f"{self.url}/v1/tasks/{task_id}/events", headers=headers)


@dataclass
class PlainAgent:
    answers: tuple  # given in turn, and the last for ever
    requests: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    hang_ups: int = 0
    instance_id: str = ""
    server: TestServer | None = None

    async def handle(self, request):
        body = await request.json()
        answer = self.answers[min(len(self.requests), len(self.answers) - 1)]
        self.requests.append(body)
        self.headers.append(request.headers)
        try:
            reply = await resolved(answer, body)
        except asyncio.CancelledError:
            self.hang_ups += 1
            raise
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)

    async def request(self, number=1):
        await until(lambda: len(self.requests) >= number)
        return self.requests[number - 1]


class PlainAgents:
    def __init__(self, session, registry_url):
        self._session, self._registry_url = session, registry_url
        self._servers = []

    async def add(self, skill_id, *answers, agent_id=None, runtime=None, **skill):
        """The agent's id is its token too."""
        agent, agent_id = PlainAgent(answers or (echo,)), agent_id or skill_id
        app = web.Application(client_max_size=2**25)
        app.router.add_post("/", agent.handle)
        agent.server = TestServer(app)
        await agent.server.start_server()
        self._servers.append(agent.server)
        manifest = {
            "agent_id": agent_id,
            "skills": [{"skill_id": skill_id, "input_schema": {}, "output_schema": {}, **skill}],
            "runtime": {"endpoint": str(agent.server.make_url("/")), **(runtime or {})},
        }
        url = f"{self._registry_url}/v1/agents"
        async with self._session.post(url, json=manifest, headers=bearer(agent_id)) as reply:
            assert reply.status == 201, await reply.text()
            agent.instance_id = (await reply.json())["instance_id"]
        return agent

    async def remove(self, agent):
        url = f"{self._registry_url}/v1/instances/{agent.instance_id}"
        async with self._session.delete(url) as reply:
            assert reply.status == 204

    async def close(self):
        for server in self._servers:
            for connection in server.runner.server.connections if server.runner.server else ():
                if connection.transport:  # or a hop in flight would hold up the shutdown
                    connection.transport.abort()
            await server.close()


def delegate(api, request, tag, wait=30, **task):
    body = {"hop_token": request["hop_token"], "task": {"tags": [tag], **task}}
    return api.call("POST", f"/{request['task_id']}/subtasks", body, wait=wait)


async def read_events(reply):
    frames = [each for each in (await reply.read()).decode().split("\n\n") if each.strip(":")]
    fields = [dict(line.split(": ", 1) for line in each.split("\n")) for each in frames]
    events = [json.loads(each["data"]) for each in fields]
    assert [(each["id"], each["event"]) for each in fields] == [
        (str(each["seq"]), each["type"]) for each in events
    ]
    return events


async def note(api, request, kind, data=None):
    body = {"hop_token": request["hop_token"], "type": kind, "data": data}
    return (await api.call("POST", f"/{request['task_id']}/events", body))[0]
