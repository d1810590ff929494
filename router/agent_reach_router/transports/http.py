"""The `http` transport: one POST per attempt, for agents in any language."""

import asyncio
import time
from functools import cached_property

import aiohttp

from agent_reach.net.http import TooLarge, describe, read_bounded, retry_after_sec
from agent_reach.protocol import codec
from agent_reach.protocol.hops import CLOCK_HEADER, HANDED_BACK_HEADER, HopRequest
from agent_reach_hosting.settings.targets import REDACTED
from agent_reach_router.transports.channel import (
    CONNECT_TIMEOUT_SEC,
    HANDED_BACK,
    SILENCE_SEC,
    Channel,
    Listener,
    Outcome,
    TransportError,
    too_large,
)

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SEC)


class HttpChannel(Channel):
    _watch: asyncio.Task[None] | None = None
    _replies = 0

    @cached_property
    def _posts(self) -> dict[str, asyncio.Task[None]]:
        return {}

    def run(self, request: HopRequest, listener: Listener, *, may_repeat: bool) -> None:
        self.listeners[request.hop_token] = listener
        self._posts[request.hop_token] = self._jobs.spawn(self._deliver(request))
        if self._watch is None or self._watch.done():
            self._watch = self._jobs.spawn(self._watch_for_silence())

    def fetch(self, request: HopRequest, listener: Listener) -> None:
        detail = "the router changed in mid-hop, and over http it cannot ask without starting again"
        listener.on_outcome(TransportError("connection_lost", detail))

    def detach(self, hop_token: str, *, over: bool) -> None:
        """The agent sees the connection close, and learns why when it next posts a note."""
        self.listeners.pop(hop_token, None)
        if post := self._posts.pop(hop_token, None):
            post.cancel()

    def close(self) -> None:
        for job in filter(None, (*self._posts.values(), self._watch)):
            job.cancel()

    async def _watch_for_silence(self) -> None:
        """While hops are open and none is answered, a request of its own stands in for a ping."""
        is_silent = False
        while self.listeners or is_silent:
            replies = self._replies
            await asyncio.sleep(0.1 if is_silent else SILENCE_SEC)
            if is_silent or (self.listeners and replies == self._replies):
                is_silent = await self.is_frozen(SILENCE_SEC) and replies == self._replies
                self.on_silence(is_silent)

    async def _deliver(self, request: HopRequest) -> None:
        max_bytes = self._config.current.limits.max_body_bytes
        try:
            outcome = await self._post(request, max_bytes)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError) as error:
            outcome = self._cannot_dial(f"cannot connect to the agent: {describe(error)}")
        except aiohttp.ClientError as error:
            outcome = TransportError(
                "connection_lost", f"the agent did not answer: {describe(error)}"
            )
        except TooLarge:
            outcome = too_large(max_bytes)
        self._end(request.hop_token, outcome)

    async def _post(self, request: HopRequest, max_bytes: int) -> Outcome:
        headers = self._headers() | {
            "Content-Type": codec.JSON,
            "Idempotency-Key": f"{request.task_id}:{request.hop}:{request.attempt}",
        }
        if request.traceparent:
            headers["traceparent"] = request.traceparent
        async with self._session.post(
            self.runtime.endpoint,
            data=self._stamped(request),
            headers=headers,
            timeout=_TIMEOUT,
            allow_redirects=False,
        ) as response:
            self._replies, self._was_reached = self._replies + 1, True
            if reading := response.headers.get(CLOCK_HEADER):
                self._agent_clock.set(reading, time.monotonic())
            if HANDED_BACK_HEADER in response.headers:
                return HANDED_BACK
            if response.status in (429, 503):
                wait_sec = retry_after_sec(response.headers.get("Retry-After"))
                return TransportError(
                    "busy", f"the agent answered HTTP {response.status}", wait_sec
                )
            if response.status == 401:  # another process has taken the endpoint over
                return TransportError(
                    "unreachable", "the endpoint refused the instance's auth_token"
                )
            body = await read_bounded(response.content, max_bytes)
        if response.status != 200:
            if token := self.runtime.auth_token:  # a debug page may quote the request
                body = body.replace(token.encode(), REDACTED.encode())
            excerpt = body[:200].decode(errors="replace")
            return TransportError(
                "bad_reply", f"the agent answered HTTP {response.status}: {excerpt}"
            )
        return self._read_answer(body, packed="msgpack" in response.content_type)
