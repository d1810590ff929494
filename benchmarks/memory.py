"""A router's memory with many tasks running, queued or on hold. Linux only.

python -m benchmarks.memory --tasks 10000
python -m benchmarks.memory --tasks 100000 --only "on hold"
"""

import argparse
import asyncio
import sys
from collections import Counter

from agent_reach import AgentRuntime, AsyncClient, Task
from benchmarks.processes import Deployment, idle_cpu_percent, wait_until

GOAL_MIB = 200
SETTINGS = {"router": {"task_timeout_sec": 3600}}
_CALLERS = 32
_IDLE_SEC = 5


def serve(transport, max_concurrency):
    runtime = AgentRuntime("sleeper", transport=transport, max_concurrency=int(max_concurrency))

    @runtime.skill
    async def sleep(text: str, seconds: float) -> None:
        await asyncio.sleep(seconds)

    runtime.run()


async def submit(url, count, seconds, wait, context):
    """Returns how many tasks were left in each state."""
    states, numbers = Counter(), iter(range(count))

    async def call(client):
        for number in numbers:
            payload = {"text": f"{number:0200}", "seconds": seconds}
            task = Task(skill_id="sleep", payload=payload, context=context)
            states[(await client.submit_task(task, wait=wait)).state] += 1

    async with AsyncClient(url) as client:
        await asyncio.gather(*(call(client) for _ in range(_CALLERS)))
    return states


def measure(tasks, transport, max_concurrency, context):
    """Returns the tasks' states, and the router's MiB and idle CPU before them and with them."""
    with Deployment(SETTINGS) as deployment:
        deployment.python("-m", "benchmarks.memory", "--serve", transport, max_concurrency)
        wait_until(deployment.instances, timeout=60)
        url, router = deployment.router_url, deployment.router
        asyncio.run(submit(url, 500, 0, None, {}))  # so that what is loaded once is not counted
        before = router.memory_mib(), *idle_cpu_percent([router], _IDLE_SEC)
        states = asyncio.run(submit(url, tasks, 3600, 0, context))
        return states, before, (router.memory_mib("VmHWM"), *idle_cpu_percent([router], _IDLE_SEC))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--only", choices=["all running", "mostly queued", "on hold"])
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(*options.serve)
    cases = {
        "all running": ("link", options.tasks, {}),
        "mostly queued": ("link", 64, {}),
        "on hold": ("link", 64, {"approval_required": True}),
    }
    peaks = []
    print("| Tasks | MiB before | Peak | Added | Idle CPU before, % | After | States |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name in [options.only] if options.only else cases:
        states, (before, idle_before), (peak, idle) = measure(options.tasks, *cases[name])
        peaks.append(peak)
        cells = f"{before:.0f} | {peak:.0f} | {peak - before:.1f} | {idle_before:.1f} | {idle:.1f}"
        print(f"| {name} | {cells} | {dict(states)} |", flush=True)
    return max(peaks) > GOAL_MIB


if __name__ == "__main__":
    sys.exit(main())
