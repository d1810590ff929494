"""The HTTP client that the A2A and MCP SDKs are given, and what their errors mean for a hop.

Both SDKs read replies without a bound, and neither says whether a failed request was ever sent.
"""

import re
import ssl
from collections.abc import AsyncIterator, Iterator
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx2

from agent_reach.net.http import KEEPALIVE_SEC, retry_after_sec
from agent_reach_hosting.config import Config
from agent_reach_router.transports.channel import CONNECT_TIMEOUT_SEC, TransportError, too_large

_END_OF_EVENT = re.compile(rb"\n\r?\n")
_NOT_SENT = httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.TooManyRedirects
_MAX_REDIRECTS = 5
# Loading the authorities would stall the event loop at every reconnection.
_system_trust = cache(ssl.create_default_context)


class _Stopped(httpx2.TransportError):
    """A reply that the SDK is not to read."""

    def __init__(self, failure: TransportError) -> None:
        super().__init__(failure.detail)
        self.failure = failure


def open_client(headers: dict[str, str], config: Config) -> httpx2.AsyncClient:
    """With no cookies, no proxy from the environment and no limit on silence."""
    return httpx2.AsyncClient(
        transport=_Transport(config),
        headers=headers | {"Accept-Encoding": "identity"},
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_SEC),
        trust_env=False,
        follow_redirects=True,  # those that the transport lets through
        max_redirects=_MAX_REDIRECTS,
    )


def network_error(error: BaseException) -> TransportError | None:
    """If the network, or a status, is behind the error. Only a POST can have failed to start."""
    for cause in _causes(error):
        if isinstance(cause, httpx2.RequestError):
            failure = _of_request(cause)
            return failure if cause.request.method == "POST" else failure.after_start()
        if isinstance(cause, httpx2.HTTPStatusError):
            return TransportError(
                "bad_reply", f"the agent answered HTTP {cause.response.status_code}"
            )
    return None


def describe(error: BaseException) -> str:
    if failure := network_error(error):
        return failure.detail
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return " ".join(str(error).split()) or type(error).__name__


def _of_request(error: httpx2.RequestError) -> TransportError:
    if isinstance(error, _Stopped):
        return error.failure
    why = str(error) or type(error).__name__
    if not isinstance(error, _NOT_SENT):
        return TransportError("connection_lost", f"the agent did not answer: {why}")
    if any(isinstance(each, ConnectionRefusedError) for each in _causes(error)):
        why = "connection refused"
    return TransportError("unreachable", f"cannot connect to the agent: {why}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            error = error.__cause__ or error.__context__


class _Transport(httpx2.AsyncHTTPTransport):
    def __init__(self, config: Config) -> None:
        trust = config.current.tls.trust or _system_trust()
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=KEEPALIVE_SEC)
        super().__init__(verify=trust, limits=limits)
        self._config = config

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await super().handle_async_request(request)
        if failure := _refusal(response) or _stray_redirect(request, response):
            await response.aclose()
            raise _Stopped(failure)
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        is_events = response.headers.get("Content-Type", "").startswith("text/event-stream")
        max_bytes = self._config.current.limits.max_body_bytes
        response.stream = _Bounded(response.stream, max_bytes, per_event=is_events)
        return response


def _refusal(response: httpx2.Response) -> TransportError | None:
    status = response.status_code
    answered = f"the agent answered HTTP {status}"
    if status in (401, 403):
        return TransportError("unreachable", f"{answered}; check its secret or headers")
    if status in (429, 503):
        return TransportError(
            "busy", answered, retry_after_sec(response.headers.get("Retry-After"))
        )
    if status in (502, 504):
        return TransportError("connection_lost", answered)
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        return TransportError(
            "bad_reply", "the agent compressed its answer, though it was asked not to"
        )
    return None


def _stray_redirect(request: httpx2.Request, response: httpx2.Response) -> TransportError | None:
    """One that would take the credentials elsewhere, or turn a POST into a GET."""
    if not response.has_redirect_location:
        return None
    answered = f"the agent answered HTTP {response.status_code}"
    keeps_method = request.method == "GET" or response.status_code in (307, 308)
    try:
        here, there = request.url, request.url.join(response.headers["Location"])
    except httpx2.InvalidURL:
        return TransportError("bad_reply", f"{answered}, with a Location that is no URL")
    schemes = (here.scheme, "https") if here.port is None else (here.scheme,)
    if keeps_method and there.netloc == here.netloc and there.scheme in schemes:
        return None
    shown = there.copy_with(userinfo=b"", query=None, fragment=None)
    detail = f"{answered}, a redirect to {shown}, which is not followed; correct its URL"
    return TransportError("unreachable" if keeps_method else "bad_reply", detail)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, max_bytes: int, *, per_event: bool) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._per_event = per_event

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size = 0 if self._per_event and _END_OF_EVENT.search(chunk) else size + len(chunk)
            if size > self._max_bytes:
                raise _Stopped(too_large(self._max_bytes))
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
