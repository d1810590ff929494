"""Files that only speed up a restart: the registry's checkpoint and a router's last snapshot."""

import asyncio
import os
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgpack

from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError
from agent_reach_hosting import log

T = TypeVar("T")

# A save costs in step with the fleet, so a large one is saved less often.
_SHARE_OF_TIME = 0.05
_SHORTEST_PAUSE_SEC = 1
_LONGEST_PAUSE_SEC = 10


class SoftStateFile(Generic[T]):
    """`[format, content]` in msgpack, then a checksum. Replaced whole, and for its owner only."""

    def __init__(
        self, path: Path, version: int, read: Callable[[Any], T], content: Callable[[], T]
    ) -> None:
        """`read` makes the content of plain values, or raises ValueError."""
        self._path = path
        self._version = version
        self._read = read
        self._content = content
        self._stale = False
        self._wakeup = Wakeup()
        self._saving = asyncio.Lock()

    def load(self) -> T | None:
        """None if there is no usable file: the agents will rebuild what it held."""
        try:
            saved = self._path.read_bytes()
            if saved != _sealed(saved[:-4]):
                raise ValueError("its checksum does not match")
            version, content = msgpack.unpackb(saved[:-4])
            if version > self._version:
                detail = f"{self._path} has format {version}, which needs a newer Agent-Reach"
                raise AgentReachError("newer_format", detail)
            return self._read(content)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            log.warning("file_ignored", path=str(self._path), detail=f"it is damaged: {error}")
            return None

    def touch(self) -> None:
        """The content has changed, and should be saved soon."""
        self._stale = True
        self._wakeup.set()

    async def keep_saved(self) -> None:
        while True:
            await self._wakeup.wait()
            began = time.monotonic()
            await asyncio.shield(self.save())
            pause_sec = (time.monotonic() - began) / _SHARE_OF_TIME
            await asyncio.sleep(min(max(_SHORTEST_PAUSE_SEC, pause_sec), _LONGEST_PAUSE_SEC))

    async def save(self) -> None:
        async with self._saving:
            if not self._stale:
                return
            self._stale = False
            try:
                await asyncio.to_thread(self._write, self._content())
            except OSError as error:
                log.warning("file_not_saved", path=str(self._path), detail=error.strerror)
                self.touch()

    def _write(self, content: T) -> None:
        handle, draft = tempfile.mkstemp(dir=self._path.parent, prefix=f"{self._path.name}.")
        try:
            with open(handle, "wb") as file:
                file.write(_sealed(codec.to_msgpack((self._version, content))))
                file.flush()
                os.fsync(handle)
            os.replace(draft, self._path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _sealed(packed: bytes) -> bytes:
    return packed + zlib.crc32(packed).to_bytes(4)
