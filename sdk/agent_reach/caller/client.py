"""The asynchronous client. `blocking.Client` is a thin wrapper around it."""

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from datetime import datetime
from typing import Any, Self, cast, overload

from msgspec import UNSET, Raw
from msgspec.structs import replace

from agent_reach.caller import event_stream
from agent_reach.caller.bulk_methods import BulkMethods
from agent_reach.caller.call_client import CallClient
from agent_reach.caller.file_methods import FileMethods
from agent_reach.caller.operator_methods import OperatorMethods
from agent_reach.caller.rejoin_hint import RejoinHint
from agent_reach.net import tracing
from agent_reach.net.express import Express
from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote, Urls, encode, pace, path
from agent_reach.net.tokens import Token
from agent_reach.protocol import codec
from agent_reach.protocol.frames import Kind
from agent_reach.protocol.names import new_id
from agent_reach.protocol.operations import InputAnswer, Signal
from agent_reach.protocol.schedules import ScheduleRecord
from agent_reach.protocol.search import Causes
from agent_reach.protocol.tasks import (
    AT_REST,
    FINAL,
    Denial,
    Event,
    Resolution,
    Retry,
    State,
    Task,
    TaskRecord,
    Verdict,
    has_ended,
)
from agent_reach.protocol.usage import Budget, UsageGroup

logger = logging.getLogger("agent_reach")

RETRY_SEC = 60.0
# A long wait is made of short ones, which outlast no proxy's timeout and expose a frozen router.
_POLL_SEC = 20.0
_EXPRESS_FROM = 4  # submissions at once
_SUBMIT_AGAIN = "submit it again with task_id={task_id!r}"
_STREAM_AGAIN = "call stream({task_id!r})"

OnFinal = Callable[[TaskRecord], object]
OnEvent = Callable[[Event], object]


def pinned(task: Task) -> Task:
    """The task with an id, so that sending it again cannot run it twice."""
    return task if task.task_id else replace(task, task_id=new_id())


def frozen(task: Task) -> Task:
    """A copy that the caller's later changes to the payload and the context do not reach."""
    context = codec.from_json(encode(task.context), dict[str, Any])
    return replace(pinned(task), payload=Raw(encode(task.payload)), context=context)


async def poll(
    router: Remote,
    method: str,
    segments: Sequence[str],
    body: Any,
    states: Collection[State],
    timeout_sec: float | None,
    retry_sec: float,
) -> TaskRecord:
    """Repeat a request that answers with a task, until the task is in one of `states`."""
    deadline = None if timeout_sec is None else time.monotonic() + timeout_sec
    while True:
        left_sec = _POLL_SEC if deadline is None else max(deadline - time.monotonic(), 0)
        wait_sec = round(min(left_sec, _POLL_SEC), 3)
        target, began = path(*segments, wait=wait_sec), time.monotonic()
        reply = await router.call(
            method, target, body, timeout_sec=wait_sec + 15, retry_sec=retry_sec
        )
        record = codec.from_json(reply, TaskRecord)
        is_late = deadline is not None and time.monotonic() >= deadline
        if record.state in states or has_ended(record) or is_late:
            return record
        await pace(began, wait_sec)


