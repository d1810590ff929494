"""A message as a task.

The task's id is a digest of the context's id, then one of the sender and the messageId. So a repeat
meets its task, and a context's tasks are one range of the journal's index.
"""

import contextlib
from typing import Any

from a2a.types import Message, SendMessageRequest
from a2a.utils.errors import InvalidParamsError
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped, unused-ignore]
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.tasks import Task, TaskRecord
from agent_reach_hosting.exchange import Exchange
from agent_reach_router.api.a2a import metadata
from agent_reach_router.transports.a2a_numbers import with_integers

_CONTEXT_KEY = "a2a_context_id"
_IGNORED_KEY = "a2a_ignored_metadata"


def task_of(request: SendMessageRequest, params: dict[str, Any], exchange: Exchange) -> Task:
    """`params` is the request as it came, in which large integers are still exact."""
    message = request.message
    text = "\n".join(part.text for part in message.parts if part.text)
    given = with_integers(MessageToDict(request.metadata) | MessageToDict(message.metadata))
    fields, ignored = metadata.fields_of(given, exchange.settings)
    fields["payload"] = _payload(params["message"]["parts"], text, exchange)
    if text and not fields.get("flow"):
        fields.setdefault("intent", text)
    task = codec.convert(fields, Task, under="/metadata")
    return replace(task, context=task.context | {_IGNORED_KEY: ignored}) if ignored else task


def identified(task: Task, message: Message, sender: str, *content: Task) -> Task:
    """With its id and its context's. In the journal's format 1, ids depend on the `content` too."""
    sent = codec.digest([sender, message.message_id, *content])[:24]
    context_id = message.context_id or sent
    context = task.context | {_CONTEXT_KEY: context_id}
    return replace(task, task_id=_prefix(context_id) + sent, context=context)


def context_id_of(record: TaskRecord) -> str:
    """A task that came in by another way is a context of its own."""
    return str(record.request.context.get(_CONTEXT_KEY, record.task_id))


def id_ranges(context_id: str) -> list[tuple[str, str]]:
    prefix = _prefix(context_id)
    return [(prefix + "0" * 24, prefix + "f" * 24), (context_id, context_id)]


def _prefix(context_id: str) -> str:
    return f"a2a-{codec.digest(context_id)[:16]}"


def _payload(parts: list[dict[str, Any]], text: str, exchange: Exchange) -> Any:
    match [part for part in parts if "data" in part and part.get("text") is None]:
        case [{"data": {"value": value}, "metadata": {"data_part_compat": True}}]:
            return with_integers(value)  # how the SDK sends what is no object under 0.3
        case [{"data": value}]:
            return with_integers(value)
        case [_, _, *_]:
            raise InvalidParamsError("a message may have one data part, which is the payload")
    with contextlib.suppress(InvalidRequest):  # a model can often send nothing but text
        return codec.parse(text.encode(), dict[str, Any], exchange.settings.limits.max_nesting)
    return {"text": text}
