"""A TCP proxy between two loopback ports, which can fail as a network does."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from weakref import WeakSet

from benchmarks.ports import free_port


@dataclass
class Trap:
    """Springs on the one connection that sends `marks` in turn."""

    marks: tuple
    failure: str  # "request lost", "reply lost" or "sender frozen"
    sprung: asyncio.Event = field(default_factory=asyncio.Event)


class Wire:
    def __init__(self, to_port):
        self.port, self._to_port = free_port(), to_port
        self.url = f"http://127.0.0.1:{self.port}"
        self._is_cut, self._trap = False, None
        self._connections, self._readers, self._forgotten = set(), WeakSet(), WeakSet()
        self._flowing, self.trickles = asyncio.Event(), False
        self._flowing.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        await self.mend()

    def cut(self):
        """Nothing passes, and neither side is told."""
        self._is_cut = True

    def forget(self):
        """The same for the connections that are open now. New ones work."""
        self._forgotten |= self._readers

    async def mend(self):
        """Connections from before have lost data, so they end."""
        self._is_cut = False
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def stall(self):
        """Nothing passes, and nothing is lost: TCP sends it again once the way is free."""
        self._flowing.clear()

    def flow(self):
        self._flowing.set()

    def trap(self, failure, *marks):
        self._trap = Trap(marks, failure)
        return self._trap.sprung

    def _connect(self, reader, writer):
        connection = asyncio.create_task(self._carry(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _carry(self, near_reader, near):
        with contextlib.closing(near), contextlib.suppress(OSError):
            far_reader, far = await asyncio.open_connection("127.0.0.1", self._to_port)
            pumps = [self._send(near_reader, far), self._reply(far_reader, near)]
            pumps = [asyncio.create_task(each) for each in pumps]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                far.close()
                for pump in pumps:
                    pump.cancel()

    async def _send(self, reader, writer):
        seen = 0
        while data := await self._read(reader):
            trap = self._trap
            seen += bool(trap and trap.marks[seen] in data)
            if trap and seen == len(trap.marks):
                self._trap = None
                trap.sprung.set()
                if trap.failure != "request lost":
                    writer.write(data)
                if trap.failure == "sender frozen":
                    await asyncio.Event().wait()
                return
            writer.write(data)

    async def _reply(self, reader, writer):
        while data := await self._read(reader):
            writer.write(data)

    async def _read(self, reader):
        self._readers.add(reader)
        try:
            data = await reader.read(100 if self.trickles else 2**16)
        except OSError:
            data = b""
        await self._flowing.wait()
        if self.trickles:
            await asyncio.sleep(0.005)
        if self._is_cut or reader in self._forgotten:
            await asyncio.Event().wait()
        return data
