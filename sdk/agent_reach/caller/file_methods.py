"""The client's methods for files."""

import os
from pathlib import Path
from typing import IO, Any, overload

from agent_reach.caller.transfers import AnyFile, Destination, Source, Transfers
from agent_reach.net.remote import Remote
from agent_reach.protocol.files import File


class FileMethods:
    _router: Remote
    _retry_sec: float

    async def upload(
        self, source: Source, *, name: str | None = None, media_type: str | None = None
    ) -> File:
        """Store a path's content, bytes or a binary stream. The result goes anywhere in a payload.

        `name` defaults to the path's, and `media_type` to a guess from the name.
        """
        return await Transfers(self._router, self._retry_sec).upload(source, name, media_type)

    @overload
    async def download(self, file: AnyFile, to: None = None) -> bytes: ...

    @overload
    async def download(self, file: AnyFile, to: str | os.PathLike[str]) -> Path: ...

    @overload
    async def download(self, file: AnyFile, to: IO[bytes]) -> None: ...

    async def download(self, file: AnyFile, to: Destination | None = None) -> Any:
        """The file's bytes; or write them `to` a path, a folder or a stream, piece by piece."""
        return await Transfers(self._router, self._retry_sec).download(file, to)
