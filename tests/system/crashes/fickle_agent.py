"""An agent that carries out a plan, and does it differently at each attempt."""

import asyncio
import contextlib
import sys
from random import Random

from agent_reach import AgentRuntime, CallError, Hop, Task
from benchmarks.processes import Ledger

agent = AgentRuntime("fickle", max_concurrency=1000)


@agent.skill
async def work(plan: dict, words: int, hop: Hop) -> None:
    """A `faithful` plan is only reordered. Otherwise items are also reworded, dropped and added."""
    chance = Random(f"{plan['id']} {words} {hop.attempt}")
    is_faithful = plan["style"] != "fickle"
    items = [each for each in plan["items"] if is_faithful or chance.random() < 0.8]
    chance.shuffle(items)
    dies = hop.attempt < 3 and chance.random() < 0.5
    if dies and plan["style"] != "faithful":  # half way
        del items[chance.randint(0, len(items)) :]

    def wording():
        return 0 if is_faithful else chance.randrange(3)

    async def call(item):
        params = {"payment": item["payment"], "words": wording()}
        with contextlib.suppress(CallError):
            await hop.areach("bank", "pay", params, request_id=item["name"])
            return Ledger(sys.argv[1]).add(item["payment"])  # it has been told that this was done
        if not is_faithful and chance.random() < 0.5:  # as a model does, on seeing an error
            params["words"] = wording()
            await hop.areach("bank", "pay", params, request_id=item["name"], check=False)

    async def delegate(item):
        task = Task(skill_id="work", payload={"plan": item, "words": wording()})
        record = await hop.adelegate(task, key=item["key"], check=False)
        if record.error and not is_faithful:
            await hop.adelegate(Task(skill_id="work", payload={"plan": item, "words": 3}))

    steps = [call if "payment" in item else delegate for item in items]
    if chance.random() < 0.5:
        await asyncio.gather(*(step(item) for step, item in zip(steps, items, strict=True)))
    else:
        for step, item in zip(steps, items, strict=True):
            await step(item)
    if dies:
        raise RuntimeError("the model is overloaded")
    if not is_faithful and chance.random() < 0.15:
        raise CallError("gave_up", "which ends the task at once")


if __name__ == "__main__":
    agent.run()
