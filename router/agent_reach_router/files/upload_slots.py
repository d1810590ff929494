"""Turns for large uploads, each of which holds a few of the store's parts in memory."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator

from agent_reach.protocol.errors import Unavailable
from agent_reach_hosting.config import Config

_WAITING_PER_SLOT = 8  # for each identity


class UploadSlots:
    """A sender sets its own pace, so the last quarter is kept for identities that have none."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._held: Counter[str] = Counter()
        self._waiting: Counter[str] = Counter()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def one_for(self, identity_id: str) -> AsyncIterator[None]:
        own, limit = Counter([identity_id]), self._config.current.limits.max_uploads
        if self._waiting[identity_id] >= limit * _WAITING_PER_SLOT:
            detail = f"too many of your uploads are waiting for limits.max_uploads ({limit})"
            raise Unavailable("too_many_uploads", detail, retry_after_sec=1)
        self._waiting += own
        try:
            while not self._has_room_for(identity_id):
                self._freed.clear()
                await self._freed.wait()
        finally:
            self._waiting -= own
        self._held += own
        try:
            yield
        finally:
            self._held -= own
            self._freed.set()

    def _has_room_for(self, identity_id: str) -> bool:
        limit = self._config.current.limits.max_uploads
        kept = math.ceil(limit / 4) if self._held[identity_id] else 0
        return self._held.total() < limit - kept
