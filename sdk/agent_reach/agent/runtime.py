"""AgentRuntime: the skills of one instance, and its life from start to stop."""

import asyncio
import atexit
import contextlib
import inspect
import os
import secrets
import signal
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from msgspec import UNSET, to_builtins
from msgspec.structs import replace

from agent_reach.agent import addresses
from agent_reach.agent.docstrings import summary
from agent_reach.agent.executions import Executions
from agent_reach.agent.handler import Handler
from agent_reach.agent.notifier import Notifier
from agent_reach.agent.outcomes import tag_list
from agent_reach.agent.registry_client import RegistryClient
from agent_reach.agent.uplink import Uplink
from agent_reach.net import tls
from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote, Urls
from agent_reach.net.threads import LoopThread, background
from agent_reach.net.tokens import Token
from agent_reach.protocol.errors import AgentReachError, invalid_field
from agent_reach.protocol.manifest import JsonSchema, Manifest, Runtime, Skill
from agent_reach.protocol.names import new_id

if TYPE_CHECKING:
    from agent_reach.agent.endpoint import Endpoint

F = TypeVar("F", bound=Callable[..., Any])

_STOP_TIMEOUT_SEC = 30.0
# Leaving the registry and closing connections take less, unless a handler blocks the loop.
_STOP_MARGIN_SEC = 10.0


@dataclass
class _Started:
    transport: "Endpoint | Uplink"
    executions: Executions
    notifier: Notifier
    registry_client: RegistryClient
    loop: asyncio.AbstractEventLoop
    jobs: Jobs


