"""Who is at the browser, and whether a form is really theirs.

The session cookie is the operator's own token, encrypted. A table of sessions would lose them at
each restart and hide them from a second registry. The token is checked anew with every request, so
revoking it ends its sessions.
"""

import base64
import hashlib
import hmac
import secrets
from functools import cached_property
from pathlib import Path

from aiohttp import web
from cryptography.fernet import Fernet, InvalidToken

from agent_reach.protocol.errors import AccessDenied, InvalidRequest
from agent_reach.server.settings import Settings
from agent_reach.server.soft_state import SoftStateFile

SESSION_SEC = 12 * 3600

_SESSION_COOKIE = "agent_reach_session"
_NONCE_COOKIE = "agent_reach_nonce"
_MAX_COOKIE_BYTES = 4000  # a browser drops a larger one without a word
_KEY_FORMAT = 1


class Sessions:
    def __init__(self, settings: Settings) -> None:
        self._service_token = settings.service_token
        path = Path(settings.data_dir, "console.key")
        self._key_file = SoftStateFile(path, _KEY_FORMAT, str, lambda: self._key)

    def token_of(self, request: web.Request) -> str:
        """Empty if there is no session, or it has expired."""
        if not (sealed := request.cookies.get(_SESSION_COOKIE)):
            return ""
        try:
            return Fernet(self._key).decrypt(sealed, ttl=SESSION_SEC).decode()
        except (InvalidToken, ValueError):
            return ""

    async def begin(self, token: str, request: web.Request, response: web.Response) -> None:
        sealed = Fernet(self._key).encrypt(token.encode()).decode()
        if len(sealed) > _MAX_COOKIE_BYTES:
            raise InvalidRequest("token_too_long", "this token is too long to keep in a cookie")
        await self._key_file.save()
        # With no path, a browser takes the folder of the sign-in page: a proxy's prefix, if any.
        _set_cookie(request, response, _SESSION_COOKIE, sealed, path="", max_age=SESSION_SEC)

    def end(self, request: web.Request, response: web.Response) -> None:
        _set_cookie(request, response, _SESSION_COOKIE, "", path="", max_age=0)

    @cached_property
    def _key(self) -> str:
        """Registries that share a service_token share their sessions."""
        if self._service_token:
            # A slow hash, so that a cookie is no quick way to test guesses at that token.
            secret, salt = self._service_token.encode(), b"agent-reach console sessions"
            key = hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=1, dklen=32)
            return base64.urlsafe_b64encode(key).decode()
        if saved := self._key_file.load():
            return saved
        self._key_file.touch()
        return Fernet.generate_key().decode()


class FormGuard:
    """Against CSRF. Each form holds a MAC of a random cookie, keyed by the visitor's token.

    So a neighbouring site that can plant the cookie still cannot forge the form. A bearer token is
    no exemption, because a proxy may add one to whatever the browser sends.
    """

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._nonce = request.cookies.get(_NONCE_COOKIE) or secrets.token_urlsafe(18)

    def proof(self, token: str) -> str:
        key, nonce = (each.encode(errors="replace") for each in (token, self._nonce))
        return hmac.new(key, nonce, "sha256").hexdigest()

    def check(self, given: str, token: str) -> None:
        is_foreign = self._request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if is_foreign or not hmac.compare_digest(given.encode(), self.proof(token).encode()):
            detail = "this form is out of date, or came from another site; load the page again"
            raise AccessDenied("stale_form", detail)

    def remember(self, response: web.StreamResponse) -> None:
        if self._nonce != self._request.cookies.get(_NONCE_COOKIE):
            _set_cookie(self._request, response, _NONCE_COOKIE, self._nonce, path="/")


def _set_cookie(
    request: web.Request,
    response: web.StreamResponse,
    name: str,
    value: str,
    path: str,
    max_age: int | None = None,
) -> None:
    forwarded = request.headers.get("X-Forwarded-Proto", "").partition(",")[0].strip().lower()
    secure = request.secure or forwarded == "https"
    response.set_cookie(
        name, value, path=path, max_age=max_age, secure=secure, httponly=True, samesite="Lax"
    )
