"""A hop's methods for steps."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from agent_reach.agent import keys, memory
from agent_reach.agent.attempt import Attempt
from agent_reach.agent.memory import RunningStep, Steps, running_step
from agent_reach.net.threads import in_thread

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from agent_reach.protocol.hints.shapes import Shape

P = ParamSpec("P")
T = TypeVar("T")


class StepMethods(Attempt):
    @overload
    def step(
        self,
        name: str,
        function: Callable[..., object],
        /,
        *args: Any,
        returns: "TypeForm[T]",
        **kwargs: Any,
    ) -> T: ...

    @overload
    def step(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    def step(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    def step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        returns: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Call the function once, however often this hop is run, and keep its result under `name`.

        The result is of the type `returns`, or else of the function's return hint. A step that
        raises is not kept, and one that is cut off before its result is committed runs again.
        """
        shape = memory.result_shape(function, returns)
        is_kept, kept = self._block_on("astep", lambda: self._begin_step(name, shape))
        if is_kept:
            return kept
        with self._running(name) as step:
            result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                result = self._block_on("astep", lambda: result)
            return self._block_on("astep", lambda: self._steps.keep(step, result, shape))

    @overload
    async def astep(
        self,
        name: str,
        function: Callable[..., object],
        /,
        *args: Any,
        returns: "TypeForm[T]",
        **kwargs: Any,
    ) -> T: ...

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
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

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self._request, self._router, self._express)

    @property
    def _has_steps(self) -> bool:
        return "_steps" in self.__dict__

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
