"""A target's access token. However many calls need one, one request for it is in flight.

It is renewed in the background before it runs out, so that a busy target's calls never wait.
"""

import asyncio
import contextlib
import math
import re
import time
from collections import deque
from collections.abc import Callable
from urllib.parse import urlencode

import aiohttp
import msgspec
from yarl import URL

from agent_reach.net.http import TooLarge, describe, read_bounded, retry_after_sec
from agent_reach.protocol.effects import THROTTLED
from agent_reach_hosting.settings.oauth2 import OAuth2

_RENEW_AFTER, _USE_FOR = 0.75, 0.9  # of its life
_MAX_REPLY_BYTES = 2**20
# After a failure in the background, and while the target refuses every new token too.
_PAUSE_SEC = 1
_LONGEST_PAUSE_SEC = 300

Request = Callable[
    [str, URL, bytes, dict[str, str]],
    contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse],
]


class NoToken(Exception):
    """Its words hold nothing of the server's reply but an error's code."""

    def __init__(self, detail: str, pause_sec: float | None = None) -> None:
        super().__init__(detail)
        self.pause_sec = pause_sec  # if the server has said "not now"


class _Reply(msgspec.Struct):
    access_token: str = ""
    expires_in: float | None = None
    error: object = None


class Tokens:
    def __init__(self, settings: OAuth2, request: Request) -> None:
        self.recent: deque[str] = deque(maxlen=4)  # for a reply that quotes one
        self._settings = settings
        self._request = request
        self._renew_at = self._use_until = self._replace_at = -math.inf  # monotonic
        self._quiet_until = -math.inf
        self._fetching: asyncio.Task[str | NoToken] | None = None

    async def current(self) -> str:
        now = time.monotonic()
        if self._use_until <= now < self._quiet_until:
            raise NoToken("it has asked for a pause", self._quiet_until - now)
        if now >= max(min(self._renew_at, self._use_until), self._quiet_until):
            self._fetching = self._fetching or asyncio.create_task(self._fetch())
        if self._fetching is None or now < self._use_until:
            return self.recent[-1]
        if isinstance(token := await asyncio.shield(self._fetching), NoToken):
            raise NoToken(str(token), token.pause_sec)
        return token

    async def replace(self, refused: str) -> str:
        await asyncio.sleep(self._replace_at - time.monotonic() if self._is_in_use(refused) else 0)
        if self._is_in_use(refused):
            self._use_until, self._replace_at = -math.inf, time.monotonic() + _PAUSE_SEC
        return await self.current()

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()

    def _is_in_use(self, token: str) -> bool:
        return token is self.recent[-1] and self._use_until > -math.inf

    async def _fetch(self) -> str | NoToken:
        asked_at = time.monotonic()
        try:
            reply = await self._ask()
        except (NoToken, aiohttp.ClientError, TimeoutError, TooLarge) as error:
            self._renew_at = time.monotonic() + _PAUSE_SEC
            pause_sec = error.pause_sec if isinstance(error, NoToken) else None
            self._quiet_until = time.monotonic() + min(pause_sec or 0, _LONGEST_PAUSE_SEC)
            return NoToken(describe(error), pause_sec)
        finally:
            self._fetching = None
        life_sec = reply.expires_in or math.inf  # then until the target refuses it
        self._renew_at = asked_at + life_sec * _RENEW_AFTER
        self._use_until = asked_at + life_sec * _USE_FOR
        self.recent.append(reply.access_token)
        return reply.access_token

    async def _ask(self) -> _Reply:
        it = self._settings
        form = {"grant_type": "client_credentials", **it.params}
        form |= {"scope": " ".join(it.scopes)} if it.scopes else {}
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
        }
        if it.client_auth == "basic":
            headers["Authorization"] = f"Basic {it.basic_login}"
        else:
            form |= {"client_id": it.client_id, "client_secret": it.client_secret}
        async with self._request(
            "POST", URL(it.token_url), urlencode(form).encode(), headers
        ) as got:
            body, reply = await read_bounded(got.content, _MAX_REPLY_BYTES), _Reply()
        with contextlib.suppress(ValueError):  # some servers give `expires_in` as text
            reply = msgspec.json.decode(body, type=_Reply, strict=False)
        if got.status == 200 and re.fullmatch("[!-~]+", reply.access_token):
            return reply
        code = f" ({reply.error})" if re.fullmatch("(in|un)[a-z_]{5,40}", str(reply.error)) else ""
        pause_sec = retry_after_sec(got.headers.get("Retry-After")) or 0
        detail = f"it answered HTTP {got.status}{code}, with no token"
        raise NoToken(detail, pause_sec if got.status in THROTTLED else None)
