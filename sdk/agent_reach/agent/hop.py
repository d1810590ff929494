"""What a handler can ask of the router."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextvars import ContextVar
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload
from urllib.parse import quote
from weakref import ref

from msgspec.structs import replace

from agent_reach.agent import keys, memory
from agent_reach.agent.file_methods import FileMethods
from agent_reach.agent.memory import RunningStep, Steps, running_step
from agent_reach.agent.waits import Waits
from agent_reach.caller import reach
from agent_reach.caller.client import RETRY_SEC, frozen, poll
from agent_reach.net.threads import in_thread
from agent_reach.protocol import codec
from agent_reach.protocol.calls import OPEN, CallError, CallRecord
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.hops import TOOL_TIMEOUT_HEADER, Delegation
from agent_reach.protocol.tasks import FINAL, Task, TaskRecord

if TYPE_CHECKING:
    from agent_reach.agent.hints.shapes import Shape

T = TypeVar("T")

# Weak, since a pooled connection keeps the context of the handler that opened it.
running_hop: ContextVar["ref[Hop] | None"] = ContextVar("running_hop", default=None)

_MAX_RATE_LIMIT_WAIT_SEC = 10


def current_hop() -> "Hop":
    """The hop of the handler that is running, for code that it calls, such as a framework's tool.

    Raises LookupError outside a handler, and in a thread that was not given the handler's context.
    """
    found = running_hop.get()
    if (hop := found() if found else None) is None:
        raise LookupError("no handler is running in this context")
    return hop


class Hop(FileMethods):
    """One attempt at one hop. A handler gets it by having a parameter of this type.

    Its methods may be called from any thread.
    """

    def model(self, target_id: str) -> dict[str, Any]:
        """`base_url` and `api_key`, for any OpenAI or Anthropic client.

        Its requests are metered, and a later attempt gets the replies again without a charge.
        """
        self._steps.uses_models = True
        url = f"{self._router.url}/models/{quote(target_id, safe='')}"
        return {"base_url": url, "api_key": self.hop_token}

    def mcp(self, *, timeout_sec: float | None = None) -> dict[str, Any]:
        """`url` and `headers`, for any MCP client. Its tool calls are this hop's own.

        `timeout_sec` is how long you have set that client to wait for a tool; left out, 5 is
        assumed. After a slower tool, a call that may repeat it is held for a person.
        """
        self._steps.uses_models = True
        headers = {"Authorization": f"Bearer {self.hop_token}"}
        if timeout_sec is not None:
            headers[TOOL_TIMEOUT_HEADER] = str(timeout_sec)
        return {"url": f"{self._router.url}/mcp", "headers": headers}

    def delegate(self, task: Task, *, key: str | None = None, check: bool = True) -> TaskRecord:
        """Run a sub-task and return its final record, whatever its state.

        If this hop is tried again, it joins the sub-task that it began before: the one with the
        same `key`, or with no key, the same content. Give a key when the content may vary. Within
        one attempt, a key that comes again with other content raises InvalidRequest; without
        `check`, it returns the first sub-task's record.
        """
        return self._block_on("adelegate", lambda: self.adelegate(task, key=key, check=check))

    async def adelegate(
        self, task: Task, *, key: str | None = None, check: bool = True
    ) -> TaskRecord:
        """`delegate` for `async def` handlers. Gather several to run them side by side."""
        name = self._keys.of_subtask(task, key)
        keys.name_branch(name)
        digest = codec.digest([self.task_id, self.hop, name])
        task = replace(task, task_id=task.task_id or f"{self.task_id[:64]}.{digest[:20]}")
        body = Delegation(self.hop_token, frozen(task), name)
        where = ["tasks", self.task_id, "subtasks"]

        async def ask(wait_sec: float) -> TaskRecord:
            return await poll(self._router, "POST", where, body, FINAL, wait_sec, RETRY_SEC)

        try:
            with await self._acting():
                record = await ask(0)
            memory.note_made(record.task_id)
            if record.state in FINAL:
                return record
            with self._activity.waiting(record.task_id, may_suspend=self._suspends_for_any_wait):
                return await self._polling.until(ask, lambda record: record.state in FINAL)
        except InvalidRequest as error:
            if error.code != "key_reused":
                raise
            first = error.record = codec.read(error.record, TaskRecord)
            if check:
                raise
            return first

    def reach(
        self,
        target_id: str,
        action: str | None = None,
        params: Any = None,
        *,
        request_id: str | None = None,
        check: bool = True,
    ) -> CallRecord:
        """Act on an outside system through the gateway, once per task however often this is run.

        `request_id` names the call after what it is about, such as `refund-A-1`. A later attempt
        that asks under that name gets the first reply, however it words the parameters. This waits
        for a person if the call is held, and for a rate limit that soon passes. With `check`, a
        call that was refused or did not get through raises CallError.
        """
        options: dict[str, Any] = {"request_id": request_id, "check": check}
        return self._block_on("areach", lambda: self.areach(target_id, action, params, **options))

    async def areach(
        self,
        target_id: str,
        action: str | None = None,
        params: Any = None,
        *,
        request_id: str | None = None,
        check: bool = True,
    ) -> CallRecord:
        """`reach` for `async def` handlers."""
        keys.name_branch(target_id, action, request_id)
        request = reach.request(action, params, request_id, hop_token=self.hop_token)
        headers = {"traceparent": self.traceparent} if self.traceparent else None
        give_up_at = time.monotonic() + _MAX_RATE_LIMIT_WAIT_SEC
        while True:
            try:
                with await self._acting():
                    call = await reach.send(
                        self._router, target_id, request, None, RETRY_SEC, headers
                    )
                break
            except CallError as error:
                if error.call and not check:  # the request_id is that call's
                    return error.call
                pause_sec = error.retry_after_sec or 1
                if error.status != 429 or time.monotonic() + pause_sec > give_up_at:
                    raise
            await asyncio.sleep(pause_sec)
        memory.note_made(call.call_id)
        if call.state in OPEN:
            call = await self._until_ended(call)
        return reach.checked(call) if check else call

    async def _until_ended(self, held: CallRecord) -> CallRecord:
        async def ask(wait_sec: float) -> CallRecord:
            return await reach.read(self._router, held.call_id, wait_sec, RETRY_SEC, self.hop_token)

        with self._activity.waiting(held.call_id, may_suspend=self._suspends_for_any_wait):
            call = await self._polling.until(ask, lambda call: call.state not in OPEN)
        call.deduplicated |= held.deduplicated
        return call

    def step(
        self,
        name: str,
        function: Callable[..., T],
        /,
        *args: Any,
        returns: Any = None,
        **kwargs: Any,
    ) -> T:
        """Call the function once, however often this hop is run, and keep its result under `name`.

        The result is of the type `returns`, or else of the function's return hint. A step that
        raises is not kept, and one that is cut off before its result is committed runs again.
        """
        shape = memory.result_shape(function, returns)
        is_kept, kept = self._block_on("astep", lambda: self._begin_step(name, shape))
        if is_kept:
            return cast(T, kept)
        with self._running(name) as step:
            result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                result = self._block_on("astep", lambda: cast(Coroutine[Any, Any, T], result))
            return cast(T, self._block_on("astep", lambda: self._steps.keep(step, result, shape)))

    @overload
    async def astep(
        self,
        name: str,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        returns: Any = None,
        **kwargs: Any,
    ) -> T: ...

    @overload
    async def astep(
        self,
        name: str,
        function: Callable[..., T],
        /,
        *args: Any,
        returns: Any = None,
        **kwargs: Any,
    ) -> T: ...

    async def astep(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        returns: Any = None,
        **kwargs: Any,
    ) -> Any:
        """`step` for `async def` handlers. A function that is not async runs on a thread."""
        shape = memory.result_shape(function, returns)
        is_kept, kept = await self._begin_step(name, shape)
        if is_kept:
            return kept
        with self._running(name) as step:
            call = partial(function, *args, **kwargs)
            result = call() if inspect.iscoroutinefunction(function) else await in_thread(call)
            return await self._steps.keep(
                step, await result if inspect.isawaitable(result) else result, shape
            )

    def ask(
        self,
        question: str,
        *,
        returns: Any = str,
        timeout_sec: float | None = None,
        key: str | None = None,
    ) -> Any:
        """Ask the caller or an operator, and return the answer, of the type `returns`.

        This, `receive` and `sleep` are found again by `key`, or else by their content. Give a key
        when that may vary between attempts. Raises TimeoutError after `timeout_sec`.
        """
        options: dict[str, Any] = {"returns": returns, "timeout_sec": timeout_sec, "key": key}
        return self._block_on("aask", lambda: self.aask(question, **options))

    async def aask(
        self,
        question: str,
        *,
        returns: Any = str,
        timeout_sec: float | None = None,
        key: str | None = None,
    ) -> Any:
        # If a step that raised succeeds on resumption, the key may stand for another question.
        whole_key = [key, *sorted(self._steps.failed)] if key else None
        return await self._waits.ask(question, returns, timeout_sec, whole_key)

    def receive(
        self,
        name: str,
        *,
        returns: Any = Any,
        timeout_sec: float | None = None,
        key: str | None = None,
    ) -> Any:
        """The data of the tree's next signal of that name, which may have come already."""
        options: dict[str, Any] = {"returns": returns, "timeout_sec": timeout_sec, "key": key}
        return self._block_on("areceive", lambda: self.areceive(name, **options))

    async def areceive(
        self,
        name: str,
        *,
        returns: Any = Any,
        timeout_sec: float | None = None,
        key: str | None = None,
    ) -> Any:
        return await self._waits.receive(name, returns, timeout_sec, [key] if key else None)

    def sleep(self, seconds: float | timedelta, *, key: str | None = None) -> None:
        """The time is counted from when an attempt first asked, so a restart adds none."""
        self._block_on("asleep", lambda: self.asleep(seconds, key=key))

    async def asleep(self, seconds: float | timedelta, *, key: str | None = None) -> None:
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        await self._waits.sleep(seconds, [key] if key else None)

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self._request, self._router, self._express)

    @property
    def _has_steps(self) -> bool:
        return "_steps" in self.__dict__

    @cached_property
    def _keys(self) -> keys.Keys:
        return keys.Keys()

    @cached_property
    def _waits(self) -> Waits:
        talks_by = self._request, self._router, self._polling
        return Waits(*talks_by, self._activity, self._keys, self._acting, self.log)

    async def _acting(self) -> contextlib.AbstractContextManager[None]:
        """Before anything is asked of the router. The block may not be suspended."""
        if self._activity.is_suspended:
            raise asyncio.CancelledError
        if self._has_steps:
            with self._activity.busy():
                await self._steps.report_replays()
        return self._activity.busy()

    async def _begin_step(self, name: str, shape: "Shape") -> tuple[bool, Any]:
        """Unless it is kept, the attempt is busy until `_running` ends."""
        if self._activity.is_suspended:
            raise asyncio.CancelledError
        keys.name_branch(name)
        with self._activity.busy():
            found = await self._steps.find(name, shape)
        if not found[0]:
            self._activity.begin_work()
        return found

    @contextlib.contextmanager
    def _running(self, name: str) -> Iterator[RunningStep]:
        token = running_step.set(step := RunningStep(name, running_step.get()))
        self._steps.begin(step)
        try:
            yield step
        except BaseException as error:
            self._steps.release(name, has_failed=isinstance(error, Exception))
            raise
        finally:
            running_step.reset(token)
            self._steps.end(step)
            self._on_loop(self._activity.end_work)
