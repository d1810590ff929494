"""The faults. Several are under way at once, but each process or link has one at a time."""

import asyncio
import signal
import time
from collections import defaultdict

from benchmarks.proof.ledger import THE_RUN

# By weight. A router's faults are the dearest: the lease takes 5 s to lapse.
FAULTS = {
    "agent kill": 18,
    "agent freeze": 10,
    "agent redeploy": 10,
    "router kill": 8,
    "router freeze": 4,
    "router redeploy": 3,
    "registry kill": 3,
    "registry freeze": 2,
    "link cut": 12,
    "provider outage": 8,
    "target outage": 6,
    "ambiguous replies": 8,
    "reworded retries": 8,
}
ON_POSTGRES = {"database crash": 2, "database restart": 2}
FAILOVER = "database failover"
AT_ONCE = 5

# Each has lengths on both sides of the default limit that it tests: a router's lease of 5 s, the
# 3 s after which a silent agent gets no hops, and the 15 s after which a link counts as dead.
_FREEZE_SEC = {"router": [1, 7], "agent": [1, 4, 8], "registry": [2, 8]}
_CUT_SEC = [0, 1, 1, 4, 4, 17]
_DOWN_SEC, _TROUBLE_SEC = (0, 2), (1, 4)


def deal(count, source, on_postgres):
    """In order. Each kind comes once if there is room, and the failover comes half-way."""
    weights = FAULTS | (ON_POSTGRES if on_postgres else {})
    failovers = [FAILOVER] if on_postgres and count else []
    count -= len(failovers)
    names = source.sample(list(weights), min(count, len(weights)))
    names += source.choices(list(weights), list(weights.values()), k=count - len(names))
    source.shuffle(names)
    return [*names[: count // 2], *failovers, *names[count // 2 :]]


class Faults:
    def __init__(self, site, callers, ledger):
        self.ended = 0
        self._site, self._callers, self._ledger = site, callers, ledger
        self._locks = defaultdict(asyncio.Lock)
        self._victims = {
            "agent": site.agents,
            "router": site.deployment.routers,
            "registry": site.deployment.registries,
            "link": site.links,
            "database": [site.database],
        }

    async def strike(self, name, source):
        kind, _, how = name.partition(" ")
        victims = self._victims.get(kind, [None])
        label = f"{kind} {(number := source.randrange(len(victims)))}"
        async with self._locks[label]:
            await asyncio.sleep(source.uniform(0, 0.2))
            began = time.monotonic()
            if kind == "database":
                await self._stop_database(how, source)
            elif kind in self._victims:
                await getattr(self, f"_{how}")(kind, victims[number], source)
            else:
                await self._trouble(name, source.uniform(*_TROUBLE_SEC))
            self._ledger.add(THE_RUN, "fault", name=name, victim=label, began=began)
        self.ended += 1

    async def _kill(self, kind, process, source):
        await asyncio.to_thread(process.kill)
        await asyncio.sleep(source.uniform(*_DOWN_SEC))
        await self._start(kind, process)

    async def _freeze(self, kind, process, source):
        await asyncio.to_thread(process.freeze)
        await asyncio.sleep(source.choice(_FREEZE_SEC[kind]))
        process.thaw()

    async def _redeploy(self, kind, process, source):
        await asyncio.to_thread(process.terminate, 120)
        if kind == "agent":
            process.change_version()
        await self._start(kind, process)

    async def _start(self, kind, process):
        if kind == "agent":
            await process.keep_starting()
        else:
            await asyncio.to_thread(process.start(wait=False).wait_until_ready)

    async def _cut(self, kind, wires, source):
        for wire in wires:
            wire.cut()
        await asyncio.sleep(source.choice(_CUT_SEC))
        for wire in wires:
            await wire.mend()

    async def _stop_database(self, how, source):
        database = self._site.database
        if how == "failover":
            return await asyncio.to_thread(database.fail_over)
        number = signal.SIGQUIT if how == "crash" else signal.SIGINT
        await asyncio.to_thread(database.primary.stop, number)
        await asyncio.sleep(source.uniform(*_DOWN_SEC))
        return await asyncio.to_thread(database.start)

    async def _trouble(self, name, seconds):
        for is_on in (True, False):
            if name == "reworded retries":
                self._callers.stumbling = is_on
            else:
                await self._site.ask_outside("trouble", name=name, is_on=is_on)
            await asyncio.sleep(seconds if is_on else 0)
