"""Several routers on one port. They are ordinary ones that share a socket and their metrics."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from msgspec import Struct
from prometheus_client.multiprocess import mark_process_dead

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import AgentReachError
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.metrics import SHARED_FOLDER_VARIABLE
from agent_reach_hosting.settings import Settings

_WORKER_VARIABLE = "AGENT_REACH_IS_WORKER"
_READY = b"ready\n"
_RESTART_SEC = 1


class WorkerConfig(Struct):
    """What a worker is sent on its standard input as it starts."""

    # Those in force. By now the file may hold some that a reload has refused.
    settings: Settings
    service_token: str | None
    listener_fd: int
    registry_url: str


def read_worker_config() -> WorkerConfig | None:
    """None unless this process is a worker."""
    return pickle.load(sys.stdin.buffer) if os.environ.pop(_WORKER_VARIABLE, None) else None


def signal_ready(on_orphaned: Callable[[], None]) -> None:
    """A worker's standard input is a pipe, which closes when its parent dies."""
    loop = asyncio.get_running_loop()

    def orphaned() -> None:
        loop.remove_reader(sys.stdin)
        on_orphaned()

    loop.add_reader(sys.stdin, orphaned)
    os.write(sys.stdout.fileno(), _READY)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


class Workers:
    def __init__(
        self,
        count: int,
        config: Config,
        settings_path: Path | None,
        on_fatal: Callable[[AgentReachError], None],
    ) -> None:
        """`on_fatal` is told when no worker is left and a new one cannot start."""
        self._count = count
        self._on_fatal = on_fatal
        self._config = config
        # -P keeps files in the working directory from standing in for modules.
        self._command = [sys.executable, "-P", "-m", "agent_reach.server", "--only", "router"]
        self._command += ["--config", str(settings_path)] if settings_path else []
        self._processes: set[Process] = set()

    def send(self, number: signal.Signals) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)

    @contextlib.asynccontextmanager
    async def running(self, listener: socket.socket, registry_url: str) -> AsyncIterator[None]:
        jobs = Jobs()
        with tempfile.TemporaryDirectory(prefix="agent-reach-metrics-") as folder:
            start = partial(self._start, listener.fileno(), registry_url, folder)
            try:
                # One alone first, so that a bad journal gives one message and not several.
                started = [await start()]
                started += await asyncio.gather(*(start() for _ in range(1, self._count)))
                for process in started:
                    jobs.spawn(self._keep_running(process, start, folder))
                yield
            finally:
                await jobs.stop()
                self.send(signal.SIGTERM)
                await asyncio.gather(*(process.wait() for process in self._processes))

    async def _start(self, listener_fd: int, registry_url: str, folder: str) -> Process:
        process = await asyncio.create_subprocess_exec(
            *self._command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {_WORKER_VARIABLE: "1", SHARED_FOLDER_VARIABLE: folder},
            pass_fds=[listener_fd],
            start_new_session=True,  # so that Ctrl-C reaches the parent alone, which passes it on
        )
        self._processes.add(process)
        assert process.stdin and process.stdout
        worker_config = WorkerConfig(
            self._config.current, self._config.service_token, listener_fd, registry_url
        )
        process.stdin.write(pickle.dumps(worker_config))
        async for line in process.stdout:
            if line == _READY:
                return process
        await self._reap(process, folder)
        raise AgentReachError("worker_failed", "a worker could not start, for the reason above")

    async def _keep_running(
        self, process: Process, start: Callable[[], Awaitable[Process]], folder: str
    ) -> None:
        while True:
            log.warning("worker_died", pid=process.pid, exit_code=await self._reap(process, folder))
            while process.returncode is not None:
                await asyncio.sleep(_RESTART_SEC)
                try:
                    process = await start()
                except OSError as error:  # such as no memory to fork with
                    log.error("worker_died", error)
                except AgentReachError as error:
                    if not self._processes:
                        self._on_fatal(error)

    async def _reap(self, process: Process, folder: str) -> int:
        exit_code = await process.wait()
        self._processes.discard(process)
        mark_process_dead(process.pid, folder)  # type: ignore[no-untyped-call]
        return exit_code
