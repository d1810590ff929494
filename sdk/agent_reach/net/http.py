"""aiohttp's client with its surprises turned off, and reads that have a bound."""

import contextlib
import ipaddress
import math
import time
import urllib.request
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

# Below the 5 seconds after which many servers close an idle connection.
KEEPALIVE_SEC = 4
# aiohttp's own bound is 8 kB, which a JWT with many groups or a content security policy outgrows.
# It bounds each header and their number, so a head may take the product of the two.
REQUEST_HEADER_LIMITS: dict[str, Any] = {
    "max_field_size": 32 * 1024,
    "max_line_size": 32 * 1024,
    "max_headers": 128,
}
# More, because a reply that cannot be read leaves it unknown what the request has done.
_REPLY_HEADER_LIMITS: dict[str, Any] = {
    "max_field_size": 64 * 1024,
    "max_line_size": 64 * 1024,
    "max_headers": 512,
}


class TooLarge(Exception):
    """A body went past its bound."""


def open_session(
    keepalive_sec: float = KEEPALIVE_SEC, **connector_options: Any
) -> aiohttp.ClientSession:
    """A session with no shared connection limit, no cookies, no timeout and no hidden repeats."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=keepalive_sec, **connector_options
        ),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        **_REPLY_HEADER_LIMITS,
    )
    # aiohttp sends GET, PUT and DELETE again after a disconnect, and has no public switch for it.
    session._retry_connection = False
    return session


def proxy_for(url: str) -> URL | None:
    """As the environment says. No proxy could reach this machine's loopback."""
    target = URL(url)
    host, proxy = target.host or "", urllib.request.getproxies().get(target.scheme)
    if not proxy or host == "localhost" or urllib.request.proxy_bypass(f"{host}:{target.port}"):
        return None
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return None
    return with_sendable_login(proxy if "://" in proxy else f"http://{proxy}")


def with_sendable_login(text: str) -> URL:
    """aiohttp sends a URL's user and password in Latin-1, and raises for a letter that it lacks.

    Such a login is respelt, so that what aiohttp sends is its UTF-8.
    """
    url = URL(text)
    login = url.user or "", url.password or ""
    if all(letter <= "\xff" for part in login for letter in part):
        return url
    user, password = (part.encode().decode("latin-1") for part in login)
    return url.with_user(user).with_password(password)


async def read_bounded(stream: aiohttp.StreamReader, max_bytes: int) -> bytes:
    """Read a whole body. The bound counts bytes after decompression."""
    body = bytearray()
    while not stream.at_eof():
        body += await stream.readany()
        if len(body) > max_bytes:
            raise TooLarge
    return bytes(body)


def retry_after_sec(header: str | None) -> float | None:
    """Read `Retry-After` as seconds or as a date. None if it is absent or neither."""
    if not header:
        return None
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(seconds, 0) if math.isfinite(seconds) else None


def describe(error: BaseException) -> str:
    """A network error in a few words. Timeouts have none of their own."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        fault = getattr(error.certificate_error, "verify_message", error.certificate_error)
        return f"its certificate is not trusted: {fault}"
    # These two quote the URL or the reply, and either may hold a secret.
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "Server disconnected"
    if isinstance(error, aiohttp.ClientResponseError):
        if isinstance(error.__cause__, HttpProcessingError):
            return "the reply is not HTTP, or its headers are too large"
        return f"unexpected HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return str(error) or ("timed out" if isinstance(error, TimeoutError) else type(error).__name__)
