"""A user's function as a skill: its schemas, its arguments and its answer."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, get_args, get_type_hints

import msgspec

from agent_reach.agent import hints
from agent_reach.agent.hop import (
    Fail,
    Handoff,
    Hop,
    Reject,
    RetryLater,
    deferred,
    handed_off,
    rejected,
)
from agent_reach.net import tracing
from agent_reach.net.threads import in_thread
from agent_reach.protocol.calls import CallError
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.hops import Answer, Done, Failed
from agent_reach.protocol.manifest import JsonSchema
from agent_reach.protocol.tasks import Error

_MAX_CODE = 128
_MAX_DETAIL = 2000
_MAX_TRACEBACK = 16_000
_OWN_MODULES = "agent_reach.agent.", "agent_reach.net.", "concurrent.futures.", "asyncio."


class Handler:
    def __init__(
        self,
        function: Callable[..., Any],
        input_schema: JsonSchema | None,
        output_schema: JsonSchema | None,
    ) -> None:
        self._function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        needs_hints = input_schema is None or output_schema is None
        try:
            kinds, parameters = _signature(function, needs_hints)
            self._hop_names = [name for name in parameters if _is_hop(name, kinds.get(name))]
            names = [name for name in parameters if name not in self._hop_names]
            takes_whole = names == ["payload"] or (input_schema is not None and len(names) == 1)
            self._whole_name = names[0] if takes_whole else None
            self._kind = (
                kinds.get(names[0], Any)
                if takes_whole
                else _struct_of([parameters[name] for name in names], kinds)
            )
            outputs = dict.fromkeys(hints.outputs_of(kinds.get("return", Any)))
            self.input_schema = (
                hints.schema_of(self._kind) if input_schema is None else input_schema
            )
            self.output_schema = (
                hints.schema_of(*outputs, mode="serialization")
                if output_schema is None
                else output_schema
            )
        except (NameError, TypeError) as error:
            raise TypeError(
                f"cannot make schemas from the hints of {function!r}: {error}; "
                "change the hint, or give input_schema= and output_schema="
            ) from None
        self._takes_nothing = not names

    async def answer(self, hop: Hop) -> Answer:
        with tracing.span(
            f"run {hop.skill_id}", "server", {"task_id": hop.task_id}, hop.traceparent
        ):
            answer = await self._answer(hop)
            if type(answer) is Failed:
                tracing.mark_failed(answer.error.code)
            return answer

    async def _answer(self, hop: Hop) -> Answer:
        try:
            call = partial(self._function, **self._arguments(hop))
        except msgspec.ValidationError as error:
            return Failed(Error("invalid_payload", _text(str(error), _MAX_DETAIL)))
        try:
            result = await (call() if self.is_async else in_thread(call))
            if inspect.isawaitable(result):  # an async function behind a plain wrapper
                result = await result
            return handed_off(result) if isinstance(result, Handoff) else Done(result)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return failure(error)
        except (Exception, SystemExit) as error:
            return _raised(error)

    def _arguments(self, hop: Hop) -> dict[str, Any]:
        arguments = dict.fromkeys(self._hop_names, hop)
        if self._takes_nothing:
            return arguments
        value = hints.convert(hop.payload, self._kind)
        if self._whole_name is not None:
            return arguments | {self._whole_name: value}
        fields = msgspec.structs.asdict(value).items()
        return arguments | {name: each for name, each in fields if each is not msgspec.UNSET}


def _raised(error: BaseException) -> Answer:
    """What a handler means by it, also where a TaskGroup has wrapped it."""
    meant = error
    while isinstance(meant, BaseExceptionGroup):
        others = meant.split((Reject, RetryLater, Fail, CallError))[1]
        if others is not None:
            return failure(error)
        meant = meant.exceptions[0]
    match meant:
        case Reject():
            return rejected(meant)
        case RetryLater():
            return deferred(meant)
        case Fail(code=code, detail=detail):
            return Failed(Error(_text(str(code), _MAX_CODE), _text(str(detail), _MAX_DETAIL)))
    return failure(meant)


def failure(error: BaseException) -> Failed:
    """Retryable, unless a call has failed, or a router has refused what it would refuse again."""
    detail = f"{type(error).__name__}: {error}"
    is_call = isinstance(error, CallError)
    is_refusal = isinstance(error, AgentReachError) and error.status in (413, 422)
    return Failed(
        Error("call_failed" if is_call else "handler_error", _text(detail, _MAX_DETAIL)),
        retryable=not (is_call or is_refusal),
        traceback=_text(_traceback(error)[-_MAX_TRACEBACK:], _MAX_TRACEBACK),
    )


def _traceback(error: BaseException) -> str:
    """From the handler on, without the frames that only led to it."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame or error.__traceback__))


def _text(text: str, limit: int) -> str:
    return text[:limit].encode(errors="replace").decode()


def _signature(
    function: Callable[..., Any], needs_hints: bool
) -> tuple[dict[str, Any], dict[str, inspect.Parameter]]:
    parameters = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"the parameter {name} can only be given by position")
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters[name] = parameter
    while isinstance(function, partial):
        function = function.func
    hinted = function if inspect.isroutine(function) else type(function).__call__
    try:
        return get_type_hints(hinted, include_extras=True), parameters
    except NameError:
        if needs_hints:
            raise
        hops = [name for name, each in parameters.items() if each.annotation in (Hop, "Hop")]
        return dict.fromkeys(hops, Hop), parameters


def _is_hop(name: str, kind: Any) -> bool:
    return kind is Hop or Hop in get_args(kind) or (kind is None and name == "hop")


def _struct_of(parameters: list[inspect.Parameter], kinds: dict[str, Any]) -> type:
    """A field that the payload leaves out stays unset, so the function's own default applies."""
    fields = [
        (
            each.name,
            kinds.get(each.name, Any),
            msgspec.NODEFAULT if each.default is each.empty else msgspec.UNSET,
        )
        for each in parameters
    ]
    return msgspec.defstruct("Payload", fields, kw_only=True)
