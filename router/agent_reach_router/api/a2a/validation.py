"""What A2A asks of a request, and protobuf's parser lets through."""

from typing import Any

from a2a import types
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError

_MAX_PAGE_SIZE = 100


def check(request: Any, params: dict[str, Any]) -> None:
    """`params` is the request as it came."""
    _check_required(request)
    limited = getattr(request, "configuration", request)
    if getattr(limited, "history_length", 0) < 0:
        raise InvalidParamsError("historyLength cannot be negative")
    if isinstance(request, types.SendMessageRequest):
        for index, part in enumerate(request.message.parts):
            _check_part(part, f"message.parts[{index}]")
    if isinstance(request, types.ListTasksRequest):
        if request.HasField("page_size") and not 1 <= request.page_size <= _MAX_PAGE_SIZE:
            raise InvalidParamsError(f"pageSize must be from 1 to {_MAX_PAGE_SIZE}")
        # The parser takes a state that it does not know for none, which would list every task.
        known = [None, *types.TaskState.keys(), *types.TaskState.values()]
        if params.get("status") not in known:
            raise InvalidParamsError(f"status must be one of {', '.join(types.TaskState.keys())}")


def is_json(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def _check_required(request: Any) -> None:
    if isinstance(request, types.SendMessageRequest):
        message = request.message
        if not (message.message_id and message.role and message.parts):
            raise InvalidParamsError("a message needs a messageId, a role (ROLE_USER) and parts")
    elif getattr(request, "id", None) == "":
        raise InvalidParamsError("the id of a task is required")


def _check_part(part: types.Part, where: str) -> None:
    kind, media_type = part.WhichOneof("content"), part.media_type
    if kind is None:
        raise InvalidParamsError(f"{where} needs text, data or a file")
    if kind not in ("text", "data"):
        return
    if media_type and not (media_type.lower().startswith("text") or is_json(media_type)):
        raise ContentTypeNotSupportedError(f"{where} is {media_type[:128]}, not text or JSON")
