"""From an MCP tool to a skill, and from its result to an outcome."""

from typing import Any

import mcp_types as mcp

from agent_reach.protocol.hops import ATTACHED, Done, Failed, Note
from agent_reach.protocol.manifest import JsonSchema, Skill
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.schemas import Schema
from agent_reach_router.transports.channel import Outcome, TransportError
from agent_reach_router.transports.connector import CONTENT_SCHEMA, RemoteAttempt, content


def skill_of(tool: mcp.Tool) -> Skill[JsonSchema]:
    hints, output = tool.annotations or mcp.ToolAnnotations(), tool.output_schema
    return Skill(
        tool.name,
        input_schema=tool.input_schema,
        output_schema=CONTENT_SCHEMA if output is None else _with_room_for_files(output),
        description=tool.description or tool.title or "",
        at_most_once=not (hints.read_only_hint or hints.idempotent_hint),
    )


def outcome_of(
    result: mcp.CallToolResult | mcp.InputRequiredResult, schema: JsonSchema, attempt: RemoteAttempt
) -> Outcome:
    """`schema` is the output schema of the tool's skill."""
    if isinstance(result, mcp.InputRequiredResult):
        requests = (result.input_requests or {}).values()
        asked = (getattr(each.params, "message", each.method) for each in requests)
        return TransportError("input_required", f"the tool asks for input: {'; '.join(asked)}")
    text = "\n".join(each.text for each in result.content if isinstance(each, mcp.TextContent))
    if result.is_error:
        return Failed(Error("tool_error", text or "the tool gave no reason"))
    value, files = result.structured_content, [*filter(None, map(_file, result.content))]
    if schema is CONTENT_SCHEMA:
        return Done(content(text, [] if value is None else [value], files))
    if files and isinstance(value, dict) and ATTACHED not in value:
        whole = value | {ATTACHED: files}
        if Schema(schema).accepts(whole):
            return Done(whole)
    if files:
        message = "the tool's output schema has no room for the files that came with its result"
        attempt.note(Note("log", {"level": "warning", "message": message, "files": files}))
    return Done(value)


def _with_room_for_files(schema: dict[str, Any]) -> dict[str, Any]:
    others = schema.get("additionalProperties", schema.get("unevaluatedProperties", True))
    named = schema.get("properties", {})
    if others in (True, {}) or not isinstance(named, dict):
        return schema
    return schema | {"properties": {ATTACHED: {"type": "array"}} | named}


def _file(block: mcp.ContentBlock) -> dict[str, Any] | None:
    match block:
        case mcp.ImageContent() | mcp.AudioContent():
            return {"name": None, "media_type": block.mime_type, "base64": block.data}
        case mcp.ResourceLink():
            return {"name": block.name, "media_type": block.mime_type, "url": block.uri}
        case mcp.EmbeddedResource(resource=mcp.TextResourceContents() as held):
            return {"name": held.uri, "media_type": held.mime_type, "text": held.text}
        case mcp.EmbeddedResource(resource=mcp.BlobResourceContents() as blob):
            return {"name": blob.uri, "media_type": blob.mime_type, "base64": blob.blob}
    return None
