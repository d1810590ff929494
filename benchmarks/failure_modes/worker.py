"""The scenarios' agent: `python -m benchmarks.failure_modes.worker DIRECTORY OPTIONS_AS_JSON`."""

import asyncio
import json
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from agent_reach import AgentRuntime, Hop, RetryLater, Task
from benchmarks.failure_modes.site import TIMEOUT_SEC
from benchmarks.processes import Ledger


def serve(directory, quirk=None, skill=None, **options):
    """`skill` has options for `order`, and the others are the runtime's.

    Quirks: "forked" runs in three processes, "pool" hangs in a process pool, "slow" takes ten
    times as long, and "blocks" stops the event loop that runs its handlers.
    """
    agent, starts = AgentRuntime("worker", **options), Ledger(directory / "starts")
    pool, provider_down = ProcessPoolExecutor(2, get_context("fork")), directory / "provider-down"

    @agent.skill
    async def work(number: int, for_sec: float = 0):
        starts.add(number)
        if quirk == "pool":
            await asyncio.wrap_future(pool.submit(time.sleep, TIMEOUT_SEC))
        await asyncio.sleep(for_sec)

    @agent.skill(**(skill or {}))
    async def order(number: int, hop: Hop, for_sec: float = 0, trouble: str = ""):
        """Asks a model's provider, thinks, and then acts."""
        starts.add(number)
        if trouble == "kills":
            os.kill(os.getpid(), signal.SIGKILL)
        if quirk == "blocks":
            time.sleep(TIMEOUT_SEC)  # noqa: ASYNC251 (that is the scenario's trouble)
        if trouble == "defers" and provider_down.exists():
            raise RetryLater(5)
        if trouble == "raises" or provider_down.exists():
            raise RuntimeError("429 Too Many Requests")
        await asyncio.sleep(for_sec * (10 if quirk == "slow" else 1))
        await hop.areach("outside", "do", {"number": number})

    @agent.skill
    def parent(number: int, hop: Hop, after_sec: float = 0):
        time.sleep(after_sec)
        child = hop.delegate(Task(skill_id="work", payload={"number": number}))
        if child.state != "succeeded":
            raise RuntimeError(child.error)

    @agent.skill(timeout_sec=900)
    async def write(number: int, tokens: int, per_sec: float, hop: Hop):
        starts.add(number)
        began = time.monotonic()
        for each in range(tokens):
            await asyncio.sleep(began + each / per_sec - time.monotonic())
            hop.stream(f"{each} ")

    parent_is_alive, kept_open = os.pipe()
    for _ in range(2 if quirk == "forked" else 0):
        if os.fork() == 0:
            os.close(kept_open)
            _start(agent, directory)
            os.read(parent_is_alive, 1)
            os._exit(0)
    _start(agent, directory)
    agent.run()


def _start(agent, directory):
    agent.start()
    Ledger(directory / "ready").add(agent.instance_id)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), **json.loads(sys.argv[2]))
