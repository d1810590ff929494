"""The client's methods that act on many records at once."""

import math
import time

from agent_reach.net.remote import Remote, pace, path
from agent_reach.protocol import codec
from agent_reach.protocol.erasure import Erasure, ErasureRequest

_POLL_SEC = 20.0


class OperatorMethods:
    _router: Remote
    _retry_sec: float

    async def erase(
        self,
        task_id: str | None = None,
        *,
        on_behalf_of: str | None = None,
        identity_id: str | None = None,
        wait: float | None = None,
    ) -> Erasure:
        """Erase a task's tree, or all of one end user's work. What is open is cancelled first.

        An operator says whose end user that is, with `identity_id`. This returns once all is
        erased, or after `wait` seconds; the router then goes on by itself. It is safe to repeat.
        """
        if task_id is not None and on_behalf_of is None and identity_id is None:
            erasure = await self._ask_erasure("DELETE", ["tasks", task_id], None, 0)
        elif task_id is None and on_behalf_of is not None:
            body = ErasureRequest(on_behalf_of, identity_id)
            erasure = await self._ask_erasure("POST", ["erasures"], body, 0)
        else:
            raise TypeError("give either a task_id, or on_behalf_of and perhaps an identity_id")
        deadline = time.monotonic() + (math.inf if wait is None else wait)
        while not erasure.finished_at and (began := time.monotonic()) < deadline:
            wait_sec = round(min(deadline - began, _POLL_SEC), 3)
            erasure = await self._ask_erasure(
                "GET", ["erasures", erasure.erasure_id], None, wait_sec
            )
            if not erasure.finished_at:
                await pace(began, wait_sec)
        return erasure

    async def _ask_erasure(
        self, method: str, segments: list[str], body: ErasureRequest | None, wait_sec: float
    ) -> Erasure:
        target = path(*segments, wait=wait_sec)
        reply = await self._router.call(
            method, target, body, timeout_sec=wait_sec + 15, retry_sec=self._retry_sec
        )
        return codec.from_json(reply, Erasure)
