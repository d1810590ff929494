"""The `link` transport: one WebSocket to an instance carries all its attempts.

It saves an HTTP exchange per hop, carries notes and cancels, and closes the moment the agent dies.

It does not close when a NAT forgets it, or when the agent's event loop is blocked, so it is pinged.
The two are told apart by dialling again: only in the first case does a new link open.
"""

import asyncio
import contextlib
import time
from functools import cached_property

import aiohttp

from agent_reach.net.http import describe
from agent_reach.net.link import LinkEnd
from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol import codec, frames
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.frames import Kind
from agent_reach.protocol.hops import HopRequest, Note
from agent_reach_router.transports.channel import (
    CONNECT_TIMEOUT_SEC,
    HANDED_BACK,
    SILENCE_SEC,
    Channel,
    Listener,
    TransportError,
)

_ERRORS: dict[int, TransportError] = {
    Kind.BUSY: TransportError("busy", "the agent is busy"),
    Kind.HANDED_BACK: HANDED_BACK,
    Kind.UNKNOWN: TransportError("connection_lost", "the agent has no record of this attempt"),
}
_DROPPED = TransportError("connection_lost", "the link to the agent closed in mid-hop")
_UNREAD = TransportError(
    "unreachable", "the agent has stopped answering, and had not read this hop"
)
_DIAL_FAULTS = aiohttp.ClientError, TimeoutError, ValueError
_PING_EVERY_SEC = 10
# A hop goes behind a ping of its own if the last is this old. Until that is answered, it is unread.
_PING_BEFORE_HOP_SEC = 0.1
_POLL_EVERY_SEC = 0.5

Socket = aiohttp.ClientWebSocketResponse


class _Pings:
    """One is out at a time."""

    def __init__(self, link: LinkEnd) -> None:
        self.sent_at, self.is_out = 0.0, False
        self.behind: set[str] = set()  # the hops that were sent after it
        self.wakeup = Wakeup()
        self._link = link

    def send_if_older_than(self, sec: float) -> None:
        if not self.is_out and (now := time.monotonic()) - self.sent_at >= sec:
            self.sent_at, self.is_out = now, True
            self._link.ping()
            self.wakeup.set()

    def answered(self) -> None:
        self.is_out = False
        self.behind.clear()


class LinkChannel(Channel):
    _link: LinkEnd | None = None
    _pings: _Pings
    _carrier: asyncio.Task[None] | None = None
    _frames_heard = 0
    # It doubles with each link that is replaced, or a hop that is slow to send would never arrive.
    _silence_limit_sec: float = SILENCE_SEC

    @cached_property
    def _repeatable(self) -> dict[str, HopRequest]:
        return {}

    def run(self, request: HopRequest, listener: Listener, *, may_repeat: bool) -> None:
        self.listeners[request.hop_token] = listener
        link = self._dialled()
        self._pings.send_if_older_than(_PING_BEFORE_HOP_SEC)
        if may_repeat:
            self._repeatable[request.hop_token] = request
            if self._pings.is_out:
                self._pings.behind.add(request.hop_token)
        link.send(Kind.RUN, request.hop_token, self._stamped(request))

    def fetch(self, request: HopRequest, listener: Listener) -> None:
        self.listeners[request.hop_token] = listener
        self._dialled().send(Kind.FETCH, request.hop_token)

    def detach(self, hop_token: str, *, over: bool) -> None:
        still_runs = self.listeners.pop(hop_token, None) is not None
        self._repeatable.pop(hop_token, None)
        if over and self._link is not None:
            (self._link.send if still_runs else self._link.send_lazily)(Kind.RELEASE, hop_token)

    def close(self) -> None:
        if self._carrier is not None:
            self._carrier.cancel()

    def _dialled(
        self, cut_off: frozenset[str] = frozenset(), socket: Socket | None = None
    ) -> LinkEnd:
        if self._link is None:
            self._link = LinkEnd()
            self._pings = _Pings(self._link)
            self._carrier = self._jobs.spawn(self._carry(self._link, cut_off, socket))
        return self._link

    async def _carry(self, link: LinkEnd, cut_off: frozenset[str], socket: Socket | None) -> None:
        """`cut_off` holds the attempts that were open when the link before this one dropped."""
        failure = successor = None
        try:
            socket = socket or await self._dial()
        except _DIAL_FAULTS as error:
            failure = TransportError(
                "unreachable", f"cannot open a link to the agent: {describe(error)}"
            )
        else:
            successor = await self._use(link, socket)
        finally:
            self._link = None
        for hop_token in () if successor else cut_off:
            self._end(hop_token, _DROPPED)
        if failure is not None:
            self.end_all(failure)
        elif self.listeners or successor:  # the agent may be alive and working, so ask once more
            link = self._dialled(frozenset(self.listeners), successor)
            for hop_token in self.listeners:
                if successor and (request := self._repeatable.get(hop_token)):
                    link.send(Kind.RUN, hop_token, self._stamped(request))  # it may not have come
                else:
                    link.send(Kind.FETCH, hop_token)

    async def _use(self, link: LinkEnd, socket: Socket) -> Socket | None:
        """Until it closes, or has gone silent and is to be replaced by the socket returned."""
        pings = self._pings

        def on_pong() -> None:
            pings.answered()
            self.on_silence(False)

        link.on_pong = on_pong
        reading = asyncio.create_task(link.run(socket, self._receive))
        watching = asyncio.create_task(self._replace_when_dead(pings))
        try:
            await asyncio.wait([reading, watching], return_when=asyncio.FIRST_COMPLETED)
            return watching.result() if watching.done() else reading.result()
        finally:
            reading.cancel()
            watching.cancel()
            self.on_silence(False)
            self._jobs.spawn(socket.close())

    async def _replace_when_dead(self, pings: _Pings) -> Socket:
        """Silence is counted in this loop's turns, so that a stall of the router is not blamed."""
        quiet_sec = 0.0
        while True:
            heard, ping = self._frames_heard, pings.sent_at
            if not pings.is_out:
                await pings.wakeup.wait(_PING_EVERY_SEC)
                pings.send_if_older_than(_PING_EVERY_SEC)
            await asyncio.sleep(_POLL_EVERY_SEC)
            is_quiet = pings.is_out and (heard, ping) == (self._frames_heard, pings.sent_at)
            quiet_sec = quiet_sec + _POLL_EVERY_SEC if is_quiet else 0.0
            if quiet_sec < SILENCE_SEC:
                continue
            self.on_silence(True)
            while pings.behind:
                self._end(pings.behind.pop(), _UNREAD)
            if quiet_sec >= self._silence_limit_sec:
                with contextlib.suppress(*_DIAL_FAULTS):
                    socket = await self._dial()
                    if pings.is_out and ping == pings.sent_at:
                        self._silence_limit_sec *= 2
                        return socket
                    self._jobs.spawn(socket.close())

    async def _dial(self) -> Socket:
        max_bytes = self._config.current.limits.max_body_bytes
        async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
            return await self._session.ws_connect(
                self.runtime.endpoint,
                protocols=[frames.SUBPROTOCOL],
                headers=self._headers(),
                max_msg_size=max_bytes + 2 * frames.BATCH_BYTES,
                timeout=aiohttp.ClientWSTimeout(ws_close=1),
                autoping=False,
            )

    def _receive(self, kind: int, hop_token: str, body: bytes) -> None:
        self._frames_heard += 1
        if kind == Kind.ANSWER:
            self._silence_limit_sec = SILENCE_SEC
            self._end(hop_token, self._read_answer(body))
        elif kind in _ERRORS:
            self._end(hop_token, _ERRORS[kind])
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