class AgentRuntime:
    """One instance of an agent. Declare skills with `@runtime.skill`, then start it.

    `registry`, `router` (each a URL, or a list to fail over along), `token` and `endpoint` default
    to `AGENT_REACH_REGISTRY`, `…_ROUTER`, `…_TOKEN` and `…_ENDPOINT`; then to the local ports, and
    to a free port at the address that faces the registry. `endpoint` is the URL that routers dial,
    for when that is not where the instance listens. With `cert_file` and `key_file` (or
    `AGENT_REACH_CERT_FILE` and `…_KEY_FILE`), it listens with TLS. `token` may be a function, as
    for `AsyncClient`.

    With `transport="connect"` it listens on no port, and dials a router instead. It then reaches
    both services through the proxy in `HTTPS_PROXY` or `HTTP_PROXY`, if there is one.
    """

    def __init__(
        self,
        agent_id: str | None = None,
        *,
        tags: Sequence[str] = (),
        display_name: str | None = None,
        version: str | None = None,
        max_concurrency: int = 64,
        zone: str | None = None,
        registry: Urls | None = None,
        router: Urls | None = None,
        token: Token | None = None,
        host: str | None = None,
        port: int = 0,
        endpoint: str | None = None,
        transport: Literal["link", "http", "connect"] = "link",
        heartbeat_interval_sec: float | None = None,
        cert_file: str | None = None,
        key_file: str | None = None,
    ) -> None:
        self.instance_id = new_id()
        self.agent_id = agent_id or f"agent-{self.instance_id[-6:]}"
        self._tags = tag_list(tags)
        self._display_name = display_name
        self._version = version
        dials_in = transport == "connect"
        if dials_in and (host or port or endpoint or cert_file):
            detail = "connect listens nowhere, so it takes no host, port, endpoint or cert_file"
            raise invalid_field("/runtime/transport", detail)
        self._registry = Remote("registry", registry, token, through_proxy=dials_in)
        # It exists, or no hop would come.
        self._router = Remote("router", router, token, exists=True, through_proxy=dials_in)
        self._address = host, port, endpoint or os.environ.get("AGENT_REACH_ENDPOINT") or None
        cert_file = cert_file or os.environ.get("AGENT_REACH_CERT_FILE")
        key_file = key_file or os.environ.get("AGENT_REACH_KEY_FILE") or None
        self._tls = tls.serving(cert_file, key_file) if cert_file and not dials_in else None
        self._runtime = Runtime(
            transport=transport,
            instance_id=self.instance_id,
            heartbeat_interval_sec=heartbeat_interval_sec,
            max_concurrency=max_concurrency,
            zone=zone,
            auth_token=secrets.token_urlsafe(32),
        )
        self._skills: dict[str, Skill[JsonSchema]] = {}
        self._handlers: dict[str, Handler] = {}
        self._started: _Started | None = None
        self._has_run = False
        self._own_thread: LoopThread | None = None
        self._switching = threading.Lock()
        _runtimes.add(self)

    @property
    def endpoint(self) -> str | None:
        """The URL that routers dial, while the runtime is started and listens."""
        return self._runtime.endpoint or None if self._started else None

    @overload
    def skill(self, function: F, /) -> F: ...

    @overload
    def skill(
        self,
        skill_id: str | None = None,
        *,
        description: str | None = None,
        tags: Sequence[str] = (),
        input_schema: JsonSchema | None = None,
        output_schema: JsonSchema | None = None,
        examples: Sequence[str] = (),
        avg_duration_sec: float | None = None,
        timeout_sec: float | None = None,
        cost: float | None = None,
        at_most_once: bool = False,
        approval_required: bool = False,
        suspend_after_sec: float = ...,
    ) -> Callable[[F], F]: ...

    def skill(
        self,
        skill_id: Any = None,
        *,
        description: str | None = None,
        tags: Sequence[str] = (),
        input_schema: JsonSchema | None = None,
        output_schema: JsonSchema | None = None,
        **options: Any,
    ) -> Any:
        """Offer a function, `def` or `async def`, as a skill. It stays an ordinary function.

        Its name, docstring and hints give the skill's id, description and schemas. On a started
        runtime, the skill is routable by the time the decorator returns.
        """
        if callable(skill_id):
            return self.skill(
                description=description,
                tags=tags,
                input_schema=input_schema,
                output_schema=output_schema,
                **options,
            )(skill_id)

        def declare(function: F) -> F:
            handler = Handler(function, input_schema, output_schema)
            named: Any = function
            while isinstance(named, partial):
                named = named.func
            skill = Skill(
                skill_id or getattr(named, "__name__", type(named).__name__),
                handler.input_schema,
                handler.output_schema,
                description or summary(inspect.getdoc(named) or ""),
                tag_list(tags),
                **options,
            )
            handler.follow(skill)
            self._add(skill, handler)
            return function

        return declare

    def manifest(self) -> dict[str, Any]:
        """What it registers, as plain JSON and without its secret. It need not be started."""
        runtime = replace(self._runtime, auth_token=None)
        shown: dict[str, Any] = to_builtins(replace(self._manifest(), runtime=runtime))
        return shown

    def start(self) -> Self:
        """Serve on a thread of its own, until `stop` or the program's end.

        Returns once the skills are routable.
        """
        with self._switching:
            if self._started is None:
                thread = LoopThread(f"agent-reach {self.agent_id}")
                try:
                    thread.call(self._start())
                except BaseException:
                    thread.close()
                    raise
                self._own_thread = thread
                atexit.register(self._stop_at_exit)
        return self

    def stop(self, timeout: float = _STOP_TIMEOUT_SEC) -> None:
        """Leave the registry, and give running hops `timeout` seconds to finish.

        Those that do not are handed back, and go to another instance at no cost of an attempt.
        """
        with self._switching:
            if (started := self._started) is None:
                return
            if asyncio._get_running_loop() is started.loop:
                raise RuntimeError(
                    "stop() would block the loop that it waits for; call it from a thread"
                )
            atexit.unregister(self._stop_at_exit)
            thread, self._own_thread = self._own_thread, None
            stopping = asyncio.run_coroutine_threadsafe(self._stop(started, timeout), started.loop)
            try:
                stopping.result(min(timeout + _STOP_MARGIN_SEC, threading.TIMEOUT_MAX))
            except TimeoutError:
                self._started = None
                background().call(started.registry_client.leave())
            finally:
                if thread is not None:
                    thread.close()

    def run(self) -> None:
        """Serve until SIGTERM or Ctrl-C, then stop cleanly. For a program's main thread."""
        signals: list[int] = []
        numbers = signal.SIGINT, signal.SIGTERM
        process_id = os.getpid()

        def on_signal(number: int, _: object) -> None:
            signals.append(number)
            if os.getpid() != process_id:  # a handler's forked worker must stay killable
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        before = [signal.signal(each, on_signal) for each in numbers]
        try:
            self.start()
            while not signals and self._started:
                time.sleep(0.05)
        except AgentReachError as error:
            raise SystemExit(f"{self.agent_id}: {error}") from None
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)  # a second signal ends the program at once
            self.stop()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        """Serve on the running loop, so that `async def` handlers can share its connections."""
        if self._started is None:
            await self._start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._own_thread is not None:
            await asyncio.to_thread(self.stop)
        elif self._started is not None:
            await self._stop(self._started, _STOP_TIMEOUT_SEC)

    async def _start(self) -> None:
        executions = Executions(self._handlers, self._router, self._runtime.max_concurrency)
        executions.remembers_all = not self._has_run  # under the same instance_id
        notifier = Notifier(executions, self._router)
        registry_client = RegistryClient(self._registry, self._manifest, executions)
        registry_url = await background().acall(registry_client.find_registry())
        transport = (
            Uplink(executions, self._router, self._runtime)
            if self._runtime.dials_in
            else await self._listen(executions, notifier, registry_url)
        )
        loop = asyncio.get_running_loop()
        started = _Started(transport, executions, notifier, registry_client, loop, Jobs())
        self._started, self._has_run = started, True
        try:
            started.jobs.supervise(notifier.keep_checking)
            await background().acall(registry_client.register())
            if isinstance(transport, Uplink):  # a router takes links only from those it knows
                await transport.open()
        except BaseException:
            await self._stop(started, 0)
            raise

    async def _listen(
        self, executions: Executions, notifier: Notifier, registry_url: str
    ) -> "Endpoint":
        # aiohttp's server is a fifth of the time to import, and callers never need it.
        from agent_reach.agent.endpoint import Endpoint

        listener, url = await asyncio.to_thread(
            addresses.listen, *self._address, registry_url, "https" if self._tls else "http"
        )
        self._runtime = replace(self._runtime, endpoint=url)
        endpoint = Endpoint(executions, notifier, self._runtime.auth_token or "")
        await endpoint.open(listener, self._tls)
        return endpoint

    async def _stop(self, started: _Started, timeout_sec: float) -> None:
        if self._started is started:
            self._started = None
        if isinstance(started.transport, Uplink):
            started.transport.is_leaving = True
        try:
            if self._runtime.dials_in and timeout_sec and started.executions.has_open_attempts:
                await self._finish_while_listed(started, timeout_sec)
            else:
                await background().acall(started.registry_client.leave())
                await started.executions.finish(timeout_sec)
        finally:  # also when the wait is cancelled
            await started.executions.hand_back()
            await started.jobs.stop()
            await started.transport.close()
            await self._router.close()

    async def _finish_while_listed(self, started: _Started, timeout_sec: float) -> None:
        """Its link may drop meanwhile, and a router takes a new one only from a known instance."""
        deadline = time.monotonic() + timeout_sec
        try:
            await background().acall(started.registry_client.withdraw())
            await started.executions.finish(timeout_sec)
            await started.notifier.see_answers_taken(deadline - time.monotonic())
        finally:
            await background().acall(started.registry_client.leave())

    def _stop_at_exit(self) -> None:
        """Or each run of a script would leave a dead instance behind, to be tried for a TTL."""
        with contextlib.suppress(KeyboardInterrupt):
            self.stop(0)

    def _after_fork(self) -> None:
        """The child has a copy of this object and none of its threads. It is another instance."""
        if self._started:
            _inherited.append(self._started)
            if address := self._started.transport.address:
                addresses.close_after_fork(address)
        self.instance_id = new_id()
        self._runtime = replace(
            self._runtime, instance_id=self.instance_id, auth_token=secrets.token_urlsafe(32)
        )
        self._started, self._own_thread, self._switching = None, None, threading.Lock()

    def _add(self, skill: Skill[JsonSchema], handler: Handler) -> None:
        """If the registry refuses the skill, the runtime goes on as it was."""
        key = skill.skill_id
        before = self._skills.get(key), self._handlers.get(key)
        self._skills[key], self._handlers[key] = skill, handler
        if (started := self._started) is None:
            return
        try:
            background().call(started.registry_client.register())
        except AgentReachError:
            if before[0] and before[1]:
                self._skills[key], self._handlers[key] = before[0], before[1]
            else:
                del self._skills[key], self._handlers[key]
            raise

    def _manifest(self) -> Manifest[JsonSchema]:
        skills = list(self._skills.values())
        version = UNSET if self._version is None else self._version
        return Manifest(
            self.agent_id, self._runtime, skills, self._display_name, self._tags, version
        )


_runtimes: weakref.WeakSet[AgentRuntime] = weakref.WeakSet()
# Never collected, as their finalizers would change the selector that is shared with the parent.
_inherited: list[_Started] = []


def _after_fork() -> None:
    for runtime in _runtimes:
        runtime._after_fork()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_after_fork)
