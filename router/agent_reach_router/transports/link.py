"""The `link` transport: one WebSocket to an instance carries all its attempts.

It saves an HTTP exchange per hop, carries notes and cancels, and closes the moment the agent dies.
"""

import asyncio
import time

import aiohttp

from agent_reach.net.http import describe
from agent_reach.net.link import LinkEnd
from agent_reach.protocol import codec, frames
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.frames import Kind
from agent_reach.protocol.hops import HopRequest, Note
from agent_reach_router.transports.channel import (
    CONNECT_TIMEOUT_SEC,
    HANDED_BACK,
    Channel,
    Listener,
    Mishap,
)

_MISHAPS: dict[int, Mishap] = {
    Kind.BUSY: Mishap("busy", "the agent is busy"),
    Kind.HANDED_BACK: HANDED_BACK,
    Kind.UNKNOWN: Mishap("connection_lost", "the agent has no record of this attempt"),
}
_DROPPED = Mishap("connection_lost", "the link to the agent closed in mid-hop")


class LinkChannel(Channel):
    _link: LinkEnd | None = None
    _carrier: asyncio.Task[None] | None = None

    def run(self, request: HopRequest, listener: Listener) -> None:
        self.listeners[request.hop_token] = listener
        self._dialled().send(Kind.RUN, request.hop_token, self._stamped(request))

    def fetch(self, hop_token: str, listener: Listener) -> None:
        self.listeners[hop_token] = listener
        self._dialled().send(Kind.FETCH, hop_token)

    def detach(self, hop_token: str, *, over: bool) -> None:
        still_runs = self.listeners.pop(hop_token, None) is not None
        if over and self._link is not None:
            (self._link.send if still_runs else self._link.send_unhurried)(Kind.RELEASE, hop_token)

    def close(self) -> None:
        if self._carrier is not None:
            self._carrier.cancel()

    def _dialled(self, cut_off: frozenset[str] = frozenset()) -> LinkEnd:
        if self._link is None:
            self._link = LinkEnd()
            self._carrier = self._jobs.spawn(self._carry(self._link, cut_off))
        return self._link

    async def _carry(self, link: LinkEnd, cut_off: frozenset[str]) -> None:
        """`cut_off` holds the attempts that were open when the link before this one dropped."""
        failure = None
        try:
            socket = await self._dial()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            failure = Mishap("unreachable", f"cannot open a link to the agent: {describe(error)}")
        else:
            try:
                await link.run(socket, self._receive)
            finally:
                self._jobs.spawn(socket.close())
        finally:
            self._link = None
        for hop_token in cut_off:
            self._end(hop_token, _DROPPED)
        if failure is not None:
            self.end_all(failure)
        elif self.listeners:  # the agent may be alive and working, so ask once more
            link = self._dialled(frozenset(self.listeners))
            for hop_token in self.listeners:
                link.send(Kind.FETCH, hop_token)

    async def _dial(self) -> aiohttp.ClientWebSocketResponse:
        max_bytes = self._config.current.limits.max_body_bytes
        async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
            return await self._session.ws_connect(
                self.runtime.endpoint,
                protocols=[frames.SUBPROTOCOL],
                headers=self._headers(),
                max_msg_size=max_bytes + 2 * frames.BATCH_BYTES,
                timeout=aiohttp.ClientWSTimeout(ws_close=1),
            )

    def _receive(self, kind: int, hop_token: str, body: bytes) -> None:
        if kind == Kind.ANSWER:
            self._end(hop_token, self._read_answer(body))
        elif kind in _MISHAPS:
            self._end(hop_token, _MISHAPS[kind])
        elif kind == Kind.DELAYED:
            self._agent_clock.set(body, time.monotonic())
            if hop_token in self.listeners:
                self._dialled().send(Kind.CONFIRM, hop_token, body)
        elif kind == Kind.NOTE and (listener := self.listeners.get(hop_token)):
            try:
                note = codec.parse(body, Note, self._config.current.limits.max_nesting)
            except InvalidRequest as error:
                note = Note("log", {"level": "warning", "message": f"a note was dropped: {error}"})
            listener.on_note(note)
