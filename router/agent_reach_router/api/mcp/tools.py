"""Items, tasks and calls in MCP's terms."""

import base64
import math
import re
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from mcp import types

from agent_reach.protocol.calls import OPEN, CallRecord
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.hops import ATTACHED
from agent_reach.protocol.names import Id
from agent_reach.protocol.tasks import FINAL, Error, Event, TaskRecord
from agent_reach_router.api import input_schemas
from agent_reach_router.api.answers import question_of
from agent_reach_router.api.content import File, content_of, without_files
from agent_reach_router.api.json_rpc import as_text
from agent_reach_router.api.mcp import outputs, resources
from agent_reach_router.api.submissions import status_data, status_text
from agent_reach_router.api.tool_catalog import ANSWER, WAIT, Item

# It ends before the minute after which many clients give up.
WAIT_SEC = 45

_DULL_HEADERS = "content-type", "etag"
_META_KEY = "agent-reach/record"
_URI = re.compile("[A-Za-z][A-Za-z0-9+.-]*:[!-~]+")


class WaitArgs(msgspec.Struct):
    id: Annotated[Id, msgspec.Meta(description="The id of the task or the call")]
    wait_sec: Annotated[float, msgspec.Meta(ge=0, le=3600)] = WAIT_SEC


class AnswerArgs(msgspec.Struct):
    id: Annotated[Id, msgspec.Meta(description="The id of the task")]
    hold_id: Annotated[Id, msgspec.Meta(description="The id of its question")]
    answer: Annotated[Any, msgspec.Meta(description="A value that fits the question's schema")]
    wait_sec: Annotated[float, msgspec.Meta(ge=0, le=3600)] = WAIT_SEC


WAIT_TOOL = types.Tool(
    name=WAIT,
    description=(
        "Wait for a task or a call that another tool left unfinished, as when a person must "
        "approve it, and get its result. It starts nothing, so it is safe to repeat."
    ),
    input_schema=msgspec.json.schema(WaitArgs)["$defs"]["WaitArgs"],
    annotations=types.ToolAnnotations(read_only_hint=True),
)
ANSWER_TOOL = types.Tool(
    name=ANSWER,
    description=(
        "Answer the question that a task has asked in another tool's result, and get what "
        "follows. If only the user can know the answer, ask the user first."
    ),
    input_schema=msgspec.json.schema(AnswerArgs)["$defs"]["AnswerArgs"],
    annotations=types.ToolAnnotations(idempotent_hint=True),
)


def tool(name: str, item: Item) -> types.Tool:
    hints = types.ToolAnnotations(read_only_hint=item.is_read, idempotent_hint=item.idempotent)
    return types.Tool(
        name=name,
        title=item.title,
        description=item.description,
        input_schema=input_schemas.for_tool(item.input_schema),
        output_schema=_output_schema(item),
        annotations=hints if item.kind == "target" else None,
        _meta={"agent-reach/output_schema": item.output_schema} if item.kind == "skill" else None,
    )


def task_result(
    record: TaskRecord, item: Item | None = None, still_open: Error | None = None
) -> types.CallToolResult:
    """`item` is the skill or flow that was called. `still_open` is why an answer has failed."""
    if question := question_of(record):
        lines = [
            f"The task {record.task_id} asks: {question.pending['question']}",
            *([f"It is still open: {still_open.detail}"] if still_open else []),
            f"The answer's JSON Schema is {as_text(question.pending['schema'])}",
            f'It is not over, so do not repeat it. Call {ANSWER} with the id "{record.task_id}", '
            f'the hold_id "{question.hold_id}" and the answer.',
        ]
        return _error("\n".join(lines), status_data(record, still_open))
    brief = status_data(record)
    if record.state == "succeeded":
        return _success(record.output, brief, has_schema=bool(item and _output_schema(item)))
    words = status_text(record)
    return _error(words if record.state in FINAL else _unfinished(words, record.task_id), brief)


def pending_result(record: TaskRecord) -> types.CallToolResult:
    """For a hop's sub-task, whose questions go to the tree's caller and not to this model."""
    return _error(_unfinished(status_text(record), record.task_id), status_data(record))


def call_result(record: CallRecord) -> types.CallToolResult:
    """A model must hear of an edit in words, or it would report what it had asked for."""
    result = _outcome_of(record)
    if record.was_edited:
        asked, sent = as_text(record.requested_params), as_text(record.params)
        result.content.append(_text(f"An approver changed the arguments from {asked} to {sent}."))
    return result


