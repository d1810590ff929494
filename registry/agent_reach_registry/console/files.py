"""Downloading a file from a page.

Its type is withheld, and it is sent as an attachment in a sandbox. So an uploaded page or script
can neither be opened under the pages' origin, nor be loaded by one of them.
"""

from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from agent_reach.protocol.files import BINARY
from agent_reach_hosting import downloads
from agent_reach_hosting.exchange import Query
from agent_reach_registry.console.page_request import PageRequest


class FileQuery(Query):
    call_id: str | None = None


async def download(page_request: PageRequest) -> web.StreamResponse:
    call_id = page_request.query(FileQuery).call_id
    async with page_request.stream("files", page_request.subject, call_id=call_id) as reply:
        name = (reply.content_disposition and reply.content_disposition.filename) or "file"

        async def chunks() -> AsyncIterator[bytes]:
            try:
                async for chunk in reply.content.iter_any():
                    yield chunk
            except (aiohttp.ClientError, TimeoutError) as error:
                raise ConnectionError from error

        size = reply.content_length or 0
        return await downloads.send(page_request.request, chunks(), name, BINARY, size)
