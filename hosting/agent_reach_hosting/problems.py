"""An error as an RFC 9457 reply."""

import math
from http import HTTPStatus

from aiohttp import web

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError


def response(error: AgentReachError) -> web.Response:
    body = codec.to_json(error.to_problem())
    return web.Response(body=body, status=error.status, headers=_headers(error))


def on_the_wire(error: AgentReachError) -> bytes:
    """The last reply on a connection, for when no handler gives it."""
    body = codec.to_json(error.to_problem())
    headers = _headers(error) | {"Connection": "close", "Content-Length": str(len(body))}
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"]
    lines += (f"{name}: {value}" for name, value in headers.items())
    return "\r\n".join([*lines, "", ""]).encode() + body


def _headers(error: AgentReachError) -> dict[str, str]:
    headers = {"Content-Type": "application/problem+json"}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if error.status in (429, 503):
        headers["Retry-After"] = str(math.ceil(error.retry_after_sec or 1))
    return headers
