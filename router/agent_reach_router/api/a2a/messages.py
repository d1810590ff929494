"""A message as a task, or as the reply to a question.

The task's id is a digest of the context's id, then one of the sender and the messageId. So a repeat
meets its task, and a context's tasks are one range of the journal's index.
"""

import contextlib
import re
from typing import Any

from a2a.types import Message, SendMessageRequest
from a2a.utils.errors import InvalidParamsError
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped, unused-ignore]
from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.names import Id
from agent_reach.protocol.tasks import Task, TaskRecord
from agent_reach_hosting.exchange import Exchange
from agent_reach_router.api.a2a import metadata
from agent_reach_router.transports.a2a_numbers import with_integers

_CONTEXT_KEY = "a2a_context_id"
_IGNORED_KEY = "a2a_ignored_metadata"
_SESSION_ID = re.compile(r"[^\x00-\x1f]{1,256}")


def task_of(request: SendMessageRequest, params: dict[str, Any], exchange: Exchange) -> Task:
    """`params` is the request as it came, in which large integers are still exact."""
    text = _text(request.message)
    fields, ignored = metadata.fields_of(_metadata(request), exchange.settings)
    fields["payload"] = _payload(params, text, exchange)
    if text and not fields.get("flow"):
        fields.setdefault("intent", text)
    task = codec.convert(fields, Task, under="/metadata")
    return replace(task, context=task.context | {_IGNORED_KEY: ignored}) if ignored else task


def reply_of(message: Message, params: dict[str, Any]) -> Any:
    data = _data(params)
    return _text(message) if data is UNSET else data


def hold_id_of(request: SendMessageRequest) -> str | None:
    """The question that a reply says it is for."""
    given = _metadata(request).get("hold_id")
    return None if given is None else codec.convert(given, Id, under="/metadata/hold_id")


def key_of(message: Message, sender: str, *content: Task) -> str:
    return codec.digest([sender, message.message_id, *content])[:24]


def identified(task: Task, message: Message, sender: str, *content: Task) -> Task:
    """With its id, context and session. In the journal's format 1, ids depend on `content` too."""
    key = key_of(message, sender, *content)
    context_id = message.context_id or key
    session_id = context_id if _SESSION_ID.fullmatch(context_id) else codec.digest(context_id)
    return replace(
        task,
        task_id=_prefix(context_id) + key,
        context=task.context | {_CONTEXT_KEY: context_id},
        session_id=task.session_id or session_id,
    )


def context_id_of(record: TaskRecord) -> str:
    """A task that came in by another way is a context of its own."""
    return str(record.request.context.get(_CONTEXT_KEY, record.task_id))


def id_ranges(context_id: str) -> list[tuple[str, str]]:
    prefix = _prefix(context_id)
    return [(prefix + "0" * 24, prefix + "f" * 24), (context_id, context_id)]


def _prefix(context_id: str) -> str:
    return f"a2a-{codec.digest(context_id)[:16]}"


def _text(message: Message) -> str:
    return "\n".join(part.text for part in message.parts if part.text)


def _metadata(request: SendMessageRequest) -> dict[str, Any]:
    given = MessageToDict(request.metadata) | MessageToDict(request.message.metadata)
    return dict(with_integers(given))


def _data(params: dict[str, Any]) -> Any:
    """UNSET if the message has no data part."""
    parts = params["message"]["parts"]
    match [part for part in parts if "data" in part and part.get("text") is None]:
        case [{"data": {"value": value}, "metadata": {"data_part_compat": True}}]:
            return with_integers(value)  # how the SDK sends what is no object under 0.3
        case [{"data": value}]:
            return with_integers(value)
        case [_, _, *_]:
            raise InvalidParamsError("a message may have one data part, its payload or answer")
    return UNSET


def _payload(params: dict[str, Any], text: str, exchange: Exchange) -> Any:
    if (data := _data(params)) is not UNSET:
        return data
    with contextlib.suppress(InvalidRequest):  # a model can often send nothing but text
        return codec.parse(text.encode(), dict[str, Any], exchange.settings.limits.max_nesting)
    return {"text": text}
