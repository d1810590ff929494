"""A router that answers one hop's requests from a script, in memory.

The fake sits here, at the wire, and not at `Hop`'s methods. All that a hop does for a handler, from
its conversions to its errors, is then the real code.
"""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from types import SimpleNamespace
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import UNSET
from msgspec.structs import replace
from yarl import URL

from agent_reach.agent.outcomes import Fail
from agent_reach.agent.waits import ASKED_AGAIN
from agent_reach.net import http
from agent_reach.net.remote import Remote, encode
from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallAttempt, CallRecord, CallRequest, Result
from agent_reach.protocol.effects import classify
from agent_reach.protocol.errors import AgentReachError, InvalidRequest, reused
from agent_reach.protocol.files import File
from agent_reach.protocol.hops import DEFAULT_MAX_BODY_BYTES, Delegation
from agent_reach.protocol.names import Page, new_id
from agent_reach.protocol.operations import StepReport, StepResult, WaitRecord, WaitRequest
from agent_reach.protocol.tasks import Error, Task, TaskRecord
from agent_reach.testing.schema_check import first_fault
from agent_reach.testing.script import NotScripted, Reply, Script

T = TypeVar("T")

# No wait takes time here, so a handler that polls for something else would spin for ever.
_MAX_REQUESTS = 20_000
_MAX_NESTING = 64

# As the handler gave it. On the wire it is a digest.
question_key = ContextVar[str | None]("question_key", default=None)


def as_json(value: Any) -> Any:
    """As it would arrive."""
    return msgspec.json.decode(encode(value))


