"""Step 3, execution: one request, through its target's own pool.

Each target has its own connections and its own queue for them, so a slow one starves no other. What
matters most about a failure is whether the request can have arrived.
"""

import asyncio
import base64
import contextlib
import re
import ssl
from collections.abc import AsyncIterator, Container
from typing import Any

import aiohttp
from aiohttp.payload import Payload
from msgspec import Struct, to_builtins
from yarl import URL

from agent_reach.net.http import (
    TooLarge,
    describe,
    open_session,
    retry_after_sec,
    with_sendable_login,
)
from agent_reach.net.stalls import OnProgress, stall_timeout
from agent_reach.protocol import codec
from agent_reach.protocol.calls import Result
from agent_reach.protocol.effects import Effect, classify, is_redirect
from agent_reach.protocol.errors import AgentReachError, InvalidRequest
from agent_reach.protocol.files import File
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.settings import credentials
from agent_reach_hosting.settings.targets import REDACTED, Target
from agent_reach_router.gateway import bodies
from agent_reach_router.gateway.breaker import Circuit
from agent_reach_router.gateway.files import CallFiles
from agent_reach_router.gateway.oauth2 import NoToken, Tokens
from agent_reach_router.gateway.rules import Plan
from agent_reach_router.redaction import without_texts

_TEXT_TYPE = re.compile(
    r"text/.*|.*[/+](json|xml|yaml)|application/(x-)?(javascript|ndjson|jsonl|json-seq|yaml"
    r"|www-form-urlencoded|graphql|sql|toml|jwt)"
)
_MAX_LOCATION_CHARS = 500
_EXPOSED_HEADERS = "content-type", "location", "link", "etag"

NO_REPLY = aiohttp.ClientError, TimeoutError, TooLarge


class Outcome(Struct, frozen=True):
    effect: Effect
    error: Error | None = None
    result: Result | None = None
    retry_after_sec: float | None = None
    was_tried: bool = True

    @property
    def status(self) -> int | None:
        return self.result.status if self.result else None


def withheld(code: str, detail: str) -> Outcome:
    """The gateway itself has kept the request back."""
    return Outcome("not_applied", Error(code, detail), was_tried=False)


