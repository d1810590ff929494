"""Files as resources. They are found through the links in tools' results, and are not listed."""

import base64
import contextlib
from typing import Any

from mcp import MCPError, types

from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.files import files_in
from agent_reach_hosting.exchange import Exchange
from agent_reach_router.api.hop_access import HOP
from agent_reach_router.files.store import FileStore, reader_of
from agent_reach_router.tasks import files as trees

_PREFIX = "agent-reach://files/"

TEMPLATE = types.ResourceTemplate(
    name="file",
    uri_template=_PREFIX + "{id}",
    description="A file that a tool has given, by the id under its `$file`",
)


def links_in(value: Any) -> list[types.ResourceLink]:
    return [
        types.ResourceLink(name=it.name, uri=_PREFIX + it.id, mime_type=it.media_type, size=it.size)
        for it in files_in(value)
    ]


async def read(uri: str, exchange: Exchange, store: FileStore) -> types.ReadResourceResult:
    """MCP has no streams of bytes, so a large file is left to HTTP."""
    task, limit = exchange.request.get(HOP), exchange.settings.limits.max_body_bytes
    reader = trees.reader_in(task) if task else reader_of(exchange.identity)
    try:
        file = await store.load(uri.removeprefix(_PREFIX), reader)
        if file.size > limit:
            detail = f"it is larger than limits.max_body_bytes ({limit}); GET /v1/files/{file.id}"
            raise MCPError(types.INVALID_PARAMS, detail)
        content = await store.blobs.read(file.id)
    except AgentReachError as error:
        code = types.INVALID_PARAMS if error.status == 404 else types.INTERNAL_ERROR
        raise MCPError(code, error.detail) from None
    if file.media_type.startswith(("text/", "application/json")):
        with contextlib.suppress(UnicodeDecodeError):
            text = types.TextResourceContents(
                uri=uri, mime_type=file.media_type, text=content.decode()
            )
            return types.ReadResourceResult(contents=[text])
    encoded = base64.b64encode(content).decode()
    blob = types.BlobResourceContents(uri=uri, mime_type=file.media_type, blob=encoded)
    return types.ReadResourceResult(contents=[blob])
