"""A fleet that dials in, beside one that is dialled: its task rate, and its return after a restart.

The fleets take turns, each with services of its own, because an idle one keeps a core busy too.
"""

import argparse
import asyncio
import contextlib
import os
import resource
import statistics
import sys
import time

from agent_reach import AgentRuntime
from benchmarks.load import rate
from benchmarks.processes import Deployment, wait_until
from benchmarks.throughput import TASK

FLEETS = [("link", 1), ("connect", 1), ("link", 2), ("connect", 2)]


async def host(transport, count):
    """Real runtimes, all in this process. They list the routers in different orders."""

    async def echo(text: str) -> dict[str, str]:
        return {"text": text}

    urls = os.environ["AGENT_REACH_ROUTER"].split(",")
    numbers = iter(range(int(count)))

    async def start_some():
        for number in numbers:
            routers = urls if number % 2 else urls[::-1]
            runtime = AgentRuntime(f"agent-{number}", transport=transport, router=routers)
            runtime.skill(echo)
            await runtime.__aenter__()
            runtimes.append(runtime)

    runtimes = []
    await asyncio.gather(*(start_some() for _ in range(16)))
    print("ready", flush=True)
    await asyncio.Event().wait()


@contextlib.contextmanager
def fleet(transport, routers, count):
    with Deployment(routers=routers) as site:
        agents = site.python("-m", __spec__.name, "host", transport, count)
        wait_until(lambda: "ready" in agents.log, timeout=300, every=0.5)
        yield site


def tasks_per_second(site, seconds):
    async def load(seconds):
        callers = 64 // len(site.routers)
        urls = [f"{each}/v1/tasks" for each in site.router_urls]
        return sum(
            await asyncio.gather(*(rate(u, TASK, b'"succeeded"', seconds, callers) for u in urls))
        )

    asyncio.run(load(seconds))  # in which the dialled agents' links are opened
    return asyncio.run(load(seconds))


def restart(site, count):
    """How many were connected at each second after the router was killed."""
    site.router.kill()
    began, counts = time.monotonic(), [0]
    site.router.start(wait=False)
    while counts[-1] < count and len(counts) < 120:
        time.sleep(max(began + len(counts) - time.monotonic(), 0))
        is_up = site.router.is_ready()
        counts.append(int(site.router.metric("connected_instances")) if is_up else 0)
    return counts, time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8)
    options = parser.parse_args()
    rates = {each: [] for each in FLEETS}
    for _ in range(options.rounds):
        for transport, routers in FLEETS:
            with fleet(transport, routers, options.agents) as site:
                rates[transport, routers].append(tasks_per_second(site, options.seconds))
                if (transport, routers) == ("connect", 1):
                    counts, took_sec = restart(site, options.agents)
                    print(
                        f"Back {took_sec:.0f} s after a kill; by the second: {counts}", flush=True
                    )
    print("\n| Routers | Dialled, per second | Connected | Ratio | Range |\n|--:|--:|--:|--:|---|")
    for routers in (1, 2):
        dialled, connected = rates["link", routers], rates["connect", routers]
        ratios = [own / base for own, base in zip(connected, dialled, strict=True)]
        medians = [f"{statistics.median(each):,.0f}" for each in (dialled, connected)]
        spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {routers} | {' | '.join(medians)} | {spread} |")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(host(*sys.argv[2:])) if sys.argv[1:2] == ["host"] else main()
