"""What the model gateway adds: to a stream's first byte, in memory, and in CPU. Linux only.

Every request bears a running hop's token, so it is metered and its reply is kept. With `--litellm`
this runs only where there is no network but loopback; see benchmarks/README.md.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import resource
import statistics
import time
from functools import cache, partial

import aiohttp

from agent_reach import Budget
from benchmarks.load import replies
from benchmarks.models.gateways import AgentReach, Direct, LiteLlm, deployment
from benchmarks.models.provider import INPUT_TOKENS, LAST_WORD, MODEL, words
from benchmarks.ports import free_port
from benchmarks.processes import cpu_sec, require_loopback_only
from benchmarks.rounds import compare

DIRECT, PEER = "The provider itself", "LiteLLM"
SHORT_REPLY_TOKENS = 20
LONG_PROMPT_TOKENS = 8000

_numbers = itertools.count()


@cache
def _text(tokens):
    return "".join(words(tokens))


def question(pace, *, stream, tokens=SHORT_REPLY_TOKENS, prompt_tokens=INPUT_TOKENS):
    """No two are alike."""
    messages = [
        {"role": "system", "content": _text(prompt_tokens)},
        {"role": "user", "content": f"{pace} {next(_numbers)}"},
    ]
    return {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": stream}


def open_session():
    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    return aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True)


async def read_stream(session, url, key, body):
    """To its end. Returns the milliseconds until the first byte of its first event."""
    data, headers = json.dumps(body).encode(), {"Authorization": f"Bearer {key}"}
    began = time.perf_counter()
    async with session.post(url, data=data, headers=headers) as reply:
        first = await reply.content.readany()
        took_ms = (time.perf_counter() - began) * 1000
        events = first + await reply.read()
    assert LAST_WORD.encode() in events and events.endswith(b"[DONE]\n\n"), events[-400:]
    return took_ms


async def print_first_bytes(gateways, calls):
    """The gateways take turns, and each has time to finish what it does after a reply."""
    took_ms, warm_up = {name: [] for name in gateways}, calls // 10
    async with contextlib.AsyncExitStack() as exits:
        session = await exits.enter_async_context(open_session())
        keys = [await exits.enter_async_context(each.keys(1)) for each in gateways.values()]
        for _ in range(warm_up + calls):
            for (name, gateway), [key] in zip(gateways.items(), keys, strict=True):
                body = question("slow", stream=True, tokens=2)
                took_ms[name].append(await read_stream(session, gateway.url, key, body))
                await asyncio.sleep(0.01 if name == PEER else 0.001)
    cuts = {name: statistics.quantiles(each[warm_up:], n=100) for name, each in took_ms.items()}
    print("| First byte from | Median ms | Added | 99th percentile |\n|---|--:|--:|--:|")
    for name, each in cuts.items():
        print(f"| {name} | {each[49]:.2f} | {each[49] - cuts[DIRECT][49]:.2f} | {each[98]:.2f} |")
    print(flush=True)


async def print_memory(site, streams, tokens):
    """Each stream is of a task of its own. All are open, with all their tokens, before one ends."""
    gateway, router = AgentReach(site), site.router
    ask = partial(question, stream=True, prompt_tokens=LONG_PROMPT_TOKENS)
    async with open_session() as session:
        read = partial(read_stream, session, gateway.url)
        async with gateway.keys(1) as [key]:  # so that what is loaded once is there before
            await read(key, ask("instant"))
        before = router.memory_mib()
        async with gateway.keys(streams) as keys:
            await asyncio.gather(*(read(it, ask(f"crowd-{streams}", tokens=tokens)) for it in keys))
    print("| Streams at once | Tokens in each | Router's MiB before | Peak |\n|--:|--:|--:|--:|")
    peak = router.memory_mib("VmHWM")
    print(f"| {streams:,} | {tokens:,} | {before:.0f} | {peak:.0f} |\n", flush=True)


def print_rates(gateways, options, *, stream):
    cpu_us = {name: [] for name in gateways}
    body = partial(question, "instant", stream=stream)

    async def measure(name, seconds):
        gateway = gateways[name]
        async with gateway.keys(options.callers) as keys:
            headers = [f"Authorization: Bearer {it}\r\n" for it in keys]
            before = cpu_sec(gateway.pid)
            count, took_sec = await replies(gateway.url, body, LAST_WORD.encode(), seconds, headers)
            cpu_us[name].append(1e6 * (cpu_sec(gateway.pid) - before) / count)
        return count / took_sec

    def row(name):
        baseline = PEER if PEER in gateways else DIRECT
        return lambda sec: asyncio.run(measure(name, sec)), None if name == baseline else baseline

    kind = "Streamed" if stream else "Whole"
    rows = {name: row(name) for name in gateways}
    compare(rows, options.rounds, options.seconds, f"{kind} replies a second")
    print(f"| {kind} replies from | CPU µs for each |\n|---|--:|")
    for name, (_warm_up, *rounds) in cpu_us.items():
        print(f"| {name} | {statistics.median(rounds):,.0f} |")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", metavar="PROGRAM", help="to measure its proxy too")
    parser.add_argument("--only", choices=["memory", "first-byte", "rates"])
    parser.add_argument("--streams", type=int, default=1000, help="open at once")
    parser.add_argument("--tokens", type=int, default=500, help="in each of those")
    parser.add_argument("--calls", type=int, default=200, help="whose first byte is timed")
    parser.add_argument("--callers", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5)
    options = parser.parse_args()
    if options.litellm:
        require_loopback_only("benchmarks/README.md")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    url = f"http://127.0.0.1:{(port := free_port())}"
    with contextlib.ExitStack() as exits:
        site = exits.enter_context(deployment(url))
        provider = site.python(
            "-m", "benchmarks.models.provider", port, env={"UVLOOP": "1"}, url=url
        )
        if options.only in (None, "memory"):  # first, as a process has one peak
            asyncio.run(print_memory(site, options.streams, options.tokens))
        gateways = {
            DIRECT: Direct(provider),
            "Agent-Reach": AgentReach(site),
            "Agent-Reach, with a budget": AgentReach(site, Budget(cost=1e6)),
        }
        if options.litellm:
            gateways[PEER] = exits.enter_context(LiteLlm(options.litellm, url))
        if options.only in (None, "first-byte"):
            asyncio.run(print_first_bytes(gateways, options.calls))
        if options.only in (None, "rates"):
            print_rates(gateways, options, stream=False)
            print_rates(gateways, options, stream=True)


if __name__ == "__main__":
    main()
