"""Speaking to a router by HTTP, about attempts that have no link to one."""

import asyncio
import contextlib
import logging

from agent_reach.agent.executions import Executions
from agent_reach.net.remote import Remote, path
from agent_reach.protocol.errors import AgentReachError, Conflict
from agent_reach.protocol.hops import PostedNote

logger = logging.getLogger("agent_reach")

_CHECK_EVERY_SEC = 1
_FIRST_PAUSE_SEC = 0.1


class Notifier:
    def __init__(self, executions: Executions, router: Remote) -> None:
        self.is_in_touch = True
        self._executions = executions
        self._router = router

    async def keep_checking(self) -> None:
        """A router that hangs up may have crashed, or may have ended the attempt. Ask which."""
        while True:
            await asyncio.sleep(_CHECK_EVERY_SEC)
            self._executions.forget_old_answers()
            await self._ask_about_unheard_hops()

    async def see_answers_taken(self, timeout_sec: float) -> None:
        """Before a stop. A router's word that it has one may have been lost with a link."""
        kept, pause_sec = self._executions.kept, _FIRST_PAUSE_SEC
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_sec):
                while kept:
                    await asyncio.sleep(pause_sec)
                    pause_sec = min(2 * pause_sec, _CHECK_EVERY_SEC)
                    for hop_token, answer in list(kept.items()):
                        if not await self.post(answer.task_id, PostedNote(hop_token, "ping")):
                            break

    async def _ask_about_unheard_hops(self) -> None:
        for execution in list(self._executions.running.values()):
            hop = execution.hop
            if execution.sinks or hop.cancelled:
                continue
            if not await self.post(hop.task_id, PostedNote(hop.hop_token, "ping")):
                break

    async def post(self, task_id: str, note: PostedNote) -> bool:
        """Says whether a router answered."""
        try:
            await self._router.call("POST", path("tasks", task_id, "events"), note, timeout_sec=5)
        except Conflict:
            self._executions.release(note.hop_token)
        except AgentReachError as error:
            if self.is_in_touch:
                logger.warning("notes are being lost, and cancels may be missed: %s", error)
            self.is_in_touch = False
            return error.status < 500
        self.is_in_touch = True
        return True
