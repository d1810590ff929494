"""What the two protocols share of JSON-RPC."""

from typing import Any

from aiohttp import web

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest

_PARSE_ERROR, _INVALID_REQUEST = -32700, -32600


def unreadable(refusal: InvalidRequest, data: Any, code: int | None = None) -> web.Response:
    """The answer to a body that is not JSON, or is past a limit."""
    code = code or (_PARSE_ERROR if refusal.code == "malformed_body" else _INVALID_REQUEST)
    error = {"code": code, "message": refusal.detail, "data": data}
    return web.Response(
        body=codec.to_json({"jsonrpc": "2.0", "id": None, "error": error}),
        status=413 if refusal.status == 413 else 400,
        content_type=codec.JSON,
    )


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else codec.to_json(value).decode()
