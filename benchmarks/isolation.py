"""A fast target's latency through the gateway, with and without calls stuck on a slow one.

Two routers differ only in the stuck calls, and take turns, so a noisy moment hits both alike.
"""

import argparse
import asyncio
import statistics
import time

import aiohttp

from agent_reach import AsyncClient
from benchmarks.ports import free_port
from benchmarks.processes import Deployment
from benchmarks.throughput import bare

WARM_UP_CALLS = 100


async def calls_stuck_at(router_url):
    async with aiohttp.ClientSession() as session, session.get(f"{router_url}/v1/targets") as reply:
        items = (await reply.json())["items"]
    return next(each["calls_in_flight"] for each in items if each["target_id"] == "slow")


async def measure(free_url, burdened_url, stuck, calls):
    async with AsyncClient(free_url, token="") as free, AsyncClient(burdened_url, token="") as busy:
        await asyncio.gather(*(busy.reach("slow", wait=0) for _ in range(stuck)))
        took_ms = {free: [], busy: []}
        for _ in range(WARM_UP_CALLS + calls):
            for client, times in took_ms.items():
                began = time.perf_counter()
                await client.reach("fast", params={"text": "hello"})
                times.append((time.perf_counter() - began) * 1000)
    print("| Calls stuck on the slow target | Fast target, median ms | 99th percentile |")
    print("|--:|--:|--:|")
    for url, times in zip((free_url, burdened_url), took_ms.values(), strict=True):
        cuts = statistics.quantiles(times[WARM_UP_CALLS:], n=100)
        print(f"| {await calls_stuck_at(url)} | {cuts[49]:.2f} | {cuts[98]:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stuck", type=int, default=150)
    parser.add_argument("--calls", type=int, default=3000, help="to the fast target, one at a time")
    options = parser.parse_args()
    fast_port, slow_port = free_port(), free_port()
    long_timeouts = {"timeout_ms": 3_600_000, "queue_timeout_ms": 3_600_000}
    targets = [
        {"id": "fast", "base_url": f"http://127.0.0.1:{fast_port}/"},
        {"id": "slow", "base_url": f"http://127.0.0.1:{slow_port}/", **long_timeouts},
    ]
    with Deployment({"targets": targets}) as free, Deployment({"targets": targets}) as burdened:
        bare(free, "echo", port=fast_port)
        bare(free, "mute", port=slow_port)
        asyncio.run(measure(free.router_url, burdened.router_url, options.stuck, options.calls))


if __name__ == "__main__":
    main()
