"""A child, as its supervisor sees it."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Mapping

from watchfiles import awatch

from agent_reach_cli.development import messages
from agent_reach_cli.development.messages import (
    HopEvent,
    Outdated,
    Read,
    Serving,
    StartFailed,
    Wrote,
)
from agent_reach_cli.development.sources import Sources

_PROGRAM = "from agent_reach_cli.development.child import main; main()"
_STOP_SEC = 5
_QUIET_MS = 30  # an editor saves in several steps
_LOOK_EVERY_MS = 250  # whatever the events: a file may have been read, and changed, since


class AgentProcess:
    def __init__(self, on_hop: Callable[[HopEvent], None]) -> None:
        self.started: asyncio.Future[Serving | StartFailed] = asyncio.Future()
        self.failure: StartFailed | None = None  # which may come after it has begun to serve
        self._on_hop = on_hop
        self._sources = Sources()
        self._outdated_by: list[str] = []
        self._channel, self._its_end = socket.socketpair()

    async def run(self, target: str, env: Mapping[str, str]) -> int:
        """Returns its exit code. If this is cancelled, it hands its hops back and exits."""
        descriptor = self._its_end.fileno()
        with self._its_end:
            process = await asyncio.create_subprocess_exec(
                # -P keeps files in the working directory from standing in for our own imports.
                *(sys.executable, "-P", "-u", "-c", _PROGRAM, str(descriptor), target),
                env=os.environ | dict(env),
                pass_fds=[descriptor],
                start_new_session=True,
            )
        reader, writer = await asyncio.open_connection(sock=self._channel)
        listening = asyncio.create_task(self._listen(reader))
        try:
            return await process.wait()
        finally:
            with contextlib.suppress(OSError, TimeoutError):
                writer.write_eof()
                await asyncio.wait_for(process.wait(), _STOP_SEC)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            await asyncio.wait([listening], timeout=1)
            writer.close()

    def order(self, what: bytes) -> None:
        with contextlib.suppress(OSError):  # it has exited
            self._channel.send(what)

    async def until_changed(self) -> list[str]:
        """The paths. After a failure any module counts, as it may be the one that was missing."""
        while True:
            folders = self._folders()
            watching = awatch(
                *folders,
                recursive=False,
                step=_QUIET_MS,
                debounce=_LOOK_EVERY_MS,
                rust_timeout=_LOOK_EVERY_MS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            )
            async with contextlib.aclosing(watching):
                with contextlib.suppress(FileNotFoundError):  # a folder has just gone
                    async for events in watching:
                        modules = [it for _, it in events if self.failure and it.endswith(".py")]
                        if paths := await self._changed() or modules:
                            return paths
                        if self._folders() != folders:
                            break

    def _folders(self) -> set[str]:
        return self._sources.folders() | {*filter(os.path.isdir, ["."])}

    async def _changed(self) -> list[str]:
        if not self._outdated_by and self._sources.changed():
            await asyncio.sleep(_QUIET_MS / 1000)  # word of the agent's own write may be on its way
            return self._sources.changed()
        return self._outdated_by

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionResetError):
            while True:
                length = int.from_bytes(await reader.readexactly(messages.LENGTH_BYTES))
                self._receive(pickle.loads(await reader.readexactly(length)))

    def _receive(self, message: messages.Message) -> None:
        match message:
            case Read() | Wrote():
                self._sources.note(message)
            case Outdated(paths):
                self._outdated_by = paths
            case HopEvent():
                self._on_hop(message)
            case Serving() | StartFailed():
                if isinstance(message, StartFailed):
                    self.failure = message
                if not self.started.done():
                    self.started.set_result(message)
