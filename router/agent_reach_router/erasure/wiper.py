"""When an SQLite journal is wiped. That reads all of it, so one wipe serves all who wait for it."""

import asyncio
import contextlib
import sys
import time
from asyncio.subprocess import PIPE
from pathlib import Path

from agent_reach.protocol.errors import Unavailable
from agent_reach_hosting import log
from agent_reach_router.erasure import table
from agent_reach_router.journal import wipe
from agent_reach_router.journal.journal import SQLITE_FILE
from agent_reach_router.tasks.store import TaskStore

# Between two wipes, by any routers.
_REST_SEC_PER_BYTE = 1 / (32 * 2**20)
_MAX_REST_SEC = 60


class Wiper:
    def __init__(self, store: TaskStore) -> None:
        self._config, self._journal = store.config, store.journal
        settings = store.config.current
        is_sqlite = settings.router.journal == "sqlite"
        self._path = Path(settings.data_dir) / SQLITE_FILE if is_sqlite else None

    async def serve_waiting(self) -> list[str]:
        """Returns the ids of the erasures that may now finish."""
        journal, now = self._journal, time.time()
        if not await journal.read(table.due(now, ["wiping"])):
            return []
        rest_sec = self._rest_sec()
        while await journal.read(table.has_wiped_between(now - rest_sec, now)):
            await asyncio.sleep(min(rest_sec, 1))
            now = time.time()
        claim = table.claim_wipe(now, now + self._lease_sec)
        erasure_ids = await journal.write(claim, table.SUBJECT)
        if self._path and erasure_ids and not await self._wipe(self._path, erasure_ids):
            await self._keep(erasure_ids, self._lease_sec + rest_sec)
            return []
        return erasure_ids

    async def _wipe(self, path: Path, erasure_ids: list[str]) -> bool:
        command = sys.executable, "-I", "-S", wipe.__file__, path
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stderr=PIPE)
        assert process.stdin is not None
        assert process.stderr is not None
        complaint = asyncio.ensure_future(process.stderr.read())
        try:
            while not (await asyncio.wait([complaint], timeout=self._lease_sec / 4))[0]:
                await self._keep(erasure_ids, self._lease_sec)
        finally:
            if not complaint.done():
                process.stdin.close()  # at which it exits
            await process.wait()
        if process.returncode:
            log.warning("wipe_failed", detail=(await complaint).decode(errors="replace").strip())
        return not process.returncode

    async def _keep(self, erasure_ids: list[str], for_sec: float) -> None:
        with contextlib.suppress(Unavailable):  # a second wiper would only waste its time
            script = table.keep_wipe(erasure_ids, time.time() + for_sec)
            await self._journal.write(script, table.SUBJECT)

    def _rest_sec(self) -> float:
        size = self._path.stat().st_size if self._path else 0
        return min(size * _REST_SEC_PER_BYTE, _MAX_REST_SEC)

    @property
    def _lease_sec(self) -> float:
        return self._config.current.router.lease_sec
