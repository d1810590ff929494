"""A hop for unit tests: the real one, with a script in place of the router."""

import asyncio
import contextlib
import copy
import secrets
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, overload

import msgspec
from msgspec.structs import replace

from agent_reach.agent.handler import Handler
from agent_reach.agent.hop import Hop
from agent_reach.agent.outcomes import Fail
from agent_reach.agent.polling import Poller
from agent_reach.agent.runtime import _runtimes
from agent_reach.agent.suspension import Activity
from agent_reach.net.express import Express
from agent_reach.net.jobs import Jobs
from agent_reach.net.threads import LoopThread, background
from agent_reach.protocol import codec
from agent_reach.protocol.context import DEFAULT_MAX_CONTEXT_BYTES, check_context
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.frames import Kind
from agent_reach.protocol.hops import (
    DEFAULT_MAX_BODY_BYTES,
    Done,
    Failed,
    HandedOff,
    HopRequest,
    Note,
)
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import Error
from agent_reach.testing.schema_check import first_fault
from agent_reach.testing.script import NotScripted, Script
from agent_reach.testing.scripted_router import (
    ScriptedRouter,
    Scripts,
    as_json,
    full_context,
    question_key,
)

T = TypeVar("T")


class HopFields(TypedDict, total=False):
    """What a handler can read from its hop."""

    task_id: str
    hop: int
    attempt: int
    payload: Any
    task_payload: Any
    intent: str
    context: Mapping[str, Any]
    previous: Sequence[Any]
    rejections: Sequence[Mapping[str, str]]
    timeout_sec: float
    root_task_id: str
    caller_id: str
    labels: Mapping[str, str]
    on_behalf_of: str
    session_id: str
    history: Sequence[Mapping[str, Any]]


class FakeHop(Hop):
    """One attempt at a hop, with no services. No wait takes any time.

    `answers` go by key or question, `signals` by name, `subtasks` by skill, tag, flow or intent,
    and `calls` by `target:action`. `reads` are calls that change nothing, so are sent each time.
    An entry is a value, a function of the request, or an iterator of those. `steps` are results
    that are kept already. `models` and `mcp_url` are URLs of the test's own servers.

    Anything else that the handler asks for raises NotScripted.
    """

    def __init__(
        self,
        *,
        answers: Mapping[str, Any] | None = None,
        signals: Mapping[str, Any] | None = None,
        subtasks: Mapping[str, Any] | None = None,
        calls: Mapping[str, Any] | None = None,
        reads: Mapping[str, Any] | None = None,
        steps: Mapping[str, Any] | None = None,
        models: Mapping[str, str] | None = None,
        mcp_url: str | None = None,
        **fields: Unpack[HopFields],
    ) -> None:
        request = _request_of(fields)
        scripts = Scripts(
            Script("answers", answers, once=True),
            Script("signals", signals, once=True),
            Script("subtasks", subtasks),
            Script("calls", calls),
            Script("reads", reads),
        )
        self._script = router = ScriptedRouter(request.task_id, scripts, steps or {})
        self._models, self._mcp_url = Script("models", models), mcp_url
        # What all attempts have asked for, in order. What one replays is not listed again.
        self.questions = router.questions
        self.awaited_signals = router.awaited_signals
        self.sleeps = router.sleeps
        self.subtasks = router.subtasks
        self.calls = router.calls
        self.steps = router.steps
        self.files = router.files
        self._begin(request)

    @overload
    def run(self, handler: Callable[..., Awaitable[T]], payload: Any = ...) -> T: ...

    @overload
    def run(self, handler: Callable[..., T], payload: Any = ...) -> T: ...

    def run(self, handler: Callable[..., Any], payload: Any = msgspec.UNSET) -> Any:
        """Run a handler as an agent does. Returns what it returns, and raises what it raises.

        Raises Fail if the payload or the output does not fit the handler's hints.
        """
        with contextlib.closing(LoopThread("agent-reach fake hop")) as thread:
            return thread.call(self._attempt(handler, payload)).outcome()

    @overload
    async def arun(self, handler: Callable[..., Awaitable[T]], payload: Any = ...) -> T: ...

    @overload
    async def arun(self, handler: Callable[..., T], payload: Any = ...) -> T: ...

    async def arun(self, handler: Callable[..., Any], payload: Any = msgspec.UNSET) -> Any:
        """`run` on the running loop, so that the handler can share the test's connections."""
        return (await asyncio.create_task(self._attempt(handler, payload))).outcome()

    def next_attempt(self) -> Self:
        """The hop as it is after a crash or a suspension. What was kept is replayed."""
        following = copy.copy(self)
        for name in "_steps", "_keys", "_waits":
            vars(following).pop(name, None)
        following._begin(replace(self._request, attempt=self.attempt + 1))
        return following

    @property
    def streamed(self) -> str:
        """All that this attempt has given to `stream`."""
        return "".join(note.data for note in self.notes if note.type == "text")

    if not TYPE_CHECKING:  # so that `returns` still gives the answer its type

        async def aask(self, question: str, *, key: str | None = None, **options: Any) -> Any:
            token = question_key.set(key)
            try:
                return await super().aask(question, key=key, **options)
            finally:
                question_key.reset(token)

    def model(self, target_id: str) -> dict[str, Any]:
        with self._script.noting_faults():
            url = self._models.take(target_id, target_id, f"the URL of the model {target_id!r}")
        return super().model(target_id) | {"base_url": url}

    def mcp(self, *, timeout_sec: float | None = None) -> dict[str, Any]:
        with self._script.noting_faults():
            if self._mcp_url is None:
                raise NotScripted("the MCP server is not scripted. Give FakeHop(mcp_url=...)")
        return super().mcp(timeout_sec=timeout_sec) | {"url": self._mcp_url}

    def _begin(self, request: HopRequest) -> None:
        router, activity = self._script, Activity(None, lambda _: None)  # never suspended
        router.attempt = request.attempt
        express = _NoExpress(router, Jobs(), Kind.STEP)
        own, loop = copy.deepcopy(request), background().loop
        super().__init__(own, router, express, Poller(), self._keep_note, activity, loop=loop)
        self._request, self._thread_id, self._has_run = request, 0, False
        self.notes: list[Note] = []
        #: After `run`: the output as JSON, or else the error, as the attempt's record has them.
        self.output: Any = None
        self.error: Error | None = None

    def _note(self, note: Note) -> None:
        """At once, from any thread."""
        self._send_note(codec.to_json(note))

    def _keep_note(self, body: bytes) -> None:
        self.notes.append(codec.from_json(body, Note))

    async def _attempt(self, function: Callable[..., Any], payload: Any) -> "_Observed":
        if self._has_run:
            raise RuntimeError("this FakeHop has run; make another, or use next_attempt()")
        self._has_run = True
        self.skill_id, handler = _as_declared(function)
        if payload is not msgspec.UNSET:
            self._request = replace(self._request, payload=as_json(payload))
            self.payload = as_json(payload)  # a copy, which the handler may change
        if fault := first_fault(self.payload, handler.input_schema):
            self.error = Error("invalid_payload", str(fault))
        else:
            await self._answer_with(handler)
        if self._script.unscripted:
            handler.raised, self._script.unscripted = self._script.unscripted, None
        elif self.error and not handler.raised:
            handler.raised = Fail(self.error.detail, code=self.error.code)
        return handler

    async def _answer_with(self, handler: "_Observed") -> None:
        outside = self._loop, self._thread_id
        self._loop, self._thread_id = asyncio.get_running_loop(), threading.get_ident()
        try:
            answer = await handler.answer(self)
        except BaseException as error:
            if error is not handler.raised or isinstance(error, asyncio.CancelledError):
                raise
            return
        finally:
            self._loop, self._thread_id = outside
        if isinstance(answer, Failed):
            self.error = answer.error
        elif isinstance(answer, Done | HandedOff):
            self._take_output(answer, handler)

    def _take_output(self, answer: Done | HandedOff, handler: Handler) -> None:
        try:
            sent = as_json(answer)
        except InvalidRequest as error:
            self.error = Error("invalid_output", f"the output is not JSON: {error}")
            return
        output = sent.get("output")
        if len(codec.to_json(sent)) > DEFAULT_MAX_BODY_BYTES:
            self.error = Error("output_too_large", "it is larger than limits.max_body_bytes")
        elif refusal := _context_refusal(sent.get("context") or {}):
            self.error = refusal
        elif isinstance(answer, HandedOff) and not answer.next.names_someone:
            self.error = Error("invalid_handoff", "it needs tags, a skill_id or an intent")
        elif "output" not in sent and "payload" not in sent["next"]:
            self.error = Error("invalid_handoff", "it needs an output or a payload")
        elif "output" in sent and (fault := first_fault(output, handler.output_schema)):
            self.error = Error("invalid_output", str(fault))
        else:
            self.output = output


