"""The process that serves one version of the agent's code.

The user's module is imported on the main thread, and may never return: it can call `agent.run()`,
or start the agent and then a web server. So the supervisor's orders are read on another thread.
"""

import asyncio
import atexit
import contextlib
import errno
import importlib
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import CancelledError
from typing import Any

from agent_reach import AgentReachError, AgentRuntime
from agent_reach.agent import runtime
from agent_reach.protocol.names import YEAR_SEC
from agent_reach_cli.development import loading, messages, sources
from agent_reach_cli.development.executions import ReportedExecutions
from agent_reach_cli.development.messages import Message, Outdated, Serving, StartFailed

_FINISH_SEC = 30.0
_EXIT_SEC = 2  # for the module's `finally` blocks, threads and exit handlers
_DECLARING_SEC = 0.5  # for skills that follow a module's own `start()`


class Child:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._sending = threading.RLock()
        self._sources = sources.Sources()
        self._executions: list[ReportedExecutions] = []
        self._is_outdated = self._is_ending = False
        self._has_stopped = threading.Event()
        self._pid = os.getpid()

    def serve(self, target: str) -> None:
        atexit.register(self._end_process_group)  # the first to be registered runs last
        os.register_at_fork(after_in_child=self._after_fork)
        # Loaded before files are tracked, so that they come from bytecode.
        importlib.import_module("agent_reach.agent.signature")
        importlib.import_module("agent_reach.agent.endpoint")
        runtime.Executions = self._new_executions  # type: ignore[assignment, attr-defined]
        sources.track(self._sources, self._send)
        _in_background(self._follow_orders)
        try:
            agent = loading.load(target)
            if not self._is_ending:
                agent.start()
        except BaseException as error:
            if not self._is_ending:
                self._send(_failure(error))
                _in_background(self._exit_by_force)
            return
        if not self._is_ending:
            self._announce()
        self._has_stopped.wait()

    def _new_executions(self, *args: Any) -> ReportedExecutions:
        """An agent is starting, perhaps by its module's own doing."""
        made = ReportedExecutions(*args, is_outdated=self._check_sources, report=self._send)
        self._executions.append(made)
        _in_background(self._announce_once_registered)
        return made

    def _announce_once_registered(self) -> None:
        while not any(map(_is_registered, _agents())):
            time.sleep(0.05)
        time.sleep(_DECLARING_SEC)
        self._announce()

    def _announce(self) -> None:
        self._send(Serving({each.agent_id: [*each._handlers] for each in _agents()}))

    def _check_sources(self) -> bool:
        if not self._is_outdated and (paths := self._sources.changed()):
            self._is_outdated = True
            self._send(Outdated(paths))
        return self._is_outdated

    def _follow_orders(self) -> None:
        with contextlib.suppress(OSError):
            while order := self._channel.recv(1):
                _in_background(self._retire, order == messages.MAKE_WAY)
        self._is_ending = True
        for each in self._executions:
            _on_its_loop(each, each.hand_back(), _EXIT_SEC)
        self._exit()

    def _retire(self, leaves_last: bool) -> None:
        self._is_outdated = self._is_ending = True
        running = [it for each in self._executions for it in [*each.running.values()]]
        # An `at_most_once` hop that is handed back would need a person.
        is_patient = any(each.handler.suspend_after_sec is None for each in running)
        timeout_sec = YEAR_SEC if is_patient else _FINISH_SEC
        if leaves_last:
            for each in self._executions:
                _on_its_loop(each, each.finish(timeout_sec), timeout_sec)
        for stopping in [
            _in_background(it.stop, 0 if leaves_last else timeout_sec) for it in _agents()
        ]:
            stopping.join()
        self._exit()

    def _exit(self) -> None:
        """As Ctrl-C would, so that the module can clean up."""
        if not self._has_stopped.is_set():
            self._has_stopped.set()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        self._exit_by_force()

    def _exit_by_force(self) -> None:
        time.sleep(_EXIT_SEC)
        os.killpg(self._pid, signal.SIGKILL)

    def _end_process_group(self) -> None:
        """Whatever it has started. The supervisor, which would do so, may have been killed."""
        if os.getpid() == self._pid:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(self._pid, signal.SIGTERM)

    def _send(self, message: Message) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._channel.sendall(messages.framed(message))

    def _after_fork(self) -> None:
        self._sending = threading.RLock()


def _agents() -> list[AgentRuntime]:
    return [each for each in list(runtime._runtimes) if each._started]


def _is_registered(agent: AgentRuntime) -> bool:
    return bool((started := agent._started) and started.registry_client._registration)


def _in_background(work: Any, *args: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


def _on_its_loop(executions: ReportedExecutions, work: Any, timeout_sec: float) -> None:
    try:
        asyncio.run_coroutine_threadsafe(work, executions.loop).result(timeout_sec)
    except RuntimeError:  # its agent has stopped
        work.close()
    except (TimeoutError, CancelledError):  # a handler blocks the loop, or it has just closed
        pass


def _failure(error: BaseException) -> StartFailed:
    if isinstance(error, loading.WrongTarget):
        return StartFailed("wrong_target", str(error))
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    is_in_use = getattr(cause, "errno", None) in (errno.EADDRINUSE, errno.EAGAIN)
    if isinstance(error, SystemExit):
        detail = f"the module has exited: {error.code}"
    else:
        is_ours = isinstance(error, AgentReachError)
        detail = str(error) if is_ours else loading.own_traceback(error)
    return StartFailed("in_use" if is_in_use else "error", detail)


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    sys.argv = sys.argv[2:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with contextlib.suppress(KeyboardInterrupt):
        Child(channel).serve(sys.argv[0])
        signal.signal(signal.SIGINT, signal.SIG_IGN)
