"""A closed-loop HTTP load generator, cheap enough that the server is what gets measured."""

import asyncio
import itertools
import json
import time

from yarl import URL


class _Caller(asyncio.Protocol):
    def __init__(self, requests, expected, until, done):
        self.requests, self.expected, self.until, self.done = requests, expected, until, done
        self.buffer, self.count = b"", 0

    def connection_made(self, transport):
        self.transport = transport
        transport.write(next(self.requests))

    def data_received(self, data):
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        if not found or len(body) < int(head.split(b"Content-Length: ")[1].split(b"\r")[0]):
            return
        self.buffer = b""
        if self.expected not in body:
            self.done.set_exception(RuntimeError(f"unexpected reply: {head[:15]} {body[:400]}"))
            self.transport.close()
        elif time.perf_counter() < self.until:
            self.count += 1
            self.transport.write(next(self.requests))
        else:
            self.done.set_result(self.count)
            self.transport.close()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(RuntimeError("the server closed a connection"))


async def rate(url, body, expected, seconds, connections=64, headers=""):
    """Replies a second. Each must contain `expected`. `body` is JSON, or a function giving it."""
    url, loop = URL(url), asyncio.get_running_loop()

    def request(value):
        data = json.dumps(value).encode()
        head = (
            f"POST {url.raw_path_qs} HTTP/1.1\r\nHost: {url.authority}\r\n{headers}"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        return head.encode() + data

    requests = (
        iter(lambda: request(body()), None) if callable(body) else itertools.repeat(request(body))
    )
    until = time.perf_counter() + seconds
    counts = [loop.create_future() for _ in range(connections)]
    for done in counts:
        await loop.create_connection(
            lambda done=done: _Caller(requests, expected, until, done), url.host, url.port
        )
    return sum(await asyncio.wait_for(asyncio.gather(*counts), seconds + 60)) / seconds
