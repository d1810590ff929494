"""A closed-loop HTTP load generator, cheap enough that the server is what gets measured."""

import asyncio
import itertools
import json
import re
import time
from functools import partial

from yarl import URL

_LENGTH = re.compile(rb"[Cc]ontent-[Ll]ength: (\d+)")
_LAST_CHUNK = b"\r\n0\r\n\r\n"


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
        length = _LENGTH.search(head)
        if not found or not (len(body) >= int(length[1]) if length else body.endswith(_LAST_CHUNK)):
            return
        self.buffer, self.count = b"", self.count + 1
        if self.expected not in body:
            self.done.set_exception(RuntimeError(f"unexpected reply: {head[:15]} {body[:400]}"))
            self.transport.close()
        elif time.perf_counter() < self.until:
            self.transport.write(next(self.requests))
        else:
            self.done.set_result(self.count)
            self.transport.close()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(RuntimeError("the server closed a connection"))


async def rate(url, body, expected, seconds, connections=64, headers=""):
    """Replies a second. Each must contain `expected`. `body` is JSON, or a function giving it."""
    count, took_sec = await replies(url, body, expected, seconds, [headers] * connections)
    return count / took_sec


async def replies(url, body, expected, seconds, headers_of_each_caller):
    """How many came, and in what time. Each caller waits for its last."""
    url, loop = URL(url), asyncio.get_running_loop()

    def request(value, headers):
        data = json.dumps(value).encode()
        head = (
            f"POST {url.raw_path_qs} HTTP/1.1\r\nHost: {url.authority}\r\n{headers}"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        return head.encode() + data

    def requests(headers):
        if callable(body):
            return iter(lambda: request(body(), headers), None)
        return itertools.repeat(request(body, headers))

    began, counts = time.perf_counter(), []
    for headers in headers_of_each_caller:
        counts.append(done := loop.create_future())
        caller = partial(_Caller, requests(headers), expected, began + seconds, done)
        await loop.create_connection(caller, url.host, url.port)
    count = sum(await asyncio.wait_for(asyncio.gather(*counts), seconds + 60))
    return count, time.perf_counter() - began