class AsyncClient(CallClient, BulkMethods, FileMethods, OperatorMethods):
    """Submits tasks and follows them.

    `url` (one, or a list to fail over along) and `token` default to `AGENT_REACH_ROUTER` and
    `AGENT_REACH_TOKEN`, and the URL then to the local port. While no router answers, a request is
    sent again for up to `retry_sec`, and then raises `Unavailable`. Closing is optional.

    To renew a token, give a function, which is called for each request, or name a file in
    `AGENT_REACH_TOKEN_FILE`.
    """

    def __init__(
        self, url: Urls | None = None, *, token: Token | None = None, retry_sec: float = RETRY_SEC
    ) -> None:
        super().__init__(Remote("router", url, token), retry_sec)
        self._jobs = Jobs()
        self._express = Express(self._router, self._jobs, Kind.SUBMIT)
        self._submitting = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stop waiting on behalf of callbacks. The tasks themselves go on."""
        await self._jobs.stop()
        await self._router.close()

    @overload
    async def submit_task(
        self, task: Task, *, wait: float | None = None, on_event: OnEvent | None = None
    ) -> TaskRecord: ...

    @overload
    async def submit_task(
        self, task: Task, *, callback: OnFinal, on_event: OnEvent | None = None
    ) -> asyncio.Task[TaskRecord]: ...

    async def submit_task(
        self,
        task: Task,
        *,
        wait: float | None = None,
        callback: OnFinal | None = None,
        on_event: OnEvent | None = None,
    ) -> TaskRecord | asyncio.Task[TaskRecord]:
        """Run a task, and return its record once it is final or on hold, or after `wait` seconds.

        A task that fails or finds no agent is a result, not an exception: look at `state`. An error
        has the `task_id` under which the task may be running.

        With `callback`, this returns a future at once. The callback and the future get the final
        record, however many holds come before it. `on_event` gets each event of the timeline.
        """
        if callback is not None:
            return self._jobs.spawn(self._call_back(frozen(task), callback, on_event))
        return await self._submit(pinned(task), AT_REST, wait, on_event)

    async def get_task(self, task_id: str) -> TaskRecord:
        return await self.wait(task_id, timeout=0)

    async def wait(self, task_id: str, timeout: float | None = None) -> TaskRecord:
        """The record once it is final, or as it stands after `timeout` seconds."""
        return await self._poll("GET", ["tasks", task_id], None, FINAL, timeout)

    async def list_tasks(
        self,
        *,
        q: str | None = None,
        state: State | list[State] | None = None,
        agent_id: str | None = None,
        tag: str | list[str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        parent_task_id: str | None = None,
        root_task_id: str | None = None,
        schedule_id: str | None = None,
        label: str | list[str] | None = None,
        on_behalf_of: str | None = None,
        session_id: str | None = None,
        identity_id: str | None = None,
        cause: str | None = None,
        limit: int = 50,
    ) -> list[TaskRecord]:
        """Up to `limit` tasks, newest first. A `label` is `key:value`.

        `q` is words in the goal, intent, labels, payload or error, or the start of an id.
        """
        filters = {"q": q, "state": state, "agent_id": agent_id, "tag": tag, "label": label}
        filters |= {"parent_task_id": parent_task_id, "root_task_id": root_task_id, "cause": cause}
        filters |= {"on_behalf_of": on_behalf_of, "session_id": session_id}
        filters |= {"schedule_id": schedule_id, "identity_id": identity_id}
        return await self._list(TaskRecord, "tasks", limit, since=since, until=until, **filters)

    async def task_causes(self, /, **filters: Any) -> Causes:
        """Failed tasks, grouped by cause. It takes the filters of `list_tasks`."""
        return await self._causes("tasks", filters)

    async def events(self, task_id: str) -> list[Event]:
        """The timeline so far."""
        pages = self._router.walk(Event, "tasks", task_id, "events", retry_sec=self._retry_sec)
        return [event async for event in pages]

    async def stream(
        self, task: Task | str, *, after: int = 0, subtasks: bool = False
    ) -> AsyncGenerator[Event, None]:
        """The timeline as it grows, up to `finished`. Given a Task, this submits it first.

        With `subtasks`, those of all below it are mixed in, and each event has its `task_id`.
        """
        task_id = task if isinstance(task, str) else (await self.submit_task(task, wait=0)).task_id
        follow = event_stream.follow_tree if subtasks else event_stream.follow
        events = follow(self._router, task_id, after, self._retry_sec)
        async with contextlib.aclosing(events):
            with (
                contextlib.nullcontext() if task is task_id else RejoinHint(_STREAM_AGAIN, task_id)
            ):
                async for event in events:
                    yield event

    async def cancel(self, task_id: str) -> TaskRecord:
        """Raises Conflict if the task has already ended in another way."""
        return await self._act(task_id, "cancel", None, self._retry_sec)

    async def pause(self, task_id: str) -> TaskRecord:
        """A running hop finishes first."""
        return await self._act(task_id, "pause", None, self._retry_sec)

    async def resume(self, task_id: str) -> TaskRecord:
        return await self._act(task_id, "resume", None)

    async def retry(
        self,
        task_id: str,
        *,
        wait: float | None = None,
        again: bool = False,
        fresh: bool = False,
        budget: Budget | dict[str, Any] | None = None,
    ) -> TaskRecord:
        """Start a new task that keeps what has succeeded. Returns like `submit_task`.

        Without `again`, this raises Conflict if an earlier retry is open or has succeeded.
        With `fresh`, handlers' steps and model requests are run again. Calls never are. A `budget`
        is a new total, against which all that was spent so far still counts.
        """
        body = Retry(new_id(), again, fresh, cast(Budget | None, budget))
        with RejoinHint(
            "call wait({task_id!r}), and retry only if that finds nothing", body.task_id
        ):
            return await self._poll("POST", ["tasks", task_id, "retry"], body, AT_REST, wait)

    async def answer(self, task_id: str, hold_id: str, answer: Any) -> TaskRecord:
        """Raises InvalidRequest if it does not fit the question, and Conflict if that has ended
        in any other way than with this answer.
        """
        return await self._act(task_id, "answer", InputAnswer(hold_id, answer), self._retry_sec)

    async def signal(
        self, task_id: str, name: str, data: Any = None, *, signal_id: str | None = None
    ) -> None:
        """It waits in the tree's mailbox until a handler receives it. A `signal_id` counts once."""
        signal, target = (
            Signal(name, data, signal_id or new_id()),
            path("tasks", task_id, "signals"),
        )
        await self._router.call("POST", target, signal, retry_sec=self._retry_sec)

    async def approve(self, task_id: str, hold_id: str, *, note: str = "") -> TaskRecord:
        """For operators. Raises Conflict if another decision came first."""
        return await self._act(task_id, "approve", Verdict(hold_id, note))

    async def deny(
        self, task_id: str, hold_id: str, *, reason: str = "", note: str = ""
    ) -> TaskRecord:
        """For operators. The caller is returned the `reason`; only operators see the `note`."""
        return await self._act(task_id, "deny", Denial(hold_id, note, reason))

    async def resolve(
        self,
        task_id: str,
        hold_id: str,
        *,
        output: Any = UNSET,
        tags: list[str] | None = None,
        error: str | None = None,
        applied: bool | None = None,
        result: Any = UNSET,
        same_as: str | None = None,
        note: str = "",
    ) -> TaskRecord:
        """For operators: answer a task that `needs_human`, route it again, or fail it.

        If the hold is about a call, this also takes the arguments of `resolve_call`.
        """
        body = Resolution(hold_id, note, output, tags, error, applied, result, same_as)
        return await self._act(task_id, "resolve", body)

    async def usage(
        self, *by: str, since: datetime | None = None, until: datetime | None = None
    ) -> list[UsageGroup]:
        """Tokens and cost, grouped by such as `day`, `agent`, `model` or `label:team`."""
        return await self._list(
            UsageGroup, "usage", 1000, by=",".join(by), since=since, until=until
        )

    async def list_schedules(self) -> list[ScheduleRecord]:
        """For operators."""
        pages = self._router.walk(ScheduleRecord, "schedules", retry_sec=self._retry_sec)
        return [schedule async for schedule in pages]

    async def run_schedule(self, schedule_id: str) -> TaskRecord:
        """For operators: fire a schedule now. Returns its task at once; `wait` follows it."""
        reply = await self._router.call("POST", path("schedules", schedule_id, "run", wait=0), None)
        return codec.from_json(reply, TaskRecord)

    async def _submit(
        self,
        task: Task,
        states: Collection[State],
        wait_sec: float | None,
        on_event: OnEvent | None,
    ) -> TaskRecord:
        with (
            tracing.span("submit_task", "client", {"task_id": task.task_id}),
            RejoinHint(_SUBMIT_AGAIN, task.task_id),
        ):
            if on_event is not None:
                return await self._submit_and_notify(task, states, wait_sec, on_event)
            record = await self._submit_and_wait(task, wait_sec)
            return await self.wait(record.task_id) if record.hold and states == FINAL else record

    async def _submit_and_wait(self, task: Task, wait_sec: float | None) -> TaskRecord:
        self._submitting += 1
        try:
            # A trace travels in a request's headers.
            if self._submitting >= _EXPRESS_FROM and wait_sec is None and not tracing.is_on():
                reply = await self._express.ask(task)
                if reply and (record := codec.from_json(reply, TaskRecord)).state in AT_REST:
                    return record
            return await self._poll("POST", ["tasks"], task, AT_REST, wait_sec)
        finally:
            self._submitting -= 1

    async def _submit_and_notify(
        self, task: Task, states: Collection[State], wait_sec: float | None, on_event: OnEvent
    ) -> TaskRecord:
        task_id = (await self._poll("POST", ["tasks"], task, AT_REST, 0)).task_id
        events = event_stream.follow(self._router, task_id, 0, self._retry_sec)
        try:
            async with asyncio.timeout(wait_sec) as timeout:
                async with contextlib.aclosing(events):
                    async for event in events:
                        await _notify(on_event, event)
                        if event.type == "held" and states != FINAL:
                            record = await self.get_task(task_id)
                            if record.hold and record.hold.hold_id == event.data["hold_id"]:
                                return record
        except TimeoutError:
            if not timeout.expired():
                raise
        return await self.get_task(task_id)

    async def _call_back(
        self, task: Task, callback: OnFinal, on_event: OnEvent | None
    ) -> TaskRecord:
        record = await self._submit(task, FINAL, None, on_event)
        try:
            await _notify(callback, record)
        except Exception:
            logger.exception("the callback for task %s failed", record.task_id)
        return record

    async def _poll(
        self,
        method: str,
        segments: list[str],
        body: Any,
        states: Collection[State],
        wait_sec: float | None,
    ) -> TaskRecord:
        return await poll(self._router, method, segments, body, states, wait_sec, self._retry_sec)

    async def _act(self, task_id: str, action: str, body: Any, retry_sec: float = 0) -> TaskRecord:
        target = path("tasks", task_id, action)
        reply = await self._router.call("POST", target, body, retry_sec=retry_sec)
        return codec.from_json(reply, TaskRecord)


async def _notify(listener: Callable[[Any], object], value: object) -> None:
    if inspect.isawaitable(returned := listener(value)):
        await returned
