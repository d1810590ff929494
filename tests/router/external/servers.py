"""Agents and tool servers built with the stock SDKs, on loopback."""

import asyncio
import contextlib
import socket

import uvicorn
from a2a import types as a2a
from a2a.helpers import get_data_parts, new_data_part, new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.ports import free_port


class _Uvicorn(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()


class Site:
    """An ASGI app on a port of its own, which it keeps while it is down."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.requests = []  # the method, path and headers of each
        self.intercept = None  # may give a response in place of the app's
        self._server = None

    async def start(self, app):
        async def watched(scope, receive, send):
            response = None
            if scope["type"] == "http":
                headers = {key.decode(): value.decode() for key, value in scope["headers"]}
                self.requests.append((scope["method"], scope["path"], headers))
                response = self.intercept and self.intercept(*self.requests[-1])
            await (response or app)(scope, receive, send)

        config = uvicorn.Config(watched, log_config=None, ws="none", timeout_graceful_shutdown=0)
        self._server = _Uvicorn(config)
        listener = socket.create_server(("127.0.0.1", self.port))
        self._serving = asyncio.create_task(self._server.serve([listener]))
        await until(lambda: self._server.started)
        return self

    def cut(self):
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    async def stop(self):
        if self._server:
            for each in self._server.servers:
                each.close()
            self.cut()
            self._server.should_exit = True
            await self._serving
            self._server = None


async def until(condition):
    """The first true value of a function, which may be async."""
    async with asyncio.timeout(60):
        while True:
            value = condition()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(0.02)


class Planner(AgentExecutor):
    """It does what the message's text says, or else repeats the message."""

    def __init__(self):
        self.messages = []
        self.cancelled = []
        self.go_on = asyncio.Event()

    async def execute(self, context, event_queue):
        self.messages.append(context.message)
        text = context.get_user_input()
        if text == "just say":
            parts = [new_text_part("said")]
            reply = a2a.Message(message_id="m", role=a2a.Role.ROLE_AGENT, parts=parts)
            return await event_queue.enqueue_event(reply)
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        ends = {"reject": task.reject, "fail": task.failed, "sign in": task.requires_auth}
        if text in ends:
            return await ends[text](task.new_agent_message([new_text_part(f"I {text}")]))
        await task.start_work(task.new_agent_message([new_text_part("thinking")]))
        if text == "wait":
            await self.go_on.wait()
        if text == "draw":
            await task.add_artifact(
                [a2a.Part(raw=b"PNG", filename="a.png", media_type="image/png")]
            )
        elif data := get_data_parts(context.message.parts):
            await task.add_artifact([new_data_part(data[0])])
        else:
            await task.add_artifact([new_text_part("heard ")], "answer")
            await task.add_artifact([new_text_part(text)], "answer", append=True)
        return await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def card_of(url, version="1.0", binding="JSONRPC", streaming=True):
    card = {
        "name": "Planner",
        "description": "Plans trips",
        "version": "1",
        "capabilities": {"streaming": streaming},
        "defaultInputModes": ["text/plain", "application/json"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "plan", "name": "Plan", "description": "Plan a trip", "tags": ["trip"]}],
    }
    if version == "1.0":
        interface = {"url": url, "protocolBinding": binding, "protocolVersion": version}
        return card | {"supportedInterfaces": [interface]}
    return card | {"url": url, "preferredTransport": binding, "protocolVersion": version}


def a2a_app(executor, card, rpc_path="/", card_name="agent-card.json"):
    """`card` is served as it is at the time of each request."""
    capabilities = a2a.AgentCapabilities(streaming=True)
    handler = DefaultRequestHandler(
        executor, InMemoryTaskStore(), a2a.AgentCard(capabilities=capabilities)
    )
    is_old = "supportedInterfaces" not in card
    return Starlette(
        routes=[
            Route(f"/.well-known/{card_name}", lambda request: JSONResponse(card)),
            *create_jsonrpc_routes(handler, rpc_path, enable_v0_3_compat=is_old),
            *create_rest_routes(handler, enable_v0_3_compat=is_old),
        ]
    )
