"""The bytes of files, through obstore. Its faults become Unavailable, with the cause in the log."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, Unavailable
from agent_reach_hosting import log
from agent_reach_hosting.settings import Settings
from agent_reach_router.redaction import without_texts

if TYPE_CHECKING:
    from obstore.store import ObjectStore

# An upload holds its parts in flight and the one that it is filling. S3 takes no smaller ones, and
# at most 10,000.
_PART_BYTES, _PARTS_AT_ONCE, _MAX_PARTS = 5 * 2**20, 2, 10_000
_READ_BYTES = 256 * 1024
# obstore's own timeout is 30 seconds for a whole request, which a large download outlasts.
_CLIENT = {"timeout": "7d", "read_timeout": "120s"}
_CLIENT_KEYS = {*_CLIENT, "allow_http", "connect_timeout", "proxy_url"}
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=150)}


class Blobs:
    def __init__(self, settings: Settings) -> None:
        self._settings = given = settings.router.files
        default = Path(settings.data_dir) / "files"
        self._folder = None if given.url else Path(given.store or default).absolute()

    def check_settings(self) -> None:
        """It connects to nothing."""
        if self._settings.url:
            try:
                _ = self._store
            except Exception as error:
                detail = f"router.files cannot be used: {self._cause(error)}"
                raise AgentReachError("invalid_settings", detail) from None

    @cached_property
    def id(self) -> str:
        """The same for routers that see the same store, wherever they have mounted a folder."""
        if self._folder is None:
            return codec.digest((self._settings.url or "").rstrip("/"))
        marker, own = self._folder / ".id", secrets.token_hex(16)
        draft = self._folder / f".id-{own}"
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_text(own)
            try:
                os.link(draft, marker)  # of several that start at once, the first wins
            except OSError:
                if not marker.exists():  # it has no links
                    draft.replace(marker)
            draft.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            return marker.read_text()
        return own

    async def put(self, file_id: str, chunks: AsyncIterable[bytes], max_bytes: int) -> None:
        """What `chunks` raises is raised once the bytes so far are an object, to be removed.

        obstore would leave the parts of a broken upload in the bucket, where no listing shows them.
        """
        raised: list[Exception] = []

        async def until_fault() -> AsyncIterator[bytes]:
            try:
                async for chunk in chunks:
                    yield chunk
            except Exception as error:
                raised.append(error)

        part_bytes = max(_PART_BYTES, max_bytes // _MAX_PARTS + 1)
        with self._faults():
            try:
                await self._store.put_async(
                    _key(file_id),
                    until_fault(),
                    chunk_size=part_bytes,
                    max_concurrency=_PARTS_AT_ONCE,
                )
            except Exception:
                if not raised:
                    raise
            if self._folder and not raised:
                await asyncio.to_thread(_flush, self._folder / _key(file_id))
        if raised:
            raise raised[0]

    async def open(self, file_id: str) -> AsyncIterator[bytes]:
        """It raises for a missing file at once, and not at the first chunk."""
        with self._faults():
            try:
                found = await self._store.get_async(_key(file_id))
            except FileNotFoundError:
                raise _missing(file_id) from None

        async def chunks() -> AsyncIterator[bytes]:
            with self._faults():
                async for chunk in found.stream(_READ_BYTES):
                    yield bytes(chunk)

        return chunks()

    async def read(self, file_id: str) -> bytes:
        """For a small file, where a protocol has no streams."""
        return b"".join([each async for each in await self.open(file_id)])

    async def check(self, file_id: str) -> None:
        with self._faults():
            try:
                await self._store.head_async(_key(file_id))
            except FileNotFoundError:
                raise _missing(file_id) from None

    async def remove(self, file_id: str) -> None:
        with self._faults(), contextlib.suppress(FileNotFoundError):
            if self._folder:  # obstore hides what an unfinished upload leaves there
                staged = self._folder / f"{_key(file_id)}#1"
                await asyncio.to_thread(staged.unlink, missing_ok=True)
            await self._store.delete_async(_key(file_id))

    @cached_property
    def _store(self) -> "ObjectStore":
        from obstore.store import LocalStore, from_url  # a router that has no files never loads it

        if self._folder:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            return LocalStore(self._folder)
        given = self._settings.options
        options: dict[str, Any] = {
            "config": {key: given[key] for key in given.keys() - _CLIENT_KEYS},
            "client_options": _CLIENT | {key: given[key] for key in given.keys() & _CLIENT_KEYS},
            "retry_config": _RETRIES,
        }
        if given.get("endpoint", "").startswith("http://"):
            options["client_options"].setdefault("allow_http", "true")
        return from_url(self._settings.url or "", **options)

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except AgentReachError:
            raise
        except Exception as error:  # obstore raises its own and the built-in ones
            log.warning("file_store_failed", detail=self._cause(error))
            detail = "the store in router.files has failed; the router's log has the cause"
            raise Unavailable("file_store_unavailable", detail) from None

    def _cause(self, error: Exception) -> str:
        hidden = [each for each in self._settings.options.values() if len(each) > 5]
        return str(without_texts(str(error).partition("\n\nDebug source")[0], hidden))[:1000]


def _key(file_id: str) -> str:
    """In 256 folders, so that none grows large."""
    return f"{file_id[-2:]}/{file_id}"


def _flush(path: Path) -> None:
    """The journal is about to promise the file, and obstore does not wait for the disk."""
    for each in (path, path.parent, path.parent.parent) if os.name == "posix" else ():
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _missing(file_id: str) -> AgentReachError:
    detail = f"the store has lost {file_id}; do all routers have the same router.files.store?"
    return AgentReachError("file_missing", detail, status=410)
