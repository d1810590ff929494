"""What a step costs, and how long a handler with many behind it takes to resume. Linux only.

python -m benchmarks.steps
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import time

from agent_reach import AgentRuntime, AsyncClient, Client, Hop, Task
from benchmarks.processes import Deployment, cpu_sec, wait_until
from benchmarks.servers import Postgres

STEPS = 10
GOAL_RESUME_SEC = 1


async def add_one(number: int) -> int:
    return number + 1


def serve():
    runtime = AgentRuntime("counter")

    @runtime.skill
    async def count(steps: int, hop: Hop) -> int:
        total = 0
        for number in range(steps):
            total = await hop.astep(f"step {number}", add_one, total)
        return total

    @runtime.skill(suspend_after_sec=0)
    async def count_and_wait(steps: int, hop: Hop) -> int:
        total = await count(steps, hop)
        await hop.areceive("go")
        return await hop.astep("last", add_one, total)

    runtime.run()


def with_counting_agent(site):
    site.agent = site.python("-m", "benchmarks.steps", "--serve")
    wait_until(lambda: site.router.metric("known_instances"), timeout=60)
    return site


@contextlib.asynccontextmanager
async def steps_caller(url):
    async def call():
        record = await client.submit_task(Task(skill_id="count", payload={"steps": STEPS}))
        assert record.output == STEPS, record

    async with AsyncClient(url, token="") as client:
        yield call


async def step_rate(call, seconds, callers=64):
    """Each caller finishes its last task. Cutting those off would cost a slow system the most."""
    done, began = 0, time.perf_counter()

    async def keep_calling():
        nonlocal done
        while time.perf_counter() < began + seconds:
            await call()
            done += STEPS

    await asyncio.gather(*(keep_calling() for _ in range(callers)))
    return done / (time.perf_counter() - began)


def steps_per_second(url, seconds, callers=64):
    async def run():
        async with steps_caller(url) as call:
            return await step_rate(call, seconds, callers)

    return asyncio.run(run())


def print_costs(site, callers, seconds):
    """A task's own cost is shared among its steps."""

    def read_meters():
        counts = map(site.router.metric, ("tasks_accepted_total", "journal_commit_seconds_count"))
        return *counts, *(cpu_sec(each.popen.pid) * 1e6 for each in (site.router, site.agent))

    before, rate = read_meters(), steps_per_second(site.router_url, seconds, callers)
    tasks, *used = (now - then for now, then in zip(read_meters(), before, strict=True))
    commits, router, agent = (each / (STEPS * tasks) for each in used)
    print(f"| {callers} | {rate:,.0f} | {router:,.0f} | {agent:,.0f} | {commits:.2f} |")


def resume_sec(site, steps):
    """From the signal to the task's end: the handler replays every step, and runs one more."""
    with Client(site.router_url, token="") as client:
        task = Task(skill_id="count_and_wait", payload={"steps": steps})
        task_id = client.submit_task(task, wait=0).task_id
        wait_until(lambda: not site.router.metric("tasks_in_flight"), timeout=600, every=0.2)
        began = time.perf_counter()
        client.signal(task_id, "go")
        record = client.wait(task_id)
        took_sec = time.perf_counter() - began
    assert (record.output, len(record.attempts)) == (steps + 1, 2), record
    return took_sec


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=4, help="for each count of callers")
    parser.add_argument("--steps", type=int, default=1000, help="to resume after")
    parser.add_argument("--rounds", type=int, default=5, help="of resuming")
    parser.add_argument("--postgres", action="store_true", help="for the journal")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    with contextlib.ExitStack() as exits:
        journal = exits.enter_context(Postgres()).new_journal() if options.postgres else "sqlite"
        site = exits.enter_context(Deployment({"router": {"journal": journal}}))
        with_counting_agent(site)
        print("| Steps to replay | Median ms | Most |\n|--:|--:|--:|")
        for steps in (options.steps // 10, options.steps):
            took = [resume_sec(site, steps) for _ in range(options.rounds)]
            print(
                f"| {steps:,} | {1000 * statistics.median(took):,.0f} | {1000 * max(took):,.0f} |"
            )
        print(
            "\n| Callers | Steps a second | Router µs | Agent µs | Commits |\n|--:|--:|--:|--:|--:|"
        )
        for callers in (1, 64):
            print_costs(site, callers, options.seconds)
    return statistics.median(took) > GOAL_RESUME_SEC


if __name__ == "__main__":
    sys.exit(main())
