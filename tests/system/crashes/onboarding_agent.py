"""The onboarding example as it changes: `python -m tests.system.crashes.onboarding_agent N DIR`.

Release N adds a step, moves those of the earlier releases, and gets no further than point N.
"""

import asyncio
import sys
from pathlib import Path
from random import Random

from agent_reach import AgentRuntime, Hop
from benchmarks.processes import Ledger
from examples import onboarding

POINTS = [
    f"{when} {method}"
    for method in ("astep", "aask", "areceive", "asleep")
    for when in ("in", "after")
]


class Release:
    """It stands in for the example's hop, so as to stop it between two lines."""

    def __init__(self, number, ledger, hop):
        self._number, self._ledger, self._hop = number, ledger, hop

    async def run(self, company):
        names = [f"added in {each}" for each in range(self._number)]
        Random(self._number).shuffle(names)
        names.insert(0, f"added in {self._number}")
        half = len(names) // 2 + 1
        for name in names[:half]:
            await self._hop.astep(name, self._ledger.add, name)
        contract = await onboarding.onboard(company, self)
        for name in names[half:]:
            await self._hop.astep(name, self._ledger.add, name)
        return contract

    async def astep(self, name, function, *args):
        async def uncommitted() -> onboarding.Profile:
            result = function(*args)
            self._ledger.add(f"{name} in {self._number}")
            return await self._pass("in astep", result)

        return await self._pass("after astep", await self._hop.astep(name, uncommitted))

    def __getattr__(self, method):
        async def wait(*args, **kwargs):
            result = await getattr(self._hop, method)(*args, **kwargs)
            return await self._pass(f"after {method}", result)

        return wait

    async def _pass(self, point, result):
        if POINTS.index(point) >= self._number:
            self._ledger.add(f"stopped {self._number} {point}")
            await asyncio.Event().wait()
        return result


def main(number, ledger):
    agent = AgentRuntime("sales")

    @agent.skill(suspend_after_sec=0 if number == POINTS.index("in areceive") else 60)
    async def onboard(company: str, hop: Hop) -> onboarding.Contract:
        return await Release(number, ledger, hop).run(company)

    agent.run()


if __name__ == "__main__":
    main(int(sys.argv[1]), Ledger(Path(sys.argv[2], "starts")))