class Pool:
    def __init__(self, target: Target, trust: ssl.SSLContext | None) -> None:
        self.target = target
        self.circuit = Circuit(target.breaker)
        self.calls = 0  # that are here: sending, queued or between attempts
        self._queued = 0
        self._session = open_session(ssl=trust or True)
        self._connections = asyncio.Semaphore(target.max_connections)
        self._proxy = with_sendable_login(target.proxy) if target.proxy else None
        self._headers = {
            name: it for name, it in target.headers.items() if name not in target.header_templates
        }
        self._exposed = [*_EXPOSED_HEADERS, *map(str.lower, target.expose_headers)]
        self._tokens = Tokens(target.oauth2, self._request) if target.oauth2 else None
        if target.secret and target.api == "anthropic":
            self._headers["x-api-key"] = target.secret
        elif target.secret:
            self._headers["Authorization"] = f"Bearer {target.secret}"
        connect_sec, self._read_sec = target.connect_timeout_ms / 1000, target.timeout_ms / 1000
        # A call keeps its own time, since a file may take any while as long as it moves.
        self._timeout, self._open_ended = (
            aiohttp.ClientTimeout(
                total=total,
                connect=connect_sec,
                sock_read=self._read_sec,
                ceil_threshold=float("inf"),
            )
            for total in (target.longest_request_sec, None)
        )

    @property
    def is_full(self) -> bool:
        return self.calls > self.target.max_connections + self.target.max_queued

    @property
    def must_wait(self) -> bool:
        return self.calls > self.target.max_connections

    async def connect(self) -> Outcome | None:
        """Wait for a turn, to be given back with `disconnect`. Says why, if there is none."""
        if not self._connections.locked():
            await self._connections.acquire()
            return None
        # Not `is_full`, which also counts calls that are about to be refused.
        if self._queued < self.target.max_queued:
            self._queued += 1
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.target.queue_timeout_ms / 1000):
                        await self._connections.acquire()
                        return None
            finally:
                self._queued -= 1
        detail = f"no connection to {self.target.id} came free (see max_connections and max_queued)"
        return withheld("target_busy", detail)

    def disconnect(self) -> None:
        self._connections.release()

    def request(
        self, method: str, url: URL, body: bytes | Payload | None, headers: dict[str, str]
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._request(method, url, body, headers | self._headers)

    def _request(
        self,
        method: str,
        url: URL,
        body: bytes | Payload | None,
        headers: dict[str, str],
        timeout: aiohttp.ClientTimeout | None = None,
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.request(
            method,
            url,
            data=body,
            headers=headers,
            timeout=timeout or self._timeout,
            allow_redirects=False,
            proxy=self._proxy,
            ssl=self.target.tls or True,
        )

    async def send(
        self, plan: Plan, headers: dict[str, str], files: CallFiles, max_nesting: int
    ) -> Outcome:
        """A 401 says that nothing was done, so it is safe to send the request with a new token."""
        if self._tokens is None:
            return await self._send(plan, headers, files, max_nesting)
        try:
            token = await self._tokens.current()
            outcome = await self._send(plan, headers, files, max_nesting, token)
            if outcome.status != 401:
                return outcome
            token = await self._tokens.replace(token)
        except NoToken as error:
            detail = f"the token_url of {self.target.id} gave no token: {error}"
            return Outcome("not_applied", Error("token_failed", detail), None, error.pause_sec)
        return await self._send(plan, headers, files, max_nesting, token)

    async def _send(
        self,
        plan: Plan,
        headers: dict[str, str],
        files: CallFiles,
        max_nesting: int,
        token: str | None = None,
    ) -> Outcome:
        headers = headers | {"Authorization": f"Bearer {token}"} if token else headers
        target, headers = self.target, headers | self._headers
        try:
            async with stall_timeout(target.longest_request_sec) as on_progress:
                data, where = bodies.payload_of(plan, files, on_progress), (plan.method, plan.url)
                async with self._request(*where, data, headers, self._open_ended) as response:
                    body = await self._read(response, plan, files, on_progress, token)
        except NO_REPLY as error:
            return self.no_reply(error)
        except AgentReachError as error:
            code = "reply_too_large" if error.code == "file_too_large" else error.code
            detail = f"the reply of {target.id} cannot be kept: {error.detail}"
            return Outcome("perhaps_applied", Error(code, detail))
        pause_sec = retry_after_sec(response.headers.get("Retry-After"))
        effect = classify(
            response.status,
            is_read=plan.is_read,
            has_retry_after=pause_sec is not None,
            retry_statuses=target.retry.statuses,
        )
        secrets, given = self._secrets(token), response.headers
        shown = {it: _text(", ".join(given.getall(it))) for it in self._exposed if it in given}
        value = (
            to_builtins(body)
            if isinstance(body, File)
            else _data(body, response, max_nesting, secrets)
        )
        result = Result(response.status, value, without_texts(shown, secrets))
        return Outcome(effect, self._error_of(response, effect, secrets), result, pause_sec)

    async def _read(
        self,
        response: aiohttp.ClientResponse,
        plan: Plan,
        files: CallFiles,
        on_progress: OnProgress,
        token: str | None,
    ) -> bytes | File:
        """Only a success becomes a file. Text never does unasked, as its reader expects a value."""
        content, start = response.content, bytearray()
        read_by = asyncio.get_running_loop().time() + self._read_sec
        is_success = 200 <= response.status < 300 and response.status != 204
        if not (is_success and plan.reply == "file"):
            if content.is_eof():  # as most are, so no timer is needed
                start += content.read_nowait()
            while not content.at_eof() and len(start) <= self.target.max_reply_bytes:
                async with asyncio.timeout_at(read_by):
                    start += await content.readany()
            if len(start) <= self.target.max_reply_bytes:
                return bytes(start)
            if not is_success or _may_be_text(start, response):
                raise TooLarge

        async def chunks() -> AsyncIterator[bytes]:
            yield bytes(start)
            async for chunk in content.iter_any():
                on_progress(len(chunk))
                yield chunk

        return await files.keep(response, chunks(), self._secrets(token))

    async def close(self) -> None:
        if self._tokens:
            self._tokens.close()
        await self._session.close()

    def _secrets(self, token: str | None) -> list[str]:
        """By the time of a slow reply, its request's token may be no recent one."""
        if not (token and self._tokens):
            return self.target.secrets
        return [*self.target.secrets, *credentials.to_redact([token, *self._tokens.recent])]

    def _error_of(
        self, response: aiohttp.ClientResponse, effect: Effect, secrets: list[str]
    ) -> Error | None:
        """A 4xx is the target's answer, and its body says the rest."""
        detail = f"{self.target.id} answered HTTP {response.status}"
        if effect != "applied" and is_redirect(response.status):
            location = _text(response.headers.get("Location", "nowhere"))
            location = without_texts(location, secrets)[:_MAX_LOCATION_CHARS]
            return Error("redirected", f"{detail}, a redirect to {location}, which is not followed")
        return None if effect in ("applied", "refused") else Error("target_error", detail)

    def no_reply(self, error: Exception) -> Outcome:
        """aiohttp's own words may hold the URL, and with it parameters, so few are passed on."""
        name, target = self.target.id, self.target
        match error:
            case aiohttp.ConnectionTimeoutError():
                limit_ms = target.connect_timeout_ms
                detail = f"{name} is not connected after connect_timeout_ms ({limit_ms})"
                return Outcome("not_applied", Error("connect_timeout", detail))
            case aiohttp.ClientSSLError():
                return Outcome(
                    "not_applied", Error("tls_failed", f"{name}: {describe(error)} (see ca_file)")
                )
            case aiohttp.ClientConnectorError():
                return Outcome(
                    "not_applied",
                    Error("connect_failed", f"cannot connect to {name}: {describe(error)}"),
                )
            case aiohttp.ClientHttpProxyError():
                return Outcome(
                    "not_applied",
                    Error("connect_failed", f"the proxy answered HTTP {error.status}"),
                )
            case TimeoutError():
                detail = f"no reply from {name} within timeout_ms ({target.timeout_ms})"
                return Outcome("perhaps_applied", Error("read_timeout", detail))
            case TooLarge():
                detail = (
                    f"the reply of {name} is larger than max_reply_bytes ({target.max_reply_bytes})"
                    + ("" if target.api else "; an action with `reply: file` takes more")
                )
                return Outcome("perhaps_applied", Error("reply_too_large", detail))
        detail = f"the connection to {name} broke, or its reply did ({type(error).__name__})"
        return Outcome("perhaps_applied", Error("connection_lost", detail))


class Pools:
    """A reload that changes a target gives it a new pool. The old one closes once it is idle."""

    def __init__(self, trust: ssl.SSLContext | None) -> None:
        self._trust = trust
        self._current: dict[str, Pool] = {}
        self._outdated: set[Pool] = set()

    def of(self, target_id: str) -> Pool | None:
        return self._current.get(target_id)

    @property
    def longest_request_sec(self) -> float:
        pools = (*self._current.values(), *self._outdated)
        return max((each.target.longest_request_sec for each in pools if each.calls), default=0)

    def enter(self, target: Target) -> Pool:
        """Count a call in, until it lowers the pool's `calls` again."""
        pool = self._current.get(target.id)
        if pool is None or (pool.target is not target and pool.target != target):
            if pool is not None:
                self._outdated.add(pool)
            pool = self._current[target.id] = Pool(target, self._trust)
        pool.target = target
        pool.calls += 1
        return pool

    async def tidy(self, target_ids: Container[str]) -> None:
        for target_id in [each for each in self._current if each not in target_ids]:
            self._outdated.add(self._current.pop(target_id))
        for pool in [each for each in self._outdated if not each.calls]:
            self._outdated.remove(pool)
            await pool.close()

    async def close(self) -> None:
        for pool in (*self._current.values(), *self._outdated):
            await pool.close()


def _text(header: str) -> str:
    """aiohttp gives bytes that are not UTF-8 as surrogates, which JSON cannot hold."""
    return header.encode(errors="replace").decode()


def _may_be_text(body: bytes | bytearray, response: aiohttp.ClientResponse) -> bool:
    is_untyped = "Content-Type" not in response.headers
    return bool(_TEXT_TYPE.fullmatch(response.content_type)) or (is_untyped and 0 not in body)


def _data(
    body: bytes, response: aiohttp.ClientResponse, max_nesting: int, secrets: list[str]
) -> Any:
    """JSON or text if the reply's type allows that, and it decodes; else its bytes, in base64."""
    kind = response.content_type
    if not body:
        return None
    if _may_be_text(body, response):
        with contextlib.suppress(LookupError, ValueError):
            text = body.decode(response.charset or "utf-8").encode()
            if kind.endswith("json"):
                with contextlib.suppress(InvalidRequest):
                    return without_texts(codec.parse(text, object, max_nesting), secrets)
            return without_texts(text.decode(), secrets)
    for secret in secrets:
        body = body.replace(secret.encode(), REDACTED.encode())
    return {"content_type": kind, "base64": base64.b64encode(body).decode()}
