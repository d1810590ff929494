"""The blocking client: the asynchronous one, run on a thread of its own.

So it also works where a loop is already running, as in a notebook.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from functools import partial, wraps
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec, Self, TypeVar, overload

from agent_reach.caller.client import RETRY_SEC, AsyncClient, OnEvent, OnFinal, frozen
from agent_reach.caller.transfers import AnyFile, Destination
from agent_reach.net.remote import Urls
from agent_reach.net.threads import background, in_thread
from agent_reach.net.tokens import Token
from agent_reach.protocol.tasks import Event, Task, TaskRecord

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return background().call(method(client._client, *args, **kwargs))

    return call


def _off_the_loop(listener: Callable[[T], object]) -> Callable[[T], object]:
    """Users' callbacks may block, or use the client themselves."""

    def notify(value: T) -> None:
        if asyncio.iscoroutine(returned := listener(value)):
            asyncio.run(returned)

    return lambda value: in_thread(partial(notify, value))


class Client:
    """`AsyncClient` for code that is not async. It is safe to share between threads."""

    def __init__(
        self, url: Urls | None = None, *, token: Token | None = None, retry_sec: float = RETRY_SEC
    ) -> None:
        self._client = AsyncClient(url, token=token, retry_sec=retry_sec)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @overload
    def submit_task(
        self, task: Task, *, wait: float | None = None, on_event: OnEvent | None = None
    ) -> TaskRecord: ...

    @overload
    def submit_task(
        self, task: Task, *, callback: OnFinal, on_event: OnEvent | None = None
    ) -> Future[TaskRecord]: ...

    def submit_task(
        self,
        task: Task,
        *,
        wait: float | None = None,
        callback: OnFinal | None = None,
        on_event: OnEvent | None = None,
    ) -> TaskRecord | Future[TaskRecord]:
        """See `AsyncClient.submit_task`. `callback` and `on_event` run on a worker thread."""
        on_event = on_event and _off_the_loop(on_event)
        if callback is None:
            return background().call(self._client.submit_task(task, wait=wait, on_event=on_event))
        started = self._client.submit_task(
            frozen(task), callback=_off_the_loop(callback), on_event=on_event
        )
        return background().submit(_finish(started))

    def stream(
        self, task: Task | str, *, after: int = 0, subtasks: bool = False
    ) -> Iterator[Event]:
        """The timeline as it grows, up to `finished`. Given a Task, this submits it first."""
        events = self._client.stream(task, after=after, subtasks=subtasks)
        # When this generator is dropped, the loop closes the asynchronous one.
        while event := background().call(_next(events)):
            yield event

    @overload
    def download(self, file: AnyFile, to: None = None) -> bytes: ...

    @overload
    def download(self, file: AnyFile, to: str | os.PathLike[str]) -> Path: ...

    @overload
    def download(self, file: AnyFile, to: IO[bytes]) -> None: ...

    def download(self, file: AnyFile, to: Destination | None = None) -> Any:
        """The file's bytes; or write them `to` a path, a folder or a stream, piece by piece."""
        return background().call(self._client.download(file, to))

    upload = _blocking(AsyncClient.upload)
    close = _blocking(AsyncClient.close)
    get_task = _blocking(AsyncClient.get_task)
    wait = _blocking(AsyncClient.wait)
    list_tasks = _blocking(AsyncClient.list_tasks)
    events = _blocking(AsyncClient.events)
    cancel = _blocking(AsyncClient.cancel)
    pause = _blocking(AsyncClient.pause)
    resume = _blocking(AsyncClient.resume)
    retry = _blocking(AsyncClient.retry)
    answer = _blocking(AsyncClient.answer)
    signal = _blocking(AsyncClient.signal)
    approve = _blocking(AsyncClient.approve)
    deny = _blocking(AsyncClient.deny)
    resolve = _blocking(AsyncClient.resolve)
    reach = _blocking(AsyncClient.reach)
    get_call = _blocking(AsyncClient.get_call)
    list_calls = _blocking(AsyncClient.list_calls)
    approve_call = _blocking(AsyncClient.approve_call)
    deny_call = _blocking(AsyncClient.deny_call)
    resolve_call = _blocking(AsyncClient.resolve_call)
    retry_call = _blocking(AsyncClient.retry_call)
    discard_call = _blocking(AsyncClient.discard_call)
    task_causes = _blocking(AsyncClient.task_causes)
    call_causes = _blocking(AsyncClient.call_causes)
    bulk_tasks = _blocking(AsyncClient.bulk_tasks)
    bulk_calls = _blocking(AsyncClient.bulk_calls)
    get_bulk = _blocking(AsyncClient.get_bulk)
    bulk_items = _blocking(AsyncClient.bulk_items)
    stop_bulk = _blocking(AsyncClient.stop_bulk)
    erase = _blocking(AsyncClient.erase)
    usage = _blocking(AsyncClient.usage)
    list_schedules = _blocking(AsyncClient.list_schedules)
    run_schedule = _blocking(AsyncClient.run_schedule)


async def _finish(started: Coroutine[Any, Any, asyncio.Task[T]]) -> T:
    return await (await started)


async def _next(events: AsyncIterator[T]) -> T | None:
    return await anext(events, None)
