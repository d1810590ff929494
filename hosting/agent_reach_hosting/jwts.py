"""Identities that prove themselves with a JWT, checked against a key or an issuer's key set."""

import asyncio
import math
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp
import jwt

from agent_reach.net.http import TooLarge, describe, open_session, read_bounded, with_sendable_login
from agent_reach.protocol.errors import AccessDenied, Unavailable
from agent_reach.protocol.names import YEAR_SEC
from agent_reach_hosting import log
from agent_reach_hosting.settings.jwt import Jwt

_LEEWAY_SEC = 10
_KEYS_FRESH_SEC = 300
# An unknown key id prompts a fetch, but strangers must not be able to make us flood the issuer.
_FETCH_AT_MOST_EVERY_SEC = 2
_MAX_KEY_SET_BYTES = 1024 * 1024


class VerifiedJwt(NamedTuple):
    claims: dict[str, Any]
    refused_at: float  # Unix seconds: its `exp`, and the leeway for clocks that differ
    settings: Jwt
    key: object  # that its signature was checked with


class Verifier:
    def __init__(
        self, settings: Jwt, trust: ssl.SSLContext | None, on_keys_changed: Callable[[], None]
    ) -> None:
        self.settings = settings
        self._trust = trust
        self._on_keys_changed = on_keys_changed
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_at = -math.inf
        self._fetching = asyncio.Lock()

    async def verify(self, token: str) -> VerifiedJwt:
        settings = self.settings
        try:
            key: Any = settings.key or await self._key(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key,
                # From our key, never the token's, which could claim that a public key is a secret.
                algorithms=settings.algorithms if settings.key else [key.algorithm_name],
                issuer=settings.issuer,
                audience=settings.audience,
                leeway=_LEEWAY_SEC,
                options={"require": ["exp", "sub"]},
            )
        except (jwt.PyJWTError, UnicodeError, RecursionError) as error:
            raise AccessDenied(
                "unauthenticated", f"the JWT is refused: {error!r}", status=401
            ) from None
        expires_at = min(int(claims["exp"]), time.time() + YEAR_SEC)  # as much as a timer takes
        signer = settings.key or key.key
        return VerifiedJwt(claims, expires_at + _LEEWAY_SEC, settings, signer)

    def still_trusts(self, token: VerifiedJwt) -> bool:
        return token.settings == self.settings and token.key in self._trusted()

    def _trusted(self) -> list[object]:
        return [self.settings.key, *(each.key for each in self._keys.values())]

    async def _key(self, key_id: str | None) -> jwt.PyJWK:
        is_stale = time.monotonic() - self._fetched_at > _KEYS_FRESH_SEC
        if key_id not in self._keys or (is_stale and not self._fetching.locked()):
            async with self._fetching:
                if time.monotonic() - self._fetched_at > _FETCH_AT_MOST_EVERY_SEC:
                    await self._fetch()
        if not self._keys:
            raise Unavailable(
                "jwks_unavailable", "the issuer's keys cannot be fetched; see the log"
            )
        if key_id not in self._keys:
            raise jwt.InvalidTokenError("the issuer has no key with its kid")
        return self._keys[key_id]

    async def _fetch(self) -> None:
        """While the issuer is away, its last keys stay."""
        url = with_sendable_login(self.settings.jwks_url or "")
        try:
            async with (
                asyncio.timeout(5),
                open_session(ssl=self._trust or True) as session,
                session.get(url, raise_for_status=True) as response,
            ):
                body = await read_bounded(response.content, _MAX_KEY_SET_BYTES)
            keys = jwt.PyJWKSet.from_json(body.decode()).keys
        except (
            aiohttp.ClientError,
            TimeoutError,
            TooLarge,
            ValueError,
            AttributeError,
            TypeError,
            jwt.PyJWTError,
        ) as error:
            log.warning("jwks_not_fetched", detail=describe(error))
        else:
            # A key set is public, so a shared key in it proves nothing.
            keys = [key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"]
            before, self._keys = self._trusted(), {key.key_id: key for key in keys}
            if len(keys) == 1:
                self._keys[None] = keys[0]
            if before != self._trusted():
                self._on_keys_changed()
        self._fetched_at = time.monotonic()
