"""The client's methods for bulk jobs."""

import asyncio
import math
import time
from typing import Any

from agent_reach.caller.call_client import on_the_wire
from agent_reach.net.remote import Remote, path
from agent_reach.protocol import codec
from agent_reach.protocol.bulk import BulkItem, BulkJob, CallAction, Outcome, TaskAction
from agent_reach.protocol.names import new_id

COUNTING_SEC = 120  # the longest that a router may take to go through a filter
_POLL_SEC = 0.2


class BulkMethods:
    _router: Remote
    _retry_sec: float

    async def bulk_tasks(
        self,
        action: TaskAction,
        filter: dict[str, Any],
        *,
        dry_run: bool = False,
        at_most: int | None = None,
        tags: list[str] | None = None,
        note: str = "",
        job_id: str | None = None,
    ) -> BulkJob:
        """Start a job that acts on the tasks that match now, or with `dry_run` only count them.

        `filter` has the filters of `list_tasks`, or `id` with a list. If more than `at_most` would
        be acted on, this raises Conflict. The same `job_id` again gives the same job.
        """
        body = {"action": action, "dry_run": dry_run, "at_most": at_most, "note": note}
        return await self._start_bulk("tasks", filter, job_id, body | {"tags": tags or []})

    async def bulk_calls(
        self,
        action: CallAction,
        filter: dict[str, Any],
        *,
        dry_run: bool = False,
        at_most: int | None = None,
        note: str = "",
        job_id: str | None = None,
    ) -> BulkJob:
        """For operators: likewise for dead letters. One that is `unknown` is never sent."""
        body = {"action": action, "dry_run": dry_run, "at_most": at_most, "note": note}
        return await self._start_bulk("calls", filter, job_id, body)

    async def get_bulk(self, job_id: str, *, wait: float | None = 0) -> BulkJob:
        """The job once it has ended, or after `wait` seconds. None waits without end."""
        deadline = time.monotonic() + (math.inf if wait is None else wait)
        while True:
            reply = await self._router.call("GET", path("bulk", job_id), retry_sec=self._retry_sec)
            job, left_sec = codec.from_json(reply, BulkJob), deadline - time.monotonic()
            if job.finished_at or left_sec <= 0:
                return job
            await asyncio.sleep(min(left_sec, _POLL_SEC))

    async def bulk_items(self, job_id: str, outcome: Outcome | None = None) -> list[BulkItem]:
        """What has become of each of a job's records, the oldest first."""
        where, query = ("bulk", job_id, "items"), {"outcome": outcome, "limit": 1000}
        items = self._router.walk(BulkItem, *where, retry_sec=self._retry_sec, **query)
        return [each async for each in items]

    async def stop_bulk(self, job_id: str) -> BulkJob:
        """What it has done stands. It is `stopping` for a moment; `get_bulk` waits for its end."""
        target = path("bulk", job_id, "stop")
        reply = await self._router.call("POST", target, retry_sec=self._retry_sec)
        return codec.from_json(reply, BulkJob)

    async def _start_bulk(
        self, kind: str, filters: dict[str, Any], job_id: str | None, body: dict[str, Any]
    ) -> BulkJob:
        body |= {"filter": on_the_wire(filters), "job_id": job_id or new_id()}
        reply = await self._router.call(
            "POST", path(kind, "bulk"), body, timeout_sec=COUNTING_SEC, retry_sec=self._retry_sec
        )
        return codec.from_json(reply, BulkJob)
