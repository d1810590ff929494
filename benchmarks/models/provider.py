"""A stand-in for OpenAI's chat completions, which does as little as it can: `provider PORT`.

A reply has `max_tokens` tokens, each an event of its own in a stream. The first word of the last
message sets the pace:

- `instant` writes one event after another;
- `slow` pauses after its first, so that the rest do not compete with it for a core;
- `crowd-N` writes in bursts, and ends no stream until N have all their tokens.
"""

import asyncio
import random
import sys
from functools import cache

import msgspec
from aiohttp import web

from benchmarks.echoes import serve

MODEL = "gpt-4o-mini"  # one that LiteLLM knows, so that it takes its usual path
INPUT_TOKENS = 1000
LAST_WORD = "Farewell"

_HEAD = {"id": "chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG", "created": 1767225600, "model": MODEL}
_HEAD |= {"service_tier": "default", "system_fingerprint": "fp_fc9f1d7035"}
_BURST, _BURST_PAUSE_SEC, _SLOW_PAUSE_SEC = 10, 0.1, 0.003

_barrier = cache(asyncio.Barrier)


def words(count):
    """Of random letters, so they compress worse than prose."""
    letters = random.Random(count).choices
    return [" " + "".join(letters("etaoinshrdlucmfwyp", k=4)) for _ in range(count)]


def _usage(tokens):
    counts = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": tokens}
    return counts | {"total_tokens": INPUT_TOKENS + tokens}


def _event(choices, usage=None):
    chunk = _HEAD | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


def _choice(finish_reason=None, **more):
    return [{"index": 0, **more, "logprobs": None, "finish_reason": finish_reason}]


@cache
def _whole(tokens):
    message = {"role": "assistant", "content": "".join([*words(tokens - 1), LAST_WORD])}
    rest = {"choices": _choice("stop", message=message), "usage": _usage(tokens)}
    return msgspec.json.encode(_HEAD | {"object": "chat.completion"} | rest)


@cache
def _stream(tokens):
    """The events of its tokens, and its end."""
    events = [_event(_choice(delta={"content": it})) for it in [*words(tokens - 1), LAST_WORD]]
    end = _event(_choice("stop", delta={})), _event([], _usage(tokens)), b"data: [DONE]\n\n"
    return events, b"".join(end)


async def complete(request):
    asked = msgspec.json.decode(await request.read())
    pace, tokens = asked["messages"][-1]["content"].split()[0], asked["max_tokens"]
    if not asked.get("stream"):
        return web.Response(body=_whole(tokens), content_type="application/json")
    events, end = _stream(tokens)
    reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await reply.prepare(request)
    if pace.startswith("crowd-"):
        for start in range(0, tokens, _BURST):
            await reply.write(b"".join(events[start : start + _BURST]))
            await asyncio.sleep(_BURST_PAUSE_SEC)
        await _barrier(int(pace.removeprefix("crowd-"))).wait()
    else:
        for event in events:
            await reply.write(event)
            if pace == "slow" and event is events[0]:
                await asyncio.sleep(_SLOW_PAUSE_SEC)
    await reply.write_eof(end)
    return reply


if __name__ == "__main__":
    serve(sys.argv[1], complete, backlog=4096)
