"""Following a timeline as server-sent events, across reconnections."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import aiohttp
from msgspec.structs import replace

from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote, path
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, Unavailable
from agent_reach.protocol.tasks import Event, TaskRecord, has_ended

# The router sends a comment every few seconds.
_SILENCE_SEC = 15
# At each depth of a tree. Further sub-tasks are followed as these end.
_MAX_STREAMS = 64
_MAX_UNREAD = 1000


async def follow(
    router: Remote, task_id: str, after: int, retry_sec: float
) -> AsyncGenerator[Event, None]:
    """Each event after the given `seq`, once, up to the task's last."""
    pauses = router.pauses(retry_sec)
    while True:
        seen, target = after, path("tasks", task_id, "events", cursor=after)
        try:
            async with router.open("GET", target, None, _SILENCE_SEC, "text/event-stream") as reply:
                pauses = router.pauses(retry_sec)
                async for event in _events(reply.content):
                    after = event.seq
                    yield event
                    if event.type == "finished":
                        return
        except Unavailable:
            if (pause := next(pauses, None)) is None:
                raise
            await asyncio.sleep(pause)
            continue
        # The stream ended: the router is stopping, or `after` was past the last event.
        body = await router.call("GET", path("tasks", task_id), retry_sec=retry_sec)
        if after == seen and has_ended(codec.from_json(body, TaskRecord)):
            async for event in router.walk(Event, "tasks", task_id, "events", retry_sec=retry_sec):
                if event.seq > after:
                    yield event
            return
        await asyncio.sleep(0.1)


async def follow_tree(
    router: Remote, task_id: str, after: int, retry_sec: float
) -> AsyncGenerator[Event, None]:
    """Each task's events are in order, after its `delegated` and before its parent's last."""
    queue: asyncio.Queue[Event | Exception | None] = asyncio.Queue(_MAX_UNREAD)
    streams, jobs = (
        defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(_MAX_STREAMS)),
        Jobs(),
    )

    async def relay(task_id: str, after: int, depth: int) -> None:
        below: dict[str, asyncio.Task[None]] = {}
        try:
            async with streams[depth], aclosing(follow(router, task_id, 0, retry_sec)) as events:
                async for event in events:
                    if event.type == "finished" and below:
                        await asyncio.wait(below.values())
                    if event.seq > after:
                        await queue.put(replace(event, task_id=task_id))
                    if event.type == "delegated" and (child := event.data["task_id"]) not in below:
                        below[child] = jobs.spawn(relay(child, 0, depth + 1))
        except Exception as error:
            await queue.put(error)
        if not depth:
            await queue.put(None)

    jobs.spawn(relay(task_id, after, 0))
    try:
        while item := await queue.get():
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        await jobs.stop()


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[Event]:
    """aiohttp's own `readline` refuses long lines, and an event may be very long."""
    pieces: list[bytes] = []
    async for chunk in content.iter_any():
        *ended, rest = chunk.split(b"\n")
        for end in ended:
            line, pieces = b"".join([*pieces, end]), []
            if line.startswith(b"data: "):
                yield _event(line[6:])
        pieces.append(rest)


def _event(data: bytes) -> Event:
    try:
        return codec.from_json(data, Event)
    except ValueError as error:
        raise AgentReachError("bad_reply", f"an event cannot be read: {error}") from None
