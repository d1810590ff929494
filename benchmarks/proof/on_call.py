"""Stands in for the operator, who does what the manual says and never sends a call in doubt."""

import asyncio
import contextlib
import random

from agent_reach import Conflict, Unavailable

_EVERY_SEC = 0.25
_DENIED = 0.1


class OnCall:
    def __init__(self, client, site, ledger):
        self._client, self._site, self._ledger = client, site, ledger
        self._in_hand = set()

    async def run(self):
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(_EVERY_SEC)
                with contextlib.suppress(Unavailable):
                    for its_id, decide, record in await self._inbox():
                        if its_id not in self._in_hand:
                            self._in_hand.add(its_id)
                            group.create_task(self._see_to(its_id, decide, record))

    async def _inbox(self):
        calls = await self._client.list_calls(state=["awaiting_approval", "unknown"], limit=1000)
        tasks = await self._client.list_tasks(state="needs_human", limit=1000)
        return [
            *((it.call_id, self._decide if it.hold else self._settle, it) for it in calls),
            *((it.task_id, self._resolve, it) for it in tasks),
        ]

    async def _see_to(self, its_id, decide, record):
        with contextlib.suppress(Conflict, Unavailable):  # if it is still open, it is listed again
            await decide(record)
        self._in_hand.remove(its_id)

    async def _decide(self, call):
        client, hold, story = self._client, call.hold, call.params["story"]
        if hold.kind == "possible_repeat":
            for shown in hold.pending["may_repeat"]:
                earlier = await client.get_call(shown["call_id"])
                if earlier.params["name"] == call.params["name"]:
                    return await client.resolve_call(call.call_id, same_as=earlier.call_id)
        elif random.Random(story).random() < _DENIED:
            self._ledger.add(story, "denied", name=call.params["name"])
            return await client.deny_call(call.call_id, hold.hold_id)
        self._ledger.add(story, "approved", call_id=call.call_id)
        return await client.approve_call(call.call_id, hold.hold_id)

    async def _settle(self, listed):
        """A request that the target has not answered may be in a frozen router, yet to leave."""
        client, call = self._client, await self._client.get_call(listed.call_id)
        if call.state != "unknown":
            return
        self._ledger.add(call.params["story"], "in_doubt", call_id=call.call_id)
        if receipt := await self._site.ask_outside("receipt", call_id=call.same_as or call.call_id):
            await client.resolve_call(call.call_id, applied=True, result={"receipt": receipt})
            return
        self._ledger.add(call.params["story"], "abandoned", name=call.params["name"])
        if call.attempts and all(attempt.status for attempt in call.attempts):
            await client.resolve_call(call.call_id, applied=False)
        else:
            await client.discard_call(call.call_id)

    async def _resolve(self, task):
        if task.request.flow:  # its calls in doubt are settled like any others
            for call in await self._client.list_calls(task_id=task.task_id, state="failed"):
                if call.action == "undo":
                    await self._client.retry_call(call.call_id)
            return
        last = task.attempts[-1]
        self._ledger.add(task.request.payload["story"], "interrupted", skill=last.skill_id)
        await self._client.resolve(task.task_id, task.hold.hold_id, error="given up")
