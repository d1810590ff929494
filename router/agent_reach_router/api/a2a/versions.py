"""JSON-RPC requests and answers of A2A 1.0 and 0.3, to and from the SDK's types for 1.0.

The SDK's own dispatcher needs Starlette, and lets a stream fall silent for longer than its own
client waits. A method's name shows its version, so a missing `A2A-Version` header is forgiven.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from a2a import types
from a2a.compat.v0_3 import conversions
from a2a.compat.v0_3 import types as old
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.utils import errors
from aiohttp import web
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError  # type: ignore[import-untyped, unused-ignore]
from pydantic import BaseModel, ValidationError

from agent_reach.protocol import codec
from agent_reach_hosting.schemas import shorten
from agent_reach_router.api.a2a import validation
from agent_reach_router.transports.a2a_numbers import with_integers

Id = str | int | float
# A card is a document already.
Result = types.Task | types.StreamResponse | types.ListTasksResponse | dict[str, Any]

VERSIONS = "1.0", "0.3"
VERSION_HEADER = "A2A-Version"

_METHODS: dict[str, Any] = {
    "SendMessage": types.SendMessageRequest,
    "SendStreamingMessage": types.SendMessageRequest,
    "GetTask": types.GetTaskRequest,
    "ListTasks": types.ListTasksRequest,
    "CancelTask": types.CancelTaskRequest,
    "SubscribeToTask": types.SubscribeToTaskRequest,
    "GetExtendedAgentCard": types.GetExtendedAgentCardRequest,
}
_OLD_METHODS: dict[str, tuple[str, type[BaseModel], Callable[[Any], Any]]] = {
    "message/send": (
        "SendMessage",
        old.SendMessageRequest,
        conversions.to_core_send_message_request,
    ),
    "message/stream": (
        "SendStreamingMessage",
        old.SendStreamingMessageRequest,
        conversions.to_core_send_message_request,
    ),
    "tasks/get": ("GetTask", old.GetTaskRequest, conversions.to_core_get_task_request),
    "tasks/cancel": ("CancelTask", old.CancelTaskRequest, conversions.to_core_cancel_task_request),
    "tasks/resubscribe": (
        "SubscribeToTask",
        old.TaskResubscriptionRequest,
        conversions.to_core_subscribe_to_task_request,
    ),
    "agent/getAuthenticatedExtendedCard": (
        "GetExtendedAgentCard",
        old.GetAuthenticatedExtendedCardRequest,
        conversions.to_core_get_extended_agent_card_request,
    ),
}


def version_of(request: web.Request) -> str:
    """The major and minor version that it asks for, if any."""
    given = request.headers.get(VERSION_HEADER) or request.query.get(VERSION_HEADER, "")
    return ".".join(given.strip().split(".")[:2])


def id_of(body: object) -> Id | None:
    its_id = body.get("id") if isinstance(body, dict) else None
    return its_id if type(its_id) in (str, int, float) else None


class Rpc(NamedTuple):
    id: Id | None
    method: str  # as the client named it
    params: dict[str, Any]

    @classmethod
    def of(cls, body: object) -> "Rpc":
        match body:
            case {"jsonrpc": "2.0", "method": str(method), **rest} if (
                its_id := id_of(body)
            ) is not None:
                params = rest.get("params")
                if params is None or isinstance(params, dict):
                    return cls(its_id, method, params or {})
        raise errors.InvalidRequestError("expected one JSON-RPC 2.0 request, with an id")

    @property
    def is_old(self) -> bool:
        return self.method in _OLD_METHODS

    @property
    def is_streamed(self) -> bool:
        name = _OLD_METHODS[self.method][0] if self.is_old else self.method
        return name in ("SendStreamingMessage", "SubscribeToTask")

    def read(self, version: str) -> tuple[str, Any]:
        """The method's name and its request, as 1.0 has them."""
        if version not in ("", *VERSIONS):
            raise errors.VersionNotSupportedError("the versions spoken here are 1.0 and 0.3")
        if self.method in {"1.0": _OLD_METHODS, "0.3": _METHODS}.get(version, {}):
            detail = f"A2A {version}, which A2A-Version asks for, has no method {self.method}"
            raise errors.MethodNotFoundError(detail)
        name, request = self._parsed()
        validation.check(request, self.params)
        return name, request

    def _parsed(self) -> tuple[str, Any]:
        try:
            if kind := _METHODS.get(self.method):
                return self.method, ParseDict(self.params, kind(), ignore_unknown_fields=True)
            if self.is_old:
                name, model, convert = _OLD_METHODS[self.method]
                return name, convert(model.model_validate(self._asdict() | {"id": 0}))
        except ValidationError as error:
            first = error.errors()[0]
            detail = f"{codec.pointer(first['loc'])}: {first['msg']}"
            raise errors.InvalidParamsError(shorten(detail)) from None
        except (ParseError, ValueError, TypeError, KeyError, OverflowError) as error:
            raise errors.InvalidParamsError(shorten(str(error))) from None
        if "pushnotification" in self.method.lower():
            raise errors.PushNotificationNotSupportedError
        raise errors.MethodNotFoundError(f"there is no method {self.method[:128]!r}")

    def answer(self, result: Result) -> bytes:
        if not isinstance(result, dict):
            result = with_integers(_as_old(result) if self.is_old else _as_new(result))
        return codec.to_json({"jsonrpc": "2.0", "id": self.id, "result": result})

    def refusal(self, error: errors.A2AError) -> bytes:
        return codec.to_json(build_error_response(None, error) | {"id": self.id})


def _as_new(result: Result) -> Any:
    is_page = isinstance(result, types.ListTasksResponse)
    required = {"tasks": [], "nextPageToken": "", "totalSize": 0} if is_page else {}
    return required | MessageToDict(result)


def _as_old(result: Result) -> Any:
    shown: BaseModel
    if isinstance(result, types.StreamResponse):
        shown = conversions.to_compat_stream_response(result).result
    else:
        assert isinstance(result, types.Task), "0.3 has no listing"
        shown = conversions.to_compat_task(result)
    if isinstance(shown, old.TaskStatusUpdateEvent):  # a hold ends the stream too
        shown.final |= shown.status.state == old.TaskState.input_required
    return shown.model_dump(mode="json", by_alias=True, exclude_none=True)
