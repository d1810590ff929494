"""A hop's methods for files."""

import contextlib
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO, Any, overload

from agent_reach.agent.attempt import Attempt
from agent_reach.caller.client import RETRY_SEC
from agent_reach.caller.transfers import AnyFile, Destination, Source, Transfers
from agent_reach.protocol.files import File


class FileMethods(Attempt, ABC):
    def upload(
        self, source: Source, *, name: str | None = None, media_type: str | None = None
    ) -> File:
        """Store a path's content, bytes or a binary stream, as a file of this hop's tree.

        A later attempt that uploads the same gets the same File, and so finds its calls again.
        """
        options = {"name": name, "media_type": media_type}
        return self._block_on("aupload", lambda: self.aupload(source, **options))

    async def aupload(
        self, source: Source, *, name: str | None = None, media_type: str | None = None
    ) -> File:
        with await self._acting():
            return await self._transfers().upload(source, name, media_type)

    @overload
    def download(self, file: AnyFile, to: None = None) -> bytes: ...

    @overload
    def download(self, file: AnyFile, to: str | os.PathLike[str]) -> Path: ...

    @overload
    def download(self, file: AnyFile, to: IO[bytes]) -> None: ...

    def download(self, file: AnyFile, to: Destination | None = None) -> Any:
        """The bytes of a file of this tree; or write them `to` a path, a folder or a stream."""
        return self._block_on("adownload", lambda: self.adownload(file, to))

    @overload
    async def adownload(self, file: AnyFile, to: None = None) -> bytes: ...

    @overload
    async def adownload(self, file: AnyFile, to: str | os.PathLike[str]) -> Path: ...

    @overload
    async def adownload(self, file: AnyFile, to: IO[bytes]) -> None: ...

    async def adownload(self, file: AnyFile, to: Destination | None = None) -> Any:
        with await self._acting():
            return await self._transfers().download(file, to)

    def _transfers(self) -> Transfers:
        return Transfers(self._router, RETRY_SEC, self.hop_token)

    @abstractmethod
    async def _acting(self) -> contextlib.AbstractContextManager[None]: ...
