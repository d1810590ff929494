"""One end of a link. Frames sent in one turn of the loop leave as one WebSocket message."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import aiohttp

from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol import frames

if TYPE_CHECKING:
    from aiohttp import web

Socket: TypeAlias = "aiohttp.ClientWebSocketResponse | web.WebSocketResponse"

_LAZY_DELAY_SEC = 0.05
_PONG = frames.pack(frames.Kind.PONG, "", b"")


class LinkEnd:
    def __init__(self) -> None:
        self._outgoing: deque[bytes] = deque()
        self._wakeup = Wakeup()
        self.backlog_bytes = 0
        self.on_pong: Callable[[], None] | None = None  # for a socket that leaves pings to us
        self._ping: bytes | None = None

    def ping(self, frame: bytes = b"") -> None:
        """A PING frame, or else the WebSocket's own. It leaves ahead of the frames that wait."""
        self._ping = frame
        self._wakeup.set()

    def send(self, kind: frames.Kind, hop_token: str, body: bytes = b"") -> None:
        self._queue(frames.pack(kind, hop_token, body))
        self._wakeup.set()

    def send_lazily(self, kind: frames.Kind, hop_token: str) -> None:
        """Let the frame ride with the next message, if one leaves soon."""
        self._queue(frames.pack(kind, hop_token, b""))
        if len(self._outgoing) == 1:
            asyncio.get_running_loop().call_later(_LAZY_DELAY_SEC, self._wakeup.set)

    async def flushed(self) -> None:
        while self._outgoing:  # noqa: ASYNC110 (only when stopping)
            await asyncio.sleep(0.005)

    async def run(self, socket: Socket, receive: Callable[[int, str, bytes], None]) -> None:
        """Carry frames both ways until the socket closes or the other end sends a bad frame."""
        writer = asyncio.create_task(self._write(socket))
        try:
            with contextlib.suppress(ValueError, ConnectionError):
                while True:
                    message = await socket.receive()
                    if message.type is aiohttp.WSMsgType.BINARY:
                        for frame in frames.unpack(message.data):
                            receive(*frame)
                            if frame[0] == frames.Kind.PING:  # before a handler can block the loop
                                await socket.send_bytes(_PONG)
                    elif message.type is aiohttp.WSMsgType.PING:
                        await socket.pong(message.data)
                    elif message.type is aiohttp.WSMsgType.PONG and self.on_pong:
                        self.on_pong()
                    else:
                        return
        finally:
            writer.cancel()

    def _queue(self, frame: bytes) -> None:
        self._outgoing.append(frame)
        self.backlog_bytes += len(frame)

    async def _write(self, socket: Socket) -> None:
        with contextlib.suppress(ConnectionError):  # the reader sees it too
            while True:
                await self._wakeup.wait()
                while self._outgoing or self._ping is not None:
                    if self._ping is not None:
                        frame, self._ping = self._ping, None
                        await (socket.send_bytes(frame) if frame else socket.ping())
                        continue
                    batch = bytearray()
                    while self._outgoing and len(batch) < frames.BATCH_BYTES:
                        batch += self._outgoing.popleft()
                    self.backlog_bytes -= len(batch)
                    await socket.send_bytes(bytes(batch))
