"""Uploads and downloads, for clients and hops alike. One chunk is in memory at a time."""

import asyncio
import contextlib
import io
import mimetypes
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from agent_reach.net.remote import Remote, path
from agent_reach.net.stalls import OnProgress, stall_timeout
from agent_reach.net.threads import in_thread
from agent_reach.protocol import codec
from agent_reach.protocol.calls import HOP_TOKEN_HEADER
from agent_reach.protocol.errors import InvalidRequest, Unavailable, invalid_field
from agent_reach.protocol.files import BINARY, FILE_ID, FILE_KEY, MEDIA_TYPE, File, base_name
from agent_reach.protocol.names import new_id

T = TypeVar("T")

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
Destination = str | os.PathLike[str] | IO[bytes]
AnyFile = File | Mapping[str, Any] | str  # the last two as in a record, and by its id

_CHUNK_BYTES = 1024 * 1024
_SILENCE_SEC = 120


class Transfers:
    def __init__(self, router: Remote, retry_sec: float, hop_token: str | None = None) -> None:
        self._router = router
        self._retry_sec = retry_sec
        self._headers = {HOP_TOKEN_HEADER: hop_token} if hop_token else {}

    async def upload(self, source: Source, name: str | None, media_type: str | None) -> File:
        """It is safe to repeat, as the router gives the same file for the same upload."""
        if media_type is not None and not MEDIA_TYPE.fullmatch(media_type):
            raise invalid_field("/media_type", "expected a media type, such as application/pdf")
        with _opened(source) as stream:
            own_name = getattr(stream, "name", None)
            name = name or (base_name(own_name) if isinstance(own_name, str) else "file")
            body = _Body(stream)
            headers = self._headers | {"Content-Type": media_type or _type_of(name)}
            if body.size is not None:
                headers["Content-Length"] = str(body.size)
            return await self._retrying(partial(self._send, body, name, headers))

    async def download(self, file: AnyFile, to: Destination | None) -> Any:
        """The bytes, or the path that was written, or None for a stream."""
        file_id, name = _id_and_name(file)
        if to is None:
            await self._receive(file_id, buffer := io.BytesIO())
            return buffer.getvalue()
        if not isinstance(to, str | os.PathLike):
            return await self._receive(file_id, to)
        whole = _path_for(to, name)
        if not _is_replaceable(whole):
            with whole.open("wb") as stream:
                await self._receive(file_id, stream)
            return whole
        with _replacing(whole) as stream:
            await self._receive(file_id, stream)
        return whole

    async def _send(self, body: "_Body", name: str, headers: dict[str, str]) -> File:
        try:
            async with stall_timeout(_SILENCE_SEC) as on_progress:
                chunks, target = partial(body.chunks, on_progress), path("files", name=name)
                async with self._router.open(
                    "POST", target, chunks, _SILENCE_SEC, codec.JSON, headers
                ) as response:
                    return codec.from_json(await response.read(), File)
        except (Unavailable, TimeoutError) as error:
            if body.fault:
                raise body.fault from None
            if isinstance(error, Unavailable):
                raise
            raise Unavailable("unreachable", "the router has stopped reading the file") from None

    async def _receive(self, file_id: str, stream: IO[bytes]) -> None:
        written = 0

        async def fetch() -> None:
            nonlocal written
            position, target = 0, path("files", file_id)
            async with self._router.open(
                "GET", target, None, _SILENCE_SEC, "*/*", self._headers
            ) as response:
                async for chunk in response.content.iter_any():
                    if (position := position + len(chunk)) > written:  # else an earlier try had it
                        await in_thread(partial(stream.write, chunk[written - position :]))
                        written = position

        await self._retrying(fetch)

    async def _retrying(self, step: Callable[[], Awaitable[T]]) -> T:
        pauses = None
        while True:
            try:
                return await step()
            except Unavailable as error:
                pauses = pauses or self._router.pauses(self._retry_sec)
                if not error.is_outage or (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause)


class _Body:
    """A stream from where it stands, as often as it can be read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.fault: Exception | None = None  # aiohttp reports it as the network's
        self.size: int | None = None
        self._stream, self._start, self._was_read = stream, 0, False
        self._reading = threading.Lock()  # a read for a failed request may still be running
        if stream.seekable():
            self._start = stream.tell()
            self.size = max(stream.seek(0, os.SEEK_END) - self._start, 0)

    async def chunks(self, on_progress: OnProgress) -> AsyncIterator[bytes]:
        position = 0
        try:
            if self.size is None and self._was_read:
                raise OSError("the upload was cut off, and its stream cannot be read again")
            self._was_read = True
            while position != self.size and (
                chunk := await in_thread(partial(self._read, position))
            ):
                position += len(chunk)
                on_progress(len(chunk))
                yield chunk
            if position < (self.size or 0):
                raise OSError("the file has shrunk while it was being uploaded")
        except Exception as error:
            self.fault = error
            raise

    def _read(self, position: int) -> bytes:
        with self._reading:
            if self.size is None:
                return self._stream.read(_CHUNK_BYTES)
            self._stream.seek(self._start + position)
            return self._stream.read(min(_CHUNK_BYTES, self.size - position))


def _opened(source: Source) -> contextlib.AbstractContextManager[IO[bytes]]:
    if isinstance(source, str | os.PathLike):
        return open(source, "rb")
    if isinstance(source, bytes | bytearray | memoryview):
        return contextlib.nullcontext(io.BytesIO(source))
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise TypeError(f"give a path, bytes or a binary stream, not {type(source).__name__}")
    return contextlib.nullcontext(source)


def _type_of(name: str) -> str:
    kind, compression = mimetypes.guess_type(name)
    return kind if kind and not compression else BINARY


def _id_and_name(file: AnyFile) -> tuple[str, str]:
    if isinstance(file, File):
        file = {FILE_KEY: file.id, "name": file.name}
    given = file if isinstance(file, Mapping) else {FILE_KEY: file}
    if not isinstance(file_id := given.get(FILE_KEY), str) or not FILE_ID.fullmatch(file_id):
        raise InvalidRequest("not_a_file", f"expected a File or its id, not {repr(file)[:200]}")
    return file_id, str(given.get("name") or file_id)


def _path_for(to: str | os.PathLike[str], name: str) -> Path:
    """The name is its sender's, so it cannot lead out of the folder or replace what is there."""
    if not (given := Path(to)).is_dir():
        return given
    if os.path.lexists(inside := given / base_name(name)):
        raise FileExistsError(f"{inside} exists; to replace it, give that path")
    return inside


def _is_replaceable(whole: Path) -> bool:
    """Unlike a pipe, a device or a link."""
    return not whole.is_symlink() and (whole.is_file() or not whole.exists())


@contextlib.contextmanager
def _replacing(whole: Path) -> Iterator[IO[bytes]]:
    """So that half a download never has the file's name."""
    part = whole.with_name(f".{new_id()}.part")
    try:
        with part.open("xb") as stream:
            yield stream
        part.replace(whole)
    finally:
        part.unlink(missing_ok=True)
