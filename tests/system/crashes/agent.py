"""An agent as a program: `python -m tests.system.crashes.agent NAME TRANSPORT DIR`.

Each handler writes its start in the ledger. The slow ones then wait for the file `DIR/gate`.
"""

import asyncio
import sys
from pathlib import Path

from agent_reach import AgentRuntime, Hop
from benchmarks.processes import Ledger

name, transport, folder = sys.argv[1:]
runtime = AgentRuntime("worker", transport=transport, max_concurrency=128)
starts = Ledger(Path(folder, "starts"))


@runtime.skill
async def quick(hop: Hop) -> str:
    starts.add(f"{hop.task_id} {name}")
    await asyncio.sleep(0.05)
    return name


@runtime.skill("once", at_most_once=True)
@runtime.skill
async def slow(hop: Hop) -> str:
    starts.add(f"{hop.task_id} {name}")
    while not any(Path(folder, each).exists() for each in ("gate", f"gate-{name}")):  # noqa: ASYNC110, ASYNC240 (a sign from another process)
        await asyncio.sleep(0.05)
    return name


runtime.run()
