"""An agent that carries out a plan, and does it differently at each attempt.

`python -m tests.system.crashes.fickle_agent DIR`. It writes what it has seen to ledgers there.
"""

import asyncio
import contextlib
import json
import sys
import time
import uuid
from pathlib import Path
from random import Random

from agent_reach import AgentRuntime, CallError, Hop, Task
from benchmarks.processes import Ledger

agent = AgentRuntime("fickle", max_concurrency=1000)


def task_for(plan, words=0):
    return Task(skill_id=plan["skill"], payload={"plan": plan, "words": words})


class Attempt:
    """A `faithful` plan is only reordered. Otherwise items are also reworded, dropped and added."""

    def __init__(self, plan, words, hop):
        self.hop, self.style, self.began_at = hop, plan["style"], time.time()
        self.is_faithful = self.style != "fickle"
        # A fickle plan may be given to several sub-tasks, each of which remembers for itself.
        self.scope = plan["id"] if self.is_faithful else hop.task_id
        self.chance = self.order = Random(f"{plan['id']} {words} {hop.attempt}")
        self.pauses = self.style == "faithful" and hop.skill_id == "suspend"
        if self.pauses:  # it is suspended after each item, so it keeps to one order
            self.order = Random(plan["id"])

    def dies(self, odds):
        return self.hop.attempt < 3 + 2 * (self.hop.skill_id == "suspend") and (
            self.chance.random() < odds
        )

    def wording(self):
        return 0 if self.is_faithful else self.chance.randrange(3)

    def note(self, what, item, value=None):
        line = [what, item["kind"], self.scope, item["id"], value, self.began_at, time.time()]
        Ledger(Path(sys.argv[1], "seen")).add(json.dumps(line))

    async def carry_out(self, items, dies):
        items = [each for each in items if self.is_faithful or self.chance.random() < 0.8]
        self.order.shuffle(items)
        if dies and self.style != "faithful":  # half way
            del items[self.chance.randint(0, len(items)) :]
        if self.order.random() < (0.25 if self.pauses else 0.5):
            await asyncio.gather(*(getattr(self, each["kind"])(each) for each in items))
        else:
            for each in items:
                await getattr(self, each["kind"])(each)
                if self.pauses:
                    await self.hop.asleep(0.05, key=f"after {each['id']}")
        if dies:
            raise RuntimeError("the model is overloaded")

    async def call(self, item):
        params = {"payment": item["id"], "words": self.wording()}
        with contextlib.suppress(CallError):
            await self.hop.areach("bank", "pay", params, request_id=item["name"])
            return self.note("got", item)  # it has been told that this was done
        if not self.is_faithful and self.chance.random() < 0.5:  # as a model does, on an error
            params["words"] = self.wording()
            await self.hop.areach("bank", "pay", params, request_id=item["name"], check=False)

    async def delegate(self, item):
        task = task_for(item, self.wording())
        record = await self.hop.adelegate(task, key=item["key"], check=False)
        if record.error and not self.is_faithful:
            await self.hop.adelegate(task_for(item, 3))

    async def step(self, item):
        async def run():
            self.note("ran", item)
            await self.carry_out(item["items"], self.style != "faithful" and self.dies(0.25))
            return uuid.uuid4().hex

        self.note("got", item, await self.hop.astep(item["id"], run))

    async def ask(self, item):
        key = None if self.is_faithful else item["id"]
        self.note("got", item, await self.hop.aask(f"{item['id']} {self.wording()}", key=key))

    async def receive(self, item):
        self.note("got", item, await self.hop.areceive("go", key=item["id"]))

    async def sleep(self, item):
        self.note("got", item, await self.hop.asleep(0.05, key=item["id"]))


@agent.skill("suspend", suspend_after_sec=0)
@agent.skill
async def stay(plan: dict, words: int, hop: Hop) -> None:
    attempt = Attempt(plan, words, hop)
    await attempt.carry_out(plan["items"], attempt.dies(0.5))
    if not attempt.is_faithful and attempt.chance.random() < 0.15:
        raise CallError("gave_up", "which ends the task at once")


if __name__ == "__main__":
    agent.run()
