"""Who is at the browser, and whether a form is really theirs.

The session cookie is the operator's own token, encrypted. A table of sessions would lose them at
each restart and hide them from a second registry. The token is checked anew with every request, so
revoking it ends its sessions. Only those that were signed out are listed, by the registry.
"""

import base64
import hashlib
import hmac
import secrets
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from aiohttp import web
from cryptography.fernet import Fernet, InvalidToken

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AccessDenied, InvalidRequest
from agent_reach_hosting.origins import is_https
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.soft_state import SoftStateFile
from agent_reach_registry.registry import Registry
from agent_reach_registry.sign_outs import SESSION_SEC, has_ended

_SESSION_COOKIE = "agent_reach_session"
_NONCE_COOKIE = "agent_reach_nonce"
# A browser drops a larger cookie without a word, so a long token is spread over several.
_MAX_COOKIE_BYTES = 4000
_SESSION_COOKIES = [_SESSION_COOKIE, *(f"{_SESSION_COOKIE}_{number}" for number in range(2, 7))]
_MAX_TOKEN_BYTES = 16_000  # sealed, it fits those cookies, and they fit one header
_KEY_FORMAT = 1


class _Session(NamedTuple):
    token: str
    session_id: str
    began_at: int


class Sessions:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._service_token = settings.service_token
        self._registry = registry
        path = Path(settings.data_dir, "console.key")
        self._key_file = SoftStateFile(
            path, _KEY_FORMAT, partial(codec.read, kind=str), lambda: self._key
        )

    def token_of(self, request: web.Request) -> str:
        """Empty if there is no session, or it has ended."""
        session = self._session_of(request)
        return session.token if session else ""

    async def begin(self, token: str, request: web.Request, response: web.Response) -> None:
        """In place of the session that the browser has, which it could then no longer end."""
        if len(token.encode()) > _MAX_TOKEN_BYTES:
            detail = f"this token is too long for the pages, which take {_MAX_TOKEN_BYTES:,} bytes"
            raise InvalidRequest("token_too_long", detail)
        await self.end(request, response)
        sealed = Fernet(self._key).encrypt(token.encode()).decode()
        await self._key_file.save()
        for index, start in enumerate(range(0, len(sealed), _MAX_COOKIE_BYTES)):
            name, piece = _SESSION_COOKIES[index], sealed[start : start + _MAX_COOKIE_BYTES]
            # With no path, a browser takes the sign-in page's folder: a proxy's prefix, if any.
            _set_cookie(request, response, name, piece, path="", max_age=SESSION_SEC)

    async def end(self, request: web.Request, response: web.Response) -> None:
        if session := self._session_of(request):
            await self._registry.sign_out(session.session_id, session.began_at)
        for name in request.cookies.keys() & _SESSION_COOKIES:
            _set_cookie(request, response, name, "", path="", max_age=0)

    def _session_of(self, request: web.Request) -> _Session | None:
        if not (sealed := "".join(request.cookies.get(name, "") for name in _SESSION_COOKIES)):
            return None
        fernet = Fernet(self._key)
        try:
            token = fernet.decrypt(sealed, ttl=SESSION_SEC).decode()
            # The end of its MAC. Not of its text, since base64 has several spellings of one value.
            session_id = base64.urlsafe_b64decode(sealed)[-12:].hex()
        except (InvalidToken, ValueError):
            return None
        began_at = fernet.extract_timestamp(sealed)
        if has_ended(session_id, began_at, self._registry.sign_outs):
            return None
        return _Session(token, session_id, began_at)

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


class CsrfGuard:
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
    secure = is_https(request)
    response.set_cookie(
        name, value, path=path, max_age=max_age, secure=secure, httponly=True, samesite="Lax"
    )