def full_context(task_id: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """With every known field present, as a router hands it on."""
    lists = "key_facts", "source_links", "user_preferences", "already_done", "blockers"
    collected: dict[str, Any] = {name: [] for name in lists} | dict(given.get("collected", {}))
    blank: dict[str, Any] = {"goal": None, "current_state": None, "next_expected_steps": []}
    own = {"task_id": task_id, "collected": collected}
    return {**blank, "constraints": {}, "approval_required": False, **given, **own}


@dataclass
class Scripts:
    answers: Script
    signals: Script
    subtasks: Script
    calls: Script
    reads: Script


class ScriptedRouter(Remote):
    """It outlasts an attempt, as the journal does."""

    def __init__(self, task_id: str, scripts: Scripts, steps: Mapping[str, Any]) -> None:
        super().__init__("router", "http://router.invalid", "none")
        self.attempt = 1
        self.unscripted: NotScripted | None = None
        self.questions: list[str] = []
        self.awaited_signals: list[str] = []
        self.sleeps: list[float] = []
        self.subtasks: list[Task] = []
        self.calls: list[CallRecord] = []
        self.steps = {name: as_json(result) for name, result in steps.items()}
        self.files: dict[File, bytes] = {}
        self._task_id = task_id
        self._scripts = scripts
        self._requests = 0
        self._waits: dict[str, WaitRecord] = {}
        # By their keys, each with the attempt that last asked for it.
        self._subtasks: dict[str, tuple[TaskRecord, int]] = {}
        self._calls: dict[str, tuple[CallRecord, int]] = {}

    async def call(self, method: str, target: str, body: Any = None, **options: Any) -> bytes:
        def sent(kind: type[T]) -> T:
            if len(data := encode(body)) > DEFAULT_MAX_BODY_BYTES:
                detail = f"the body is larger than limits.max_body_bytes ({DEFAULT_MAX_BODY_BYTES})"
                raise InvalidRequest("body_too_large", detail, status=413)
            return codec.parse(data, kind, _MAX_NESTING)

        self._requests += 1
        reply: Any
        with self.noting_faults():
            if self._requests > _MAX_REQUESTS:
                raise NotScripted(f"the handler is in a loop: {_MAX_REQUESTS:,} requests so far")
            match method, target.partition("?")[0].split("/")[1:]:
                case "POST", ["reach", target_id]:
                    reply = self._reach(unquote(target_id), sent(CallRequest))
                case "POST", [*_, "subtasks"]:
                    reply = self._delegate(sent(Delegation))
                case "POST", [*_, "waits"]:
                    reply = self._wait(sent(WaitRequest))
                case "POST", [*_, "steps"]:
                    if step := sent(StepReport).step:
                        self.steps[step.name] = step.result
                    return b""
                case "GET", [*_, "steps"]:
                    reply = Page([StepResult(*each) for each in self.steps.items()], None)
                case _:
                    raise NotScripted(f"a FakeHop cannot answer {method} {target}")
        return encode(reply)

    @contextlib.asynccontextmanager
    async def open(self, method: str, target: str, body: Any, *rest: Any) -> AsyncIterator[Any]:
        """Only files come this way."""
        if method == "POST":
            content = b"".join([chunk async for chunk in body()])
            reply = encode(self._store(content, URL(target).query["name"], rest[-1]))
        else:
            reply = self._content_of(target.rpartition("/")[2])

        async def read() -> bytes:
            return reply

        async def iter_any() -> AsyncIterator[bytes]:
            yield reply

        yield SimpleNamespace(read=read, content=SimpleNamespace(iter_any=iter_any))

    @contextlib.contextmanager
    def noting_faults(self) -> Iterator[None]:
        """So that the test fails whatever the handler catches."""
        try:
            yield
        except NotScripted as fault:
            self.unscripted = self.unscripted or fault
            raise

    def _wait(self, asked: WaitRequest) -> WaitRecord:
        if asked.key not in self._waits:
            result = self._result_of(asked)
            is_late = isinstance(result, TimeoutError)
            due_at = datetime.now(UTC) + timedelta(seconds=asked.timeout_sec or 0)
            self._waits[asked.key] = (
                WaitRecord(new_id(), "timed_out", None, due_at)
                if is_late
                else WaitRecord(new_id(), "completed", _scripted_json(result), due_at)
            )
        return self._waits[asked.key]

    def _result_of(self, asked: WaitRequest) -> Any:
        if asked.signal is not None:
            self.awaited_signals.append(asked.signal)
            what = f"a signal {asked.signal!r} that fits"
            return self._scripts.signals.take(asked.signal, asked.signal, what)
        if asked.question is None:
            return self.sleeps.append(asked.sleep_sec or 0)
        self.questions.append(asked.question)
        name, what = asked.question.partition(ASKED_AGAIN)[0], f"the answer to {asked.question!r}"
        key, answers = question_key.get(), self._scripts.answers
        if key and (key in answers or name not in answers):
            name = key
        answer = answers.take(name, asked.question, what)
        if not isinstance(answer, TimeoutError) and (
            fault := first_fault(_scripted_json(answer), asked.schema)
        ):
            raise NotScripted(f"a router would refuse {answer!r} as {what}: {fault}")
        return answer

    def _delegate(self, asked: Delegation) -> TaskRecord:
        task, key = asked.task, asked.key or ""
        record, attempt = self._subtasks.get(key, (None, 0))
        if record and attempt == self.attempt and record.request != task:
            raise reused("key", "a sub-task with other content", as_json(record))
        if not record or (attempt < self.attempt and record.state == "failed"):
            record = self._run(task)
        elif attempt < self.attempt:
            record = replace(record, request=task)
        self._subtasks[key] = record, self.attempt
        return record

    def _run(self, task: Task) -> TaskRecord:
        self.subtasks.append(task)
        script, now, task_id = self._scripts.subtasks, datetime.now(UTC), task.task_id or ""
        names = list(filter(None, (task.flow, task.skill_id, *task.tags, task.intent))) or [""]
        name = next((each for each in names if each in script), names[0])
        outcome = script.take(name, task, f"the sub-task for {name!r}")
        error = Error(outcome.code, outcome.detail) if isinstance(outcome, Fail) else None
        is_late = isinstance(outcome, TimeoutError)
        return TaskRecord(
            task_id=task_id,
            state="failed" if error else "timed_out" if is_late else "succeeded",
            output=None if error or is_late else _scripted_json(outcome),
            error=Error("task_timeout", "the task's time ran out") if is_late else error,
            context=full_context(task_id, task.context),
            request=task,
            identity_id="",
            parent_task_id=self._task_id,
            created_at=now,
            finished_at=now,
        )

    def _reach(self, target_id: str, asked: CallRequest) -> CallRecord:
        name = f"{target_id}:{asked.action}" if asked.action else target_id
        is_read = name in self._scripts.reads
        if is_read and not asked.request_id:
            return self._send(name, target_id, asked, is_read)
        key = codec.digest([name, asked.request_id, None if asked.request_id else asked.params])
        call, attempt = self._calls.get(key, (None, 0))
        if call and call.effect != "refused":
            is_other = call.params != asked.params
            if is_other and attempt == self.attempt and call.state != "unknown":
                other = "a call with another action or other parameters"
                raise reused("request_id", other, as_json(call))
            if call.state != "failed":
                self._calls[key] = call, self.attempt
                return replace(call, deduplicated=True)
        self._calls[key] = (call := self._send(name, target_id, asked, is_read)), self.attempt
        return call

    def _send(self, name: str, target_id: str, asked: CallRequest, is_read: bool) -> CallRecord:
        script = self._scripts.reads if is_read else self._scripts.calls
        outcome = script.take(name, as_json(asked.params), f"the call to {name!r}")
        if isinstance(outcome, AgentReachError):
            raise outcome
        call = CallRecord(
            call_id=new_id(),
            request_id=asked.request_id,
            task_id=self._task_id,
            root_task_id=self._task_id,
            identity_id="",
            target_id=target_id,
            action=asked.action,
            params=asked.params,
            state="delivered",
            attempt_count=1,
            created_at=datetime.now(UTC),
            duration_ms=0,
        )
        _settle(call, outcome, is_read)
        self.calls.append(call)
        return call

    def _store(self, content: bytes, name: str, headers: Mapping[str, str]) -> File:
        digest = codec.digest([sha256(content).hexdigest(), name, headers["Content-Type"]])
        file = File(f"file-{digest}", name, headers["Content-Type"], len(content))
        self.files[file] = content
        return file

    def _content_of(self, file_id: str) -> bytes:
        for file, content in self.files.items():
            if file.id == file_id:
                return content
        with self.noting_faults():
            raise NotScripted(f"there is no file {file_id}; make it with hop.upload(...) first")


def _settle(call: CallRecord, outcome: Any, is_read: bool) -> None:
    """As the gateway does once it has no retry left."""
    status, retry_after_sec = None, None
    if isinstance(outcome, TimeoutError):
        call.effect, error = "perhaps_applied", Error("read_timeout", "the target did not answer")
    else:
        reply = outcome if isinstance(outcome, Reply) else Reply(outcome)
        status, headers = reply.status, {k.lower(): v for k, v in reply.headers.items()}
        retry_after_sec = http.retry_after_sec(headers.get("retry-after"))
        call.result = Result(status, _scripted_json(reply.data), headers)
        call.effect = classify(status, is_read=is_read, has_retry_after=retry_after_sec is not None)
        error = Error("target_error", f"the target answered HTTP {status}")
    if call.effect not in ("applied", "refused"):
        call.state = "failed" if is_read or call.effect == "not_applied" else "unknown"
        call.error = error
    pause_sec = UNSET if retry_after_sec is None else retry_after_sec
    call.attempts = [
        CallAttempt(call.target_id, call.created_at, 0, status, call.error, call.effect, pause_sec)
    ]


def _scripted_json(value: Any) -> Any:
    try:
        return as_json(value)
    except AgentReachError as error:
        raise NotScripted(f"the scripted value {value!r} will not do here: {error}") from None