class _Observed(Handler):
    """An agent needs only the answer. A test wants the very object, or the exception."""

    returned: Any = None
    raised: BaseException | None = None

    def outcome(self) -> Any:
        if self.raised:
            raise self.raised
        return self.returned

    async def _call(self, call: Callable[[], Any]) -> Any:
        try:
            self.returned = await super()._call(call)
        except BaseException as error:
            self.raised = error
            raise
        return self.returned


class _NoExpress(Express):
    async def ask(self, request: Any) -> bytes:
        return b""


def _context_refusal(change: dict[str, Any]) -> Error | None:
    try:
        check_context(change)
    except InvalidRequest as error:
        return Error("invalid_context", error.detail)
    if len(codec.to_json(change)) > DEFAULT_MAX_CONTEXT_BYTES:
        return Error("context_too_large", "it grows the context past limits.max_context_bytes")
    return None


def _as_declared(function: Callable[..., Any]) -> tuple[str, _Observed]:
    """`@agent.skill` leaves no mark on a function, but its id and its schemas count here too."""
    for runtime in list(_runtimes):
        for skill_id, handler in runtime._handlers.items():
            if handler.function == function:
                return skill_id, _Observed(function, *handler.given_schemas)
    named = function.func if isinstance(function, partial) else function
    return getattr(named, "__name__", type(named).__name__), _Observed(function, None, None)


def _request_of(fields: HopFields) -> HopRequest:
    if unknown := sorted(fields.keys() - HopFields.__annotations__.keys()):
        raise TypeError(f"FakeHop() got an unexpected keyword argument {unknown[0]!r}")
    given = {"task_id": new_id(), "hop": 1, "attempt": 1, "payload": {}, **as_json(fields)}
    given["context"] = full_context(given["task_id"], given.get("context", {}))
    given["history"] = [
        {"task_id": new_id(), "state": "succeeded", **turn} for turn in given.get("history", ())
    ]
    given["traceparent"] = f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-00"
    # Only a repeat looks for steps that are kept.
    own = {"instance_id": "fake", "hop_token": "fake", "skill_id": "fake", "is_repeat": True}
    return codec.convert(given | own, HopRequest)
