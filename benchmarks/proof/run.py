"""One run: stories and faults side by side, and then the audit."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict

from agent_reach import AsyncClient
from benchmarks.proof import audit
from benchmarks.proof.faults import AT_ONCE, Faults, deal
from benchmarks.proof.ledger import THE_RUN, Ledger
from benchmarks.proof.on_call import OnCall
from benchmarks.proof.site import Site
from benchmarks.proof.stories import MIX, Callers

STORIES_AT_ONCE = 500
_PROGRESS_SEC = 15


async def run(folder, tasks, faults, seed, *, on_postgres=False, mix=MIX, keep=False):
    """Fills the folder with ledgers. With `keep`, the services' logs and data go there too."""
    async with contextlib.AsyncExitStack() as exits:
        ledger = exits.enter_context(contextlib.closing(Ledger(folder)))
        ledger.add(THE_RUN, "planned", tasks=tasks)
        site = await exits.enter_async_context(Site(folder, seed, on_postgres))
        if keep:
            exits.callback(site.copy_to, folder / "site")
        urls, began = site.deployment.router_urls, time.monotonic()
        client = await exits.enter_async_context(AsyncClient(urls))
        callers = Callers(urls, ledger, seed, mix)
        exits.push_async_callback(callers.close)
        striker = Faults(site, callers, ledger)

        def say(doing):
            counts = f"{callers.ended:,} of {tasks:,} tasks, {striker.ended:,} of {faults:,} faults"
            print(f"{time.monotonic() - began:6.0f} s  {counts}{doing}", flush=True)

        async def show_progress():
            while True:
                await asyncio.sleep(_PROGRESS_SEC)
                say("")

        source = random.Random(seed)
        async with asyncio.TaskGroup() as group:
            beside = OnCall(client, site, ledger).run(), show_progress()
            beside = [group.create_task(each) for each in beside]
            await _drive(callers, tasks, striker, deal(faults, source, on_postgres), source)
            await audit.settle(client)
            for job in beside:
                job.cancel()
        say("; reading every record back")
        await audit.read_back(site, ledger)
        audit.read_logs(site.deployment, ledger)
        say("; checking")


async def _drive(callers, tasks, striker, faults, source):
    """Faults are spread over the tasks, not the clock, so they come under load at any speed."""
    due = defaultdict(list)
    for number, name in enumerate(faults, 1):
        due[1 + number * tasks // (len(faults) + 1)].append(name)
    story_room, fault_room = asyncio.Semaphore(STORIES_AT_ONCE), asyncio.Semaphore(AT_ONCE)
    async with asyncio.TaskGroup() as group:

        async def begin(room, work, *args):
            await room.acquire()
            group.create_task(work(*args)).add_done_callback(lambda _: room.release())

        for story in range(1, tasks + 1):
            await begin(story_room, callers.play, story)
            for name in due.get(story, ()):
                await begin(fault_room, striker.strike, name, random.Random(source.random()))
