"""Sending a user's file, so that no browser runs it and no client takes a part for the whole."""

from collections.abc import AsyncIterable
from urllib.parse import quote

from aiohttp import hdrs, web

from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.files import base_name

_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def disposition(name: str) -> str:
    """`filename` is for clients that know no `filename*`."""
    name = base_name(name)
    plain = "".join(it if it.isascii() and it not in '"%;' else "_" for it in name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"


async def send(
    request: web.Request, chunks: AsyncIterable[bytes], name: str, media_type: str, size: int
) -> web.StreamResponse:
    about = {"Content-Type": media_type, "Content-Disposition": disposition(name)}
    response = web.StreamResponse(headers=_HEADERS | about)
    response.content_length = size
    try:
        await response.prepare(request)
        if request.method != hdrs.METH_HEAD:
            async for chunk in chunks:
                await response.write(chunk)
    except BaseException as error:
        if transport := request.transport:
            transport.abort()
        if not isinstance(error, AgentReachError | ConnectionError):
            raise
    return response
