"""Threads for the blocking API: event loops that run beside the program, and workers.

All are daemons, so that neither a forgotten client nor a stuck handler keeps a process alive.
That is why `ThreadPoolExecutor`, which joins its threads at exit, is not used.
"""

import asyncio
import atexit
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from agent_reach.net.wakeup import Wakeup

T = TypeVar("T")

_IDLE_WORKER_SEC = 30


class LoopThread:
    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """A future for users. It is settled on a worker, where their done-callbacks may block."""
        inner = asyncio.run_coroutine_threadsafe(work, self.loop)
        outer: Future[T] = Future()

        def settle(_: object) -> None:
            try:
                _workers.start(partial(_copy_outcome, inner, outer))
            except RuntimeError:  # no thread can start while the interpreter exits
                _copy_outcome(inner, outer)

        outer.add_done_callback(lambda _: inner.cancel())
        inner.add_done_callback(settle)
        return outer

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def acall(self, work: Coroutine[Any, Any, T]) -> T:
        """`call`, from another loop."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    def close(self) -> None:
        """Cancel what still runs, and give it a moment to clean up."""
        self.loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(2)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._closing.wait())


def _copy_outcome(source: Future[T], target: Future[T]) -> None:
    if source.cancelled():
        target.cancel()
    if not target.set_running_or_notify_cancel():
        return
    if (error := source.exception()) is not None:
        target.set_exception(error)
    else:
        target.set_result(source.result())


class _Workers:
    """One thread per piece of work in progress; those who hand work in set the bound."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def start(self, work: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="agent-reach-worker", daemon=True).start()
        self._work.put(work)

    def _serve(self) -> None:
        while True:
            try:
                self._work.get(timeout=_IDLE_WORKER_SEC)()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


_lock = threading.Lock()
_background: LoopThread | None = None
_workers = _Workers()


def background() -> LoopThread:
    """The loop for heartbeats and blocking clients. Users' code never runs on it."""
    global _background
    with _lock:
        if _background is None:
            _background = LoopThread("agent-reach")
        return _background


async def in_thread(function: Callable[[], T]) -> T:
    """With a copy of the context, so what one handler sets never reaches the worker's next."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    ended = Wakeup()
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(context.run(function))
        except BaseException as error:
            outcome.set_exception(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
            loop.call_soon_threadsafe(ended.set)

    _workers.start(work)
    await ended.wait()
    return outcome.result()


def _forget_threads() -> None:
    global _lock, _background, _workers
    _lock, _background, _workers = threading.Lock(), None, _Workers()


@atexit.register
def _close_background() -> None:
    if _background is not None:
        _background.close()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_forget_threads)
