"""Several routers on one port. They are ordinary ones that share a socket and their metrics."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from msgspec import Struct
from prometheus_client.multiprocess import mark_process_dead

from agent_reach.net.jobs import Jobs
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError
from agent_reach.server import log
from agent_reach.server.metrics import SHARED_FOLDER_VARIABLE

_ORDERS_VARIABLE = "AGENT_REACH_WORKER_ORDERS"
_READY = b"ready\n"
_RESTART_SEC = 1


class Orders(Struct):
    """What a worker cannot read in server.yaml."""

    listener_fd: int
    registry_url: str
    made_up_token: str | None


def own_orders() -> Orders | None:
    """None unless this process is a worker."""
    text = os.environ.pop(_ORDERS_VARIABLE, None)
    return codec.from_json(text.encode(), Orders) if text else None


def report_for_duty(on_orphaned: Callable[[], None]) -> None:
    """A worker's standard input is a pipe, which closes when its parent dies."""
    loop = asyncio.get_running_loop()

    def orphaned() -> None:
        loop.remove_reader(sys.stdin)
        on_orphaned()

    loop.add_reader(sys.stdin, orphaned)
    os.write(sys.stdout.fileno(), _READY)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


class Workers:
    def __init__(self, count: int, settings_path: Path | None) -> None:
        config = ["--config", str(settings_path)] if settings_path else []
        self._count = count
        self._command = [sys.executable, "-m", "agent_reach.server", "--only", "router", *config]
        self._processes: set[asyncio.subprocess.Process] = set()

    def send(self, number: signal.Signals) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)

    @contextlib.asynccontextmanager
    async def running(
        self, listener: socket.socket, registry_url: str, made_up_token: str | None
    ) -> AsyncIterator[None]:
        orders, jobs = Orders(listener.fileno(), registry_url, made_up_token), Jobs()
        with tempfile.TemporaryDirectory(prefix="agent-reach-metrics-") as folder:
            try:
                # One alone first, so that a bad journal gives one message and not several.
                started = [await self._start(orders, folder)]
                others = [self._start(orders, folder) for _ in range(1, self._count)]
                for process in started + await asyncio.gather(*others):
                    jobs.spawn(self._keep_running(process, orders, folder))
                yield
            finally:
                await jobs.stop()
                self.send(signal.SIGTERM)
                await asyncio.gather(*(process.wait() for process in self._processes))

    async def _start(self, orders: Orders, folder: str) -> asyncio.subprocess.Process:
        own = {_ORDERS_VARIABLE: codec.to_json(orders).decode(), SHARED_FOLDER_VARIABLE: folder}
        process = await asyncio.create_subprocess_exec(
            *self._command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | own,
            pass_fds=[orders.listener_fd],
        )
        self._processes.add(process)
        async for line in process.stdout or asyncio.StreamReader():
            if line == _READY:
                return process
        await self._bury(process, folder)
        raise AgentReachError("worker_failed", "a worker could not start, for the reason above")

    async def _keep_running(
        self, process: asyncio.subprocess.Process, orders: Orders, folder: str
    ) -> None:
        while True:
            log.warning("worker_died", pid=process.pid, exit_code=await self._bury(process, folder))
            while process.returncode is not None:
                await asyncio.sleep(_RESTART_SEC)
                with contextlib.suppress(AgentReachError):
                    process = await self._start(orders, folder)

    async def _bury(self, process: asyncio.subprocess.Process, folder: str) -> int:
        exit_code = await process.wait()
        self._processes.discard(process)
        mark_process_dead(process.pid, folder)  # type: ignore[no-untyped-call]
        return exit_code
