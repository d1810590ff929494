"""A registry or a router as its clients see it: some URLs, a token, and errors of our own."""

import asyncio
import contextlib
import logging
import os
import random
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from agent_reach.net import http, sessions, tls, tracing
from agent_reach.net.tokens import Token, TokenSource
from agent_reach.protocol import codec
from agent_reach.protocol.calls import CALL_ID_HEADER
from agent_reach.protocol.errors import (
    AgentReachError,
    InvalidRequest,
    Problem,
    Unavailable,
    from_problem,
)
from agent_reach.protocol.names import Page

T = TypeVar("T")

Urls = str | Sequence[str]

logger = logging.getLogger("agent_reach")

_LOCAL_PORTS = {"registry": 8700, "router": 8701}
# A connection for each heartbeat would double a registry's work, and one lost beat does no harm.
_KEEPALIVE_SEC = {"registry": 8, "router": http.KEEPALIVE_SEC}
PACE_SEC = 0.25  # at least, from one long poll to the next
_CONNECT_SEC = 5
_PING_SEC = 10
# A service that has never answered is more likely misnamed than restarting.
_FIRST_CONTACT_SEC = 5
_NEVER_CONNECTED = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
_MAX_PROBLEM_BYTES = 1024 * 1024
_NO_UPGRADE = "; a proxy does not pass WebSockets on. Through a forward proxy, use an https:// URL"


def path(*segments: str, **query: Any) -> str:
    """An encoded path under `/v1`, with a query of the arguments that are not None."""
    pairs = urlencode({key: value for key, value in query.items() if value is not None}, doseq=True)
    encoded = "/".join(quote(segment, safe="") for segment in segments)
    return f"/v1/{encoded}?{pairs}" if pairs else f"/v1/{encoded}"


async def pace(began: float, wait_sec: float) -> None:
    """After a long poll that brought no news.

    A router that is stopping answers at once, as does one that need not wait in a state which this
    version does not know.
    """
    if (left_sec := began + min(wait_sec, PACE_SEC) - time.monotonic()) > 0:
        await asyncio.sleep(left_sec)


