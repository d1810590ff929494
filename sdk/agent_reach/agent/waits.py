"""One wait for an answer, a signal or a time, as a handler sees it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from agent_reach.agent.outcomes import WaitTimeout
from agent_reach.agent.polling import Poller
from agent_reach.agent.suspension import Activity
from agent_reach.caller.client import RETRY_SEC
from agent_reach.net.remote import Remote, pace, path
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.operations import WaitRecord, WaitRequest


class Wait:
    def __init__(
        self, router: Remote, task_id: str, request: WaitRequest, activity: Activity
    ) -> None:
        self._router = router
        self._task_id = task_id
        self._request = request
        self._activity = activity

    async def outcome(
        self, report_replays: Callable[[], Awaitable[object]], polling: Poller, what: str
    ) -> Any:
        """Replays are reported only if it must wait, or each replayed wait would cost a commit."""
        if self._activity.is_suspended:
            raise asyncio.CancelledError
        beginning = asyncio.create_task(self._ask(0))
        try:
            with self._activity.busy():
                record = await asyncio.shield(beginning)
                if record.state == "pending":
                    await report_replays()
            if record.state == "pending":
                with self._activity.waiting(record.wait_id, may_suspend=True):
                    await self._activity.let_suspend()
                    record = await polling.until(self._ask, lambda it: it.state != "pending")
        except asyncio.CancelledError:
            if not self._activity.is_over:  # the handler has given it up, as in a race of two
                await self._withdraw(beginning)
            raise
        finally:
            beginning.cancel()
        if record.state != "completed":
            raise WaitTimeout(f"{what} did not come by {record.due_at:%Y-%m-%d %H:%M:%S} UTC")
        return record.result

    async def _ask(self, wait_sec: float) -> WaitRecord:
        target, began = path("tasks", self._task_id, "waits", wait=wait_sec), time.monotonic()
        reply = await self._router.call(
            "POST", target, self._request, timeout_sec=wait_sec + 15, retry_sec=RETRY_SEC
        )
        if (record := codec.from_json(reply, WaitRecord)).state == "pending":
            await pace(began, wait_sec)
        return record

    async def _withdraw(self, beginning: Awaitable[WaitRecord]) -> None:
        """Or it would take a signal that nobody reads, and keep its task waiting."""
        target = path("tasks", self._task_id, "waits", wait=0)
        with self._activity.busy(), contextlib.suppress(AgentReachError):
            await beginning  # or the withdrawal might overtake it
            await self._router.call("POST", target, replace(self._request, withdraw=True))
