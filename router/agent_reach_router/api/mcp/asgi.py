"""Lets an ASGI application, which is what the MCP SDK offers, answer one aiohttp request."""

import asyncio
import contextlib
from typing import Any

from aiohttp import web
from starlette.types import ASGIApp, Message

from agent_reach.protocol import codec
from agent_reach_hosting.grants import REVOKED

# aiohttp tells a handler that its client has left only by cancelling it, and only for all routes.
_LOOK_FOR_CLIENT_SEC = 0.2


class Response(web.StreamResponse):
    def __init__(self) -> None:
        super().__init__()
        self.has_begun = asyncio.Event()

    async def add_event(self, message: dict[str, Any]) -> None:
        """To the application's stream. The SDK's stateless server sends no request of its own."""
        await self.has_begun.wait()
        body = codec.to_json({"jsonrpc": "2.0"} | message)
        with contextlib.suppress(ConnectionError):
            await self.write(b"event: message\r\ndata: %b\r\n\r\n" % body)


async def serve(
    app: ASGIApp, request: web.Request, body: bytes, response: Response, state: Any
) -> None:
    """`body` stands in for the request's own. The application finds `state` in its scope."""
    unread = [body]

    async def receive() -> Message:
        if unread:
            return {"type": "http.request", "body": unread.pop()}
        # To MCP a disconnect is a cancel, which a client whose token is revoked has not asked for.
        while request.transport is not None or REVOKED in request:  # noqa: ASYNC110 (see above)
            await asyncio.sleep(_LOOK_FOR_CLIENT_SEC)
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            if message["type"] == "http.response.start":
                response.set_status(message["status"])
                response.headers.extend(
                    (name.decode(), value.decode()) for name, value in message["headers"]
                )
                if response.status >= 400:  # the SDK leaves some of its refusals without one
                    response.headers.setdefault("Content-Type", "text/plain")
                await response.prepare(request)
                response.has_begun.set()
            elif message.get("body"):
                await response.write(message["body"])

    headers = [(name.lower(), value) for name, value in request.raw_headers]
    scope = {
        "type": "http",
        "method": request.method,
        "path": request.path,
        "query_string": b"",
        "headers": [each for each in headers if each[0] != b"content-length"],
        "state": state,
    }
    await app(scope, receive, send)