class Remote:
    def __init__(
        self,
        service: Literal["registry", "router"],
        urls: Urls | None,
        token: Token | None,
        trust: ssl.SSLContext | None = None,
        *,
        exists: bool = False,
        through_proxy: bool = False,
    ) -> None:
        """`exists` says that the service is known to be running somewhere.

        `through_proxy` heeds `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
        """
        local = f"http://127.0.0.1:{_LOCAL_PORTS[service]}"
        urls = urls or os.environ.get(f"AGENT_REACH_{service.upper()}") or local
        self._service = service
        self._urls = [
            self._base(url) for url in (urls.split(",") if isinstance(urls, str) else urls)
        ]
        self._proxies = {url: http.proxy_for(url) for url in self._urls} if through_proxy else {}
        self.tokens = TokenSource(token)
        ca_file = os.environ.get("AGENT_REACH_CA_FILE")
        self._trust = trust or (tls.trusting(ca_file) if ca_file else None)
        self._exists = exists
        self._is_known = False
        self._was_let_in = False

    @property
    def url(self) -> str:
        """The URL in use. A failure moves it to the end of the list."""
        return self._urls[0]

    @property
    def url_count(self) -> int:
        return len(self._urls)

    async def call(
        self,
        method: str,
        target: str,
        body: Any = None,
        *,
        timeout_sec: float = 10,
        retry_sec: float = 0,
        accept: str = codec.JSON,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """Send a request that is safe to repeat, again and again while the service is away."""
        pauses = self.pauses(retry_sec)
        while True:
            try:
                async with self.open(
                    method, target, body, timeout_sec, accept, headers
                ) as response:
                    self._was_let_in = True
                    return await response.read()
            except AgentReachError as error:
                if not self._may_pass(error) or (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause)

    def serves(self, url: str) -> bool:
        return any(url.startswith(f"{base}/") for base in self._urls)

    def move_on(self, failed: str) -> None:
        if self.url == failed:
            self._urls = [*self._urls[1:], failed]

    async def skip_dead_urls(self) -> None:
        """For clients of others' making, which are given `url` and tell us of no failure."""
        if len(self._urls) > 1:
            with contextlib.suppress(AgentReachError):
                await self.call("GET", "/readyz", timeout_sec=2)

    async def walk(
        self, kind: type[T], *segments: str, retry_sec: float, **query: Any
    ) -> AsyncIterator[T]:
        """The items of a list, page after page."""
        cursor = None
        while True:
            body = await self.call(
                "GET", path(*segments, cursor=cursor, **query), retry_sec=retry_sec
            )
            page = codec.from_json(body, Page[kind])  # type: ignore[valid-type]  # built at run time
            for item in page.items:
                yield item
            if (cursor := page.next) is None:
                return

    def pauses(self, retry_sec: float) -> Iterator[float]:
        """The pauses between tries: each URL once at once, then backing off for `retry_sec`."""
        began = time.monotonic()
        yield from [0.0] * (len(self._urls) - 1)
        pause, has_warned = 0.05, False
        while (waited_sec := time.monotonic() - began) < retry_sec:
            if waited_sec >= _FIRST_CONTACT_SEC and not self._is_known and not has_warned:
                if not self._exists:
                    return
                has_warned = True
                logger.warning(
                    "no %s has answered at %s yet; is it the one?", self._service, self.url
                )
            yield pause * random.uniform(0.5, 1)
            pause = min(pause * 2, 1.0)

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        target: str,
        body: Any,
        silence_sec: float,
        accept: str,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One request. Raises the service's own error, or Unavailable if the network fails.

        A `body` that is a function gives the chunks of a stream, anew for each time it is sent.
        """
        base, data = self.url, body if body is None or callable(body) else encode(body)
        token, session = await self.tokens.get(), self._session()

        def send(token: str) -> Awaitable[aiohttp.ClientResponse]:
            return session.http.request(
                method,
                URL(base + target, encoded=True),
                data=data() if callable(data) else data,
                headers={
                    **_headers(token),
                    "Accept": accept,
                    **(headers or {}),
                    **tracing.headers(),
                },
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SEC, sock_read=silence_sec),
                allow_redirects=False,
                proxy=self._proxies.get(base),
            )

        session.requests += 1
        try:
            async with await self._renewing(send, token) as response:
                self._is_known = True
                # The gateway answers with a call's record under 403, 410 and 502 too.
                is_record = CALL_ID_HEADER in response.headers
                if response.status >= 300 and not is_record:
                    raise await self._error_of(response, base)
                yield response
        except Unavailable:
            self.move_on(base)
            raise
        except (aiohttp.ClientError, TimeoutError) as error:
            # One that hangs up was there, and may have taken the request before it died.
            self._is_known |= not isinstance(error, _NEVER_CONNECTED)
            self.move_on(base)
            raise self._unreachable(base, error) from None
        finally:
            session.requests -= 1
            session.was_used = True

    @contextlib.asynccontextmanager
    async def socket(
        self,
        target: str,
        protocol: str,
        token: str,
        headers: Mapping[str, str] | None = None,
        *,
        pings: bool = True,
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """A WebSocket. With `pings`, it closes if the service freezes. Raises Unavailable."""
        base, session = self.url, self._session()
        session.requests += 1
        try:
            async with asyncio.timeout(_CONNECT_SEC):
                socket = await session.http.ws_connect(
                    URL(base + target, encoded=True),
                    protocols=[protocol],
                    headers={**_headers(token), **(headers or {})},
                    proxy=self._proxies.get(base),
                    heartbeat=_PING_SEC if pings else None,
                    max_msg_size=0,
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                )
            self._is_known = True
            async with socket:
                yield socket
            if socket.exception():
                self.move_on(base)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(base, error) from None
        finally:
            session.requests -= 1

    async def close(self) -> None:
        await sessions.release(self, _KEEPALIVE_SEC[self._service], self._trust)

    async def _renewing(
        self, send: Callable[[str], Awaitable[aiohttp.ClientResponse]], token: str
    ) -> aiohttp.ClientResponse:
        """A long poll may outlive its token. After a 401 nothing was done, so it can go again."""
        response = await send(token)
        if response.status != 401:
            return response
        try:
            renewed = await self.tokens.get()
        except BaseException:
            response.close()
            raise
        if renewed == token:
            return response
        response.close()
        return await send(renewed)

    def _may_pass(self, error: AgentReachError) -> bool:
        """A token that has worked, and can be renewed, may only be a little late."""
        if error.status == 401:
            return self.tokens.is_renewable and self._was_let_in
        return isinstance(error, Unavailable) and error.is_outage

    def _session(self) -> sessions.SharedSession:
        return sessions.hold(self, _KEEPALIVE_SEC[self._service], self._trust)

    def _unreachable(self, base: str, error: Exception) -> Unavailable:
        proxy = self._proxies.get(base)
        where = f"{base} through the proxy {proxy.origin()}" if proxy else base
        detail = f"cannot reach the {self._service} at {where}: {http.describe(error)}"
        if not isinstance(error, aiohttp.WSServerHandshakeError):
            return Unavailable("unreachable", detail)
        return Unavailable("upgrade_refused", detail + _NO_UPGRADE * (error.status == 426))

    async def _error_of(self, response: aiohttp.ClientResponse, base: str) -> AgentReachError:
        try:
            body = await http.read_bounded(response.content, _MAX_PROBLEM_BYTES)
            problem = codec.from_json(body, Problem)
        except (ValueError, http.TooLarge):
            detail = f"{base} answered HTTP {response.status}; is it the {self._service}?"
            problem = Problem("", response.status, "unexpected_reply", detail)
        if problem.code == "not_found" or "unknown field `" in problem.detail:
            problem.detail += f"; the {self._service} may be older than this SDK, and lack this"
        return from_problem(problem, http.retry_after_sec(response.headers.get("Retry-After")))

    def _base(self, text: str) -> str:
        try:
            url = URL(text.strip())
        except ValueError as error:
            detail = f"the {self._service}'s URL {text!r} is not a URL: {error}"
            raise InvalidRequest("invalid_url", detail) from None
        if url.scheme not in ("http", "https") or not url.host:
            detail = f"the {self._service}'s URL must start with http:// or https://, not {text!r}"
            raise InvalidRequest("invalid_url", detail)
        return str(url).rstrip("/")


def _headers(token: str) -> dict[str, str]:
    return {"Content-Type": codec.JSON} | ({"Authorization": f"Bearer {token}"} if token else {})


def encode(body: Any) -> bytes:
    try:
        return codec.to_json(body)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest("not_json", str(error)) from None
