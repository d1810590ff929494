"""Slow agents, as models are: the time that we add to chains, and how evenly the work spreads."""

import argparse
import asyncio
import contextlib
import statistics
import time
from collections import Counter

from agent_reach import AgentRuntime, AsyncClient, Handoff, Hop, Task
from benchmarks.processes import Deployment, wait_until

STAGES = ["read", "think", "write"]


async def work(seconds: float, worked_sec: float, hop: Hop) -> Handoff[dict] | dict:
    began = time.perf_counter()
    await asyncio.sleep(seconds)
    output = {"seconds": seconds, "worked_sec": worked_sec + time.perf_counter() - began}
    return Handoff(output, tags=[STAGES[hop.hop]]) if hop.hop < len(STAGES) else output


async def serve(count):
    async with contextlib.AsyncExitStack() as exits:
        for number in range(count):
            runtime = AgentRuntime(f"agent-{number}", max_concurrency=8)
            runtime.skill(STAGES[number % len(STAGES)])(work)
            await exits.enter_async_context(runtime)
        await asyncio.Event().wait()


async def submit(url, callers, each, seconds):
    added_ms, hops = [], Counter()

    async def call(client):
        for _ in range(each):
            began, payload = time.perf_counter(), {"seconds": seconds, "worked_sec": 0}
            record = await client.submit_task(Task(tags=STAGES[:1], payload=payload))
            assert [attempt.attempt for attempt in record.attempts] == [1] * len(STAGES), record
            added_ms.append(1000 * (time.perf_counter() - began - record.output["worked_sec"]))
            hops.update(attempt.agent_id for attempt in record.attempts)

    async with AsyncClient(url, token="") as client:
        await asyncio.gather(*(call(client) for _ in range(callers)))
    return added_ms, hops


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=200)
    parser.add_argument("--callers", type=int, default=100)
    parser.add_argument("--tasks-each", type=int, default=2)
    parser.add_argument("--hop-seconds", type=float, default=20)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return asyncio.run(serve(options.agents))
    with Deployment() as site:
        site.python("-m", "benchmarks.realistic", "--serve", "--agents", options.agents)
        wait_until(lambda: len(site.instances()) == options.agents, timeout=120, every=0.5)
        load = options.callers, options.tasks_each, options.hop_seconds
        added_ms, hops = asyncio.run(submit(site.router_url, *load))
    counts = [hops[f"agent-{number}"] for number in range(options.agents)]
    print(f"Added to a task: median {statistics.median(added_ms):.0f} ms, most {max(added_ms):.0f}")
    print(f"Hops on an agent: mean {statistics.mean(counts):.1f}", end="; ")
    print(", ".join(f"{agents} agents had {n}" for n, agents in sorted(Counter(counts).items())))


if __name__ == "__main__":
    main()
