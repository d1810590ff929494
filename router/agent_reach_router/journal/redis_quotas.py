"""Rate limits counted in Redis, so that routers that share a limit need not take turns to commit.

Redis cannot join the transaction that claims a call. So the spending comes first, and the call's
keys are marked for a moment, so that repeats on their way to the journal spend nothing more.
"""

import math
import time
from collections.abc import Sequence
from typing import Literal

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from agent_reach.protocol.errors import AgentReachError
from agent_reach_hosting import log
from agent_reach_router.journal.call_writes import Key
from agent_reach_router.journal.quotas import OverQuota, Quota

_TIMEOUT_SEC = 1
_TRY_AGAIN_SEC = 5
_LONGEST_MARK_SEC = 10

# KEYS: the quotas, then the marks. ARGV: how many quotas; each one's calls and window; each mark's
# life. A quota is a list of the latest times, in ms. Returns the one used up, and the wait.
_SPEND = """
local quotas, clock = tonumber(ARGV[1]), redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
for i = quotas + 1, #KEYS do
    if redis.call('EXISTS', KEYS[i]) == 1 then return {0, 0} end
end
local worst = {0, 0}
for i = 1, quotas do
    local at = redis.call('LINDEX', KEYS[i], ARGV[2 * i] - 1)
    local wait = at and at + ARGV[2 * i + 1] - now or 0
    if wait > worst[2] then worst = {i, wait} end
end
if worst[1] > 0 then return worst end
for i = 1, quotas do
    redis.call('LPUSH', KEYS[i], now)
    redis.call('LTRIM', KEYS[i], 0, ARGV[2 * i] - 1)
    redis.call('PEXPIRE', KEYS[i], ARGV[2 * i + 1])
end
for i = quotas + 1, #KEYS do redis.call('SET', KEYS[i], '', 'PX', ARGV[quotas + 1 + i]) end
return worst
"""


class RedisQuotas:
    def __init__(self, url: str) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=16,
                timeout=_TIMEOUT_SEC,
                socket_timeout=_TIMEOUT_SEC,
                socket_connect_timeout=_TIMEOUT_SEC,
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # checks the URL's options
        except (ValueError, TypeError):
            detail = "router.rate_limit_store is not a usable URL"
            raise AgentReachError("bad_settings", detail) from None
        self._redis = Redis.from_pool(pool)
        self._spend = self._redis.register_script(_SPEND)
        self._lost_at: float | None = None

    async def spend(
        self, quotas: Sequence[Quota], keys: Sequence[Key]
    ) -> OverQuota | Literal["spent", "away"]:
        """From all the quotas, or from none."""
        if self._lost_at is not None and time.monotonic() < self._lost_at + _TRY_AGAIN_SEC:
            return "away"
        names = [f"quota:{each.key}" for each in quotas] + [f"call:{each.text}" for each in keys]
        limits = [each for _, calls, window_sec in quotas for each in (calls, _ms(window_sec))]
        lives = [_ms(min(each.for_sec or math.inf, _LONGEST_MARK_SEC)) for each in keys]
        try:
            used_up, wait_ms = await self._spend(
                [f"agent-reach:{name}" for name in names], [len(quotas), *limits, *lives]
            )
        except (RedisError, OSError) as error:
            if self._lost_at is None:
                log.warning("redis_lost", detail=str(error))
            self._lost_at = time.monotonic()
            return "away"
        if self._lost_at is not None:
            log.info("redis_found")
            self._lost_at = None
        return OverQuota(quotas[used_up - 1], wait_ms / 1000) if used_up else "spent"

    async def close(self) -> None:
        await self._redis.aclose()


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)
