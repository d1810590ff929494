"""Many tasks that wait for signals, behind two routers, and then many timers due at once.

python -m benchmarks.waits --tasks 100000 --timers 10000

Linux only. The signals and the timers meet the journal with all those tasks waiting in it.
"""

import argparse
import asyncio
import contextlib
import gc
import random
import statistics
import sys
import time
from collections import Counter

from agent_reach import AgentRuntime, AsyncClient, Client, Hop, Task
from benchmarks.processes import Deployment, idle_cpu_percent, wait_until
from benchmarks.servers import Postgres

GOAL_MIB, GOAL_WAKE_MS = 50, 100
_WARM_UP_TASKS = 500
_BATCH = 500  # for each router
_CALLERS = 32


def serve():
    runtime, lateness, wakings = AgentRuntime("waiter", max_concurrency=256), [], Counter()

    async def woken_at(hop: Hop) -> float:
        await hop.areceive("go")
        return time.time()

    runtime.skill("suspended", suspend_after_sec=0)(woken_at)
    runtime.skill("resident")(woken_at)

    @runtime.skill(suspend_after_sec=0)
    async def alarm(due_at: float, hop: Hop) -> None:
        await hop.asleep(due_at - time.time())
        lateness.append(time.time() - due_at)
        wakings[hop.task_id] += 1

    @runtime.skill
    async def census() -> dict:
        gc.collect()
        handlers = sum(type(each) is Hop for each in gc.get_objects()) - 1  # less this one
        return {"handlers": handlers, "lateness": lateness, "wakings": [*wakings.values()]}

    runtime.run()


def census(site):
    with Client(site.router_url) as client:
        return client.submit_task(Task(skill_id="census")).output


def in_flight(site):
    return sum(each.metric("tasks_in_flight") for each in site.routers)


def park(site, count, task):
    """Returns the ids once every task is suspended. The routers take half each."""
    task_ids = []

    async def submit(client, numbers):
        for _ in numbers:
            task_ids.append((await client.submit_task(task, wait=0)).task_id)

    async def run():
        async with AsyncClient(site.router_urls[0]) as one, AsyncClient(site.router_urls[1]) as two:
            for first in range(0, count, 2 * _BATCH):
                numbers = iter(range(first, min(first + 2 * _BATCH, count)))
                await asyncio.gather(*(submit(each, numbers) for each in [one, two] * _CALLERS))
                await asyncio.to_thread(wait_until, lambda: in_flight(site) < _BATCH, 600, 0.1)

    asyncio.run(run())
    wait_until(lambda: not in_flight(site), timeout=600, every=0.1)
    return task_ids


def measure_waiting(site, count, idle_sec):
    """Returns the tasks' ids, the seconds that each took to park, and whether the goals are met."""

    def read_meters():
        return [each.memory_mib() for each in processes], idle_cpu_percent(processes, idle_sec)

    processes = [*site.routers, site.agent]
    park(site, _WARM_UP_TASKS, Task(skill_id="suspended"))  # what is loaded once is not counted
    (before, idle_before), began = read_meters(), time.monotonic()
    task_ids = park(site, count, Task(skill_id="suspended"))
    took_sec = time.monotonic() - began
    (after, idle), handlers = read_meters(), census(site)["handlers"]
    print(f"{count:,} tasks began to wait in {took_sec:.0f} s. Handlers in memory: {handlers}\n")
    print("| Process | MiB before | Added | Idle CPU before, % | After |\n|---|--:|--:|--:|--:|")
    added = [now - then for now, then in zip(after, before, strict=True)]
    names = "Router 1", "Router 2", "Agent"
    for row in zip(names, before, added, idle_before, idle, strict=True):
        print("| {} | {:.0f} | {:.1f} | {:.1f} | {:.1f} |".format(*row), flush=True)
    return task_ids, took_sec / count, not handlers and sum(added[:2]) < GOAL_MIB


def wake_ms(client, task_id):
    """From before the signal is sent, to the handler's line after `receive`."""
    time.sleep(random.uniform(0, 0.1))  # or each would meet the routers' polls at the same phase
    began = time.time()
    client.signal(task_id, "go")
    return 1000 * (client.wait(task_id).output - began)


def measure_signals(site, task_ids, count):
    """One at a time. A handler that is still in memory waits at the first router."""
    suspended = iter(random.sample(task_ids, 2 * count))

    def resident():
        task_id = client.submit_task(Task(skill_id="resident"), wait=0).task_id
        wait_until(lambda: client.get_task(task_id).state == "waiting", every=0.005)
        return task_id

    print("\n| Handler | Signal through | Median ms | Most |\n|---|---|--:|--:|")
    medians = []
    for name, next_task in ("Suspended", suspended.__next__), ("In memory", resident):
        for number, url in enumerate(site.router_urls, 1):
            with Client(url) as client:
                took = [wake_ms(client, next_task()) for _ in range(count)]
            medians.append(statistics.median(took))
            print(f"| {name} | Router {number} | {medians[-1]:.1f} | {max(took):.1f} |", flush=True)
    return max(medians) < GOAL_WAKE_MS


def measure_timers(site, count, park_sec):
    """Firings are counted by the handlers, on their line after `sleep`."""
    due_at = time.time() + 1.5 * park_sec * count + 2
    park(site, count, Task(skill_id="alarm", payload={"due_at": due_at}))
    if time.time() > due_at:
        sys.exit("the timers came due before all were set; try again on a quieter machine")
    time.sleep(due_at - time.time())
    wait_until(lambda: len(census(site)["wakings"]) == count, timeout=600, every=2)
    wait_until(lambda: not in_flight(site), timeout=600, every=0.1)
    seen = census(site)
    late, twice = seen["lateness"], sum(each > 1 for each in seen["wakings"])
    early = sum(each < 0 for each in late)
    print("\n| Timers | Fired | Twice | Early | Median seconds late | Most |")
    print("|--:|--:|--:|--:|--:|--:|")
    cells = f"{count:,} | {len(seen['wakings']):,} | {twice} | {early}"
    print(f"| {cells} | {statistics.median(late):.1f} | {max(late):.1f} |")
    return not twice and not early


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--signals", type=int, default=40, help="for each row")
    parser.add_argument("--timers", type=int, default=10_000)
    parser.add_argument("--idle-seconds", type=float, default=5)
    parser.add_argument("--postgres", action="store_true", help="for the journal")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    with contextlib.ExitStack() as exits:
        journal = exits.enter_context(Postgres()).new_journal() if options.postgres else "sqlite"
        site = exits.enter_context(Deployment({"router": {"journal": journal}}, routers=2))
        site.agent = site.python("-m", "benchmarks.waits", "--serve")
        wait_until(lambda: all(each.metric("known_instances") for each in site.routers), timeout=60)
        task_ids, park_sec, is_good = measure_waiting(site, options.tasks, options.idle_seconds)
        is_good &= measure_signals(site, task_ids, options.signals)
        is_good &= measure_timers(site, options.timers, park_sec)
    return not is_good


if __name__ == "__main__":
    sys.exit(main())
