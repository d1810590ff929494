"""The settings in force. A reload checks the whole file, then swaps one pointer."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from agent_reach.protocol.errors import Conflict
from agent_reach_hosting import log, settings_file, truncation
from agent_reach_hosting.jwts import Verifier
from agent_reach_hosting.omissions import WAIT_FOR_KEY_SEC, Omissions
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings_file import SettingsError

_FIXED_AT_START = (
    "data_dir",
    "service_token",
    "tls",
    "limits.client_timeout_sec",
    "registry.listen",
    "registry.ttl_sec",
    "registry.region",
    "registry.peers",
    "registry.router_urls",
    "router.listen",
    "router.registry_urls",
    "router.journal",
    "router.files",
    "router.rate_limit_store",
)
# The file must read the same twice, this far apart, so that a half-written one is not taken.
_POLL_EVERY_SEC = 0.3


class Config:
    """Read `current` once per request: it never changes in place."""

    def __init__(
        self, settings: Settings, path: Path | None = None, generated_token: str | None = None
    ) -> None:
        self.current = settings
        self.service_token = settings.service_token or generated_token
        # Called when the settings or the JWT issuer's keys have changed, before anything else runs.
        self.on_change: list[Callable[[], None]] = []
        self.omissions = Omissions(settings, time.time())
        self._path = path
        self._tried = self._content()  # what the file held when it was last loaded
        self._taken = self._tried  # and when that last worked
        self._described = self._descriptions()  # likewise, the versions of the files that it names
        self._verifier: Verifier | None = None
        self._reloading = asyncio.Lock()
        self._check(settings)

    @property
    def verifier(self) -> Verifier | None:
        """Kept across reloads that leave `jwt` alone, and with it the issuer's keys."""
        if (jwt := self.current.jwt) is None:
            return None
        if self._verifier is None or self._verifier.settings != jwt:
            self._verifier = Verifier(jwt, self.current.tls.trust, self._changed)
        return self._verifier

    async def reload(self, by: str) -> None:
        """Raises SettingsError, and keeps the last good settings, if the file will not do."""
        if self._path is None:
            raise Conflict("no_settings_file", "this service was started without a settings file")
        async with self._reloading:
            await self._reload(self._path, by)

    async def _reload(self, path: Path, by: str) -> None:
        self._tried, self._described = self._content(), self._descriptions()
        try:  # in a thread, since an OpenAPI description can take seconds
            settings = await asyncio.to_thread(settings_file.load, path, may_be_empty=False)
            self._check(settings)
            if truncation.ends_in_mid_line(self._tried or b"", self._taken or b""):
                raise SettingsError(f"{self._path} ends in mid-line; is it still being written?")
        except SettingsError as error:
            log.warning("reload_refused", by=by, detail=error.detail)
            raise
        self.omissions.note(settings, time.time())
        self.current, self._taken = self.omissions.in_force(time.time()), self._tried
        self._described = self._descriptions() | self._described
        log.info("reloaded", by=by)
        self._changed()

    async def try_reload(self, by: str) -> None:
        if self._path is not None:
            with contextlib.suppress(SettingsError):
                await self.reload(by)

    async def keep_current(self) -> None:
        """Looking at the content, unlike a file watcher, also follows symlinks that are swapped."""
        seen, due_at, seen_described = None, 0.0, self._described
        while self._path is not None:
            content = await asyncio.to_thread(self._content)
            if content and content != self._tried:
                if content != seen:
                    due_at = time.monotonic() + await self._reload_delay_sec(content)
                elif time.monotonic() >= due_at:
                    await self.try_reload("a change of the file")
            described = await asyncio.to_thread(self._descriptions)
            is_new = (
                described == seen_described and not described.items() <= self._described.items()
            )
            if is_new and content == self._tried:
                await self.try_reload("a change of an OpenAPI description")
            seen_described = described
            seen, self.current = content, self.omissions.in_force(time.time())
            await asyncio.sleep(_POLL_EVERY_SEC)

    async def _reload_delay_sec(self, content: bytes) -> float:
        if not await asyncio.to_thread(truncation.ends_in_mid_entry, content, self._taken or b""):
            return 0
        detail = "its last entry has lost its end; if that is meant, SIGHUP applies it at once"
        log.warning("reload_postponed", for_sec=WAIT_FOR_KEY_SEC, detail=detail)
        return WAIT_FOR_KEY_SEC

    def _changed(self) -> None:
        for callback in self.on_change:
            callback()

    def _content(self) -> bytes | None:
        try:
            return self._path.read_bytes() if self._path else None
        except OSError:
            return None  # an editor is replacing it

    def _descriptions(self) -> dict[str, tuple[int, ...]]:
        found: dict[str, tuple[int, ...]] = {}
        for name in (each.openapi.file for each in self.current.targets if each.openapi):
            with contextlib.suppress(OSError):
                status = Path(name).stat()
                found[name] = status.st_ino, status.st_size, status.st_ctime_ns
        return found

    def _check(self, settings: Settings) -> None:
        if self.current.agents and not settings.agents:
            raise SettingsError(
                "a reload may not remove the last identity, which would open the service"
            )
        if settings.agents and self.service_token is None:
            raise SettingsError("with identities, a service that runs alone needs `service_token`")
        for key in _FIXED_AT_START:
            if attrgetter(key)(settings) != attrgetter(key)(self.current):
                raise SettingsError(
                    f"{key} has changed, which takes a restart; nothing was reloaded"
                )