def _outcome_of(record: CallRecord) -> types.CallToolResult:
    status = record.result and record.result.status
    known = {"effect": record.effect, "status": status, "error": record.error, "hold": record.hold}
    brief: dict[str, Any] = {"call_id": record.call_id, "state": record.state}
    brief |= {key: value for key, value in known.items() if value}
    if record.was_edited:
        brief |= {"params": record.params, "requested_params": record.requested_params}
    words = f"The call {record.call_id} is {record.state}"
    if record.state in OPEN:
        reason = f": {record.hold.reason}" if record.hold else ""
        return _error(_unfinished(words + reason, record.call_id), brief)
    if record.state == "degraded":
        result = _success(record.data, brief)
        result.content.append(_text(f"{words}: {record.target_id} failed, and this stands in."))
        return result
    if record.failure is None:
        result = _success(record.data, brief)
        headers = record.result.headers if record.result else {}
        if telling := {name: headers[name] for name in headers if name not in _DULL_HEADERS}:
            result.content.append(_text(f"The reply's headers: {as_text(telling)}"))
        return result
    if record.state == "delivered":
        answered = record.error.detail if record.error else f"{record.target_id} answered {status}"
        return _error(f"{answered}: {as_text(record.data)}", brief)
    if record.error:
        words += f" ({record.error.code}): {record.error.detail}"
    if record.effect == "perhaps_applied":
        words += "\nIt may have taken effect. Do not repeat it: a person will decide."
    return _error(words, brief)


def refusal_result(refusal: AgentReachError) -> types.CallToolResult:
    """A model is shown results but not protocol errors, and it can mend its arguments or wait."""
    words = f"Refused ({refusal.code}): {refusal.detail}"
    if refusal.retry_after_sec:
        words += f"\nTry again in {math.ceil(refusal.retry_after_sec)} s."
    return _error(words, {"error": {"code": refusal.code, "detail": refusal.detail}})


class ProgressReporter:
    """Events as progress reports. MCP wants a number that always grows; a timeline need not."""

    def __init__(self) -> None:
        self._done: float | None = None
        self._total: float | None = None

    def report(self, event: Event) -> tuple[float, float | None, str | None] | None:
        if event.type not in ("progress", "text", "step"):
            return None
        least = 0 if self._done is None else math.nextafter(self._done, math.inf)
        try:
            given = msgspec.convert(event.data, _Numbered)
        except msgspec.ValidationError:
            self._done = least if self._total else math.floor(least) + 1
            return self._done, self._total, as_text(event.data)
        self._done, self._total = max(given.done, least), given.of
        return self._done, self._total, given.message


class _Numbered(msgspec.Struct):
    done: Annotated[float, msgspec.Meta(le=2**53)]
    of: float | None = None
    message: str | None = None


def _output_schema(item: Item) -> dict[str, Any] | None:
    return None if item.outputs_differ else outputs.for_tool(item.output_schema)


def _success(
    value: Any, brief: dict[str, Any], *, has_schema: bool = False
) -> types.CallToolResult:
    result = types.CallToolResult(content=[], _meta={_META_KEY: msgspec.to_builtins(brief)})
    links = resources.links_in(value)
    if content := content_of(value):
        texts = filter(None, map(as_text, [content.text, *content.data]))
        result.content = [*map(_text, texts), *map(_file, content.files), *links]
        if not has_schema and ATTACHED not in value:
            return result  # some clients show a model nothing else if there is structured content
        value = without_files(value)
    else:
        result.content = [_text(as_text(value)), *links]
    result.structured_content = outputs.structured(value)
    return result


def _file(file: File) -> types.ContentBlock:
    name, media_type = file.name or "file", file.media_type
    if file.url is not None:
        return types.ResourceLink(name=name, uri=file.url, mime_type=media_type)
    uri = name if _URI.fullmatch(name) else f"file:///{quote(name)}"
    if file.raw is None:
        text = types.TextResourceContents(uri=uri, mime_type=media_type, text=file.text or "")
        return types.EmbeddedResource(resource=text)
    encoded = base64.b64encode(file.raw).decode()
    if media_type and media_type.startswith("image/"):
        return types.ImageContent(data=encoded, mime_type=media_type)
    if media_type and media_type.startswith("audio/"):
        return types.AudioContent(data=encoded, mime_type=media_type)
    blob = types.BlobResourceContents(uri=uri, mime_type=media_type, blob=encoded)
    return types.EmbeddedResource(resource=blob)


def _error(words: str, brief: dict[str, Any]) -> types.CallToolResult:
    meta = {_META_KEY: msgspec.to_builtins(brief)}
    return types.CallToolResult(content=[_text(words)], is_error=True, _meta=meta)


def _unfinished(words: str, its_id: str) -> str:
    return f'{words}\nIt is not over, so do not repeat it. Call {WAIT} with the id "{its_id}".'


def _text(text: str) -> types.TextContent:
    return types.TextContent(type="text", text=text)
