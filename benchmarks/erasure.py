"""How long an erasure takes in a large journal, and what live callers notice of it."""

import argparse
import asyncio
import contextlib
import time

from agent_reach import AsyncClient, Task
from benchmarks.load import replies
from benchmarks.processes import Deployment
from benchmarks.servers import Postgres
from benchmarks.throughput import TASK, with_echo_agent

_CALLERS = 8


async def submit_many(site, count, end_user):
    task, done = TASK | {"payload": {"text": "word " * 100}, "on_behalf_of": end_user}, 0
    while done < count:
        url = f"{site.router_url}/v1/tasks"
        done += (await replies(url, task, b'"succeeded"', 0.5, [""] * 64))[0]


async def beside(client, work):
    """What `work` gives, its seconds, and those of each task that was run meanwhile."""
    began, working, took = time.perf_counter(), asyncio.ensure_future(work), []

    async def call():
        while not working.done():
            sent = time.perf_counter()
            assert (await client.submit_task(Task(**TASK))).state == "succeeded"
            took.append(time.perf_counter() - sent)

    await asyncio.gather(*(call() for _ in range(_CALLERS)))
    return working.result(), time.perf_counter() - began, took


async def measure(site, options):
    await submit_many(site, options.others, "lee")
    await submit_many(site, options.tasks, "kim")
    async with AsyncClient(site.router_url, token="") as client:
        one = await client.submit_task(Task(**TASK))
        rows = {
            "Nothing": await beside(client, asyncio.sleep(5)),
            "One tree": await beside(client, client.erase(one.task_id)),
            "An end user": await beside(client, client.erase(on_behalf_of="kim")),
        }
    usual = len(rows["Nothing"][2]) / rows["Nothing"][1]
    print("| Erasing | Tasks | Seconds | Live rate, as a ratio | Slowest live task, ms |")
    print("|---|--:|--:|--:|--:|")
    for name, (erasure, seconds, took) in rows.items():
        figures = f"{seconds:.1f} | {len(took) / seconds / usual:.2f} | {max(took) * 1000:.0f}"
        print(f"| {name} | {erasure.tasks if erasure else 0:,} | {figures} |")
    for path in site.dir.glob("router/journal.sqlite"):
        print(f"\nThe journal has {path.stat().st_size / 2**20:,.0f} MiB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=50_000, help="of the end user")
    parser.add_argument("--others", type=int, default=200_000)
    parser.add_argument("--postgres", action="store_true")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(Postgres()).new_journal() if options.postgres else "sqlite"
        site = stack.enter_context(Deployment({"router": {"journal": journal}}))
        asyncio.run(measure(with_echo_agent(site), options))


if __name__ == "__main__":
    main()
