"""An item of a step, as a wait for an answer, a signal or a time: the same that a handler makes."""

import time

from agent_reach.protocol.operations import MAX_SLEEP_SEC, WaitRequest
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.settings import expressions
from agent_reach_router.durable.store import AlreadyExists
from agent_reach_router.flows import items, state
from agent_reach_router.flows.executor import ItemExecutor, Pending, Poll
from agent_reach_router.flows.items import ItemFailure, ItemResult
from agent_reach_router.gateway.incoming import run_changed
from agent_reach_router.operations.operation import Operation


class WaitExecutor(ItemExecutor):
    async def _poll(self) -> Poll:
        key = f"wait {self._name}"
        wait = await self._find(key)
        if wait is None or wait.task_id != self._run.id:
            if not self._is_wanted:
                return None
            wait = await self._find_or_begin(key)
        if wait.state != "pending":
            return self._result_of(wait)
        if self._is_wanted:
            return Pending(wait.ref)
        await self._engine.waits.withdraw(self._run, wait)
        return self._after(0)  # a signal or an answer may have been first

    async def _find_or_begin(self, key: str) -> Operation:
        run, item, content = self._run, self._item, self._item.content()
        sleep_sec = content.pop("duration_sec", None)
        if until := content.pop("until", None):
            sleep_sec = max(until.timestamp() - time.time(), 0)
            if sleep_sec > MAX_SLEEP_SEC:
                raise ValueError(f"until is more than ten years away: {until.isoformat()}")
        asked = WaitRequest(
            "", key, sleep_sec=sleep_sec, timeout_sec=item.work.timeout_sec, **content
        )
        try:
            return await self._engine.waits.find_or_begin(
                run, items.level_of(run, item), key, asked, step_id=item.step_id
            )
        except AlreadyExists:
            raise run_changed() from None

    def _result_of(self, wait: Operation) -> Poll:
        item, (step, _) = self._item, state.step_of(self._run, self._item.step_id)
        if wait.state == "cancelled":
            return None
        if wait.state == "completed":
            return ItemResult(item.default if step.sleep else wait.result)
        if step.on_timeout:
            return ItemResult(expressions.evaluate(step.on_timeout, item.scope), took_effect=False)
        what = "an answer" if step.ask else f"the signal {wait.content}"
        detail = f"{what} did not come by {wait.due:%Y-%m-%d %H:%M:%S} UTC"
        return ItemFailure("fail", Error("wait_timeout", detail))
