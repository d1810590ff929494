"""The `connect` transport: the agent opens the link.

The router cannot dial to ask whether an agent lives. So when a link drops, its attempts wait a
while for the next one, which may come to another router.
"""

import asyncio

from agent_reach.net.link import Socket
from agent_reach.protocol import codec, frames
from agent_reach.protocol.frames import Kind, LinkTerms
from agent_reach.protocol.hops import HopRequest
from agent_reach_router.transports.channel import Listener, TransportError
from agent_reach_router.transports.link import Link, LinkChannel

NOT_CONNECTED = TransportError("unreachable", "the agent is not connected to any router")
_PING_EVERY_SEC = 5


class AcceptedChannel(LinkChannel):
    has_said_bye = False
    _carrier: asyncio.Task[None] | None = None

    @property
    def has_link(self) -> bool:
        return self._link is not None

    def run(self, request: HopRequest, listener: Listener, *, may_repeat: bool) -> None:
        self.listeners[request.hop_token] = listener
        if self._link is not None and not self.has_said_bye:
            self._send(self._link, request, may_repeat=may_repeat)
        elif may_repeat:
            self._repeatable[request.hop_token] = request

    def fetch(self, request: HopRequest, listener: Listener) -> None:
        self.listeners[request.hop_token] = listener
        if self._link is not None:
            self._link.send(Kind.FETCH, request.hop_token)

    def close(self) -> None:
        if self._carrier is not None:
            self._carrier.cancel()
            self._link = self._carrier = None
            self.on_silence(True)

    def hand_over_all(self, router_id: str) -> None:
        while self.listeners:
            self.listeners.popitem()[1].on_moved(router_id)

    async def carry(self, socket: Socket, terms: LinkTerms) -> None:
        """Until the socket closes, or another takes its place."""
        self.close()
        self.has_said_bye = False
        link = self._link = Link(frames.pack(Kind.PING, "", codec.to_json(terms)))
        link.ping_if_older_than(0)
        self._ask_again(link, may_not_have_come=True)
        self.on_silence(False)
        carrier = self._carrier = self._jobs.spawn(link.run(socket, self._receive))
        watching = self._jobs.spawn(self._keep_pinging(link))
        try:
            await asyncio.wait([carrier])
        finally:
            watching.cancel()
            if self._carrier is carrier:
                self.close()

    async def _keep_pinging(self, link: Link) -> None:
        """A silent link is kept: if it is dead, the agent finds that out too, and dials again."""
        async for _ in self._silences(link, _PING_EVERY_SEC):
            pass

    def _receive(self, kind: int, hop_token: str, body: bytes) -> None:
        super()._receive(kind, hop_token, body)
        if kind == Kind.PONG and self._link is not None and not self.has_said_bye:
            self._on_pong(self._link)
        elif kind == Kind.BYE and self._link is not None:
            self.has_said_bye = True
            self._link.send(Kind.BYE, "")
            self.on_silence(True)
