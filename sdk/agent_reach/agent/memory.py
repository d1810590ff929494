"""A handler's steps: each is run once, and found again by its name."""

import asyncio
import inspect
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, get_type_hints

import msgspec
from msgspec import Raw

from agent_reach.agent.outcomes import Fail
from agent_reach.caller.client import RETRY_SEC
from agent_reach.net.express import Express
from agent_reach.net.remote import Remote, encode, path
from agent_reach.protocol import codec
from agent_reach.protocol.calls import HOP_TOKEN_HEADER
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.hints import shape_of
from agent_reach.protocol.hops import HopRequest
from agent_reach.protocol.names import Page
from agent_reach.protocol.operations import Key, StepReport, StepResult

if TYPE_CHECKING:
    from agent_reach.protocol.hints.shapes import Shape

_REPLAYS_AT_ONCE = 400


@dataclass(slots=True)
class RunningStep:
    name: str
    outer: "RunningStep | None"
    began: float = field(default_factory=time.monotonic)
    made: list[str] = field(default_factory=list)
    is_alone: bool = True  # no other step has run beside it


running_step: ContextVar[RunningStep | None] = ContextVar("running_step", default=None)


def result_shape(function: Callable[..., Any], returns: Any) -> "Shape":
    if returns is not None:
        return shape_of(returns)
    try:
        hint = get_type_hints(function, include_extras=True).get("return", Any)
    except (NameError, TypeError):
        hint = Any
    return shape_of(function if inspect.isclass(function) else hint)


def note_made(its_id: str) -> None:
    """A call or a sub-task belongs to every step that it was made within."""
    step = running_step.get()
    while step:
        step.made.append(its_id)
        step = step.outer


class Steps:
    def __init__(self, request: HopRequest, router: Remote, express: Express) -> None:
        self.uses_models = False
        self.failed: set[str] = set()  # and not tried again since
        self._running: dict[str, RunningStep] = {}
        self._request = request
        self._router = router
        self._express = express
        self._kept: dict[str, StepResult] | None = None if request.is_repeat else {}
        self._loading = asyncio.Lock()
        self._reporting = asyncio.Lock()
        self._used: set[str] = set()
        self._replayed: list[str] = []

    async def find(self, name: str, shape: "Shape") -> tuple[bool, Any]:
        """Whether the step has been run before, and with what result."""
        codec.convert(name, Key, "/name")
        if name in self._used:
            detail = f"the step {name!r} is used twice in one attempt; give each its own name"
            raise Fail(detail, code="step_name_reused")
        self._used.add(name)
        self.failed.discard(name)
        if self._kept is None:
            async with self._loading:
                self._kept = await self._load() if self._kept is None else self._kept
        if (kept := self._kept.pop(name, None)) is None:
            return False, None
        value = _read(shape, kept)
        self._replayed.append(name)
        for its_id in kept.made:
            note_made(its_id)
        return True, value

    def begin(self, step: RunningStep) -> None:
        running = self._running
        running[step.name] = step
        if len(running) > 1:  # of three or more, the others have been told
            for each in [step] if len(running) > 2 else [*running.values()]:
                each.is_alone = False

    def end(self, step: RunningStep) -> None:
        self._running.pop(step.name, None)

    def release(self, name: str, *, has_failed: bool) -> None:
        """It has raised, so it is not kept, and may be tried again."""
        self._used.discard(name)
        if has_failed:
            self.failed.add(name)

    async def keep(self, step: RunningStep, value: Any, shape: "Shape") -> Any:
        """Returns the value as any later attempt will get it."""
        try:
            written = encode(shape.write(value))
            value = shape.read(msgspec.json.decode(written))
        except (InvalidRequest, TypeError, ValueError) as error:
            detail = f"the result of the step {step.name!r} cannot be kept: {error}"
            raise Fail(detail, code="invalid_step_result") from error
        took_ms = round((time.monotonic() - step.began) * 1000, 3)
        await self.report_replays()
        result = StepResult(step.name, Raw(written), step.made, took_ms)
        first = await self._post(result, [], self.uses_models and step.is_alone)
        return _read(shape, codec.from_json(first, StepResult)) if first else value

    async def report_replays(self) -> None:
        """Before the attempt acts or answers, so that the steps' calls count as its own."""
        if self._replayed:
            async with self._reporting:
                while names := self._replayed[:_REPLAYS_AT_ONCE]:
                    await self._post(None, names)
                    del self._replayed[: len(names)]

    async def _post(
        self, step: StepResult | None, replayed: list[str], covers: bool = False
    ) -> bytes:
        report = StepReport(self._request.hop_token, step, replayed, covers)
        if reply := await self._express.ask(report):
            return b"" if reply == b"null" else reply
        target = path("tasks", self._request.task_id, "steps")
        return await self._router.call("POST", target, report, retry_sec=RETRY_SEC)

    async def _load(self) -> dict[str, StepResult]:
        kept: dict[str, StepResult] = {}
        cursor, headers = "", {HOP_TOKEN_HEADER: self._request.hop_token}
        while True:
            target = path("tasks", self._request.task_id, "steps", cursor=cursor)
            reply = await self._router.call("GET", target, retry_sec=RETRY_SEC, headers=headers)
            page = codec.from_json(reply, Page[StepResult])
            kept |= {each.name: each for each in page.items}
            if not (cursor := page.next or ""):
                return kept


def _read(shape: "Shape", kept: StepResult) -> Any:
    try:
        return shape.read(kept.result)
    except msgspec.ValidationError as error:
        raise Fail(
            f"the kept result of the step {kept.name!r} does not fit its type: {error}; "
            "give the step a new name, or retry the task with fresh=True",
            code="type_mismatch",
        ) from None
